"""Allocating, streams, running out of memory and recovering."""

import contextlib
import ctypes
import faulthandler
import random
import threading
import time
from pathlib import Path

import pytest
import torch
import torch_npu
from npu import (
    GIB,
    MIB,
    RELEASE,
    acl,
    alike,
    empty,
    full,
    gauge,
    holds,
    on,
    run,
    runs_out_of_memory,
    since_2_10,
    since_2_13,
    take_memory,
)

import couloir


def churn():
    """Keeps up to 44 MiB live, in ever new sizes, on three streams."""
    chance, live, streams = random.Random(2), [], [torch.npu.Stream() for _ in range(3)]
    for step in range(200):
        size = chance.choice([chance.randrange(1, 9000), chance.randrange(MIB, 20 * MIB)])
        while live and (len(live) > 5 or sum(len(tensor) for tensor, *_ in live) + size > 44 * MIB):
            tensor, stream, value = live.pop(chance.randrange(len(live)))
            if chance.random() < 0.2:
                with torch.npu.stream(stream):
                    assert holds(tensor, value)
            del tensor
        with torch.npu.stream(stream := chance.choice(streams)):
            live.append((full(size, step), stream, step))
        assert live[-1][0].data_ptr() % 512 == 0
    return torch.npu.memory_stats()["requested_bytes.all.peak"]


test_three_streams_keep_their_data = alike(churn, machine={"minimal_alignment": 0})


@pytest.mark.parametrize("stitch", [True, False])
def test_three_streams_share_a_device_that_has_no_room_to_spare(stitch):
    def scenario():
        couloir.torch_npu.install(stitch=stitch)
        churn()
        return couloir.memory_stats()

    stats = run(scenario, "native", machine={"capacity": "64M"})
    assert (stats["couloir.stitched_bytes"] > 0) == stitch
    assert stats["couloir.stitched_bytes"] + stats["couloir.moved_bytes"] > 0
    assert stats["couloir.host_waits"] > 0


def reuse_what_a_side_stream_reads(record):
    source, side = full(40 * MIB, 1), torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        copy = source.clone()
    if record:
        source.record_stream(side)
    del source
    full(40 * MIB, 2)
    torch.npu.synchronize()
    return holds(copy, 1)


@alike
def test_record_stream_holds_a_block_for_the_side_stream():
    assert reuse_what_a_side_stream_reads(record=True)


def test_the_simulator_catches_a_missing_record_stream():
    run(lambda: reuse_what_a_side_stream_reads(record=False), violations=True)


@alike
def test_tensors_cross_devices_and_threads():
    made = []
    thread = threading.Thread(target=lambda: made.append(full(5 * MIB, 3, "npu:1")))
    thread.start()
    thread.join()
    assert gauge("physical", 0) == 0
    torch.npu.synchronize(1)
    assert holds(made.pop().cpu().to("npu:0"), 3)
    torch.npu.empty_cache()
    return gauge("physical", 0), gauge("physical", 1)


@alike
def test_a_copy_between_devices_arrives():
    near = full(5 * MIB, 3, "npu:0")
    far = near.to("npu:1")
    assert holds(far, 3)
    assert holds(near.copy_(far.fill_(4)), 4)


@on("couloir")
def test_a_block_waits_for_a_stream_of_another_device():
    tensor, far = full(40 * MIB, 1), torch.npu.Stream(1)
    with torch.npu.stream(far):
        full(8, 1, "npu:1")
    acl.couloirSimStall(ctypes.c_void_p(far.npu_stream), 1)
    tensor.record_stream(far)
    address = tensor.data_ptr()
    del tensor
    assert empty(40 * MIB).data_ptr() != address
    acl.couloirSimStall(ctypes.c_void_p(far.npu_stream), 0)
    assert torch.npu.current_device() == 0


@alike
def test_a_warm_stream_calls_no_driver():
    empty(3 * MIB), full(100, 0)
    # torch_npu's launching thread makes a call of its own as it starts.
    torch.npu.synchronize()
    calls = gauge("acl_calls")
    for _ in range(100):
        empty(3 * MIB), empty(100)
        assert empty(0).data_ptr() == 0
    return gauge("acl_calls") - calls


@alike
def test_aligned_tensors_start_where_they_should():
    kept = [empty(100)]
    for kibibytes in (1, 64, 2048, 3):
        tensor = torch_npu.empty_with_format(
            [5000], dtype=torch.uint8, device="npu", base_addr_aligned_kb=kibibytes
        )
        assert tensor.data_ptr() % (kibibytes << 10) == 0
        kept.append(tensor.fill_(kibibytes % 251))
    assert [int(tensor.cpu()[-1]) for tensor in kept[1:]] == [1, 64, 2048 % 251, 3]
    del kept, tensor
    return torch.npu.memory_allocated()


@alike
def test_raw_memory_and_bare_storages_are_counted():
    address = torch.npu.caching_allocator_alloc(1000, stream=torch.npu.Stream())
    storage = torch.UntypedStorage(3000, device="npu")
    storage.resize_(5000)
    during = torch.npu.memory_stats()["requested_bytes.all.current"]
    torch.npu.caching_allocator_delete(address)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.npu.caching_allocator_delete(address)
    return during, torch.npu.memory_stats()["requested_bytes.all.current"]


@alike
def test_out_of_memory_is_raised_and_observed():
    heard = []
    torch.npu.init()
    torch_npu._C._npu_attach_out_of_memory_observer(lambda device, size, total, free: heard.append((device, total)))
    for size in (GIB + MIB, 1 << 62):
        with runs_out_of_memory():
            empty(size)
    assert holds(full(MIB, 1), 1)
    return heard[0]


@alike
def test_a_fraction_limits_one_device():
    torch.npu.set_per_process_memory_fraction(0.25, 0)
    with runs_out_of_memory():
        empty(257 * MIB)
    empty(200 * MIB), empty(257 * MIB, "npu:1")
    return RELEASE >= (2, 10) and [torch.npu.get_per_process_memory_fraction(device) for device in (0, 1)]


@since_2_13
@alike(env={"PYTORCH_NPU_ALLOC_CONF": "per_process_memory_fraction:0.25"})
def test_a_fraction_can_come_from_the_environment():
    assert acl.aclrtSetDevice(0) == 0
    with runs_out_of_memory():
        empty(257 * MIB)
    return torch.npu.get_per_process_memory_fraction()


@alike(machine={"operator_workspace": "300M"}, env={"TASK_QUEUE_ENABLE": "2"})
def test_operator_workspaces_give_way_to_tensors_and_to_empty_cache():
    full(8, 1), torch.npu.synchronize()
    assert gauge("physical") >= 300 * MIB
    empty(900 * MIB)
    assert torch.npu.memory_stats()["num_alloc_retries"] == 1
    torch.npu.empty_cache()
    full(8, 1), torch.npu.empty_cache()
    return gauge("physical")


@pytest.mark.parametrize(("queue", "is_ours"), [("1", True), ("2", False)])
def test_workspaces_count_against_the_limit_unless_the_launch_thread_takes_them(queue, is_ours):
    def scenario():
        couloir.set_limit("100MiB")
        with runs_out_of_memory() if is_ours else contextlib.nullcontext():
            assert holds(full(8, 1), 1)

    run(scenario, machine={"operator_workspace": "300M"}, env={"TASK_QUEUE_ENABLE": queue})


def held_after_two_regions_take_turns():
    """The second region can have the first one's 32 MiB, or take the rest of the device."""
    with couloir.torch_npu.region("first"):
        full(32 * MIB - 512, 1)
    torch.npu.synchronize()
    with couloir.torch_npu.region("second"):
        full(32 * MIB - 512, 2)
    return gauge("physical")


@pytest.mark.parametrize(
    ("variable", "headroom", "held"), [(None, None, 32), ("8MiB", 0, 64), ("0", "8MiB", 32), ("0", None, 64)]
)
def test_a_headroom_is_left_by_default_and_an_argument_comes_before_the_environment(variable, headroom, held):
    def scenario():
        couloir.torch_npu.install(headroom=headroom)
        return held_after_two_regions_take_turns()

    env = {"COULOIR_HEADROOM": variable} if variable else {}
    assert run(scenario, "native", machine={"capacity": "64M"}, env=env) == held * MIB


@on("couloir")
def test_what_others_hold_is_named_when_memory_runs_out():
    take_memory(900 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory\. couloir: .* the device is full"):
        empty(200 * MIB)
    assert torch.npu.memory_stats()["num_ooms"] == couloir.memory_stats()["num_ooms"] == 1


def queue_a_failing_copy(tensor):
    """Returns the source, which the caller keeps: freeing pinned memory would meet the failure."""
    source = torch.ones(8, dtype=torch.uint8).pin_memory()
    torch.npu.synchronize()
    for call in (b"aclrtMemcpyAsync", b"aclrtMemcpyAsyncWithCondition"):
        acl.couloirSimFail(call, ctypes.c_uint64(0), ctypes.c_uint64(1), 0)
    tensor[:8].copy_(source, non_blocking=True)
    return source


@on("couloir")
def test_a_failed_launch_reaches_the_user_and_nothing_is_unmapped():
    tensor = full(40 * MIB, 1)
    _source = queue_a_failing_copy(tensor)
    del tensor
    with pytest.raises(RuntimeError, match=r"(?i)memcpy"):
        couloir.empty_cache()
    assert gauge("physical") >= 40 * MIB
    with contextlib.suppress(RuntimeError):
        torch.npu.synchronize()


@alike
def test_a_failed_launch_is_not_swallowed_when_a_graph_is_dropped():
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        full(MIB, 1)
    tensor = full(MIB, 1)
    _source = queue_a_failing_copy(tensor)
    del graph
    with pytest.raises(RuntimeError, match=r"(?i)memcpy"):
        empty(MIB), torch.npu.synchronize()
    with contextlib.suppress(RuntimeError):
        torch.npu.synchronize()


@pytest.mark.parametrize("allocator", ["native", "couloir"])
def test_a_free_that_meets_a_failed_launch_stops_the_program(allocator):
    def scenario():
        tensor, other = full(MIB, 1), full(MIB, 1)
        other.record_stream(torch.npu.Stream())
        torch.npu.synchronize()
        launcher = next(name for name in Path("/proc/self/task").glob("*/comm") if "acl_thread" in name.read_text())
        _source = queue_a_failing_copy(tensor)
        # The launch thread ends once it has noted the failure.
        while launcher.exists():
            time.sleep(0.01)
        faulthandler.disable()
        del other

    with pytest.raises(pytest.fail.Exception, match="died with status -6"):
        run(scenario, allocator)


@alike
def test_tensors_are_unsafe_after_a_fault_until_they_are_written_again():
    old, far = empty(MIB), empty(MIB, "npu:1")
    torch_npu._C._mark_all_npu_data_ptr_unsafe(0)
    new = empty(MIB)
    before = [torch_npu._C._check_npu_data_ptr(tensor.untyped_storage()) for tensor in (old, far, new)]
    torch_npu._C._update_npu_data_ptr(old.untyped_storage())
    assert before == [False, True, True]
    assert torch_npu._C._check_npu_data_ptr(old.untyped_storage())


@since_2_10
@pytest.mark.parametrize("is_made_before", [False, True])
def test_blocks_follow_the_streams_that_a_restart_rebuilds(is_made_before):
    def scenario():
        side = torch.npu.Stream()
        with torch.npu.stream(side):
            tensor = full(30 * MIB, 1)
            torch.npu.synchronize()
            old = side.npu_stream
            torch.npu.stop_device(0)
            torch.npu.restart_device(0, rebuild_all_resources=True, disable_tensor_unsafe_check=True)
            assert side.npu_stream != old
            if not is_made_before:
                tensor = empty(30 * MIB)
            tensor.fill_(2)
            del tensor
        assert holds(full(50 * MIB, 3), 3)

    run(scenario)
