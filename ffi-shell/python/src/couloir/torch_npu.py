"""torch_npu's tensors in couloir's pools: all of them with `install`, or some with `mem_pool`."""

import ctypes
import importlib
import itertools
import os
import re
from types import ModuleType
from typing import Any, NamedTuple

from . import _compile, _native
from ._compile import ShimError
from ._native import Error, Pool

__all__ = ["ShimError", "install", "mem_pool", "sleep", "wake"]

# The shim's numbering of its pools.
_WHOLE_PROCESS, _MEM_POOLS, _DEVICES = 0, 64, 128

# torch_npu's setters, and the shim's function for each.
_HOOKS = {
    "set_record_stream_fn": "record_stream",
    "set_reset_fn": "empty_cache",
    "set_memory_fraction_fn": "memory_fraction",
    "set_base_alloc_fn": "base_alloc",
    "set_get_device_stats_fn": "stats",
    "set_reset_peak_status_fn": "reset_peaks",
    "set_begin_allocate_to_pool": "begin_capture",
    "set_end_allocate_to_pool_fn": "end_capture",
    "set_release_pool": "release_graph",
}

# By slot. torch_npu keeps plain pointers to them, so they are never dropped.
_allocators: dict[int, Any] = {}
_mem_pool_numbers = itertools.count()


class _Settings(NamedTuple):
    """What cannot change once a slot's pools are open."""

    stitch: bool = True
    headroom: int | None = None


_settings: dict[int, _Settings] = {}


def install(*, limit: float | str | None = None, stitch: bool = True, headroom: float | str | None = None) -> None:
    """Makes couloir the allocator of every NPU, for good. Call it before anything uses an NPU.

    `limit` is the most that couloir may hold on each device. `stitch=False`, like `COULOIR_STITCH=0`, never
    maps a page at a second address. `headroom` is device memory left to others for as long as idle memory can
    serve instead: 0 for none, and by default `COULOIR_HEADROOM`, or else a sixteenth of the device, up to 2 GiB.
    A later call can change only `limit`.

    The first call with each version of torch_npu compiles a shim. If that fails it raises `ShimError`, and
    torch_npu keeps its own allocator.
    """
    size, settings, shim = _native.parse_limit(limit), _parse_settings(stitch, headroom), _shim()
    if not _is_installed():
        _configure(_WHOLE_PROCESS, settings)
    elif any(
        new not in (default, old)
        for new, default, old in zip(settings, _Settings(), _settings[_WHOLE_PROCESS], strict=True)
    ):
        raise Error("only the first call of install() can set stitch or headroom")
    if limit is not None:
        _check(shim.couloir_npu_set_limit(_WHOLE_PROCESS, ctypes.c_uint64(size)))
    if _is_installed():
        return

    allocator = _pluggable_allocator("")
    native = allocator.allocator()
    if not hasattr(native, "set_record_stream_fn"):
        raise Error("this torch_npu cannot pass record_stream to a plug-in: upgrade it")
    for setter, function in _HOOKS.items():
        if hasattr(native, setter):
            getattr(native, setter)(ctypes.cast(shim[f"couloir_npu_{function}"], ctypes.c_void_p).value)
    try:
        _torch_npu().npu.memory.change_current_allocator(allocator)
    except RuntimeError as error:
        raise Error(f"call couloir.torch_npu.install() before anything uses an NPU: {error}") from error
    _allocators[_WHOLE_PROCESS] = allocator


def mem_pool(*, limit: float | str | None = None, stitch: bool = True, headroom: float | str | None = None) -> Any:
    """A `torch_npu.npu.MemPool` on the current device, for `use_mem_pool`, that can `sleep` by itself.

    torch_npu's own allocator serves everything else, so this is an alternative to `install`, whose
    settings it takes.
    """
    size, settings, npu = _native.parse_limit(limit), _parse_settings(stitch, headroom), _torch_npu().npu
    if _is_installed():
        raise Error("a MemPool needs torch_npu's own allocator, which install() has replaced")
    if not hasattr(npu, "MemPool"):
        raise Error("this torch_npu has no MemPool: upgrade it, or use install()")
    for name in ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if re.search(r"expandable_segments\s*:\s*True", os.environ.get(name, "")):
            raise Error(f"torch_npu bypasses a MemPool's allocator while {name} has expandable_segments:True")
    shim, number = _shim(), next(_mem_pool_numbers)
    if number >= _MEM_POOLS:
        raise Error(f"a process can make at most {_MEM_POOLS} couloir MemPools: reuse them")

    slot = 1 + number
    _configure(slot, settings)
    _check(shim.couloir_npu_set_limit(slot, ctypes.c_uint64(size)))
    ours = _open_pool(slot, None)
    _allocators[slot] = _pluggable_allocator(f"_{number:02o}")
    pool = npu.MemPool(_allocators[slot].allocator())
    pool._couloir_pool, pool._couloir_slot = ours, slot
    return pool


def sleep(pool: Any = None, *, discard: bool = False) -> None:
    """Gives the memory of a `mem_pool()`, or of every couloir pool, back to the devices. Addresses are kept.

    The contents are saved on the host, unless `discard` says that they may be lost. Nothing may use the
    tensors, or make new ones there, until `wake`. A pool that is asleep already stays as it is.
    """
    for each in _pools_of(pool):
        if not each.is_suspended():
            each.call("suspend", 0 if discard else 1)


def wake(pool: Any = None) -> None:
    """Puts memory behind the tensors again. If there is too little it raises `MemoryError`, and can be repeated."""
    for each in _pools_of(pool):
        if each.is_suspended():
            each.call("resume")


def _parse_settings(stitch: object, headroom: float | str | None) -> _Settings:
    # A text such as "0" would count as true.
    if not isinstance(stitch, bool):
        raise TypeError(f"stitch is True or False, not {stitch!r}")
    return _Settings(stitch, _native.parse_headroom(headroom))


def _configure(slot: int, settings: _Settings) -> None:
    headroom = None if settings.headroom is None else ctypes.byref(ctypes.c_uint64(settings.headroom))
    _shim().couloir_npu_configure(slot, ctypes.c_bool(settings.stitch), headroom)
    _settings[slot] = settings


def _torch_npu() -> ModuleType:
    return importlib.import_module("torch_npu")


@_native.once
def _shim() -> ctypes.CDLL:
    try:
        shim = _compile.load("torch_npu", importlib.import_module("torch"), [_torch_npu()])
    except ShimError as error:
        raise ShimError(
            f"{error}\nWithout the shim couloir cannot see record_stream or torch_npu's launch queue, so it has "
            "not been installed. A shim built on another machine with the same packages can be copied into "
            "COULOIR_CACHE_DIR."
        ) from error
    shim.couloir_npu_opened_pool.restype = ctypes.c_uint64
    shim.couloir_npu_take_launch_failure.restype = ctypes.c_char_p
    return shim


def _pluggable_allocator(suffix: str) -> Any:
    # The loader knows the shim by this path even if it could not be cached, and the file is gone.
    path = _shim()._name
    return _torch_npu().npu.memory.NPUPluggableAllocator(
        path, f"couloir_npu_alloc{suffix}", f"couloir_npu_free{suffix}"
    )


def _check(status: int) -> None:
    if status != 0 and (failure := _shim().couloir_npu_take_launch_failure()):
        raise RuntimeError(failure.decode(errors="replace"))
    _native.check(status)


def _is_installed() -> bool:
    return _WHOLE_PROCESS in _allocators


def _open_pool(slot: int, device: int | None) -> Pool:
    # This also makes torch_npu initialise ACL, which it must do before couloir would.
    current, handle = _torch_npu().npu.current_device(), _native.Handle()
    _check(_shim().couloir_npu_open_pool(slot, current if device is None else device, ctypes.byref(handle)))
    return Pool(handle, _check)


def _process_pool(device: int | None) -> Pool:
    return _open_pool(_WHOLE_PROCESS, device)


def _open_pools(slots: list[int] | None = None) -> list[Pool]:
    places = itertools.product(list(_allocators) if slots is None else slots, range(_DEVICES))
    ids = (_shim().couloir_npu_opened_pool(slot, device) for slot, device in places)
    return [Pool(_native.Handle(number), _check) for number in ids if number]


def _pools_of(pool: Any) -> list[Pool]:
    if pool is None and not _allocators:
        raise Error("couloir manages no NPU memory: call install() or mem_pool() first")
    if pool is not None and not hasattr(pool, "_couloir_slot"):
        raise TypeError(f"expected a pool from couloir.torch_npu.mem_pool(), not {pool!r}")
    return _open_pools(None if pool is None else [pool._couloir_slot])
