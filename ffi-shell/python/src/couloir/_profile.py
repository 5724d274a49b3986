"""The profile of who holds host memory, which COULOIR_PROFILE turns on."""

import atexit
import os

from . import _frames, _native


def write_profile(path: _native.StrPath) -> None:
    """Writes who holds the memory of the host plug-ins now, in pprof's format. COULOIR_PROFILE must be set."""
    _native.check_file(_native.library.couloir_write_profile(_native.c_string(os.fsencode(path))))


def start() -> None:
    if os.environ.get("COULOIR_PROFILE"):
        atexit.register(_native.library.couloir_python_write_profile_at_exit)
        _frames.follow()
