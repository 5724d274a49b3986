"""Statistics, snapshots, memory history and the profiler."""

import csv
import json
import pickle
import subprocess
import sys

import pytest
import torch
import torch_npu
from npu import MIB, alike, empty, full, gauge, on, run, runs_out_of_memory, since_2_13
from torch.cuda import _memory_viz

import couloir

# The statistics that do not depend on where blocks are placed.
OF_BLOCKS = ("allocation", "allocated_bytes", "requested_bytes", "active", "active_bytes", "num_ooms")


def of_blocks(stats):
    return {key: value for key, value in stats.items() if key.split(".")[0] in OF_BLOCKS}


@alike
def test_every_statistic_of_blocks_is_the_same():
    kept = [empty(size) for size in (1, 1000, MIB - 32, MIB, 5 * MIB, 30 * MIB)]
    readings = [torch.npu.memory_stats()]
    del kept[::2]
    readings.append(torch.npu.memory_stats())
    torch.npu.reset_peak_memory_stats()
    readings.append(torch.npu.memory_stats())
    torch.npu.reset_accumulated_memory_stats()
    empty(7)
    readings.append(torch.npu.memory_stats())
    assert "Allocated memory" in torch.npu.memory_summary()
    return [of_blocks(stats) for stats in readings], list(readings[0])


@alike
def test_reserved_bytes_are_what_the_device_has_given():
    def reserved():
        stats = torch.npu.memory_stats()
        for name in ("reserved_bytes", "segment", "inactive_split_bytes"):
            assert stats[f"{name}.all.allocated"] - stats[f"{name}.all.freed"] == stats[f"{name}.all.current"]
            assert stats[f"{name}.all.current"] == sum(
                stats[f"{name}.{k}_pool.current"] for k in ("small", "large")
            )
        return stats["reserved_bytes.all.current"], stats["reserved_bytes.all.peak"]

    kept = empty(100)
    empty(60 * MIB)
    torch.npu.empty_cache()
    assert reserved() == (gauge("physical"), gauge("peak_physical"))
    assert torch.npu.memory_stats()["segment.all.current"] == 1
    assert torch.npu.memory_stats()["inactive_split_bytes.all.current"] == 2 * MIB - 512
    torch.npu.reset_peak_memory_stats()
    del kept
    return reserved()


@alike
def test_asking_about_a_device_does_not_open_it():
    empty(MIB)
    return torch.npu.memory_allocated(1), torch.npu.memory_reserved(1), gauge("references", 1)


@since_2_13
@alike
def test_torch_accelerator_sees_the_same_allocator():
    tensor = empty(5 * MIB)
    assert torch.accelerator.memory_reserved() == gauge("physical") > 0
    stats = of_blocks(torch.accelerator.memory_stats())
    del tensor
    torch.accelerator.empty_cache(), torch.accelerator.reset_peak_memory_stats()
    return stats, gauge("physical"), torch.accelerator.max_memory_allocated(), torch.accelerator.get_memory_info()


def fragment():
    """Leaves tensors of which couloir has stitched the last."""
    holes, kept = zip(*[(empty(10 * MIB), empty(2 * MIB)) for _ in range(3)], strict=True)
    del holes
    return [*kept, empty(100), empty(24 * MIB + 1)]


@alike
def test_a_snapshot_adds_up_to_the_statistics():
    tensors, segments = fragment(), torch.npu.memory_snapshot()
    live = [block for each in segments for block in each["blocks"] if block["state"] == "active_allocated"]
    assert {(block["address"], block["requested_size"]) for block in live} == {
        (t.data_ptr(), len(t)) for t in tensors
    }
    assert all(sum(block["size"] for block in each["blocks"]) == each["total_size"] for each in segments)
    assert sum(each["total_size"] for each in segments) == torch.npu.memory_reserved()
    assert sum(each["allocated_size"] for each in segments) == torch.npu.memory_allocated()


def makes_a_tensor():
    return empty(3 * MIB)


@pytest.mark.parametrize("context", ["all", "alloc", "state", None])
def test_history_has_the_same_entries_and_stacks(context):
    def scenario():
        torch.npu.memory._record_memory_history(context=context, stacks="python")
        kept = makes_a_tensor()
        makes_a_tensor()
        with runs_out_of_memory():
            empty(2048 * MIB - 32)
        snapshot = torch.npu.memory._snapshot()
        (block,) = (b for each in snapshot["segments"] for b in each["blocks"] if b["address"] == kept.data_ptr())
        entries = [entry for entry in snapshot["device_traces"][0] if not entry["action"].startswith("segment")]
        callers = [[frame["name"] for frame in each.get("frames", [])[:2]] for each in [block, *entries]]
        return [(entry["action"], round(entry["size"] / MIB)) for entry in entries], callers

    ours = run(scenario)
    assert ours == run(scenario, "native")
    assert ours[1][0] == (["empty", "makes_a_tensor"] if context else [])


@on("couloir")
def test_history_keeps_its_latest_entries_and_can_be_turned_off():
    torch.npu.memory._record_memory_history(max_entries=4)
    for size in range(1, 10):
        empty(size)
    assert [entry["size"] for entry in torch.npu.memory._snapshot()["device_traces"][0]] == [8, 9, 9, 9]
    torch.npu.memory._record_memory_history(None)
    empty(1)
    assert not torch.npu.memory._snapshot()["device_traces"][0]


def test_pytorchs_viewer_and_the_couloir_program_read_a_dump(tmp_path):
    def scenario():
        torch.npu.memory._record_memory_history(stacks="python")
        fragment()
        tensors = fragment()
        torch.npu.memory._dump_snapshot(str(path))
        return len(tensors), torch.npu.memory_stats()["requested_bytes.all.peak"]

    path = tmp_path / "dump.pickle"
    _, peak = run(scenario)
    snapshot = pickle.loads(path.read_bytes())
    assert "total_allocated" in _memory_viz.segsum(snapshot)
    assert "del " in _memory_viz.trace(snapshot)
    replay = subprocess.check_output([sys.executable, "-m", "couloir", "replay", path, "--json"])
    assert json.loads(replay)["peak_live_bytes"] == peak


def test_a_snapshot_is_written_when_memory_runs_out(tmp_path, monkeypatch):
    def scenario():
        kept = empty(MIB)
        with runs_out_of_memory():
            empty(2048 * MIB)
        return kept.data_ptr()

    # torch_npu also writes a table, in the current folder.
    monkeypatch.chdir(tmp_path)
    address = run(scenario, env={"OOM_SNAPSHOT_ENABLE": "1", "OOM_SNAPSHOT_PATH": str(tmp_path)})
    (dump,) = tmp_path.glob("*.pickle")
    entries = pickle.loads(dump.read_bytes())["device_traces"][0]
    expected = [("segment_map", address), ("alloc", address), ("oom", None)]
    assert [(entry["action"], entry.get("addr")) for entry in entries] == expected


@on("couloir")
def test_the_profiler_hears_of_each_tensor():
    full(1, 0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        empty(3 * MIB)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    assert [event.nbytes() for event in events] == [3 * MIB + 512, -3 * MIB - 512]


def test_the_ascend_profiler_lists_the_same_tensors(tmp_path):
    def scenario():
        folder, profiler = tmp_path / torch.npu.get_allocator_backend(), torch_npu.profiler
        full(1, 0)
        handler = profiler.tensorboard_trace_handler(str(folder))
        with profiler.profile(
            activities=[profiler.ProfilerActivity.CPU], profile_memory=True, on_trace_ready=handler
        ):
            first = torch.empty(MIB, device="npu")
            kept.append(first + 1)
            del first
        (table,) = folder.glob("*/*/operator_memory.csv")
        columns = ("Name", "Size(KB)", "Allocation Total Allocated(MB)", "Release Total Allocated(MB)")
        return [[row[column] for column in columns] for row in csv.DictReader(table.read_text().splitlines())]

    kept = []
    ours = run(scenario)
    assert ours == run(scenario, "native")
    assert [row[0] for row in ours] == ["aten::empty", "aten::add"]


@on("couloir")
def test_couloirs_own_statistics_follow_the_current_device():
    kept = empty(1000, "npu:1")
    assert torch.npu.get_allocator_backend() == "couloir"
    assert couloir.memory_stats()["requested_bytes.all.current"] == 0
    assert couloir.memory_stats(kept.device)["requested_bytes.all.current"] == 1000


@on("couloir")
def test_every_figure_covers_the_regions_and_leaves_out_what_is_asleep():
    def figures():
        ours, snapshot = couloir.memory_stats(), torch.npu.memory_snapshot()
        reserved = {ours["reserved_bytes.all.current"], torch.npu.memory_reserved(), gauge("physical")}
        allocated = {ours["allocated_bytes.all.current"], torch.npu.memory_allocated()}
        reserved.add(sum(segment["total_size"] for segment in snapshot))
        allocated.add(sum(segment["allocated_size"] for segment in snapshot))
        return [[size // MIB for size in sizes] for sizes in (reserved, allocated)]

    with couloir.torch_npu.region("cache"):
        cache = [empty(199 * MIB), empty(99 * MIB)]
    with couloir.torch_npu.region("weights"):
        _weights = empty(50 * MIB - 512)
    assert figures() == [[350], [350]]
    couloir.torch_npu.sleep("cache", discard=True)
    assert figures() == [[50], [50]]
    with pytest.raises(
        torch.OutOfMemoryError, match=r'device 0 is .* "cache" is asleep; region "weights" holds 50'
    ):
        empty(2048 * MIB)
    del cache[0]
    assert figures() == [[50], [50]]
    couloir.torch_npu.wake("cache")
    assert figures() == [[150], [150]]


@pytest.mark.parametrize("machine", [{}, {"aliasing": 0}], ids=["stitching", "moving"])
def test_the_history_maps_the_memory_of_every_block(tmp_path, machine):
    def scenario():
        torch.npu.memory._record_memory_history()
        blocks = [empty(20 * MIB) for _ in range(8)]
        del blocks[::2]
        blocks.append(empty(70 * MIB))
        with couloir.torch_npu.region("weights"):
            blocks += [empty(30 * MIB), empty(30 * MIB)]
        couloir.torch_npu.sleep("weights")
        del blocks[-1], blocks[-2], blocks[0]
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            blocks.append(full(50 * MIB, 1))
        couloir.torch_npu.wake("weights")
        torch.npu.empty_cache()
        torch.npu.memory._dump_snapshot(str(tmp_path / "dump.pickle"))
        return torch.npu.max_memory_reserved(), torch.npu.memory_stats()["requested_bytes.all.peak"]

    reserved, requested = run(scenario, machine=machine)
    dump = pickle.loads((tmp_path / "dump.pickle").read_bytes())
    mapped, units = set(), lambda addr, size: set(range(addr // 512, -(-(addr + size) // 512)))
    for entry in dump["device_traces"][0]:
        touched = units(entry["addr"], entry["size"])
        if entry["action"] in ("segment_map", "segment_unmap", "alloc"):
            assert mapped.isdisjoint(touched) if entry["action"] == "segment_map" else touched <= mapped
            mapped ^= touched if entry["action"] != "alloc" else set()
    assert mapped == set().union(*(units(each["address"], each["total_size"]) for each in dump["segments"]))

    command = [sys.executable, "-m", "couloir", "replay", "--json", tmp_path / "dump.pickle"]
    replayed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (replayed["snapshot"]["peak_reserved_bytes"], replayed["peak_live_bytes"]) == (reserved, requested)
