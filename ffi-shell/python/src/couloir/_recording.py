"""Traces for `couloir replay` and `couloir report`, and snapshots for PyTorch's viewer."""

from . import _pools
from ._native import Pool, StrPath
from ._pools import Device


class Recording:
    """A recording under way. It ends with `stop()`, with its `with` block, or when the process exits."""

    def __init__(self, pool: Pool) -> None:
        self._pools = [pool]

    def stop(self) -> None:
        """Finishes the file. Raises `OSError` if a write failed; the file then replays up to that point."""
        while self._pools:
            self._pools.pop().call_on_file("stop_recording")

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def record(path: StrPath, device: Device = None) -> Recording:
    """Starts recording a pool's allocations and frees to a trace, beginning with the blocks that are live."""
    pool = _pools.find(device)
    pool.call_on_file("record", path)
    return Recording(pool)


def mark_step(device: Device = None) -> None:
    """Marks the end of an iteration in each recording, whether `record` or COULOIR_TRACE started it."""
    for pool in _pools.one_or_all(device):
        pool.call("mark_step")


def dump_snapshot(path: StrPath, device: Device = None) -> None:
    """Writes the blocks and holes of a device or a pool as a PyTorch memory snapshot."""
    _pools.whole(device).call_on_file("write_snapshot", path)
