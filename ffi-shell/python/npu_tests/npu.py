"""The real torch_npu on the simulator. Each scenario runs in a forked process, which is the first to use an NPU."""

import ctypes
import functools
import multiprocessing
import os
import sys
import tempfile
import traceback

import pytest
import torch
import torch.distributed
import torch_npu

import couloir
import couloir.torch_npu

MIB = 1 << 20
GIB = 1 << 30
RELEASE = tuple(map(int, torch_npu.__version__.split(".")[:2]))
acl = ctypes.CDLL("libascendcl.so")

since_2_10 = pytest.mark.skipif(RELEASE < (2, 10), reason="this torch_npu lacks it")
since_2_13 = pytest.mark.skipif(RELEASE < (2, 13), reason="this torch_npu lacks it")

# In 2.9.0 each capture and each replay fills the generator's seed, on its own stream, in no order with the others.
GRAPHS_RACE = RELEASE < (2, 10)
if GRAPHS_RACE:
    _capture_end = torch.npu.NPUGraph.capture_end
    torch.npu.NPUGraph.capture_end = lambda graph: (_capture_end(graph), torch.npu.current_stream().synchronize())[
        0
    ]


def out_of_memory_error():
    """The allocator of 2.9.0 has no type of its own for it."""
    is_plain = RELEASE < (2, 10) and torch.npu.get_allocator_backend() != "couloir"
    return RuntimeError if is_plain else torch.OutOfMemoryError


def runs_out_of_memory():
    return pytest.raises(out_of_memory_error(), match="NPU out of memory")


def gauge(name, device=0):
    value = ctypes.c_uint64()
    assert acl.couloirSimGet(name.encode(), device, ctypes.byref(value)) == 0
    return value.value


def take_memory(size, device=0):
    """Has another process hold this much of the device."""
    assert acl.couloirSimTakeMemory(device, ctypes.c_uint64(size)) == 0


def stall(stream, is_stalled=True):
    """A stalled stream finishes no work, as if it were waiting for a peer."""
    assert acl.couloirSimStall(ctypes.c_void_p(stream.npu_stream), is_stalled) == 0


def empty(size, device="npu"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def full(size, value, device="npu"):
    return empty(size, device).fill_(value)


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def init_process_group():
    torch.npu.set_device(0)
    store = torch.distributed.FileStore(tempfile.mktemp(), 1)
    torch.distributed.init_process_group("hccl", store=store, rank=0, world_size=1)


def run(scenario, allocator="couloir", *, machine=None, env=None, violations=False):
    """Returns what `scenario` does, on "native", "expandable" or "couloir", unless it breaks one of ACL's rules.

    `violations` says that it must break one instead, or with None that it may.
    """

    def child():
        try:
            os.environ.update(env or {})
            for name, value in {"capacity": "1G", **(machine or {})}.items():
                assert acl.couloirSimSet(name.encode(), str(value).encode()) == 0
            if allocator == "expandable":
                os.environ["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True"
                torch_npu._C._npu_npuCachingAllocator_set_allocator_settings("expandable_segments:True")
            if allocator == "couloir":
                couloir.torch_npu.install()
            result = scenario()
            if torch.npu.is_initialized():
                torch.npu.synchronize()
            assert violations in (None, gauge("violations") > 0), "the simulator's report is in the captured output"
            sender.send((True, result))
        except BaseException:
            sender.send((False, traceback.format_exc()))
            sys.stderr.flush()
            # This runs the simulator's exit handler, which prints the violations.
            ctypes.CDLL(None).exit(1)

    # The shim is built once, and not in each child.
    couloir._npu_shim.shim()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    sender.close()
    try:
        assert receiver.poll(280), "the scenario hangs"
        passed, result = receiver.recv()
    except EOFError:
        process.join()
        passed, result = False, f"the scenario died with status {process.exitcode}"
    finally:
        process.join(10)
        process.kill()
    if not passed:
        pytest.fail(f"on {allocator}: {result}", pytrace=False)
    return result


def _as_test(scenario, test):
    functools.update_wrapper(test, scenario, updated=())
    del test.__wrapped__
    return test


def on(allocator, **options):
    """Makes a test of a scenario for one allocator."""
    return lambda scenario: _as_test(scenario, lambda: run(scenario, allocator, **options))


def alike(scenario=None, **options):
    """Makes a test of a scenario that must pass, and give the same result, on torch_npu's allocator and on ours."""

    def test():
        assert run(scenario, "couloir", **options) == run(scenario, "native", **options)

    return _as_test(scenario, test) if scenario else lambda scenario: alike(scenario, **options)
