"""Compiles a shim against the installed torch."""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from . import _shim_cache
from ._shim_cache import ShimError

SOURCES = Path(__file__).with_name("shims")
# Headers that torch 2.3 shipped need C++17, and recent ones C++20. Older compilers know only the first.
STANDARDS = ("-std=c++20", "-std=c++17")


@dataclass
class Shim:
    """shims/`name`.cpp, for `torch` and for the packages in the folders `extensions`, which are not imported."""

    name: str
    torch: ModuleType
    extensions: Sequence[Path] = ()
    macros: Sequence[str] = ()

    def load(self) -> ctypes.CDLL:
        return _shim_cache.load(self._file(), self._compile)

    def build_for_all(self) -> Path:
        return _shim_cache.build_for_all(self._file(), self._compile)

    def _file(self) -> str:
        """A name that changes with all that the build depends on, but not with where the packages are."""
        files = [*sorted(SOURCES.glob("*.[ch]*")), *(folder / "version.py" for folder in self.extensions)]
        inputs = [file.read_text("utf-8") for file in files]
        # A build from source can keep its version and change its headers.
        inputs += [str(self.torch.__version__), str(self.torch.version.git_version)]
        inputs += [str(self.torch.compiled_with_cxx11_abi()), platform.machine(), *self.macros]
        return f"{self.name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]}.so"

    def _compile(self, output: Path) -> None:
        defines = [f"-D{macro}" for macro in self.macros]
        _build(SOURCES / f"{self.name}.cpp", [*defines, *_flags(self.torch, self.extensions)], output)


def find_package(name: str) -> Path | None:
    """The folder of an installed package, without importing it."""
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def torch_headers(torch: ModuleType) -> Path:
    # A wheel has everything beside the package. conda and Linux distributions put it under their prefix.
    roots = [_folder(torch), (_folder(torch) / "lib/libc10.so").resolve().parents[1], Path(sys.prefix)]
    headers = next((root / "include" for root in roots if (root / "include/c10/core").is_dir()), None)
    if headers is None:
        raise ShimError(f"torch's C++ headers are not in any of {[str(root / 'include') for root in roots]}")
    return headers


def _folder(package: ModuleType) -> Path:
    return Path(str(package.__file__)).parent


def _flags(torch: ModuleType, extensions: Sequence[Path]) -> list[str]:
    headers = torch_headers(torch)
    includes = [headers, headers / "torch/csrc/api/include"]
    flags = [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    flags += [f"-L{_folder(torch) / 'lib'}", f"-L{headers.parent / 'lib'}", "-lc10"]
    for extension in extensions:
        own = extension / "include"
        includes += [own, *sorted(own.glob("third_party/*/inc"))]
        flags += [f"-L{extension / 'lib'}", f"-l{extension.name}"]
    return [f"-isystem{folder}" for folder in includes] + [*flags, "-ltorch_cpu"]


def compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX={named[0]} was not found" if named else "none of c++, g++ and clang++ is on the PATH"
    raise ShimError(
        f"couloir needs a C++ compiler, once, to build a small shim for this torch, and {missing}. "
        "Install one (`apt install g++`, `dnf install gcc-c++`) or name it in CXX. For an image that is to have "
        "none, run `couloir build-shims` while it does."
    )


def _build(source: Path, flags: list[str], output: Path) -> None:
    # A compiler wrapper that imports torch would otherwise start this build again.
    env = {name: value for name, value in os.environ.items() if name not in ("COULOIR_WITH", "COULOIR_CHECK")}
    failures = []
    for standard in STANDARDS:
        command = [*compiler(), standard, "-O2", "-shared", "-fPIC", str(source), "-o", str(output), *flags]
        result = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode == 0:
            return
        failures.append(f"$ {shlex.join(command)}\n{result.stderr[:2000]}")
    raise ShimError("the shim did not compile. CXX can name another compiler.\n" + "\n".join(failures))
