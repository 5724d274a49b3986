"""torch_npu's tensors in couloir's pools: all of them with `install`, or some with `mem_pool`."""

import ctypes
import itertools
import numbers
import os
import re
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import _couloir_with

from . import _bindings as c
from . import _checks, _native, _npu_profiler, _npu_sanitizer, _npu_shim, _settings
from ._native import Error, Pool
from ._npu_shim import Pools
from ._settings import Settings
from ._shim_cache import ShimError

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Region", "ShimError", "install", "is_asleep", "keep_backup", "mem_pool", "region", "sleep", "wake"]

_TRANSFER_ALIGNMENT = 2 << 20
_MOST_MEM_POOLS = 64

# Empty until install().
_whole_process: list[Pools] = []
_first_settings: dict[str, object] = {}
_regions: "dict[str, Region]" = {}
# torch_npu keeps plain pointers to the allocators, so they are never dropped.
_mem_pools: list[tuple[Pools, Any]] = []
_mem_pool_numbers = itertools.count()


def install(*, limit: float | str | None = None, **settings: "Unpack[Settings]") -> None:
    """Makes couloir the allocator of every NPU, for good. Call it before anything uses an NPU.

    `limit` is the most that couloir may hold on each device. `stitch=False`, like `COULOIR_STITCH=0`, never
    maps a page at a second address. `headroom` is device memory left to others for as long as idle memory can
    serve instead: 0 for none, and by default `COULOIR_HEADROOM`, or else a sixteenth of the device, up to 2 GiB.
    A later call can change only `limit`.

    The first call with each version of torch_npu compiles a shim. If that fails it raises `ShimError`, and
    torch_npu keeps its own allocator.
    """
    size, parsed, shim = _native.parse_limit(limit), _settings.parse(settings), _npu_shim.shim()
    with _native.process_lock(__name__):
        config = _settings.to_config(parsed)
        if _is_installed():
            # The program's own settings count, if COULOIR_CHECK has only come before them.
            if parsed and _couloir_with._is_implied() and shim.couloir_npu_reconfigure(ctypes.byref(config)):
                _first_settings.update(parsed)
                _checks.follow_operators(_checks.start(config), shim)
            _settings.ensure_unchanged(_first_settings, parsed)
        else:
            _checks.follow_operators(_checks.start(config), shim)
            address = shim.couloir_npu_install(ctypes.byref(config))
            if not address:
                raise Error("call couloir.torch_npu.install() before anything uses an NPU")
            _first_settings.update(parsed)
            _whole_process.append(Pools(address))
            _npu_profiler.correct_parser()
            _npu_shim.follow_counters()
            _npu_shim.follow_synchronize()
            _npu_sanitizer.follow()
    if limit is not None:
        _npu_shim.check(shim.couloir_npu_set_limit_of_devices(size))


class Region:
    """A context whose tensors `sleep` together. `region` makes it, and it can be entered any number of times."""

    def __init__(self, tag: str | None, pools: Pools | None) -> None:
        self._tag, self._pools, self._outer = tag, pools, threading.local()

    def __enter__(self) -> "Region":
        pointer = self._pools and self._pools.pointer
        outer = _npu_shim.shim().couloir_npu_enter_region(pointer)
        vars(self._outer).setdefault("stack", []).append(outer)
        return self

    def __exit__(self, *exception: object) -> None:
        _npu_shim.shim().couloir_npu_enter_region(self._outer.stack.pop())

    def __repr__(self) -> str:
        return f"couloir.torch_npu.region({self._tag!r})"

    @property
    def _couloir_pool(self) -> Pool:
        return (self._pools or _whole_process[0]).on(None)


def region(tag: str | None, *, aligned: bool = False) -> Region:
    """The context in which this thread's new tensors, and graphs, belong to `tag`. It needs `install`.

    Regions nest, and `region(None)` steps outside them all. Once a tag has been asked for as `aligned`, each
    new tensor of it starts on 2 MiB, as transfer libraries need.
    """
    if not _is_installed():
        raise Error("a region needs couloir.torch_npu.install(), or COULOIR_WITH=torch_npu")
    if tag is None:
        return Region(None, None)
    if not isinstance(tag, str):
        raise TypeError(f"a tag is a text, not {tag!r}")
    with _native.process_lock(__name__):
        if tag not in _regions:
            address = _npu_shim.shim().couloir_npu_make_region(_native.c_string(tag.encode()))
            _regions[tag] = Region(tag, Pools(address))
        if aligned and (pools := _regions[tag]._pools):
            _npu_shim.shim().couloir_npu_align_region(pools.pointer, _TRANSFER_ALIGNMENT)
    return _regions[tag]


def mem_pool(*, limit: float | str | None = None, **settings: "Unpack[Settings]") -> Any:
    """A `torch_npu.npu.MemPool` on the current device, for `use_mem_pool`, that can `sleep` by itself.

    It is for programs that keep torch_npu's own allocator, and takes the settings of `install`.
    """
    size, parsed, npu = _native.parse_limit(limit), _settings.parse(settings), _npu_shim.torch_npu().npu
    for name in ("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        if re.search(r"expandable_segments\s*:\s*True", os.environ.get(name, "")):
            raise Error(f"torch_npu bypasses a MemPool's allocator while {name} has expandable_segments:True")
    shim, number = _npu_shim.shim(), next(_mem_pool_numbers)
    if number >= _MOST_MEM_POOLS:
        raise Error(f"a process can make at most {_MOST_MEM_POOLS} couloir MemPools: reuse them")

    # torch_npu's own cache sits on top. It pads each tensor, and frees a segment only to make room.
    defaults = {"tail_padding": False, "idle_budget": 0, "large_pages": True}
    config = _settings.to_config(_settings.parse(defaults) | parsed | {"limit": size})
    _checks.start(config)
    pools = Pools(shim.couloir_npu_make_mem_pool(number, ctypes.byref(config)), is_mem_pool=True)
    ours = pools.on(None)
    # The loader knows the shim by this path even if it could not be cached, and the file is gone.
    functions = (f"couloir_npu_{name}_{number:02o}" for name in ("alloc", "free"))
    allocator = npu.memory.NPUPluggableAllocator(shim._name, *functions)
    _mem_pools.append((pools, allocator))
    pool = npu.MemPool(allocator.allocator())
    pool._couloir_pool, pool._pools = ours, pools
    return pool


def sleep(
    pool: Any = None, *, tag: str | None = None, discard: bool | Iterable[int] = False, force: bool = False
) -> None:
    """Gives the memory of a tag, a `mem_pool()` or every couloir pool back to the devices. Addresses are kept.

    The contents are saved on the host, but for those that `discard` says may be lost: all of them, or those of
    the storages with these `data_ptr()`s. Nothing may use the tensors, or make new ones there, until `wake`.
    What is asleep already stays as it is. It is refused while another process may use one of the tensors.

    `force` cuts off those that got tensors through `torch.multiprocessing`, and frees what was kept only for them.
    One that is still alive keeps the old pages, and shares nothing with this process any more.
    """
    lost = _addresses(discard)
    with _native.process_lock(sleep):
        pools = _pools_of(pool, tag)
        _npu_shim.shim().couloir_npu_end_unused_exports()
        for each in pools:
            if each.is_suspended():
                continue
            if lost is None:
                _npu_shim.suspend(
                    each, "suspend", c.COULOIR_CONTENTS_DISCARD if discard else c.COULOIR_CONTENTS_SAVE, force=force
                )
            else:
                _npu_shim.suspend(each, "suspend_discarding", lost, len(lost), force=force)


def wake(pool: Any = None, *, tag: str | None = None) -> None:
    """Puts memory behind the tensors again. If there is too little it raises `MemoryError`, and can be repeated."""
    with _native.process_lock(sleep):
        for each in filter(Pool.is_suspended, _pools_of(pool, tag)):
            try:
                each.call("resume")
            finally:
                _npu_shim.follow_sleep()


def is_asleep(pool: Any = None, *, tag: str | None = None) -> bool:
    """Whether any of the memory that `wake` would bring back is asleep."""
    return any(each.is_suspended() for each in _pools_of(pool, tag))


def keep_backup(pool: Any = None, *, tag: str | None = None, keep: bool = True) -> None:
    """Pins the host memory that `sleep` would need now, and keeps it between sleeps, until `keep=False`.

    Pinning can take far longer than copying. By default `sleep` pins, and `wake` gives that memory back.
    """
    with _native.process_lock(sleep):
        for each in _pools_of(pool, tag):
            each.call("keep_backup", bool(keep))


def _addresses(discard: Any) -> "ctypes.Array[ctypes.c_void_p] | None":
    """None for a plain yes or no. Taking anything else for a yes would lose every tensor."""
    if not isinstance(discard, Iterable) and discard in (None, False, True):
        return None
    if isinstance(discard, Iterable) and not hasattr(discard, "data_ptr"):
        addresses = list(discard)
        if all(isinstance(address, numbers.Integral) for address in addresses):
            return (ctypes.c_void_p * len(addresses))(*map(int, addresses))
    raise TypeError("discard takes True, False, or several data_ptr()s")


def _is_installed() -> bool:
    return bool(_whole_process)


def _open_pools() -> list[Pool]:
    everything = [*_whole_process, *(each._pools for each in list(_regions.values())), *(p for p, _ in _mem_pools)]
    return [pool for pools in everything if pools for pool in pools.opened()]


def _pools_of(pool: Any, tag: str | None) -> list[Pool]:
    if pool is not None and tag is not None:
        raise TypeError("give a tag or a pool, not both")
    wanted = tag if pool is None else pool
    if wanted is None:
        if not (_whole_process or _mem_pools):
            raise Error("couloir manages no NPU memory: call install() or mem_pool() first")
        return _open_pools()
    if isinstance(wanted, str) and wanted not in _regions:
        raise ValueError(f"no region has the tag {wanted!r}. The tags are {sorted(_regions)}")
    owner = _regions[wanted] if isinstance(wanted, str) else wanted
    pools = (owner._pools or _whole_process[0]) if isinstance(owner, Region) else getattr(owner, "_pools", None)
    if not isinstance(pools, Pools):
        raise TypeError(f"expected a tag, a region() or a pool from couloir.torch_npu.mem_pool(), not {wanted!r}")
    return pools.opened()
