"""The C++ shim for the installed torch_npu, and the pools that it keeps."""

import ctypes
import importlib
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from . import _bindings as c
from . import _compile, _native, _npu_class
from ._shim_cache import ShimError

T = TypeVar("T")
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


def compare_class() -> _npu_class.Comparison:
    try:
        includes = [_package() / "include", _compile.torch_headers(importlib.import_module("torch"))]
        return _npu_class.compare(_compile.SOURCES, includes)
    except (LookupError, OSError) as error:
        raise ShimError(f"torch_npu's C++ headers cannot be read: {error}") from error


def make(use: Callable[[_compile.Shim], T]) -> T:
    """Loads or builds the shim with `use`, and says where torch_npu's allocator class is not one that it knows."""
    macros, differences = compare_class()
    unknown = "this torch_npu's allocator class is not one that couloir knows:" + "".join(
        f"\n  {difference}" for difference in differences
    )
    # Whether a difference is fatal is for the compiler to say, since a type can have several spellings.
    try:
        made = use(_compile.Shim("torch_npu", importlib.import_module("torch"), [_package()], macros))
    except ShimError as error:
        if differences:
            raise ShimError(f"{error}\n{unknown}\nUse another release of torch_npu, or a newer couloir.") from None
        raise
    if differences:
        warnings.warn(f"{unknown}\nWhat depends on those may fail, or miss couloir's tensors.", stacklevel=1)
    return made


def _package() -> Path:
    if folder := _compile.find_package("torch_npu"):
        return folder
    raise ShimError("torch_npu is not installed")


def _build() -> ctypes.CDLL:
    try:
        return make(_compile.Shim.load)
    except ShimError as error:
        raise ShimError(
            f"{error}\nWithout the shim couloir cannot be torch_npu's allocator, so it has not been installed."
        ) from None


_load = _native.once(_build)
