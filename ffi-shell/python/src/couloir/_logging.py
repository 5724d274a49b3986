"""Passes the library's messages on to the logger named "couloir"."""

import atexit
import ctypes
import logging

from . import _bindings as c
from ._native import check, library

logger = logging.getLogger("couloir")
_LEVELS = {
    0: logging.CRITICAL,
    c.COULOIR_LOG_ERROR: logging.ERROR,
    c.COULOIR_LOG_WARN: logging.WARNING,
    c.COULOIR_LOG_INFO: logging.INFO,
}


def follow_handlers() -> None:
    """Tells the library whether to write to standard error, which it does until it knows of a handler."""
    library.couloir_python_set_has_handlers(logger.hasHandlers())


def _receive(level: int, message: bytes) -> None:
    if logger.hasHandlers():
        logger.log(_LEVELS.get(level, logging.DEBUG), "%s", message.decode(errors="replace"))


def _fetch(_: object = None) -> int:
    follow_handlers()
    library.couloir_python_fetch_log(_RECEIVE)
    return 0


_RECEIVE = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_char_p)(_receive)
_FETCH = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(_fetch)


def _stop() -> None:
    library.couloir_python_route_log(None, None)
    _fetch()


def start() -> None:
    # Whoever sets the variable wants to see that much, wherever the program sends its log.
    if (named := library.couloir_python_named_log_level()) >= 0 and not logger.level:
        logger.setLevel(_LEVELS.get(named, logging.DEBUG))
    follow_handlers()
    check(library.couloir_python_route_log(ctypes.pythonapi.Py_AddPendingCall, _FETCH))
    atexit.register(_stop)
