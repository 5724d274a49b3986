"""What a source tree offers to users' programs, as sets of facts. A later tree may add facts, and lose none."""

import json
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from clang.cindex import AccessSpecifier, Cursor, CursorKind, Diagnostic, Index, TranslationUnit

STORED = Path(__file__).with_name("stored")


def target(tree: Path) -> Path:
    """Each tree builds apart, or Cargo would take one's output for the other's."""
    return Path(os.environ["CARGO_TARGET_DIR"], tree.name)


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    variables["CARGO_TARGET_DIR"] = str(target(cwd))
    return subprocess.check_output(command, cwd=cwd, env=os.environ | variables, text=True)


def rust(tree: Path) -> set[str]:
    """Every signature, bound and trait implementation. cargo-semver-checks does not compare types."""
    facts = set()
    for crate, own in [("couloir-core", "couloir_core"), ("couloir", "couloir")]:
        run("cargo", "rustdoc", "-q", "--lib", "-p", crate, "--", "-Zunstable-options", "--output-format=json",
            cwd=tree, RUSTC_BOOTSTRAP="1")  # fmt: skip
        listing = target(tree) / "doc" / f"{own}.json"
        for line in run("cargo-public-api", "--rustdoc-json", listing, "-s", cwd=tree).splitlines():
            if "marker::Freeze for" in line:  # Not part of stable Rust, so no program can depend on it.
                continue
            # A type of the other crate, or a sealed trait, is shown under its private module, which may move.
            facts.add(re.sub(r"couloir_core::(?:[a-z_]+::)+", "couloir_core::", line))
    return facts


def declarations(cursor: Cursor, scope: str) -> Iterator[str]:
    kind, name = cursor.kind, f"{scope}::{cursor.spelling}"
    if cursor.access_specifier == AccessSpecifier.PRIVATE or cursor.spelling in ("detail", "reserved"):
        return
    type_name = cursor.type.get_canonical().spelling
    if kind in (CursorKind.MACRO_DEFINITION, CursorKind.VAR_DECL):
        yield " ".join([scope, *(token.spelling for token in cursor.get_tokens())])
    elif kind == CursorKind.ENUM_CONSTANT_DECL:
        yield f"{name} = {cursor.enum_value}"
    elif kind == CursorKind.FIELD_DECL:
        yield f"{name}: {type_name} at bit {cursor.get_field_offsetof()}"
    elif kind == CursorKind.CXX_BASE_SPECIFIER:
        yield f"{scope} derives from {type_name}"
    elif kind in (CursorKind.TYPEDEF_DECL, CursorKind.TYPE_ALIAS_DECL):
        yield f"{name} = {cursor.underlying_typedef_type.get_canonical().spelling}"
    elif "(" in type_name and kind.is_declaration() and kind not in SCOPES:
        yield f"{name}: {type_name}" + " virtual" * cursor.is_virtual_method() + " static" * cursor.is_static_method()
        for index, argument in enumerate(cursor.get_arguments()):
            _, is_optional, default = " ".join(token.spelling for token in argument.get_tokens()).partition("=")
            if is_optional:
                yield f"{name}: {type_name}, argument {index} ={default}"
    elif kind in SCOPES:
        members = list(cursor.get_children())
        if kind in (CursorKind.STRUCT_DECL, CursorKind.CLASS_DECL) and cursor.is_definition():
            # Users override these, so one more is a break too.
            yield f"{name} needs {[member.displayname for member in members if member.is_pure_virtual_method()]}"
            is_c = cursor.location.file.name.endswith(".h")
            if is_c and not any(member.spelling == "struct_size" for member in members):
                yield f"{name} has {cursor.type.get_size()} bytes"
        for member in members:
            yield from declarations(member, name if cursor.spelling else scope)


SCOPES = (
    CursorKind.NAMESPACE,
    CursorKind.LINKAGE_SPEC,
    CursorKind.STRUCT_DECL,
    CursorKind.CLASS_DECL,
    CursorKind.CLASS_TEMPLATE,
    CursorKind.ENUM_DECL,
)


def headers(tree: Path) -> set[str]:
    """Each header's functions, classes and constants, and the layout of each struct."""
    folder, facts = tree / "ffi-shell/include", set()
    builtin = run("cc", "-print-file-name=include", cwd=tree).strip()
    for header in sorted(folder.rglob("*.h*")):
        language = ["-xc"] if header.suffix == ".h" else ["-xc++", "-std=c++17"]
        flags = [*language, f"-I{folder}", f"-isystem{builtin}"]
        unit = Index.create().parse(header, flags, options=TranslationUnit.PARSE_DETAILED_PROCESSING_RECORD)
        if errors := [str(problem) for problem in unit.diagnostics if problem.severity >= Diagnostic.Error]:
            raise RuntimeError("\n".join(errors))
        for cursor in unit.cursor.get_children():
            if cursor.location.file and cursor.location.file.name.startswith(str(folder)):
                facts.update(declarations(cursor, str(header.relative_to(folder))))
    return facts


def symbols(tree: Path) -> set[str]:
    """The step for C and C++ holds the built libraries to this list."""
    return set((tree / "ffi-shell/symbols.txt").read_text().split())


def keys(value: object, path: str) -> Iterator[str]:
    if value is not None:
        yield f"{path}: {type(value).__name__}"
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"{path}.{key}"
            yield from keys(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from keys(member, f"{path}[]")


def program(tree: Path) -> set[str]:
    """The commands, their flags with values and defaults, and the keys and types of the JSON."""
    run("cargo", "build", "-q", "-p", "couloir-cli", cwd=tree)
    couloir, facts = target(tree) / "debug/couloir", set()
    commands = re.findall(r"^  (?!help)([a-z]+) ", run(couloir, "-h", cwd=tree), re.MULTILINE)
    for command in ["", *commands]:
        for line in run(couloir, *command.split(), "-h", cwd=tree).splitlines():
            if flag := re.match(r" +(-\w, )?(--[\w-]+\S*(?: <\S+>)?)", line):
                values = re.search(r"\[possible values: (.*?)\]", line)
                details = [flag[1], *re.findall(r"\[default: \S+\]", line), *(values[1].split(", ") if values else [])]
                facts.update(f"{command} {flag[2]} {detail}" for detail in ["", *details] if detail is not None)
    for file in ("trace.csv", "snapshot.pickle"):
        output = run(couloir, "replay", STORED / file, "--json", "--backend=host", "--limit=1GiB", cwd=tree)
        facts.update(keys(json.loads(output), "replay --json "))
    return facts


def variables(tree: Path) -> set[str]:
    """The environment variables that the product reads."""
    sources = [*tree.glob("std-shell/**/src/**/*.rs"), *tree.glob("ffi-shell/python/src/**/*.py")]
    return {name for path in sources for name in re.findall(r'"((?:COULOIR|MS|ASCEND)_[A-Z_]+)"', path.read_text())}


def features(tree: Path) -> set[str]:
    metadata = json.loads(run("cargo", "metadata", "--no-deps", "--format-version=1", cwd=tree))
    ours = [
        package for package in metadata["packages"] if package["name"] in ("couloir", "couloir-core", "couloir-ffi")
    ]
    return {f"{package['name']}/{feature}" for package in ours for feature in package["features"]}


ALL: dict[str, Callable[[Path], set[str]]] = {
    "Rust": rust,
    "Cargo features": features,
    "C and C++ headers": headers,
    "C symbols": symbols,
    "program": program,
    "environment variables": variables,
}
