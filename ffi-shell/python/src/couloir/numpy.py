"""NumPy arrays in couloir's host pool."""

import contextlib
import contextvars
import ctypes
import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy

from . import _host, _native
from ._installation import Installation
from ._settings import HostSettings

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["install"]

_SET_HANDLER_SLOT = 304


def install(
    *, limit: float | str | None = None, decay: float | None = None, **settings: "Unpack[HostSettings]"
) -> Installation:
    """Allocates new arrays from couloir, in every thread and asyncio task that has not chosen a handler of its own.

    In a `with` block, the previous handler comes back at the end. `limit` is passed to `couloir.set_limit`.
    Memory that goes unused for `decay` seconds, 10 at first, goes back to the system. The other `settings` count
    only if this is the first use of the host's pool.
    """
    _host.pool(limit, decay, settings)
    handler, default = _handler(), _default()
    default.replace(handler)
    token = None if default.variable.get() is handler else default.variable.set(handler)

    def undo() -> None:
        default.restore()
        # Another thread or task cannot reach that value, and must not get it.
        if token is not None:
            with contextlib.suppress(ValueError):
                default.variable.reset(token)

    return Installation(undo)


class _Default:
    """NumPy keeps its handler in a context variable, so a value reaches no other thread or task. Its default does.

    Python has no call to change that, so it is changed in the object, where it has followed the name since 3.7.
    """

    def __init__(self) -> None:
        context = contextvars.Context()
        self.numpys = context.run(_set_handler(), _handler())
        (self.variable,) = context
        self.installations = 0
        self.field = ctypes.c_void_p.from_address(
            id(self.variable) + object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p)
        )
        if self.field.value != id(self.numpys):
            raise _native.Error("couloir does not know this Python's context variables")
        # The variable drops one reference to whichever it has at the end.
        _python_api("Py_IncRef", None, ctypes.py_object)(_handler())

    def replace(self, handler: object) -> None:
        with _native.process_lock(self):
            self.installations += 1
            self.field.value = id(handler)

    def restore(self) -> None:
        with _native.process_lock(self):
            self.installations -= 1
            if not self.installations:
                self.field.value = id(self.numpys)


_default = _native.once(_Default)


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
    handler = ctypes.c_void_p()
    _native.check(_native.library.couloir_numpy_handler(_host.pool().handle, _wants_huge_pages(), handler))
    capsule = wrap(handler, name, None)
    _explain_memory_errors()
    return capsule


def _wants_huge_pages() -> bool:
    """NumPy's switch, which it sets from NUMPY_MADVISE_HUGEPAGE. Every release returns it from the setter."""
    switch = _core("_multiarray_umath")._set_madvise_hugepage
    switch(wanted := switch(False))
    return bool(wanted)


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
