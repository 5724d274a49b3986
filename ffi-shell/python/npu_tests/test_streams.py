"""Tensors that several streams use, with or without `record_stream`, and streams that are held up."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import threading
import time

import pytest
import torch
import torch_npu
from npu import GRAPHS_RACE, MIB, RELEASE, acl, alike, empty, full, gauge, holds, on, run, since_2_13, stall

import couloir
from couloir.torch_npu import install, region, sleep, wake


def made_on(stream, size=16 * MIB):
    with torch.npu.stream(stream):
        tensor = full(size, 1)
    stream.synchronize()
    return tensor


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def overwrite_on_a_third_stream():
    with torch.npu.stream(torch.npu.Stream()):
        full(16 * MIB, 9)
        torch.npu.current_stream().synchronize()


@alike
def test_a_third_stream_leaves_alone_what_the_freeing_stream_reads():
    copy = made_on(torch.npu.Stream()).clone()
    overwrite_on_a_third_stream()
    assert holds(copy, 1)


@pytest.mark.parametrize("aliasing", [1, 0])
def test_pages_that_the_freeing_stream_reads_are_not_taken_from_under_it(aliasing):
    def scenario():
        install(mode="tight")
        side = torch.npu.Stream()
        tensor, _neighbour = made_on(side), made_on(side, 4 * MIB)
        copy = tensor.clone()
        del tensor
        # Too long for the hole, so its pages get a second address, or move.
        with torch.npu.stream(torch.npu.Stream()):
            full(32 * MIB, 9)
            torch.npu.current_stream().synchronize()
        assert holds(copy, 1)

    run(scenario, "native", machine={"aliasing": aliasing})


@alike
def test_a_thread_that_has_never_allocated_frees_what_its_stream_reads():
    def read_and_free():
        with torch.npu.stream(reader):
            copy.copy_(tensors.pop())

    reader, copy, tensors = torch.npu.Stream(), empty(16 * MIB), [made_on(torch.npu.Stream())]
    in_a_thread(read_and_free)
    overwrite_on_a_third_stream()
    reader.synchronize()
    assert holds(copy, 1)


@alike
def test_a_thread_with_no_device_frees_and_is_given_none():
    def free():
        tensors.clear()
        has_device.append(acl.aclrtGetDevice(ctypes.byref(ctypes.c_int32())) == 0)

    torch.npu.set_device(1)
    tensors, has_device = [made_on(torch.npu.Stream())], []
    copy = tensors[0].clone()
    in_a_thread(free)
    overwrite_on_a_third_stream()
    assert holds(copy, 1)
    assert has_device == [False]


@alike
def test_a_free_does_not_start_the_current_device():
    tensor = empty(MIB, "npu:1")
    streams = gauge("aclrtCreateStreamWithConfig")
    del tensor
    return gauge("aclrtCreateStreamWithConfig") - streams, torch.npu.current_device()


@alike
def test_a_tensor_is_freed_while_another_device_is_current():
    torch.npu.set_device(1)
    tensor, reader = made_on(torch.npu.Stream()), torch.npu.Stream()
    with torch.npu.stream(reader):
        copy = tensor.clone()
        with torch.npu.device(0):
            del tensor
            assert torch.npu.current_device() == 0
    overwrite_on_a_third_stream()
    reader.synchronize()
    assert holds(copy, 1)


def test_a_forked_child_frees_in_silence(capfd):
    def scenario():
        tensors = [made_on(torch.npu.Stream()), empty(MIB, "npu:1")]
        if (child := os.fork()) == 0:
            # The simulator counts any call from here as a violation.
            tensors.clear()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0

    run(scenario)
    assert "couloir" not in capfd.readouterr().err


@on("couloir")
def test_a_forked_child_never_waits_for_a_thread_of_its_parent():
    # With a history, each allocation takes all of the shim's locks.
    torch.npu.memory._record_memory_history(context=None)
    side, is_done = torch.npu.Stream(), threading.Event()
    with region("weights"):
        tensors = [empty(MIB)]
    tensors.append(made_on(side))

    def allocate():
        while not is_done.is_set():
            empty(MIB).record_stream(side)

    def hold_locks():
        while not is_done.is_set():
            couloir._npu_shim.follow_sleep()

    def child():
        signal.alarm(20)
        tensors.clear()
        for force in (False, True):
            with pytest.raises(couloir.Error, match="forked child"):
                sleep("weights", force=force)
        for call in (torch_npu._C._npu_isHistoryEnabled, torch.npu.memory._snapshot):
            with pytest.raises(RuntimeError, match="forked child"):
                call()

    threads = [threading.Thread(target=work, daemon=True) for work in (allocate, hold_locks)]
    for thread in threads:
        thread.start()
    for _ in range(40):
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
    is_done.set()
    for thread in threads:
        thread.join()


def test_a_sleeping_tensor_is_freed_from_another_stream(capfd):
    def scenario():
        side = torch.npu.Stream()
        with region("weights"):
            tensors = [made_on(side), made_on(side)]
        sleep("weights")
        tensors.pop()
        wake("weights")
        assert holds(tensors.pop(), 1)
        torch.npu.empty_cache()
        assert gauge("physical") == 0

    run(scenario)
    assert "couloir" not in capfd.readouterr().err


@alike
def test_a_mem_pools_tensor_stays_with_its_stream():
    pool, copy = torch.npu.MemPool(), empty(16 * MIB)
    with torch.npu.use_mem_pool(pool):
        copy.copy_(made_on(torch.npu.Stream()))
        overwrite_on_a_third_stream()
    assert holds(copy, 1)


@alike
def test_an_eager_free_during_a_capture_spoils_no_graph():
    side, reader, graph = torch.npu.Stream(), torch.npu.Stream(), torch.npu.NPUGraph()
    tensor, unused, copy = made_on(side), made_on(side, MIB), empty(16 * MIB)
    with torch.npu.graph(graph, capture_error_mode="relaxed"):
        del unused
        output = full(MIB, 2)
        with torch.npu.stream(reader):
            copy.copy_(tensor)
            del tensor
    overwrite_on_a_third_stream()
    graph.replay(), torch.npu.synchronize()
    assert holds(copy, 1)
    assert holds(output, 2)


def gather_layers(side, output, count):
    """As FSDP does: `side` fills each layer, the current stream reads and frees it, and `side` then waits."""
    main = torch.npu.current_stream()
    for layer in range(count):
        side.wait_stream(main)
        with torch.npu.stream(side):
            weights = full(len(output), layer % 256)
        main.wait_stream(side)
        output.copy_(weights)
        del weights


@pytest.mark.parametrize("is_captured", [False, True])
def test_layers_that_a_side_stream_gathers_hold_no_more_than_on_torch_npus_allocator(is_captured):
    def scenario():
        side, output, graph = torch.npu.Stream(), empty(32 * MIB - 512), torch.npu.NPUGraph()
        if is_captured:
            with torch.npu.graph(graph):
                if RELEASE < (2, 10):
                    # There `side` joins the capture only when its wait leaves the launch queue, which this empties.
                    side.wait_stream(torch.npu.current_stream()), side.npu_stream
                gather_layers(side, output, 40)
            graph.replay()
        else:
            gather_layers(side, output, 40)
        assert holds(output, 39)
        return gauge("peak_physical")

    assert run(scenario, "couloir") <= run(scenario, "native")


@on("couloir")
def test_an_output_that_is_freed_between_captures_is_reused_by_the_next():
    pool, graphs = torch.npu.graph_pool_handle(), [torch.npu.NPUGraph() for _ in range(8)]
    for graph in graphs:
        with torch.npu.graph(graph, pool=pool):
            output = full(32 * MIB - 512, 1)
        graph.replay()
        del output
    assert gauge("peak_physical") <= 34 * MIB


@alike
def test_a_stream_may_wait_for_the_owner_before_the_allocation():
    main, comm, side = torch.npu.current_stream(), torch.npu.Stream(), torch.npu.Stream()
    copy, tensor = empty(300 * MIB), made_on(main, 300 * MIB)
    with torch.npu.stream(comm):
        copy.copy_(tensor)
    tensor.record_stream(comm)
    del tensor
    side.wait_stream(main)
    later = empty(16 * MIB)
    with torch.npu.stream(side):
        later.fill_(9)
    torch.npu.synchronize()
    assert holds(copy[:MIB], 1)


@pytest.mark.parametrize("capacity", ["1G", "50M"])
def test_a_stream_that_torch_npu_has_never_heard_of_is_not_overtaken(capacity):
    def scenario():
        copy, tensor, raw = empty(16 * MIB), made_on(torch.npu.current_stream()), ctypes.c_void_p()
        assert acl.aclrtCreateStream(ctypes.byref(raw)) == 0
        places = (ctypes.c_void_p(each.data_ptr()) for each in (copy, tensor))
        assert acl.couloirSimCopy(raw, *places, ctypes.c_size_t(16 * MIB)) == 0
        del tensor
        overwrite_on_a_third_stream()
        torch.npu.synchronize()
        assert holds(copy, 1)

    run(scenario, machine={"capacity": capacity, "patience": 0})


@alike(machine={"patience": 0})
def test_a_kernel_may_be_launched_after_its_workspace_is_freed():
    main, theirs = torch.npu.current_stream(), []
    workspace = ctypes.c_void_p(empty(16 * MIB).data_ptr())
    in_a_thread(lambda: (torch.npu.synchronize(), theirs.append(made_on(torch.npu.Stream()))))
    acl.couloirSimFill(ctypes.c_void_p(main.npu_stream), workspace, ctypes.c_size_t(16 * MIB), ctypes.c_uint64(0))
    torch.npu.synchronize()
    assert holds(theirs[0], 1)


@contextlib.contextmanager
def until_somebody_waits(stream):
    """Stalls `stream` within the context, or until the host waits for it. The list then gets an entry."""

    def watch():
        while not (is_over.is_set() or gauge("blocked_threads")):
            time.sleep(0.01)
        waits.extend([] if is_over.is_set() else [True])
        acl.couloirSimStall(handle, 0)

    handle, is_over, waits = ctypes.c_void_p(stream.npu_stream), threading.Event(), []
    watcher = threading.Thread(target=watch)
    stall(stream), watcher.start()
    try:
        yield waits
    finally:
        is_over.set(), watcher.join()


@alike
def test_a_stream_that_is_waiting_for_a_peer_holds_up_no_other():
    main, side, inbox = torch.npu.current_stream(), torch.npu.Stream(), empty(MIB)
    made_on(side, 300 * MIB)
    with until_somebody_waits(side) as waits:
        with torch.npu.stream(side):
            inbox.fill_(5)
        made_on(main, 300 * MIB)
        for _ in range(8):
            tensor = empty(64 * MIB)
            side.wait_stream(main)
            with torch.npu.stream(side):
                tensor[:64].fill_(1)
            tensor.record_stream(side)
        main.synchronize()
    assert waits == []


@pytest.mark.parametrize("tag", [None, "cache"])
def test_a_full_card_waits_for_a_late_peer(tag):
    def scenario():
        comm, tensor = torch.npu.Stream(), made_on(torch.npu.current_stream(), 600 * MIB)
        stall(comm)
        with torch.npu.stream(comm):
            tensor[:64].fill_(2)
        tensor.record_stream(comm)
        del tensor
        threading.Timer(1, acl.couloirSimStall, [ctypes.c_void_p(comm.npu_stream), 0]).start()
        with region(tag):
            assert holds(full(700 * MIB, 3)[:MIB], 3)

    # Every wait that has a deadline misses it.
    run(scenario, machine={"max_timeout_ms": 10})


@since_2_13
@alike(machine={"capacity": "64M"})
def test_an_external_stream_may_be_destroyed_once_its_work_is_done():
    _kept, raw = empty(MIB), ctypes.c_void_p()
    assert acl.aclrtCreateStream(ctypes.byref(raw)) == 0
    with torch.npu.stream(torch.npu.ExternalStream(raw.value)):
        empty(40 * MIB)
    torch.npu.synchronize()
    assert acl.aclrtDestroyStream(raw) == 0
    for _ in range(3):
        assert holds(full(40 * MIB, 1), 1)
        torch.npu.empty_cache()


@pytest.mark.skipif(GRAPHS_RACE, reason="any two replays race in this torch_npu")
@alike
def test_graphs_of_one_pool_that_were_captured_on_two_streams_replay_at_once():
    pool, streams, graphs = torch.npu.graph_pool_handle(), [torch.npu.Stream(), torch.npu.Stream()], []
    outputs = [empty(16 * MIB) for _ in streams]
    for value, stream in enumerate(streams):
        graphs.append(torch.npu.NPUGraph())
        with torch.npu.graph(graphs[-1], pool=pool, stream=stream):
            outputs[value].copy_(full(16 * MIB, value))
    for graph, stream in zip(graphs, streams, strict=True):
        with torch.npu.stream(stream):
            graph.replay()
    torch.npu.synchronize()
    assert [holds(output, value) for value, output in enumerate(outputs)] == [True, True]


@on("couloir")
def test_after_the_programs_own_synchronize_any_stream_gets_what_was_freed():
    for _ in range(4):
        made_on(torch.npu.Stream(), 32 * MIB - 512)
        torch.npu.synchronize()
    assert (gauge("peak_physical"), couloir.memory_stats()["couloir.host_waits"]) == (32 * MIB, 0)


@alike
def test_a_lowered_fraction_waits_for_no_stream():
    side, inbox = torch.npu.Stream(), empty(1024)
    empty(600 * MIB)
    with until_somebody_waits(side) as waits:
        with torch.npu.stream(side):
            inbox.fill_(1)
        torch.npu.set_per_process_memory_fraction(0.5)
        empty(1024)
    assert waits == []


@alike(machine={"capacity": "32M"})
def test_a_full_card_serves_a_thread_while_another_keeps_waiting_for_the_device():
    def keep_waiting():
        torch.npu.set_device(0)
        while not is_over.is_set():
            torch.npu.synchronize()

    streams, is_over = [torch.npu.Stream(), torch.npu.Stream()], threading.Event()
    threading.Thread(target=keep_waiting, daemon=True).start()
    for stream in streams * 1500:
        with torch.npu.stream(stream):
            empty(18 * MIB)
    is_over.set()
