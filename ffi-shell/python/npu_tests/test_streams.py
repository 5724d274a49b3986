"""Tensors that are freed while a stream other than their own is current."""

import ctypes
import os
import threading

import pytest
import torch
from npu import MIB, acl, alike, empty, full, gauge, holds, on, run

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
def test_a_thread_that_has_never_allocated_frees_on_its_current_stream():
    def read_and_free():
        with torch.npu.stream(reader):
            copy.copy_(tensors.pop())

    reader, copy, tensors = torch.npu.Stream(), empty(16 * MIB), [made_on(torch.npu.Stream())]
    in_a_thread(read_and_free)
    overwrite_on_a_third_stream()
    reader.synchronize()
    assert holds(copy, 1)


@alike
def test_a_thread_with_no_device_frees_on_the_default_stream_and_is_given_none():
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
def test_the_stream_that_counts_is_that_of_the_tensors_device():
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
def test_a_mem_pools_tensor_waits_for_the_freeing_stream():
    pool, copy = torch.npu.MemPool(), empty(16 * MIB)
    with torch.npu.use_mem_pool(pool):
        copy.copy_(made_on(torch.npu.Stream()))
        overwrite_on_a_third_stream()
    assert holds(copy, 1)


@alike
def test_an_eager_free_during_a_capture_counts_and_spoils_no_graph():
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


@pytest.mark.parametrize(("is_captured", "budget"), [(False, 256 * MIB), (False, 0), (True, 256 * MIB)])
def test_layers_that_a_side_stream_gathers_hold_at_most_the_pending_budget_more(is_captured, budget):
    def scenario():
        side, output, graph = torch.npu.Stream(), empty(32 * MIB - 512), torch.npu.NPUGraph()
        if is_captured:
            with torch.npu.graph(graph):
                gather_layers(side, output, 40)
            graph.replay()
        else:
            gather_layers(side, output, 40)
        assert holds(output, 39)
        return gauge("peak_physical")

    def with_budget():
        install(pending_budget=budget)
        return scenario()

    ours, theirs = (run(each, "native", machine={"capacity": "8G"}) for each in (with_budget, scenario))
    assert ours <= theirs + (0 if is_captured else budget)


@on("couloir")
def test_an_output_that_is_freed_between_captures_is_reused_by_the_next():
    pool, graphs = torch.npu.graph_pool_handle(), [torch.npu.NPUGraph() for _ in range(8)]
    for graph in graphs:
        with torch.npu.graph(graph, pool=pool):
            output = full(32 * MIB - 512, 1)
        graph.replay()
        del output
    assert gauge("peak_physical") <= 34 * MIB
