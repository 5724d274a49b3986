"""Graph captures, MemPools and checkpoints."""

import ctypes
import gc
import subprocess

import pytest
import torch
import torch_npu
from npu import (
    MIB,
    RELEASE,
    acl,
    alike,
    empty,
    full,
    gauge,
    holds,
    init_process_group,
    on,
    run,
    runs_out_of_memory,
    since_2_13,
)

import couloir


@pytest.mark.skipif(RELEASE < (2, 10), reason="it fails on this torch_npu's own allocator too")
@alike
def test_a_graph_that_forks_to_a_side_stream_overwrites_no_tensor():
    ones, side, kept = torch.ones(MIB).pin_memory(), torch.npu.Stream(), []
    for _ in range(30):
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            main, backlog = torch.npu.current_stream(), torch.empty(256, device="npu")
            # So that the wait is still in torch_npu's queue when the side stream allocates.
            for _ in range(50):
                backlog.copy_(ones[:256], non_blocking=True)
            side.wait_stream(main)
            with torch.npu.stream(side):
                torch.empty(MIB, device="npu").copy_(ones, non_blocking=True)
            main.wait_stream(side)
        with torch.npu.stream(side):
            eager = full(4 * MIB, 5)
        torch.npu.synchronize(), graph.replay(), torch.npu.synchronize()
        assert holds(eager, 5)
        kept.append((graph, eager))


def capture(work, pool=None):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, pool=pool):
        result = work()
    return graph, result


@alike
def test_a_graphs_memory_is_its_own_until_the_last_graph_is_gone():
    first, _ = capture(lambda: full(600 * MIB, 1)[:1].clone())
    second, _ = capture(lambda: full(600 * MIB, 2)[:1].clone(), first.pool())
    graphs = [first, second]
    del first, second, _
    while graphs:
        with runs_out_of_memory():
            empty(600 * MIB)
        graphs.pop().replay()
        torch.npu.synchronize()
    empty(600 * MIB)


def test_graphs_that_share_a_pool_hold_no_more_than_on_torch_npus_allocator():
    def scenario():
        pool = torch.npu.graph_pool_handle()
        graphs = [
            capture(lambda n=n: (full(n * MIB, n + 1), empty(n * MIB))[0][: n * 4096].clone(), pool)
            for n in range(1, 33)
        ]
        for value, (graph, output) in enumerate(graphs, 2):
            graph.replay()
            assert holds(output, value)
        return gauge("peak_physical")

    ours = run(scenario)
    assert ours <= 1.1 * 66 * MIB
    assert ours <= run(scenario, "native", machine={"capacity": "2G"})


@pytest.mark.parametrize("reuse", ["1", "3"])
@pytest.mark.parametrize("is_captured", [False, True])
def test_collectives_hold_no_more_than_on_torch_npus_allocator(is_captured, reuse):
    def layers():
        for _ in range(64):
            layer = torch.empty(8 * MIB, device="npu")
            work = torch.distributed.all_gather_into_tensor(gathered, layer, async_op=True)
            if reuse == "3":
                del layer
            work.wait()

    def scenario():
        nonlocal gathered
        init_process_group()
        gathered = torch.empty(8 * MIB, device="npu")
        torch.distributed.all_reduce(gathered), torch.npu.synchronize()
        graph = capture(layers)[0] if is_captured else layers()
        graph and graph.replay()
        torch.npu.synchronize()
        return gauge("peak_physical")

    gathered, options = None, {"env": {"MULTI_STREAM_MEMORY_REUSE": reuse}, "machine": {"capacity": "8G"}}
    assert run(scenario, **options) <= min(1.1 * run(scenario, "native", **options), 140 * MIB)


@alike
def test_eager_work_on_another_stream_goes_on_during_a_capture():
    side, graph = torch.npu.Stream(), torch.npu.NPUGraph()
    with torch.npu.stream(side):
        full(20 * MIB, 1)
    with torch.npu.graph(graph, capture_error_mode="relaxed"):
        output = full(20 * MIB, 2)
        with torch.npu.stream(side):
            eager = full(30 * MIB, 3)
    graph.replay(), torch.npu.synchronize()
    assert holds(output, 2)
    assert holds(eager, 3)
    return sorted(pool_of(tensor) == graph.pool() for tensor in (output, eager))


def pool_of(tensor):
    (pool,) = (
        segment["segment_pool_id"]
        for segment in torch.npu.memory_snapshot()
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]
    )
    return pool


@alike
def test_a_mem_pool_keeps_its_memory_and_is_no_capture():
    pool = torch.npu.MemPool()
    with torch.npu.use_mem_pool(pool):
        inside, freed = full(30 * MIB, 1), full(30 * MIB, 2).data_ptr()
        assert holds(inside, 1)
    outside = empty(30 * MIB)
    torch.npu.empty_cache()
    with torch.npu.use_mem_pool(pool):
        assert empty(30 * MIB).data_ptr() == freed != outside.data_ptr()
    assert (pool_of(inside), pool_of(outside)) == (pool.id, (0, 0))


@since_2_13
@alike
def test_a_mem_pool_counts_its_users_lends_its_memory_and_gives_it_back():
    pool = torch.npu.MemPool(use_on_oom=True)
    with torch.npu.use_mem_pool(pool):
        address, users = empty(600 * MIB).data_ptr(), pool.use_count()
    assert empty(600 * MIB).data_ptr() == address
    assert {segment["segment_pool_id"] for segment in pool.snapshot()} == {pool.id}
    del pool
    gc.collect()
    return users, gauge("physical")


@since_2_13
@alike
def test_a_mem_pool_that_must_not_split_gives_each_tensor_a_segment():
    pool = torch.npu.MemPool(no_split=True)
    with torch.npu.use_mem_pool(pool):
        tensors = [empty(3 * MIB) for _ in range(3)]
    return len(tensors), [len(segment["blocks"]) for segment in pool.snapshot()]


ANOTHER_LIBRARY = """
#include <stddef.h>
int aclrtMalloc(void **, size_t, int), aclrtFree(void *);
size_t taken;
void *take(size_t size, int device, void *stream) {
    void *p = 0;
    aclrtMalloc(&p, size, 0);
    taken += size;
    return p;
}
void give(void *p, size_t size, int device, void *stream) { aclrtFree(p); }
"""


def test_another_librarys_mem_pool_works_as_it_does_without_couloir(tmp_path):
    def scenario():
        ctypes.CDLL("libascendcl.so", ctypes.RTLD_GLOBAL)
        allocator = torch.npu.memory.NPUPluggableAllocator(path, "take", "give")
        pool, side = torch.npu.MemPool(allocator.allocator()), torch.npu.Stream()
        with torch.npu.use_mem_pool(pool):
            theirs = [full(size, 1) for size in (100, 100, 30 * MIB)]
        ours = full(30 * MIB, 2)
        theirs[2].record_stream(side)
        assert holds(theirs.pop(), 1)
        assert (pool_of(theirs[0]), pool_of(ours)) == (pool.id, (0, 0))
        kept.extend([allocator, pool])
        return ctypes.c_size_t.in_dll(ctypes.CDLL(path), "taken").value, torch.npu.memory_allocated()

    path, kept = str(tmp_path / "libanother.so"), []
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=ANOTHER_LIBRARY, text=True, check=True)
    assert run(scenario) == run(scenario, "native")


def live_in(pool):
    segments = [segment for segment in torch.npu.memory_snapshot() if segment["segment_pool_id"] == pool]
    return {
        block["address"] for each in segments for block in each["blocks"] if block["state"] == "active_allocated"
    }


def peek(address):
    byte = ctypes.c_uint8()
    assert acl.couloirSimPeek(ctypes.byref(byte), ctypes.c_void_p(address), ctypes.c_size_t(1)) == 0
    return byte.value


def go_back_to_a_checkpoint():
    def first():
        # The last is larger than any one hole.
        holes, between = zip(*[(full(10 * MIB, 0), full(2 * MIB, 1)) for _ in range(3)], strict=True)
        del holes
        return [*between, full(100, 2), full(20 * MIB, 3)]

    graph, outputs = capture(first)
    pool, addresses = graph.pool(), {tensor.data_ptr() for tensor in outputs}
    expected = {tensor.data_ptr(): value for tensor, value in zip(outputs, (1, 1, 1, 2, 3), strict=True)}
    checkpoint = torch_npu._C._npu_getCheckpointState(0, pool)
    del outputs
    other, stale = capture(lambda: full(5 * MIB, 4), pool)
    assert torch_npu._C._npu_checkPoolLiveAllocations(0, pool, {stale.data_ptr()})

    torch_npu._C._npu_setCheckpointPoolState(0, checkpoint, [stale.untyped_storage()._cdata], [])
    assert live_in(pool) == addresses
    assert torch_npu._C._npu_checkPoolLiveAllocations(0, pool, addresses)
    assert not torch_npu._C._npu_checkPoolLiveAllocations(0, pool, addresses - {min(addresses)})
    last, output = capture(lambda: full(20 * MIB, 5), pool)
    graph.replay(), last.replay()
    assert holds(output, 5)
    assert {address: peek(address) for address in addresses} == expected
    for address in addresses:
        torch.npu.caching_allocator_delete(address)
    assert live_in(pool) == {output.data_ptr()}
    return other


@on("native")
def test_a_checkpoint_brings_blocks_back_on_torch_npus_allocator():
    go_back_to_a_checkpoint()


@on("couloir")
def test_a_checkpoint_brings_blocks_back_and_stitched_ones_too():
    go_back_to_a_checkpoint()
    assert couloir.memory_stats()["couloir.stitched_bytes"] > 0


@pytest.mark.skipif(RELEASE < (2, 13), reason="they need Triton there")
@alike
def test_graph_trees_record_a_second_branch_from_a_checkpoint():
    from torch_npu.npu import _graph_tree

    def graphed(function):
        def model(inputs):
            return [function(inputs.pop())]

        options = {"device_index": 0, "is_backward": False, "is_inference": True, "stack_traces": [None]}
        return _graph_tree.npugraphify_impl(model, [torch.zeros(MIB, device="npu")], (), **options)

    root, left, right = (graphed(lambda tensor, step=step: (tensor + step) + step) for step in (1, 10, 100))
    results = []
    for branch in (left, left, left, right, right, right, left):
        torch.compiler.npugraph_mark_step_begin()
        (middle,) = root([torch.zeros(MIB, device="npu")])
        results.append(float(branch([middle])[0].cpu()[-1]))
        del middle
    assert results == [22, 22, 22, 202, 202, 202, 22]
    assert _graph_tree.get_container(0).tree_manager.debug_checkpointing_counter > 0


@since_2_13
@alike
def test_idle_memory_gives_way_to_a_mem_pool_that_torch_npu_keeps():
    pool = torch.npu.MemPool(no_split=True)
    empty(700 * MIB)
    with torch.npu.use_mem_pool(pool):
        tensor = full(700 * MIB, 1)
        with runs_out_of_memory():
            empty(700 * MIB)
    assert holds(tensor[-8:], 1)
