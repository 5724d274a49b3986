"""NumPy arrays in couloir's host pool."""

import ctypes
import functools
import importlib
import sys
import threading
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy

from . import _host, _native
from ._installation import Installation
from ._settings import Settings

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["install"]

_SET_HANDLER_SLOT = 304


def install(*, limit: float | str | None = None, **settings: "Unpack[Settings]") -> Installation:
    """Allocates new arrays from couloir, in this thread and in the threads that are started from now on.

    In a `with` block, the previous handler comes back at the end. `limit` is passed to `couloir.set_limit`.
    The other `settings` count only if this is the first use of the host's pool.
    """
    pool, handler = _host.pool(settings), _handler()
    if limit is not None:
        pool.set_limit(limit)
    previous = _set_handler()(handler)
    hook = _ThreadHook(handler)

    def undo() -> None:
        hook.remove()
        _set_handler()(previous)

    return Installation(undo)


class _ThreadHook:
    """NumPy keeps its handler in a context variable, which a new thread does not inherit.

    A profile function is the one way to run code as any thread starts. This one replaces itself at once.
    """

    def __init__(self, handler: object) -> None:
        self.handler, self.wanted = handler, True
        self.next: Any = threading.getprofile()
        threading.setprofile(self)

    def remove(self) -> None:
        self.wanted = False
        while isinstance(hook := threading.getprofile(), _ThreadHook) and not hook.wanted:
            threading.setprofile(hook.next)

    def __call__(self, frame: FrameType, event: Any, argument: object) -> None:
        # Since Python 3.14 a thread first enters its context, which is a call into C.
        if event != "call":
            return
        if self.wanted:
            _set_handler()(self.handler)
        sys.setprofile(self.next)
        if self.next is not None:
            self.next(frame, event, argument)


def _core(name: str) -> ModuleType:
    core = "core" if numpy.__version__.startswith("1.") else "_core"
    return importlib.import_module(f"numpy.{core}.{name}")


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    # A prototype of our own, since those of ctypes.pythonapi are shared with every other package.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@functools.cache
def _set_handler() -> Callable[[object], object]:
    """NumPy's `PyDataMem_SetHandler`, which returns the previous handler."""
    if numpy.lib.NumpyVersion(numpy.__version__) < "1.22.0":
        raise _native.Error(f"NumPy {numpy.__version__} cannot change its allocator: 1.22 or later can")
    unwrap = _python_api("PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = unwrap(_core("_multiarray_umath")._ARRAY_API, None)
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(table[_SET_HANDLER_SLOT])


@_native.once
def _handler() -> object:
    _set_handler()
    wrap = _python_api("PyCapsule_New", ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
    # A capsule borrows its name, and arrays can outlive this module when the interpreter exits.
    name = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("strdup", ctypes.CDLL(None)))(b"mem_handler")
    capsule = wrap(_host.pool().numpy_handler(), name, None)
    _explain_memory_errors()
    return capsule


def _explain_memory_errors() -> None:
    """Adds couloir's reason to NumPy's exception. A handler can only return null, which NumPy words itself."""
    error = getattr(_core("_exceptions"), "_ArrayMemoryError", None)
    if error is None:
        return
    initialise, describe = error.__init__, error.__str__
    handler_name = _core("_multiarray_umath").get_handler_name

    def initialise_with_reason(self: Any, *arguments: Any) -> None:
        initialise(self, *arguments)
        if handler_name() == "couloir":
            self._couloir_reason = _native.last_error()

    def describe_with_reason(self: Any) -> str:
        reason = getattr(self, "_couloir_reason", None)
        return f"{describe(self)}. couloir: {reason}" if reason else str(describe(self))

    error.__init__, error.__str__ = initialise_with_reason, describe_with_reason
