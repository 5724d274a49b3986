"""Statistics, the cache and the limit, under PyTorch's names."""

from . import _pools
from ._pools import Device


def memory_stats(device: Device = None) -> dict[str, int]:
    """The counters of a device or a pool, with the keys of `torch.cuda.memory_stats()`. Ours are under `couloir.`.

    `device` is "cpu", "npu", "npu:1", an NPU's number, a `torch.device`, a `region()` or a `mem_pool()`. It
    defaults to the current NPU after `couloir.torch_npu.install()`, and otherwise to the host. An NPU's counters
    cover all its pools, and leave out what is asleep.
    """
    pool, owner = _pools.find(device), _pools.whole(device)
    stats = owner.stats()
    blocks = {
        "current": stats.live_blocks,
        "allocated": stats.allocations,
        "freed": stats.allocations - stats.live_blocks,
    }
    block_bytes = {"current": stats.block_bytes, "peak": stats.peak_block_bytes}
    metrics = {
        "allocation": blocks,
        "active": blocks,
        "segment": {"current": stats.regions},
        "requested_bytes": {
            "current": stats.live_bytes,
            "peak": stats.peak_live_bytes,
            "allocated": stats.cumulative_bytes,
            "freed": stats.cumulative_bytes - stats.live_bytes,
        },
        "allocated_bytes": block_bytes,
        "active_bytes": block_bytes,
        "reserved_bytes": {"current": stats.held_bytes, "peak": stats.peak_held_bytes},
        "inactive_split_bytes": {"current": max(0, stats.held_bytes - stats.block_bytes - stats.idle_bytes)},
    }
    flat = {f"{name}.all.{field}": value for name, fields in metrics.items() for field, value in fields.items()}
    # A retry is PyTorch flushing its cache to make room, which couloir never has to do.
    flat |= {
        "num_ooms": stats.failures,
        "num_alloc_retries": 0,
        "couloir.resident_bytes": pool.number("resident_bytes") if owner is pool else stats.held_bytes,
        "couloir.imported_bytes": pool.stats().imported_bytes,
    }
    own_bytes = ("pending_bytes", "idle_bytes", "moved_bytes", "stitched_bytes", "view_bytes")
    for name in (*own_bytes, "driver_calls", "host_waits"):
        flat[f"couloir.{name}"] = getattr(stats, name)
    return dict(sorted(flat.items()))


def reset_peak_memory_stats(device: Device = None) -> None:
    """Lowers each peak to the present value."""
    _pools.whole(device).call("reset_peaks")


def empty_cache(device: Device = None) -> int:
    """Gives idle memory back to the OS or the device, and returns how many bytes went. Default: every pool."""
    return sum(pool.trim(keep=0) for pool in _pools.one_or_all(device))


def set_limit(limit: float | str | None, device: Device = None) -> None:
    """Sets the most that a device or a pool may hold: bytes, a text such as "24GiB", or None for no limit.

    It counts whole pages of 2 MiB. A pool that holds more gives idle pages back, and keeps its live ones.
    """
    _pools.find(device).set_limit(limit)


def get_limit(device: Device = None) -> int | None:
    """That limit in bytes, or None if it has none."""
    return _pools.find(device).limit()
