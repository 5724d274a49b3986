"""Runs the `couloir` program that the wheel carries."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

_PROGRAM = Path(__file__).with_name("bin") / "couloir"


def _main() -> NoReturn:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(_PROGRAM, ["couloir", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"couloir: cannot run {_PROGRAM}: {error.strerror}")


if __name__ == "__main__":
    _main()
