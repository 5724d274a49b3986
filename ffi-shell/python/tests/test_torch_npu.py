"""couloir.torch_npu and its shim, built with the real torch_npu's headers, on a stand-in and the simulator.

TORCH_NPU_DIR names the `torch_npu` folder of an unpacked wheel that matches the installed torch.
"""

import ctypes
import importlib
import os
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from conftest import WORKSPACE
from machine import MIB, Machine, run_in_child

import couloir
from couloir import _compile

REAL = Path(os.environ.get("TORCH_NPU_DIR", "")).absolute()
pytestmark = [
    pytest.mark.skipif("TORCH_NPU_DIR" not in os.environ, reason="TORCH_NPU_DIR is not set"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory, simulator):
    """A folder with the stand-in as its torch_npu."""
    package, source = tmp_path_factory.mktemp("site") / "torch_npu", Path(__file__).with_name("stand_in")
    (package / "lib").mkdir(parents=True)
    (package / "include").symlink_to(REAL / "include")
    for file in (source / "__init__.py", REAL / "version.py"):
        shutil.copy(file, package)
    includes = [REAL / "include", *REAL.glob("include/third_party/*/inc"), WORKSPACE / "tests/sim/include"]
    flags = [*(f"-isystem{folder}" for folder in includes), *_compile._flags(torch, []), str(simulator)]
    flags += ["-O0", "-ltorch_cpu", "-Wl,-soname,libtorch_npu.so"]
    _compile._build(source / "torch_npu.cpp", flags, package / "lib/libtorch_npu.so")
    return package.parent


def on_npu(test=None, *, install=True, violations=False):
    """Runs a test in a process of its own, and then asks the simulator whether any rule was broken."""

    def run(site, simulator):
        def child():
            sys.path.insert(0, str(site))
            machine, npu = Machine(simulator), importlib.import_module("torch_npu")
            del os.environ["COULOIR_ACL_LIB"]  # The shim must find the library that torch_npu uses.
            if install:
                couloir.torch_npu.install()
                assert machine["calls"] == 0, "torch_npu has to be the first to call ACL"
            test(machine, npu)
            for device in (0, 1):
                npu.use_stream(0, device)
                machine.synchronize()
            assert (machine["violations"] > 0) == violations

        run_in_child(child)

    return run if test else lambda test: on_npu(test, install=install, violations=violations)


def written(machine, block, word):
    machine.fill(block.stream, block.address, block.size + 32, word)
    return block


def churn(machine, npu):
    """Keeps up to 50 of a device's 64 MiB live, in ever new sizes, on three streams."""
    chance, live = random.Random(2), []
    for word in range(300):
        size = chance.choice([chance.randrange(8, 9000, 8), chance.randrange(MIB, 20 * MIB, 8)])
        while live and (len(live) > 5 or sum(block.size for block, _ in live) + size > 44 * MIB):
            block, its_word = live.pop(chance.randrange(len(live)))
            machine.check(block.stream, block.address, block.size + 32, its_word)
            block.free()
        live.append((written(machine, npu.Block(size, chance.randrange(3)), word), word))
        assert live[-1][0].address % 512 == 0


@on_npu
def test_pages_are_stitched_and_streams_share_memory_behind_the_launch_queue(machine, npu):
    churn(machine, npu)
    stats = couloir.memory_stats()
    assert stats["couloir.stitched_bytes"] >= stats["couloir.view_bytes"] > 0
    assert stats["couloir.device_waits"] > 0
    assert stats["num_ooms"] == 0


@on_npu(install=False)
def test_without_stitching_pages_move_and_a_later_install_cannot_change_that(machine, npu):
    couloir.torch_npu.install(stitch=False)
    couloir.torch_npu.install(stitch=False)
    couloir.torch_npu.install(limit="62MiB")
    with pytest.raises(couloir.Error, match="only the first call"):
        couloir.torch_npu.install(headroom=0)
    churn(machine, npu)
    stats = couloir.memory_stats()
    assert stats["couloir.moved_bytes"] > 0
    assert stats["couloir.stitched_bytes"] == stats["num_ooms"] == 0


def held_after_two_streams_take_turns(machine, npu):
    """The second stream can wait for the first one's 32 MiB, or take the rest of the device."""
    written(machine, npu.Block(32 * MIB - 512), 1).free()
    written(machine, npu.Block(32 * MIB - 512, stream=1), 2)
    return machine["physical"]


@on_npu
def test_a_headroom_is_left_by_default(machine, npu):
    assert held_after_two_streams_take_turns(machine, npu) == 32 * MIB


@on_npu(install=False)
def test_a_headroom_of_zero_leaves_none_whatever_the_environment_says(machine, npu):
    os.environ["COULOIR_HEADROOM"] = "8MiB"
    couloir.torch_npu.install(headroom=0)
    assert held_after_two_streams_take_turns(machine, npu) == 64 * MIB


@on_npu(install=False)
def test_a_headroom_in_bytes_comes_before_the_environments(machine, npu):
    os.environ["COULOIR_HEADROOM"] = "0"
    couloir.torch_npu.install(headroom="8MiB")
    assert held_after_two_streams_take_turns(machine, npu) == 32 * MIB


@on_npu(install=False)
def test_each_mem_pool_has_its_own_settings_and_bad_ones_are_refused(machine, npu):
    for settings in ({"stitch": "0"}, {"headroom": 0.1}, {"headroom": True}):
        with pytest.raises(TypeError, match=next(iter(settings))):
            couloir.torch_npu.mem_pool(**settings)
    with pytest.raises(ValueError, match="negative"):
        couloir.torch_npu.mem_pool(headroom=-1)
    for stitch in (False, True):
        pool = couloir.torch_npu.mem_pool(stitch=stitch, headroom="1MiB")
        # A couloir_properties, whose `stitches` is the byte at 49.
        facts = (ctypes.c_uint64 * 7)(56)
        pool._couloir_pool.call("properties", facts)
        assert bytes(facts)[49] == stitch


@on_npu
def test_a_capture_uses_idle_pages_with_no_trim(machine, npu):
    npu.use_stream(0)
    written(machine, npu.Block(50 * MIB), 1).free()
    held = machine["physical"]
    npu.hook("begin_allocate_to_pool", 7, 2)
    assert npu.Block(40 * MIB).address
    npu.hook("end_allocate_to_pool", 7)
    assert machine["physical"] == held


@on_npu(violations=True)
def test_the_simulator_catches_the_same_work_if_the_queue_is_not_drained(machine, npu):
    ctypes.c_bool.in_dll(npu.library, "drain_does_nothing").value = True
    churn(machine, npu)


def reuse_what_a_side_stream_reads(machine, npu, record):
    block = written(machine, npu.Block(40 * MIB), 1)
    machine.synchronize()
    machine.check(npu.use_stream(1), block.address, block.size, 1)
    if record:
        block.record_stream(1)
    block.free()
    written(machine, npu.Block(40 * MIB), 2)


@on_npu
def test_record_stream_holds_a_block_for_the_side_stream(machine, npu):
    reuse_what_a_side_stream_reads(machine, npu, record=True)


@on_npu(violations=True)
def test_the_simulator_catches_a_missing_record_stream(machine, npu):
    reuse_what_a_side_stream_reads(machine, npu, record=False)


@on_npu
def test_record_stream_on_another_device_drains_that_devices_queue(machine, npu):
    block = npu.Block(40 * MIB)
    block.record_stream(2, device=1)
    npu.hook("record_stream", ctypes.c_void_p(4096), 0, 1)  # a tensor over somebody else's memory
    block.free()
    npu.Block(40 * MIB)
    assert (ctypes.c_int * 2).in_dll(npu.library, "drains")[1] > 0
    assert npu.current_device() == 0


@on_npu
def test_a_warm_stream_neither_drains_nor_calls_the_driver(machine, npu):
    def driver_calls():
        return machine["calls"] - machine["aclrtSetCurrentContext"]  # which the stand-in calls

    npu.Block(3 * MIB).free()
    calls = driver_calls()
    for _ in range(100):
        written(machine, npu.Block(3 * MIB), 1).free()
        empty = npu.Block(0)
        assert empty.address is None
        empty.free()
    assert (driver_calls(), machine["launch_queue"]) == (calls, 100)


@on_npu
def test_out_of_memory_is_raised_and_never_a_null_tensor(machine, npu):
    with pytest.raises(torch.OutOfMemoryError, match=r"NPU out of memory\. couloir: .* the device is full"):
        npu.Block(65 * MIB)
    npu.hook("memory_fraction", ctypes.c_double(0.25))
    with pytest.raises(torch.OutOfMemoryError, match=r"limit 16\.00 MiB"):
        npu.Block(17 * MIB)
    assert npu.Block(17 * MIB, device=1).address


@on_npu
def test_a_failed_launch_reaches_the_user_and_nothing_is_unmapped(machine, npu):
    written(machine, npu.Block(40 * MIB), 1).free()
    for needs_a_fence in (lambda: npu.Block(40 * MIB, stream=1), couloir.empty_cache):
        ctypes.c_bool.in_dll(npu.library, "next_drain_fails").value = True
        with pytest.raises(RuntimeError, match="an earlier launch failed"):
            needs_a_fence()
        assert machine["physical"] >= 40 * MIB
    written(machine, npu.Block(40 * MIB, stream=1), 2)


@on_npu
def test_the_launch_thread_never_waits_for_its_own_queue(machine, npu):
    def as_launch_thread():
        ctypes.CDLL(None).prctl(15, b"acl_thread")  # PR_SET_NAME
        with pytest.raises(RuntimeError, match="launch"):
            npu.Block(40 * MIB, stream=1)
        refused.set()

    written(machine, npu.Block(40 * MIB), 1).free()
    refused, thread = threading.Event(), threading.Thread(target=as_launch_thread)
    thread.start()
    thread.join()
    assert refused.is_set()
    assert machine["launch_queue"] == 1


@on_npu
def test_torch_npus_own_statistics_and_empty_cache_work(machine, npu):
    kept, dropped = npu.Block(1000), written(machine, npu.Block(4 * MIB - 32), 1)
    base, size, figures = ctypes.c_void_p(), ctypes.c_size_t(), (ctypes.c_int64 * 3)()
    npu.hook("base_alloc", ctypes.c_void_p(dropped.address + 99), ctypes.byref(base), ctypes.byref(size))
    assert (base.value, size.value) == (dropped.address, dropped.size)
    dropped.free()
    npu.hook("get_device_stats", figures)
    assert list(figures) == [1536, 1536 + 4 * MIB, 6 * MIB]
    npu.hook("reset")
    npu.hook("reset_peak_status")
    npu.hook("get_device_stats", figures)
    assert list(figures) == [1536, 1536, 2 * MIB]
    assert machine["physical"] == couloir.memory_stats("npu:0")["reserved_bytes.all.current"] == 2 * MIB
    assert couloir.memory_stats(1)["reserved_bytes.all.current"] == 0
    kept.free()


@on_npu
def test_a_graphs_memory_is_its_own_until_the_last_graph_is_released(machine, npu):
    npu.use_stream(0)
    addresses = set()
    for _ in range(2):
        npu.hook("begin_allocate_to_pool", 7, 2)
        temporaries = [npu.Block(10 * MIB, stream) for stream in (1, 0)]
        for block in temporaries:
            addresses.add(block.address)
            block.free()
        npu.hook("end_allocate_to_pool", 7)
    assert len(addresses) == 2
    assert machine["physical"] == 22 * MIB
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            npu.Block(50 * MIB)
        npu.hook("release_pool", 7)
    assert npu.Block(50 * MIB).address


@on_npu
def test_sleep_frees_every_device_and_wake_restores_the_contents(machine, npu):
    blocks = [written(machine, npu.Block(9 * MIB, device=device), 5 + device) for device in (0, 1)]
    for _ in range(2):
        couloir.torch_npu.sleep()
    assert machine["physical", 0] == machine["physical", 1] == 0
    with pytest.raises(RuntimeError, match="suspended"):
        npu.Block(1)

    machine.acl.couloirSimTakeMemory(1, ctypes.c_uint64(60 * MIB))
    with pytest.raises(MemoryError, match="the device is full"):
        couloir.torch_npu.wake()
    machine.acl.couloirSimTakeMemory(1, ctypes.c_uint64(0))
    couloir.torch_npu.wake()
    for block in blocks:
        machine.check(block.stream, block.address, block.size, 5 + block.device)


@on_npu(install=False)
def test_mem_pools_sleep_apart(machine, npu):
    weights, cache = couloir.torch_npu.mem_pool(), couloir.torch_npu.mem_pool(limit="30MiB")
    kept, lost = npu.Block(20 * MIB, pool=weights), npu.Block(30 * MIB, pool=cache)
    machine.fill(kept.stream, kept.address, kept.size, 3)
    assert machine["physical"] == 50 * MIB
    assert npu.Block(2 * MIB, pool=cache).address is None

    couloir.torch_npu.sleep(cache, discard=True)
    assert machine["physical"] == couloir.memory_stats(weights)["reserved_bytes.all.current"] == 20 * MIB
    couloir.torch_npu.sleep(weights)
    assert machine["physical"] == 0
    couloir.torch_npu.wake()
    machine.check(kept.stream, kept.address, kept.size, 3)
    machine.fill(lost.stream, lost.address, lost.size, 4)


@on_npu(install=False)
def test_a_mem_pool_gives_a_segment_straight_back_and_never_drains_under_torch_npus_lock(machine, npu):
    pools = [couloir.torch_npu.mem_pool() for _ in range(64)]
    for pool in pools[::9]:
        segment = npu.Block(60 * MIB, pool=pool)
        assert couloir.memory_stats(pool)["reserved_bytes.all.current"] == 60 * MIB
        segment.free()
        assert machine["physical"] == 0
    assert list((ctypes.c_int * 2).in_dll(npu.library, "drains")) == [0, 0]
    with pytest.raises(couloir.Error, match="at most 64"):
        couloir.torch_npu.mem_pool()


@on_npu(install=False)
def test_what_cannot_be_safe_is_refused_with_what_to_do(machine, npu):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", "absent-c++")
        patch.setenv("COULOIR_CACHE_DIR", os.devnull)
        with pytest.raises(couloir.torch_npu.ShimError, match=r"(?s)apt install g\+\+.*has not been installed"):
            couloir.torch_npu.install()
    os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True"
    with pytest.raises(couloir.Error, match="expandable_segments"):
        couloir.torch_npu.mem_pool()
    with pytest.raises(couloir.Error, match="manages no NPU memory"):
        couloir.torch_npu.sleep()
    npu.current_device()
    with pytest.raises(couloir.Error, match="before anything uses an NPU"):
        couloir.torch_npu.install()
    assert npu.installed is None


@on_npu
def test_the_real_library_exports_all_that_the_shim_takes_from_the_stand_in(machine, npu):
    def symbols(library, which):
        listing = subprocess.check_output(["nm", "-D", which, "--format=just-symbols", library], text=True)
        return set(listing.split())

    needed = symbols(couloir.torch_npu._shim()._name, "-u") & symbols(npu.library._name, "--defined-only")
    assert len(needed) >= 4
    assert needed <= symbols(REAL / "lib/libtorch_npu.so", "--defined-only")
