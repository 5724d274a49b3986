"""The C++ shim for the installed torch_npu, and the pools that it keeps."""

import ctypes
import importlib
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _bindings as c
from . import _compile, _native
from ._compile import ShimError

_TESTED_RELEASES = ("2.10", "2.13")
# What only some releases have in their allocator's header.
_OPTIONAL_NAMES = """
    DeviceAllocator attachAllocatorTraceTracker attachOomRejectionObserver createOrIncrefPool getBlockPtr
    getMemoryFraction getPoolUseCount hasCapturesUnderway markCaptureBegin setUseOnOOM
""".split()  # noqa: SIM905
_devices: dict[int, _native.Owner] = {}


class Pools:
    """One pool on each device: those of the whole process, of a region, or of a `mem_pool()`."""

    def __init__(self, pointer: Any, is_mem_pool: bool = False) -> None:
        self.pointer, self._is_mem_pool = pointer, is_mem_pool

    def on(self, device: int | None) -> _native.Pool:
        """The pool of `device`, or of the current one, which this opens."""
        # This also makes torch_npu initialise ACL, which it must do before couloir would.
        current, handle = torch_npu().npu.current_device(), c.couloir_pool()
        device = current if device is None else device
        check(shim().couloir_npu_open_pool(self.pointer, device, ctypes.byref(handle)))
        return self._wrap(device, handle)

    def opened(self) -> list[_native.Pool]:
        handles = (shim().couloir_npu_opened_pool(self.pointer, n) for n in range(c.COULOIR_NPU_DEVICES))
        return [self._wrap(device, handle) for device, handle in enumerate(handles) if handle.id]

    def _wrap(self, device: int, handle: Any) -> _native.Pool:
        pool = _native.Pool(handle, check)
        if not self._is_mem_pool:
            if device not in _devices:
                _devices.setdefault(device, _native.Owner(pool.result("device", c.couloir_device), check))
            pool.device = _devices[device]
        return pool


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
    library, status = shim(), None
    try:
        if force:
            library.couloir_npu_begin_forced_sleep(pool.handle)
        status = pool.status(call, *arguments)
        if status == c.COULOIR_PINNED and not force and library.couloir_npu_has_receivers(pool.handle):
            raise _native.Error(
                f"{_native.last_error()}. If a receiver will never let go, or a pickled tensor never be received, "
                "couloir.torch_npu.sleep(..., force=True) cuts the receivers off"
            )
        check(status)
    finally:
        if force:
            library.couloir_npu_end_forced_sleep(pool.handle, status == c.COULOIR_OK)
        follow_sleep()


def follow_sleep() -> None:
    shim().couloir_npu_follow_sleep()
    check(c.COULOIR_OK)


def follow_synchronize() -> None:
    """Makes a grace period of each `torch.npu.synchronize()`, after which any stream can have what was freed."""
    extension, library = torch_npu()._C, shim()
    synchronize = extension._npu_synchronize

    def synchronize_as_grace() -> Any:
        library.couloir_npu_begin_graces(extension._npu_getDevice())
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
            shim().couloir_npu_count_sending(storage.data_ptr(), shared[4], shared[5])
        return shared

    def receive_and_count(*shared: Any) -> Any:
        storage = receive(*shared)
        shim().couloir_npu_count_receipt(shared[4], shared[5])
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
    return library


_load = _native.once(_build)


def _macros(package: ModuleType) -> list[str]:
    path = Path(str(package.__file__)).parent / "include/torch_npu/csrc/core/npu/NPUCachingAllocator.h"
    try:
        header = path.read_bytes()
    except OSError as error:
        raise ShimError(f"torch_npu's C++ headers cannot be read: {error}") from error
    return [f"HAS_{name}" for name in _OPTIONAL_NAMES if name.encode() in header]
