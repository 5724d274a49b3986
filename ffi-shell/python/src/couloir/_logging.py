"""Passes the library's messages on to the logger named "couloir"."""

import atexit
import contextlib
import ctypes
import logging
import os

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


def _pass_on(_: object) -> None:
    """Runs on a thread of the library's. No other is started until this has asked past the last message."""
    level = ctypes.c_uint32()
    follow_handlers()
    while (message := library.couloir_python_next_message(ctypes.byref(level))) is not None:
        if logger.hasHandlers():
            with contextlib.suppress(Exception):
                logger.log(_LEVELS.get(level.value, logging.DEBUG), "%s", message.decode(errors="replace"))


_COURIER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_pass_on)


def _route() -> None:
    check(library.couloir_python_route_log(_COURIER))


def start() -> None:
    # Whoever sets the variable wants to see that much, wherever the program sends its log.
    if (named := library.couloir_python_named_log_level()) >= 0 and not logger.level:
        logger.setLevel(_LEVELS.get(named, logging.DEBUG))
    follow_handlers()
    _route()
    os.register_at_fork(after_in_child=_route)
    atexit.register(library.couloir_python_end_log)
