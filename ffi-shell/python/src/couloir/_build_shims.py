"""`couloir build-shims`, which needs neither a device nor CANN."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import _checks, _compile, _npu_shim, _shim_cache
from ._shim_cache import ShimError

SUMMARY = "Compile the shims for the installed torch and torch_npu now, so that no user needs a compiler later"
_FRAMEWORKS = ("torch", "torch_npu")


def main(arguments: Sequence[str]) -> NoReturn:
    parser = argparse.ArgumentParser(prog="couloir build-shims", description=f"{SUMMARY}. It needs no device.")
    parser.add_argument(
        "frameworks", nargs="*", metavar="FRAMEWORK", help="torch or torch_npu; by default those that are installed"
    )
    named = parser.parse_args(arguments).frameworks
    if unknown := [name for name in named if name not in _FRAMEWORKS]:
        parser.error(f"there is a shim for torch and one for torch_npu, but none for {unknown[0]!r}")
    # torch would import torch_npu, which fails without CANN and the driver.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    # The folders that this makes are for other users too.
    os.umask(0o022)
    try:
        for name in named or [name for name in _FRAMEWORKS if _compile.find_package(name)] or ["torch"]:
            _build(name)
    except (ShimError, ImportError, OSError) as error:
        sys.exit(f"couloir: {error}")
    sys.exit()


def _build(name: str) -> None:
    for needed in ("torch", name):
        if _compile.find_package(needed) is None:
            raise ShimError(f"{needed} is not installed for {sys.executable}")
    if name == "torch":
        path = _compile.Shim("torch_cpu", importlib.import_module("torch")).build_for_all()
    else:
        path = _npu_shim.make(_compile.Shim.build_for_all)
    # COULOIR_CHECK needs this one beside either.
    _checks.operator_shim().build_for_all()
    print(f"{name}: {path}")
    if path.parent != _shim_cache.BESIDE_PACKAGE:
        print(
            f"couloir: {_shim_cache.BESIDE_PACKAGE} cannot be written to, so other users need "
            f"COULOIR_CACHE_DIR={path.parent}, and the right to read it",
            file=sys.stderr,
        )
