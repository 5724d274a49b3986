"""Gives a pool's snapshot to PyTorch's own tools: check_with_pytorch.py EXPLAIN COULOIR."""

import json
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from torch.cuda import _memory_viz as viz


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def check_segments(snapshot, live, held):
    for segment in snapshot["segments"]:
        address = segment["address"]
        for block in segment["blocks"]:
            assert block["address"] == address
            address += block["size"]
        assert address == segment["address"] + segment["total_size"]
    assert sum(segment["requested_size"] for segment in snapshot["segments"]) == live
    # The flame graphs' input, since drawing them needs a script from the network.
    for view in (viz.segments, viz.memory):
        rows = view(snapshot, format_flamegraph=str).splitlines()
        assert sum(int(row.split()[-1]) for row in rows) == held


def main(explain, couloir, directory):
    trace, path = directory / "trace.csv", directory / "snapshot.pickle"
    live, held, peak_live = map(int, output(explain, trace, path).split()[1::2])
    snapshot = pickle.loads(path.read_bytes())
    check_segments(snapshot, live, held)

    stats = output(sys.executable, viz.__file__, "stats", path)
    assert f"total_allocated: {viz.Bytes(live)}" in stats
    assert f"total_reserved: {viz.Bytes(held)}" in stats
    assert output(sys.executable, viz.__file__, "trace", path).count(" = cudaMalloc") == len(snapshot["segments"])
    assert "add_local_files" in viz.segment_plot(snapshot)

    assert json.loads(output(couloir, "replay", trace, "--json"))["peak_live_bytes"] == peak_live
    # Python's own pickler uses opcodes that ours does not, and different ones in each protocol.
    for protocol in range(2, pickle.HIGHEST_PROTOCOL + 1):
        extras = [{1}, frozenset(), None, 1.5, -1, 1 << 200, (), (1, 2, 3, 4)] if protocol >= 4 else []
        path.write_bytes(pickle.dumps({**snapshot, "unknown": extras}, protocol))
        replay = json.loads(output(couloir, "replay", path, "--json"))
        assert (replay["peak_live_bytes"], replay["snapshot"]["peak_reserved_bytes"]) == (live, held)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], sys.argv[2], Path(scratch))
