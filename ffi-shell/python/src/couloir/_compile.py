"""Compiles a shim against the installed torch, once, and keeps the result in a cache."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from . import _native
from ._native import Error

SOURCES = Path(__file__).with_name("shims")
# Headers that torch 2.3 shipped need C++17, and recent ones C++20. Older compilers know only the first.
STANDARDS = ("-std=c++20", "-std=c++17")


class ShimError(Error):
    """The C++ shim for the installed torch or torch_npu could not be built."""


def load(
    name: str, torch: ModuleType, extensions: Sequence[ModuleType] = (), macros: Sequence[str] = ()
) -> ctypes.CDLL:
    """Loads shims/`name`.cpp, built for `torch` and for the libraries of its `extensions`."""
    inputs = [file.read_text("utf-8") for file in sorted(SOURCES.glob("*.[ch]*"))]
    inputs += [str(package.__version__) for package in (torch, *extensions)]
    # A build from source can keep its version and change its headers.
    inputs += [str(torch.version.git_version), str(torch.compiled_with_cxx11_abi()), platform.machine(), *macros]
    file = f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]}.so"

    cache = _cache_directory()
    try:
        return _native.load(cache / file)
    except OSError:
        pass  # It was never built, or is damaged.
    try:
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        scratch, keep = tempfile.TemporaryDirectory(dir=cache), True
    except OSError:
        scratch, keep = tempfile.TemporaryDirectory(), False
    with scratch:
        built = Path(scratch.name, file)
        _build(SOURCES / f"{name}.cpp", [*(f"-D{macro}" for macro in macros), *_flags(torch, extensions)], built)
        # The rename is atomic, so the ranks of a job can all do this at once.
        built = built.replace(cache / file) if keep else built
        try:
            return _native.load(built)
        except OSError as error:
            raise ShimError(f"the shim was built but does not load: {error}") from error


def _cache_directory() -> Path:
    if named := os.environ.get("COULOIR_CACHE_DIR"):
        return Path(named).absolute()
    # Path.expanduser raises for a user with no home, as in many containers.
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home if Path(home).is_absolute() else "/nonexistent", "couloir")


def _folder(package: ModuleType) -> Path:
    return Path(str(package.__file__)).parent


def _flags(torch: ModuleType, extensions: Sequence[ModuleType]) -> list[str]:
    # A wheel has everything beside the package. conda and Linux distributions put it under their prefix.
    roots = [_folder(torch), (_folder(torch) / "lib/libc10.so").resolve().parents[1], Path(sys.prefix)]
    headers = next((root / "include" for root in roots if (root / "include/c10/core").is_dir()), None)
    if headers is None:
        raise ShimError(f"torch's C++ headers are not in any of {[str(root / 'include') for root in roots]}")
    includes = [headers, headers / "torch/csrc/api/include"]
    flags = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [f"-L{_folder(torch) / 'lib'}", f"-L{headers.parent / 'lib'}", "-lc10"]
    for extension in extensions:
        own = _folder(extension) / "include"
        includes += [own, *sorted(own.glob("third_party/*/inc"))]
        flags += [f"-L{_folder(extension) / 'lib'}", f"-l{extension.__name__}", "-ltorch_cpu"]
    return [f"-isystem{folder}" for folder in includes] + flags


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX={named[0]} was not found" if named else "none of c++, g++ and clang++ is on the PATH"
    raise ShimError(
        f"couloir needs a C++ compiler, once, to build a small shim for this torch, and {missing}. "
        "Install one (`apt install g++`, `dnf install gcc-c++`) or name it in CXX."
    )


def _build(source: Path, flags: list[str], output: Path) -> None:
    # A compiler wrapper that imports torch would otherwise start this build again.
    env = {name: value for name, value in os.environ.items() if name != "COULOIR_WITH"}
    failures = []
    for standard in STANDARDS:
        command = [*_compiler(), standard, "-O2", "-shared", "-fPIC", str(source), "-o", str(output), *flags]
        result = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode == 0:
            return
        failures.append(f"$ {shlex.join(command)}\n{result.stderr[:2000]}")
    raise ShimError("the shim did not compile. CXX can name another compiler.\n" + "\n".join(failures))
