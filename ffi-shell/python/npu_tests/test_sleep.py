"""Regions, `mem_pool()`, sleep and wake."""

import threading

import pytest
import torch
from npu import MIB, acl, empty, full, gauge, holds, on, run, take_memory

import couloir
from couloir.torch_npu import is_asleep, keep_backup, mem_pool, region, sleep, wake


@pytest.mark.parametrize("machine", [{}, {"aliasing": 0}])
def test_tags_sleep_apart_and_wake_at_the_same_addresses(machine):
    def scenario():
        outside = full(3 * MIB, 1)
        with region("weights"):
            weights = [full(size, 2) for size in (100, MIB + 1, 20 * MIB)]
        with region("cache", aligned=True):
            index, cache = full(100, 4), full(30 * MIB, 3)
        assert index.data_ptr() % (2 * MIB) == cache.data_ptr() % (2 * MIB) == 0
        del index

        acl.couloirSimResetCounts()
        for _ in range(2):
            sleep("cache", discard=True)
        assert (gauge("copied_to_host"), is_asleep("cache"), is_asleep("weights")) == (0, True, False)
        sleep(tag="weights")
        assert gauge("physical") == torch.npu.memory_reserved() == 4 * MIB
        assert 0 <= gauge("copied_to_host") - sum(map(len, weights)) < 1024
        assert holds(outside + 1, 2)
        with region("weights"), pytest.raises(RuntimeError, match="asleep"):
            empty(1)

        for _ in range(2):
            wake("weights")
        assert all(holds(tensor, 2) for tensor in weights)
        wake()
        assert holds(cache.fill_(4), 4)

    run(scenario, machine=machine)


@on("couloir")
def test_regions_nest_and_belong_to_their_thread():
    def size_of(tag):
        return couloir.memory_stats(region(tag))["requested_bytes.all.current"]

    kept = []
    with region("outer"):
        with region("inner"), region(None):
            kept.append(empty(1))
        with region("inner"), region("outer"):
            kept.append(empty(10))
        with pytest.raises(ZeroDivisionError), region("inner"):
            kept.append(empty(100)), 1 / 0
        kept.append(empty(1000))
        thread = threading.Thread(target=lambda: kept.append(empty(10000)))
        thread.start()
        thread.join()
    assert [size_of(tag) for tag in (None, "outer", "inner")] == [10001, 1010, 100]
    assert torch.npu.memory_stats()["requested_bytes.all.current"] == 11111


@on("couloir")
def test_the_peak_is_that_of_the_device_and_not_the_sum_of_its_regions():
    with region("first"):
        empty(100 * MIB - 32)
    torch.npu.empty_cache()
    empty(100 * MIB - 32)
    assert torch.npu.max_memory_allocated() == 100 * MIB
    assert torch.npu.max_memory_reserved() == gauge("peak_physical") == 100 * MIB


@on("couloir")
def test_graphs_stay_valid_and_can_sleep_themselves():
    with region("weights"):
        weight = torch.full((4 * MIB,), 2.0, device="npu")
    graph = torch.npu.NPUGraph()
    with region("graphs"), torch.npu.graph(graph):
        holes, between = zip(*[(weight + 1, weight + 2) for _ in range(3)], strict=True)
        del holes
        output = torch.ones(12 * MIB, device="npu")[: 4 * MIB] + between[2]
    assert couloir.memory_stats(region("graphs"))["couloir.stitched_bytes"] > 0
    for discard in (False, True):
        sleep("weights"), sleep("graphs", discard=discard)
        torch.npu.empty_cache()
        assert gauge("physical") <= 2 * MIB
        full(900 * MIB, 9)
        wake()
        graph.replay()
        assert holds(output, 5)


@on("couloir")
def test_nothing_sleeps_or_wakes_during_a_capture_and_a_region_can_begin_in_one():
    with region("asleep"):
        kept = full(MIB, 1)
    sleep("asleep")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        with region("new"):
            output = full(5 * MIB, 2)
        for call in (lambda: sleep("new"), wake):
            with pytest.raises(couloir.Error, match="captur"):
                call()
    wake(), sleep("new"), wake()
    graph.replay()
    assert holds(output, 2)
    assert holds(kept, 1)


@on("couloir")
def test_waking_on_a_full_device_fails_and_can_be_repeated():
    with region("weights"):
        weights = [full(100 * MIB, 5, f"npu:{device}") for device in (0, 1)]
    sleep()
    assert gauge("physical", 0) == gauge("physical", 1) == 0
    take_memory(1000 * MIB, 1)
    with pytest.raises(MemoryError, match="the device is full"):
        wake("weights")
    assert is_asleep("weights")
    take_memory(0, 1)
    wake()
    assert all(holds(tensor, 5) for tensor in weights)


@on("couloir")
def test_a_kept_backup_is_pinned_before_the_first_sleep():
    with region("weights"):
        weights = full(20 * MIB, 5)
    acl.couloirSimResetCounts()
    keep_backup("weights")
    assert gauge("pinned") == 20 * MIB
    for _ in range(3):
        sleep("weights"), wake("weights")
    assert (gauge("aclrtMallocHost"), gauge("aclrtMemcpy")) == (1, 0)
    keep_backup("weights", keep=False)
    assert gauge("pinned") == 0
    assert holds(weights, 5)


@on("couloir")
def test_a_thousand_cycles_end_at_the_same_bytes():
    def state():
        return [gauge(name) for name in ("physical", "pinned", "mappings", "reserved_addresses", "events", "leaks")]

    with region("weights"):
        weights = [full(size, 6) for size in (100, 5000, MIB + 1)]
    sleep(), wake()
    first = state()
    for _ in range(1000):
        sleep(), wake()
    assert state() == first
    assert all(holds(tensor, 6) for tensor in weights)


@pytest.mark.parametrize("allocator", ["native", "couloir"])
def test_mem_pools_sleep_apart(allocator):
    def scenario():
        weights, cache = pools[:] = mem_pool(), mem_pool(limit="32MiB")
        with torch.npu.use_mem_pool(weights):
            kept = full(20 * MIB - 32, 3)
        with torch.npu.use_mem_pool(cache):
            lost = full(30 * MIB - 32, 3)
        assert gauge("physical") == 50 * MIB
        assert couloir.get_limit(cache) == 32 * MIB

        sleep(cache, discard=True)
        assert gauge("physical") == couloir.memory_stats(weights)["reserved_bytes.all.current"] == 20 * MIB
        sleep(pool=weights)
        assert gauge("physical") == 0
        wake()
        assert holds(kept, 3)
        assert holds(lost.fill_(4), 4)

    pools = []
    run(scenario, allocator)


@on("couloir")
def test_mistakes_are_named():
    region("weights")
    with pytest.raises(ValueError, match=r"'weight'.*\['weights'\]"):
        sleep("weight")
    for call in (lambda: region(1), lambda: sleep(1), lambda: sleep("weights", tag="weights")):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(ValueError, match="null"):
        region("a\0b")


@on("couloir")
def test_only_true_discards_everything():
    with region("weights"):
        lost, kept = full(MIB, 1), full(MIB, 2)
    for mistake in (lost.data_ptr(), lost, [lost], "weights", ["weights"]):
        with pytest.raises(TypeError, match="discard"):
            sleep("weights", discard=mistake)
    acl.couloirSimResetCounts()
    sleep("weights", discard=(tensor.data_ptr() for tensor in [lost]))
    assert gauge("copied_to_host") == MIB
    wake()
    assert holds(kept, 2)


@on("couloir")
def test_what_is_outside_the_regions_can_sleep_alone():
    outside = full(MIB, 1)
    with region("weights"):
        inside = full(MIB, 2)
    sleep(region(None))
    assert (is_asleep(region(None)), is_asleep("weights")) == (True, False)
    wake(region(None))
    assert holds(outside, 1)
    assert holds(inside, 2)


@pytest.mark.parametrize("tag", [None, "weights"])
@pytest.mark.parametrize("lower", [couloir.set_limit, lambda limit: couloir.torch_npu.install(limit=limit)])
def test_a_lower_limit_takes_the_idle_pages_of_every_region(lower, tag):
    def scenario():
        with region(tag):
            empty(500 * MIB)
        lower(100 * MIB)
        assert gauge("physical") <= 100 * MIB
        with region(tag), pytest.raises(torch.OutOfMemoryError):
            empty(400 * MIB)

    run(scenario)


@pytest.mark.parametrize("layer", [[8, 4, 12, 6], [3] * 12, [48, 32, 224, 112]])
def test_weights_in_a_region_take_at_most_three_percent_more(layer):
    def scenario():
        with region("weights"):
            weights = [empty(size * MIB) for size in layer * 28]
        assert gauge("physical") <= 1.03 * sum(map(len, weights))

    run(scenario, machine={"capacity": "16G"})


def test_very_large_tensors_start_on_a_page_outside_a_region_too():
    def scenario():
        tensors = [empty(size * MIB) for size in (11, 256, 256, 13, 300)]
        assert [tensor.data_ptr() % (2 * MIB) for tensor in tensors if len(tensor) >= 256 * MIB] == [0] * 3

    run(scenario, machine={"capacity": "16G"})
