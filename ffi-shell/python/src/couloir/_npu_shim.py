"""The C++ shim for the installed torch_npu, and the pools that it keeps."""

import ctypes
import importlib
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _compile, _native
from ._compile import ShimError

_TESTED_RELEASES = ("2.10", "2.13")
# What only some releases have in their allocator's header.
_OPTIONAL_NAMES = """
    DeviceAllocator attachAllocatorTraceTracker attachOomRejectionObserver createOrIncrefPool getBlockPtr
    getMemoryFraction getPoolUseCount hasCapturesUnderway markCaptureBegin setUseOnOOM
""".split()  # noqa: SIM905
_DEVICES = 128
_PINNED = 8


class Pools:
    """One pool on each device: those of the whole process, of a region, or of a `mem_pool()`."""

    def __init__(self, address: int) -> None:
        self.pointer = ctypes.c_void_p(address)

    def on(self, device: int | None) -> _native.Pool:
        """The pool of `device`, or of the current one, which this opens."""
        # This also makes torch_npu initialise ACL, which it must do before couloir would.
        current, handle = torch_npu().npu.current_device(), _native.Handle()
        check(
            shim().couloir_npu_open_pool(self.pointer, current if device is None else device, ctypes.byref(handle))
        )
        return _native.Pool(handle, check)

    def opened(self) -> list[_native.Pool]:
        handles = (_native.Handle * _DEVICES)()
        count = shim().couloir_npu_opened_pools(self.pointer, handles)
        return [_native.Pool(handle, check) for handle in handles[:count]]

    def set_limit(self, limit: int) -> None:
        check(shim().couloir_npu_set_limit(self.pointer, ctypes.c_uint64(limit)))


def torch_npu() -> ModuleType:
    return importlib.import_module("torch_npu")


def shim() -> ctypes.CDLL:
    # Under COULOIR_WITH this import can call install(), so it comes before the lock.
    torch_npu()
    return _load()


def check(status: int) -> None:
    if failure := shim().couloir_npu_take_launch_failure():
        raise RuntimeError(failure.decode(errors="replace"))
    _native.check(status)


def suspend(pool: _native.Pool, call: str, *arguments: object, force: bool) -> None:
    """Makes one of the pool's calls to suspend it, if need be in spite of processes that were sent its tensors."""
    library, function = shim(), getattr(_native.library, f"couloir_pool_{call}")
    status = None
    try:
        if force:
            library.couloir_npu_begin_forced_sleep(pool.handle)
        status = function(pool.handle, *arguments)
        if status == _PINNED and not force and library.couloir_npu_has_receivers(pool.handle):
            raise _native.Error(
                f"{_native.last_error()}. If a receiver will never let go, or a pickled tensor never be received, "
                "couloir.torch_npu.sleep(..., force=True) cuts the receivers off"
            )
        check(status)
    finally:
        if force:
            check(library.couloir_npu_end_forced_sleep(pool.handle, ctypes.c_bool(status == 0)))


def follow_synchronize() -> None:
    """Makes a grace period of each `torch.npu.synchronize()`, after which any stream can have what was freed."""
    extension, library = torch_npu()._C, shim()
    synchronize = extension._npu_synchronize

    def synchronize_as_grace() -> Any:
        library.couloir_npu_begin_graces()
        result = synchronize()
        library.couloir_npu_end_graces()
        return result

    extension._npu_synchronize = synchronize_as_grace


def follow_counters() -> None:
    """Tells the shim of torch_npu's counter for each tensor sent or received, which no allocator sees."""
    extension = torch_npu()._C
    share, receive, collect = extension._share_npu_, extension._new_shared_npu, extension._npu_ipc_collect

    def share_and_count(storage: Any) -> Any:
        shared = share(storage)
        if shared[4] is not None:
            shim().couloir_npu_count_sending(
                ctypes.c_void_p(storage.data_ptr()), shared[4], ctypes.c_uint64(shared[5])
            )
        return shared

    def receive_and_count(*shared: Any) -> Any:
        storage = receive(*shared)
        shim().couloir_npu_count_receipt(shared[4], ctypes.c_uint64(shared[5]))
        return storage

    def collect_abandoned_too() -> Any:
        shim().couloir_npu_clear_abandoned_counters()
        return collect()

    extension._share_npu_ = share_and_count
    extension._new_shared_npu = receive_and_count
    extension._npu_ipc_collect = collect_abandoned_too


def _build() -> ctypes.CDLL:
    package = torch_npu()
    try:
        library = _compile.load("torch_npu", importlib.import_module("torch"), [package], _macros(package))
    except ShimError as error:
        raise ShimError(
            f"{error}\nWithout the shim couloir cannot be torch_npu's allocator, so it has not been installed. A "
            "shim built on another machine with the same packages can be copied into COULOIR_CACHE_DIR."
        ) from error
    if ".".join(package.__version__.split(".")[:2]) not in _TESTED_RELEASES:
        tested = " and ".join(_TESTED_RELEASES)
        warnings.warn(f"couloir is tested with torch_npu {tested}, and this is {package.__version__}", stacklevel=5)
    for name in ("install", "make_region", "enter_region", "make_mem_pool"):
        getattr(library, f"couloir_npu_{name}").restype = ctypes.c_void_p
    library.couloir_npu_take_launch_failure.restype = ctypes.c_char_p
    for name in ("choose_own_pages", "has_receivers"):
        getattr(library, f"couloir_npu_{name}").restype = ctypes.c_bool
    return library


_load = _native.once(_build)


def _macros(package: ModuleType) -> list[str]:
    path = Path(str(package.__file__)).parent / "include/torch_npu/csrc/core/npu/NPUCachingAllocator.h"
    try:
        header = path.read_bytes()
    except OSError as error:
        raise ShimError(f"torch_npu's C++ headers cannot be read: {error}") from error
    return [f"HAS_{name}" for name in _OPTIONAL_NAMES if name.encode() in header]
