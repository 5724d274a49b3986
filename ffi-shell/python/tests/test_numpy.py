import asyncio
import contextvars
import gc
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy._core.multiarray import get_handler_name

import couloir
import couloir.numpy

MIB = 1 << 20


def live_bytes():
    gc.collect()
    return couloir.memory_stats()["requested_bytes.all.current"]


def handler_of_a_new_thread():
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(lambda: get_handler_name(np.ones(3))).result()


def test_a_with_block_takes_new_arrays_and_leaves_the_others():
    before = np.arange(1000)
    with couloir.numpy.install():
        inside = np.arange(1000)
        before.resize(2000, refcheck=False)
    after = np.arange(1000)
    assert [get_handler_name(a) for a in (before, inside, after)] == [
        "default_allocator",
        "couloir",
        "default_allocator",
    ]

    held = live_bytes()
    assert inside.sum() == before.sum()
    del inside
    assert live_bytes() == held - 8000


def test_installs_nest_and_can_be_undone_twice():
    outer = couloir.numpy.install()
    with couloir.numpy.install() as inner:
        pass
    inner.uninstall()
    assert get_handler_name() == handler_of_a_new_thread() == "couloir"
    outer.uninstall()
    assert get_handler_name() == handler_of_a_new_thread() == "default_allocator"
    assert threading.getprofile() is None


def test_new_threads_get_the_handler_and_keep_their_profiler():
    def profiler(*_):
        pass

    threading.setprofile(profiler)
    try:
        with couloir.numpy.install(), ThreadPoolExecutor(1) as executor:
            assert executor.submit(lambda: (get_handler_name(), sys.getprofile())).result() == ("couloir", profiler)
        assert threading.getprofile() is profiler
    finally:
        threading.setprofile(None)


@pytest.mark.parametrize("size", [0, 1, 4097, MIB + 1, 9 * MIB])
def test_zeros_are_zero_in_memory_that_was_used(size):
    with couloir.numpy.install():
        np.full(size + 64, 0xFF, np.uint8)
        zeros = np.zeros(size, np.uint8)
    assert not zeros.any()
    assert zeros.ctypes.data % 64 == 0


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 200) | st.integers(0, 600_000)), max_size=12))
def test_resizing_keeps_the_contents_of_an_array_and_its_neighbours(resizes):
    with couloir.numpy.install():
        arrays = [np.arange(10) + index for index in range(3)]
    for index, size in resizes:
        kept = min(size, len(arrays[index]))
        arrays[index].resize(size, refcheck=False)
        assert not arrays[index][kept:].any()
        arrays[index][kept:] = np.arange(kept, size) + index
        assert all(np.array_equal(array, np.arange(len(array)) + i) for i, array in enumerate(arrays))


def test_out_of_memory_is_a_memory_error_with_the_reason():
    with couloir.numpy.install(limit="64MiB"):
        kept = np.ones(MIB)
        with pytest.raises(MemoryError, match=r"shape \(16777216,\).*couloir: .* the limit is reached") as caught:
            np.ones(16 * MIB)
        with pytest.raises(MemoryError):
            kept.resize(16 * MIB, refcheck=False)
    assert kept.sum() == MIB
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_only_couloirs_failures_get_its_reason():
    with couloir.numpy.install(), pytest.raises(MemoryError, match="couloir: "):
        np.empty(1 << 60, np.uint8)
    with pytest.raises(MemoryError) as caught:
        np.empty(1 << 60, np.uint8)
    assert "couloir" not in str(caught.value)


def test_arrays_can_be_made_and_freed_on_different_threads():
    start = live_bytes()
    with couloir.numpy.install(), ThreadPoolExecutor(4) as executor:
        arrays = list(executor.map(lambda n: np.full(n * 997, n), range(200)))
        assert sum(executor.map(lambda _: arrays.pop().size, range(100))) == 997 * sum(range(100, 200))
    assert all((array == n).all() for n, array in enumerate(arrays))
    arrays.clear()
    assert live_bytes() == start


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_its_own_copy():
    with couloir.numpy.install():
        shared = np.ones(MIB)
        if (child := os.fork()) == 0:
            shared += np.ones(MIB)
            os._exit(int(shared.sum() != 2 * MIB))
    assert os.waitpid(child, 0)[1] == 0
    assert shared.sum() == MIB


def test_arrays_can_outlive_the_package_at_exit(python):
    result = python("""
        import builtins, couloir, numpy, sys
        couloir.numpy.install()
        builtins.kept = sys.kept = [numpy.ones(n) for n in (0, 5, 1 << 20)]
        sys.kept.append(sys.kept)
    """)
    assert result.stderr == ""


def test_an_install_in_one_task_covers_other_tasks_and_running_threads():
    async def name():
        return get_handler_name(np.ones(3))

    async def install():
        return couloir.numpy.install()

    async def serve(executor):
        with await asyncio.create_task(install()):
            inside = await asyncio.create_task(name()), executor.submit(get_handler_name).result()
        return inside, await asyncio.create_task(name())

    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        assert asyncio.run(serve(executor)) == (("couloir", "couloir"), "default_allocator")


def test_tiny_arrays_take_nothing_of_the_pool_unless_it_is_recording(tmp_path):
    start = live_bytes()
    with couloir.numpy.install():
        tiny = [np.full(3, n) for n in range(10_000)]
        assert live_bytes() == start
        with couloir.record(tmp_path / "trace.csv"):
            tiny.append(np.full(3, 10_000))
            assert live_bytes() == start + 24
    assert all((array == n).all() for n, array in enumerate(tiny))


def test_a_resize_moves_pages_instead_of_holding_two_copies(python):
    python("""
        import couloir.numpy, numpy as np, resource
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        couloir.numpy.install()
        array, neighbour = np.ones(200 << 20, np.uint8), np.ones(4 << 20, np.uint8)
        before, address = peak(), array.ctypes.data
        array.resize(210 << 20, refcheck=False)
        assert array.ctypes.data != address and array[: 200 << 20].all() and not array[200 << 20 :].any()
        assert peak() - before < 40, peak() - before
    """)


@pytest.mark.parametrize(
    ("switch", "setting", "is_huge"),
    [("1", None, True), ("0", None, False), ("1", "never", False), ("0", "always", True)],
)
def test_numpys_huge_page_switch_decides_unless_the_pool_has(python, switch, setting, is_huge):
    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("there are no huge pages here")
    python(f"""
        import os
        os.environ["NUMPY_MADVISE_HUGEPAGE"] = {switch!r}
        import couloir.numpy, numpy as np, re
        couloir.numpy.install(huge_pages={setting!r})
        for array in [np.ones(16 << 20, np.uint8) for _ in range(8)]:
            mappings = re.findall(r"^\\w+-(\\w+) .*?^VmFlags:(.*?)$", open("/proc/self/smaps").read(), re.M | re.S)
            for page in range(array.ctypes.data, array.ctypes.data + array.size, 2 << 20):
                flags = next(flags for end, flags in mappings if int(end, 16) > page)
                assert ("hg" in flags.split()) == {is_huge}
    """)


def test_idle_memory_decays_while_the_program_is_quiet_and_in_a_forked_child(python):
    python("""
        import couloir.numpy, numpy as np, os, signal, time
        resident = lambda: couloir.memory_stats()["couloir.resident_bytes"]
        couloir.numpy.install(decay=0.05)
        child = os.fork()
        signal.alarm(60)
        array = np.ones(64 << 20, np.uint8)
        assert resident() >= array.size
        del array
        while resident():
            time.sleep(0.01)
        assert not child or os.waitpid(child, 0)[1] == 0
    """)


def test_a_child_forked_by_a_thread_ends_with_that_thread(python):
    python("""
        import couloir.numpy, os, select, threading
        couloir.numpy.install(decay=3600)
        ended, running = os.pipe()
        children = []
        thread = threading.Thread(target=lambda: children.append(os.fork()))
        thread.start()
        thread.join()
        os.close(running)
        if not select.select([ended], [], [], 30)[0]:
            os.kill(children[0], 9)
        assert os.waitpid(children[0], 0)[1] == 0
    """)


@pytest.mark.parametrize(("decay", "step"), [("float('inf')", "couloir.empty_cache()"), ("0.2", "time.sleep(0.3)")])
def test_the_memory_of_tiny_arrays_goes_back_with_the_pools(python, decay, step):
    python(f"""
        import couloir.numpy, numpy as np, resource, time
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20
        couloir.numpy.install(decay={decay})
        for _ in range(4):
            arrays = [np.ones(120) for _ in range(60_000)]
            peak = resident()
            del arrays
        for _ in range(100):
            {step}
            if resident() < peak - 50:
                break
        assert resident() < peak - 50, (peak, resident())
    """)


def test_undoing_an_install_elsewhere_does_not_pass_on_the_handler_that_it_replaced():
    def install_over_a_chosen_handler():
        couloir.numpy._set_handler()(couloir.numpy._default().numpys)
        return couloir.numpy.install()

    def undo(installation):
        installation.uninstall()
        return get_handler_name()

    with couloir.numpy.install():
        installation = contextvars.Context().run(install_over_a_chosen_handler)
        assert contextvars.Context().run(undo, installation) == "couloir"


def test_a_locked_pool_has_even_the_tiny_arrays(python):
    python("""
        import couloir.numpy, numpy as np
        couloir.numpy.install(limit="1MiB", locked=True)
        array, stats = np.ones(3), couloir.memory_stats()
        assert (stats["couloir.resident_bytes"], stats["requested_bytes.all.current"]) == (1 << 20, 24)
    """)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("locked=True", "need a limit"),
        ("numa_node=1023", "NUMA node"),
        ("huge_pages=1", "'auto'"),
        ("decay=-1", "seconds"),
    ],
)
def test_memory_that_cannot_be_had_is_refused_and_leaves_the_pool_unopened(python, settings, reason):
    python(f"""
        import couloir.numpy, pytest
        with pytest.raises((ValueError, couloir.Error), match={reason!r}):
            couloir.numpy.install({settings})
        couloir.numpy.install(huge_pages="never")
    """)
