"""libcouloir_ffi, through ctypes. couloir.h is the contract of each call."""

import ctypes
import math
import operator
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

LIBRARY = Path(__file__).with_name("libcouloir_ffi.so")
# The shims find the library's symbols here, so a cached shim does not depend on where the package is.
library = ctypes.CDLL(str(LIBRARY), ctypes.RTLD_GLOBAL)
library.couloir_version.restype = library.couloir_last_error.restype = ctypes.c_char_p
library.couloir_last_driver_code.restype = ctypes.c_int64

StrPath = str | os.PathLike[str]
T = TypeVar("T")

_OUT_OF_MEMORY, _INVALID_ARGUMENT, _BAD_CONFIG, _DRIVER_ERROR, _IO_ERROR = 1, 2, 5, 17, 21


class Error(RuntimeError):
    """A call into couloir failed. Live memory is intact."""

    __module__ = "couloir"


def last_error() -> str:
    return str(library.couloir_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status != 0:
        kinds = {_OUT_OF_MEMORY: MemoryError, _INVALID_ARGUMENT: ValueError, _BAD_CONFIG: ValueError}
        raise kinds.get(status, Error)(last_error())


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


class Handle(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64),)


class Range(ctypes.Structure):
    _fields_ = (("addr", ctypes.c_void_p), ("len", ctypes.c_uint64))


class Config(ctypes.Structure):
    """couloir_config. Zero is each setting's default."""

    _fields_ = tuple(
        (name, kind)
        for kind, names in (
            (ctypes.c_size_t, "struct_size"),
            (ctypes.c_uint32, "backend mode device"),
            (ctypes.c_bool, "has_device reserved_3 ignore_env"),
            (ctypes.c_uint64, "limit headroom budget page_size idle_budget reserved_4 timeout_ms"),
            (ctypes.c_char_p, "acl_lib gmem_lib hccl_lib trace"),
            (ctypes.c_uint64, "alignment"),
            (ctypes.c_bool, "no_tail_padding reserved_5 no_stitch large_pages"),
            (ctypes.c_bool, "has_soft_headroom align_large_blocks"),
            (ctypes.c_uint64, "soft_headroom"),
            (ctypes.c_uint32, "huge_pages numa_node"),
            (ctypes.c_bool, "has_numa_node hugetlb locked"),
        )
        for name in names.split()
    )


class Stats(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in """
            struct_size live_bytes peak_live_bytes block_bytes peak_block_bytes held_bytes peak_held_bytes
            pending_bytes idle_bytes live_blocks allocations cumulative_bytes failures driver_calls moves
            moved_bytes host_waits reserved regions table_bytes stitched_bytes view_bytes
            peak_budget_bytes taken_bytes pages_taken pages_returned imported_bytes
        """.split()  # noqa: SIM905
    )


class Pool:
    """A pool that lives as long as the process."""

    def __init__(self, handle: Handle, check: Callable[[int], None] = check) -> None:
        self.handle, self._check = handle, check

    def call(self, name: str, *arguments: object) -> None:
        self._check(getattr(library, f"couloir_pool_{name}")(self.handle, *arguments))

    def number(self, name: str, *arguments: object) -> int:
        result = ctypes.c_uint64()
        self.call(name, *arguments, ctypes.byref(result))
        return result.value

    def call_on_file(self, name: str, *paths: StrPath) -> None:
        """For a call whose only dealings with the OS are with a file."""
        encoded = [c_string(os.fsencode(path)) for path in paths]
        status = getattr(library, f"couloir_pool_{name}")(self.handle, *encoded)
        if status in (_DRIVER_ERROR, _IO_ERROR):
            raise OSError(library.couloir_last_driver_code(), last_error())
        self._check(status)

    def is_suspended(self) -> bool:
        result = ctypes.c_bool()
        self.call("is_suspended", ctypes.byref(result))
        return result.value

    def owns(self, address: int) -> bool:
        result = ctypes.c_bool()
        self.call("owns", ctypes.c_void_p(address), ctypes.byref(result))
        return result.value

    def stats(self) -> Stats:
        stats = Stats(ctypes.sizeof(Stats))
        self.call("stats", ctypes.byref(stats))
        return stats

    def set_limit(self, limit: float | str | None) -> None:
        self.call("set_limit", ctypes.c_uint64(parse_limit(limit)))

    def trim(self, keep: int) -> int:
        return 0 if self.is_suspended() else self.number("trim", ctypes.c_uint64(keep))

    def numpy_handler(self, huge_pages: bool) -> int | None:
        handler = ctypes.c_void_p()
        check(library.couloir_numpy_handler_with_huge_pages(self.handle, huge_pages, ctypes.byref(handler)))
        return handler.value
