"""Builds libcouloir_ffi.so and the `couloir` program, and puts them, the header and its bindings in the package."""

import json
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.install_scripts import install_scripts

HERE = Path(__file__).resolve().parent
WORKSPACE = HERE.parents[1]


def workspace_version() -> str:
    manifest = WORKSPACE / "Cargo.toml"
    found = manifest.is_file() and re.search(r'^version = "(.+)"', manifest.read_text(), re.MULTILINE)
    if not found:
        raise SystemExit("couloir is built in its checkout: run `pip install ./ffi-shell/python` there")
    return found[1]


def build(crate: str, product: str, *options: str) -> Path:
    cargo = shutil.which(os.environ.get("CARGO", "cargo"))
    if cargo is None:
        raise SystemExit("building couloir needs Rust, and `cargo` is not on the PATH: see https://rustup.rs")
    command = [cargo, "build", "--release", "-p", crate, *options, "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=WORKSPACE, stdout=subprocess.PIPE, text=True, check=True)
    files = (Path(name) for line in built.stdout.splitlines() for name in json.loads(line).get("filenames", []))
    return next(file for file in files if file.name == product)


class BuildWithCargo(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        package = (HERE / "src" if self.inplace else Path(self.build_lib)) / "couloir"
        for folder in ("bin", "shims"):
            (package / folder).mkdir(parents=True, exist_ok=True)
        # One at a time, or cargo would give the library the features that the program's dependencies ask for.
        shutil.copy(build("couloir-ffi", "libcouloir_ffi.so", "--features=python"), package)
        shutil.copy(build("couloir-cli", "couloir"), package / "bin")
        shutil.copy(HERE.parent / "include" / "couloir.h", package / "shims")
        headers = [package / "shims" / name for name in ("torch_cpu.h", "torch_npu.h", "torch_operators.h")]
        (package / "_bindings.py").write_text(runpy.run_path(str(HERE / "make_bindings.py"))["source"](headers))

    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", os.sep) + ".so"


class InstallPth(install_scripts):  # type: ignore[misc]
    """Adds the .pth file. This step is the one that writes into both ordinary and editable wheels."""

    def run(self) -> None:
        super().run()
        # Beside a wheel's `scripts` folder, `platlib` stands for site-packages.
        site_packages = Path(self.install_dir).with_name("platlib")
        site_packages.mkdir(parents=True, exist_ok=True)
        shutil.copy(HERE / "src" / "couloir_with.pth", site_packages)


class AlwaysInstallsScripts(Distribution):  # type: ignore[misc]
    """An editable build would otherwise skip `InstallPth`."""

    def has_scripts(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):  # type: ignore[misc]
    """The library is loaded through ctypes, so the wheel depends on the platform alone."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=workspace_version(),
    ext_modules=[Extension("couloir.libcouloir_ffi", sources=[])],
    distclass=AlwaysInstallsScripts,
    scripts=[],
    cmdclass={"build_ext": BuildWithCargo, "install_scripts": InstallPth, "bdist_wheel": WheelForAnyPython},
)
