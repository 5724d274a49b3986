"""Runs the `couloir` program that the wheel carries, and adds what needs this Python."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from . import _build_shims, _compile

_PROGRAM = Path(__file__).with_name("bin") / "couloir"


def _main() -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    match sys.argv[1:]:
        case ["build-shims", *arguments]:
            _build_shims.main(arguments)
        case ["help", "build-shims"]:
            _build_shims.main(["--help"])
        case [] | ["help" | "--help" | "-h"] as arguments:
            _help(arguments)
        case ["doctor", *arguments] if _compile.find_package("torch_npu"):
            _run(["doctor", *arguments, "--python", sys.executable])
        case arguments:
            _run(arguments)


def _help(arguments: list[str]) -> NoReturn:
    try:
        status = subprocess.run([_PROGRAM, *arguments], check=False).returncode
    except OSError as error:
        _cannot_run(error)
    addition = f"\nThe Python package adds:\n  build-shims  {_build_shims.SUMMARY}"
    print(addition, file=sys.stderr if status else sys.stdout)
    sys.exit(status)


def _run(arguments: list[str]) -> NoReturn:
    try:
        os.execv(_PROGRAM, ["couloir", *arguments])
    except OSError as error:
        _cannot_run(error)


def _cannot_run(error: OSError) -> NoReturn:
    sys.exit(f"couloir: cannot run {_PROGRAM}: {error.strerror}")


if __name__ == "__main__":
    _main()
