"""Which pool a `device` argument means."""

import sys
from types import ModuleType

from . import _host, _native

# "cpu", "npu", "npu:1", an NPU's number, a torch.device, a couloir.torch_npu.region() or a mem_pool().
Device = object


def _npu() -> ModuleType | None:
    return sys.modules.get(f"{__package__}.torch_npu")


def find(device: Device) -> _native.Pool:
    npu = _npu()
    if device is None:
        device = "npu" if npu and npu._is_installed() else "cpu"
    if isinstance(pool := getattr(device, "_couloir_pool", None), _native.Pool):
        return pool
    kind, colon, index = (f"npu:{device}" if type(device) is int else str(device)).partition(":")
    if kind not in ("cpu", "npu") or (colon and not (index.isascii() and index.isdigit() and len(index) < 4)):
        raise ValueError(f"expected 'cpu', 'npu', 'npu:N', a region() or a pool from mem_pool(), not {device!r}")
    if kind == "cpu":
        return _host.pool()
    if not (npu and npu._is_installed()):
        raise _native.Error("couloir does not manage this device: call couloir.torch_npu.install() first")
    pool = npu._whole_process[0].on(int(index) if index else None)
    assert isinstance(pool, _native.Pool)
    return pool


def _is_whole_npu(device: Device, pool: _native.Pool) -> bool:
    return pool.device is not None and not hasattr(device, "_couloir_pool")


def whole(device: Device) -> _native.Owner:
    """Like `find`, but an NPU stands for all the pools on it."""
    pool = find(device)
    return pool.device if pool.device and _is_whole_npu(device, pool) else pool


def one_or_all(device: Device) -> list[_native.Pool]:
    npu = _npu()
    on_npus = npu._open_pools if npu else list
    if device is None:
        return _host.opened + on_npus()
    pool = find(device)
    return [each for each in on_npus() if each.device is pool.device] if _is_whole_npu(device, pool) else [pool]
