"""Compares torch_npu's allocator class, as its headers declare it, with the shim's subclass.

A version number would not do, since post-releases change the class. This imports nothing of the package, so that
CI can run it on headers alone.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# The class, and each base that it has had.
_HEADERS = {
    "NPUAllocator": "torch_npu/csrc/core/npu/NPUCachingAllocator.h",
    "DeviceAllocator": "c10/core/CachingDeviceAllocator.h",
    "Allocator": "c10/core/Allocator.h",
}
# The base's version is right for our blocks too.
_INHERITED = {"bool is_simple_data_ptr(const DataPtr&) const"}
_QUALIFIERS = {"const", "volatile", "signed", "unsigned", "long", "short", "struct", "enum"}


class Comparison(NamedTuple):
    #: The shim's HAS_ macros whose method or base the class has.
    macros: list[str]
    #: A sentence for each virtual method on which the two disagree.
    differences: list[str]


def compare(shims: Path, includes: Sequence[Path]) -> Comparison:
    """Raises `LookupError` if the class is not in those folders of headers."""
    theirs: dict[str, str] = {}
    classes, name = [], "NPUAllocator"
    while name in _HEADERS and name not in classes:
        classes.append(name)
        name, body = _find_class(_read_header(_HEADERS[name], includes), name)
        theirs |= _virtual_methods(body)

    optional = {each for file in shims.glob("npu_*.hpp") for each in re.findall(r"def HAS_(\w+)", _read(file))}
    macros = [f"HAS_{each}" for each in sorted(optional & {*classes, *theirs.values()})]
    source = re.sub(
        r"#ifdef (\w+)(.*?)(?:#else(.*?))?#endif",
        lambda branches: branches[2] if branches[1] in macros else branches[3] or "",
        _read(shims / "npu_allocator.hpp"),
        flags=re.DOTALL,
    )
    ours = _virtual_methods(_find_class(source, "Allocator")[1])
    unknown_base = [f"its base `{name}` is new to couloir"] if name else []
    return Comparison(macros, [*unknown_base, *_differences(theirs, ours)])


def _differences(theirs: dict[str, str], ours: dict[str, str]) -> Iterator[str]:
    unmatched = {ours[signature]: signature for signature in ours if signature not in theirs}
    for signature, name in theirs.items():
        if signature in ours or signature in _INHERITED:
            continue
        known = unmatched.pop(name, None)
        yield f"`{signature}` has changed from `{known}`" if known else f"`{signature}` is new to couloir"
    yield from (f"`{signature}` is missing" for signature in unmatched.values())


def _read(file: Path) -> str:
    """The code, without comments and literals."""
    text = file.read_text("utf-8", errors="replace")
    return re.sub(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", " ", text, flags=re.DOTALL)


def _read_header(name: str, includes: Sequence[Path]) -> str:
    for folder in includes:
        if (folder / name).is_file():
            return _read(folder / name)
    raise LookupError(f"{name} is not in any of {[str(folder) for folder in includes]}")


def _find_class(source: str, name: str) -> tuple[str, str]:
    """The name of its base, or "", and its body with a semicolon for whatever is in braces there."""
    head = re.search(rf"\b(?:class|struct)\s+(?:\w+\s+)?{name}(?:\s+final)?\s*(?::[^;{{]*?(\w+)\s*)?\{{", source)
    if head is None:
        raise LookupError(f"the class {name} is not in its header")
    depth, body = 1, []
    # Default arguments can have braces too.
    for piece in re.split(r"([{}])", re.sub(r"=\s*[\w:]*\{[^{}]*\}", "", source[head.end() :])):
        depth += (piece == "{") - (piece == "}")
        if depth == 0:
            break
        if depth == 1:
            body.append(";" if piece == "}" else piece)
    return head[1] or "", "".join(body)


def _virtual_methods(body: str) -> dict[str, str]:
    """Each method's name by its signature, which has no namespaces, parameter names or defaults."""
    body = re.sub(r"\w*::|\b(?:public|protected|private)\s*:|#[^\n]*|\[\[.*?\]\]", "", body)
    for alias, meaning in re.findall(r"\busing\s+(\w+)\s*=([^;]*);", body):
        body = re.sub(rf"\b{alias}\b", meaning, body)
    methods = {}
    for declaration in body.split(";"):
        if not re.search(r"\b(virtual|override)\b", declaration) or "~" in declaration:
            continue
        plain = re.sub(r"\b(virtual|override)\b", "", declaration)
        if parts := re.match(r"(.*?)(\w+)\s*\((.*)\)\s*(const\b)?", plain, re.DOTALL):
            result, name, parameters, const = parts.groups()
            types = ", ".join(filter(None, map(_parameter_type, _split_parameters(parameters))))
            methods[f"{_tidy(result)} {name}({types}){' const' if const else ''}"] = name
    return methods


def _split_parameters(parameters: str) -> list[str]:
    depth, split = 0, [""]
    for character in parameters:
        depth += (character in "<(") - (character in ">)")
        if character == "," and depth == 0:
            split.append("")
        else:
            split[-1] += character
    return split


def _parameter_type(parameter: str) -> str:
    parameter = parameter.partition("=")[0].strip()
    before_name = re.sub(r"\w+$", "", parameter)
    return _tidy(before_name if set(before_name.split()) - _QUALIFIERS else parameter)


def _tidy(text: str) -> str:
    return re.sub(r" ?([*&<>(),]) ?", r"\1", " ".join(text.split())).replace(",", ", ")
