"""libcouloir_ffi, through ctypes. couloir.h is the contract of each call."""

import ctypes
import math
import operator
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from . import _bindings as c


def load(path: Path, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    """Loads a library, and gives each of its calls the signature that the headers have for it."""
    loaded = ctypes.CDLL(str(path), mode)
    for name, signature in c.SIGNATURES.items():
        if function := getattr(loaded, name, None):
            function.restype, function.argtypes = signature
    return loaded


LIBRARY = Path(__file__).with_name("libcouloir_ffi.so")
# The shims find the library's symbols here, so a cached shim does not depend on where the package is.
library = load(LIBRARY, ctypes.RTLD_GLOBAL)

StrPath = str | os.PathLike[str]
T = TypeVar("T")


class Error(RuntimeError):
    """A call into couloir failed. Live memory is intact."""

    __module__ = "couloir"


class MemoryBug(Error):
    """A check has found that something wrote where it must not. The whole report is on standard error."""

    __module__ = "couloir"


def last_error() -> str:
    return str(library.couloir_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status != c.COULOIR_OK:
        kinds = {
            c.COULOIR_OUT_OF_MEMORY: MemoryError,
            c.COULOIR_INVALID_ARGUMENT: ValueError,
            c.COULOIR_BAD_CONFIG: ValueError,
            c.COULOIR_MEMORY_BUG: MemoryBug,
        }
        raise kinds.get(status, Error)(last_error())


def check_file(status: int, check: Callable[[int], None] = check) -> None:
    """For a call whose only dealings with the OS are with a file."""
    if status == c.COULOIR_DRIVER_ERROR:
        raise OSError(library.couloir_last_driver_code(), last_error())
    check(status)


_locks: dict[tuple[object, int], threading.Lock] = {}


def process_lock(key: object) -> threading.Lock:
    """A lock that a forked child finds open, since it must not wait for a thread that it does not have."""
    return _locks.setdefault((key, os.getpid()), threading.Lock())


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like functools.cache, but racing threads get the same value. A failure is tried again."""
    made: list[T] = []

    def get() -> T:
        if not made:
            with process_lock(make):
                made.extend([] if made else [make()])
        return made[0]

    return get


def c_string(text: bytes) -> bytes:
    if b"\0" in text:
        raise ValueError("embedded null byte")
    return text


def parse_size(size: float | str) -> int:
    text = size if isinstance(size, str) else str(int(size) if isinstance(size, float) else operator.index(size))
    parsed = ctypes.c_uint64()
    check(library.couloir_parse_size(c_string(text.encode()), ctypes.byref(parsed)))
    return parsed.value


def parse_limit(limit: float | str | None) -> int:
    """The bytes in a limit, or 0 for none."""
    if limit is None:
        return 0
    if isinstance(limit, bool) or (isinstance(limit, float) and not 1 < limit < math.inf):
        raise TypeError(f"a limit is a number of bytes, a text such as '24GiB', or None, not {limit!r}")
    size = parse_size(limit)
    if size == 0:
        raise ValueError("a limit of 0 bytes would refuse everything: None means no limit")
    return size


class Owner:
    """A pool or a device, whose handle lives as long as the process."""

    def __init__(self, handle: Any, check: Callable[[int], None] = check) -> None:
        self.handle, self._check = handle, check

    def status(self, name: str, *arguments: object) -> int:
        """Makes the call of its type that has this name."""
        return int(getattr(library, f"{type(self.handle).__name__}_{name}")(self.handle, *arguments))

    def call(self, name: str, *arguments: object) -> None:
        self._check(self.status(name, *arguments))

    def result(self, name: str, kind: Any, *arguments: object) -> Any:
        """For a call whose last argument is where to put a `kind`."""
        result = kind()
        self.call(name, *arguments, ctypes.byref(result))
        return result

    def number(self, name: str, *arguments: object) -> int:
        return int(self.result(name, ctypes.c_uint64, *arguments).value)

    def call_on_file(self, name: str, *paths: StrPath) -> None:
        check_file(self.status(name, *(c_string(os.fsencode(path)) for path in paths)), self._check)

    def stats(self) -> Any:
        return self.result("stats", lambda: c.couloir_stats(ctypes.sizeof(c.couloir_stats)))


class Pool(Owner):
    #: The NPU whose limit is this pool's too, as for the main pool and the regions under `install()`.
    device: Owner | None = None

    def is_suspended(self) -> bool:
        return bool(self.result("is_suspended", ctypes.c_bool))

    def owns(self, address: int) -> bool:
        return bool(self.result("owns", ctypes.c_bool, address))

    def limit(self) -> int | None:
        return (self.device or self).number("limit") or None

    def set_limit(self, limit: float | str | None) -> None:
        if self.device:
            self.device.call("set_limit", parse_limit(limit), True)
        else:
            self.call("set_limit", parse_limit(limit))

    def trim(self, keep: int) -> int:
        return 0 if self.is_suspended() else self.number("trim", keep)
