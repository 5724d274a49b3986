"""vllm-ascend's sleep mode, on its own `CaMemAllocator` and on ours, and SGLang's."""

import importlib.metadata
import os
import sys

import pytest
import servers
import torch
from npu import GIB, MIB, RELEASE, acl, empty, full, gauge, holds, on, run, since_2_13, take_memory

import couloir


def load_vllms_plug_ins(asked):
    os.environ["COULOIR_WITH"] = asked
    servers.prepare_vllm()
    (ours,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="couloir")
    ours.load()()


def serve(scenario, asked, **options):
    def with_worker():
        load_vllms_plug_ins(asked)
        worker = servers.Worker()
        assert type(worker.allocator).__module__.startswith("couloir") == (asked == "vllm")
        assert (torch.npu.get_allocator_backend() == "couloir") == (asked == "vllm")
        return scenario(worker)

    return run(with_worker, "native", **options)


both = pytest.mark.parametrize("asked", ["", "vllm"])


@both
@pytest.mark.parametrize("level", [1, 2])
def test_both_levels_wake_in_stages_and_keep_graphs(asked, level):
    def scenario(worker):
        assert worker.allocator.get_current_usage() == 0
        weights = worker.allocate("weights", (4000, 3 * MIB, 50 * MIB))
        (cache,) = worker.allocate("kv_cache", [200 * MIB])
        assert cache.data_ptr() % (2 * MIB) == 0
        for tensor in weights:
            tensor.fill_(3)
        graph = torch.npu.NPUGraph()
        with torch.npu.graph(graph):
            output = weights[1] + 1
        usage, awake = worker.allocator.get_current_usage(), gauge("physical")
        assert 253 * MIB < usage < 280 * MIB

        acl.couloirSimResetCounts()
        worker.sleep(level, weights)
        assert awake - gauge("physical") >= usage >= worker.allocator.get_current_usage() > 253 * MIB
        assert (gauge("copied_to_host") > 53 * MIB) if level == 1 else (gauge("copied_to_host") == 0)
        worker.wake_up(["weights"])
        assert gauge("physical") < 100 * MIB
        for tensor in weights * (level == 2):
            tensor.fill_(3)
        worker.wake_up(["kv_cache"])
        graph.replay()
        assert all(holds(tensor, 3) for tensor in weights)
        assert holds(output, 4)
        assert holds(cache.fill_(5)[-MIB:], 5)

    serve(scenario, asked)


@both
@pytest.mark.skipif(RELEASE != (2, 10), reason="this vllm-ascend lacks it")
def test_persistent_memory_stays_awake(asked):
    def scenario(worker):
        persistent = worker.allocator.use_allocation_tag
        with worker.allocator.use_memory_pool("kv_cache"):
            cache = empty(100 * MIB)
            with persistent("sleep_persistent"):
                kept = full(30 * MIB, 7)
        usage = worker.allocator.get_current_usage()
        with persistent("kv_cache"):
            outside = full(MIB, 8)
        assert worker.allocator.get_current_usage() == usage
        worker.sleep(2)
        assert gauge("physical") < len(cache)
        assert holds(kept, 7)
        assert holds(outside, 8)
        worker.wake_up()

    serve(scenario, asked)


@both
@since_2_13
def test_level_2_keeps_what_no_update_rewrites_and_the_cache_can_go_alone(asked):
    def scenario(worker):
        parameter, buffer = worker.allocate("weights", (100 * MIB, 30 * MIB))
        (state,), (cache,) = worker.allocate("runtime", [100]), worker.allocate("kv_cache", [200 * MIB])
        buffer.fill_(1), state.fill_(2)
        worker.backend.discard(("kv_cache",))
        assert gauge("physical") < len(cache)
        assert holds(buffer, 1)
        acl.couloirSimResetCounts()
        worker.sleep(2, [parameter])
        assert 30 * MIB < gauge("copied_to_host") < 35 * MIB
        worker.wake_up(["kv_cache"])
        assert holds(state, 2)
        worker.wake_up(["weights"])
        assert holds(buffer, 1)

    serve(scenario, asked)


def test_calls_can_be_repeated_and_a_wake_can_fail():
    def scenario(worker):
        (weight,) = worker.allocate("weights", [100 * MIB])
        weight.fill_(1)
        worker.wake_up(), worker.sleep(1), worker.sleep(2, [weight])
        take_memory(950 * MIB)
        with pytest.raises(MemoryError):
            worker.wake_up()
        take_memory(0)
        worker.wake_up(), worker.wake_up(["weights", "unknown"])
        assert holds(weight, 1)
        acl.couloirSimResetCounts()
        worker.sleep(1)
        assert gauge("aclrtMallocHost") == 0
        assert holds(worker.allocate("weights", [10])[0].fill_(2), 2)
        assert holds(weight, 1)

    serve(scenario, "vllm", env={"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"})


@both
def test_vllm_sizes_its_cache_to_what_is_left(asked):
    def scenario(worker):
        from vllm.utils.mem_utils import MemorySnapshot, memory_profiling

        if RELEASE < (2, 13):
            importlib.import_module("vllm_ascend.patch.platform.patch_torch_accelerator")
        at_start = MemorySnapshot()
        weights = worker.allocate("weights", [100 * MIB] * 20)
        with memory_profiling(at_start, weights_memory=torch.npu.max_memory_allocated()) as profile:
            take_memory(300 * MIB)
            [empty(200 * MIB) for _ in range(3)]
        assert profile.non_torch_increase == 300 * MIB
        assert 0 <= profile.torch_peak_increase - 600 * MIB < 8 * MIB
        left = int(at_start.total_memory * 0.98) - profile.non_kv_cache_memory
        assert 0 <= int(8 * GIB * 0.98) - 2900 * MIB - left < 50 * MIB
        cache = worker.allocate("kv_cache", [left // 8] * 8)
        return len([*weights, *cache, *(empty(200 * MIB) for _ in range(3))])

    assert serve(scenario, asked, machine={"capacity": "8G"}) == 31


@on("native")
def test_the_entry_point_does_nothing_unless_asked():
    load_vllms_plug_ins("numpy")
    assert not {"couloir._vllm", "vllm_ascend.device_allocator.camem"} & sys.modules.keys()
    assert torch.npu.get_allocator_backend() == "native"


@on("native")
def test_sglangs_adapter_pauses_weights_cache_and_graphs():
    import _couloir_with

    os.environ["COULOIR_WITH"] = "sglang"
    _couloir_with._start()
    servers.prepare_sglang()
    from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter

    saver = TorchMemorySaverAdapter.create(enable=True)
    assert saver.enabled
    with saver.configure_subprocess(), saver.region("weights", enable_cpu_backup=True):
        weight = full(20 * MIB, 1)
        with saver.disable():
            outside = full(MIB, 2)
    with saver.region("weights"):
        draft = full(30 * MIB, 3)
    caches = []
    for _ in range(50):
        with saver.region("cuda_graph"):
            caches.append(empty(1000))
    assert couloir.memory_stats(couloir.torch_npu.region("cuda_graph"))["reserved_bytes.all.current"] == 2 * MIB
    with saver.region("kv_cache"):
        caches = [empty(size) for size in (1000, 1000, 3 * MIB, 3 * MIB)]
    assert not any(cache.data_ptr() % (2 * MIB) for cache in caches)
    graph = torch.npu.NPUGraph()
    with saver.cuda_graph(cuda_graph=graph, pool=None, stream=torch.npu.Stream(), tag="cuda_graph"):
        output = weight + 4

    acl.couloirSimResetCounts()
    for tag in ("kv_cache", "weights", "cuda_graph", "never used"):
        saver.pause(tag)
    assert gauge("physical") == couloir.memory_stats("npu")["reserved_bytes.all.current"] <= 4 * MIB
    assert gauge("copied_to_host") == 20 * MIB
    assert holds(outside, 2)
    for tag in ("cuda_graph", "weights", "kv_cache"):
        saver.resume(tag)
    graph.replay()
    assert holds(output, 5)
    assert holds(draft.fill_(6), 6)
