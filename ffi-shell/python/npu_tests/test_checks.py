"""COULOIR_CHECK under the real torch_npu, with the bugs of real Ascend kernels enacted on the simulator."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
from npu import MIB, acl, empty, full, gauge, holds, init_process_group, on, run, since_2_13, stall

import couloir
import couloir.torch_npu

ON, OPERATORS, SAMPLE = ({"COULOIR_CHECK": level} for level in ("1", "2", "sample"))
TRAIN = """\
import ctypes, torch, torch_npu
acl = ctypes.CDLL("libascendcl.so")

@torch.library.custom_op("my::scale", mutates_args=["x"])
def scale(x: torch.Tensor, offset: int) -> None:
    stream = ctypes.c_void_p(torch.npu.current_stream().npu_stream)
    acl.couloirSimFill(stream, ctypes.c_void_p(x.data_ptr() + offset), ctypes.c_size_t(8), ctypes.c_uint64(0))

x = torch.ones(1000, device="npu")
"""


def train(folder, code, **env):
    (folder / "train.py").write_text(TRAIN + textwrap.dedent(code).lstrip())
    command, env = (
        [sys.executable, "-W", "ignore", "train.py"],
        {**os.environ, **env},
    )
    result = subprocess.run(command, env=env, cwd=folder, capture_output=True, text=True, timeout=280, check=False)
    result.stdout = re.sub("Warning ?: ASCEND_HOME_PATH .*\n", "", result.stdout)
    return result


def write(address, size=8, stream=None):
    """Queues a kernel that no dispatcher sees, as Triton does."""
    handle = ctypes.c_void_p((stream or torch.npu.current_stream()).npu_stream)
    assert acl.couloirSimFill(handle, ctypes.c_void_p(address), ctypes.c_size_t(size), ctypes.c_uint64(0)) == 0


def peek(address, size=4):
    found = ctypes.create_string_buffer(size)
    return found.raw if acl.couloirSimPeek(found, ctypes.c_void_p(address), ctypes.c_size_t(size)) == 0 else None


def bug(pattern):
    return pytest.raises(couloir.MemoryBug, match=re.compile(pattern, re.DOTALL))


def test_one_variable_stops_training_at_a_kernel_that_wrote_past_its_tensor(tmp_path):
    code = """
        scale(x, 4032)
        for step in range(100):
            x = x + 1
            x[:1].cpu()
        print("went on")
    """
    result = train(tmp_path, code, **ON)
    assert (result.returncode, result.stdout) == (-signal.SIGABRT, ""), result.stderr
    assert (
        "couloir: memory bug: something wrote past the end of a block of 4000 bytes, at offset 4032"
        in result.stderr
    )
    assert re.search(r"Allocated by the operator aten::ones at:\n +\S*train.py:9 ", result.stderr)
    assert re.search(r"\n +my::scale, at ", result.stderr)


def test_level_2_stops_at_the_very_operator(tmp_path):
    result = train(tmp_path, "scale(x, 0)\nscale(x, -8)\nprint('went on')", **OPERATORS)
    assert (result.returncode, result.stdout) == (-signal.SIGABRT, ""), result.stderr
    assert "the operator my::scale wrote before the start of a block of 4000 bytes, at offset -8" in result.stderr
    assert "train.py:11 " in result.stderr


@pytest.mark.parametrize(("offset", "status"), [(4024, 0), (4025, -signal.SIGABRT)])
def test_the_exit_finds_a_write_beyond_the_32_bytes_that_a_kernel_may_touch(tmp_path, offset, status):
    result = train(tmp_path, f"scale(x, {offset})\nprint('done')", **ON)
    assert (result.returncode, result.stdout, "couloir:" in result.stderr) == (status, "done\n", status != 0)


@on("couloir", env=ON)
def test_unwritten_memory_and_the_bytes_beside_a_tensor_read_as_nan():
    for size in (1, 1000, 16 * MIB) * 8:
        torch.ones(size, device="npu")
        tensor = torch.empty(size, device="npu")
        assert tensor.cpu().isnan().all()
        assert peek(tensor.data_ptr() - 4) == peek(tensor.data_ptr() + 4 * size + 32) == b"\xff" * 4


@on("couloir", env=ON)
def test_a_trim_finds_a_write_past_a_live_tensor():
    tensor = full(3 * MIB, 1)
    write(tensor.data_ptr() + 3 * MIB + 2048)
    torch.npu.synchronize()
    caught = couloir._native.library.couloir_catch_memory_bugs
    caught(True), torch.npu.empty_cache(), caught(False)
    # The call cannot be what finds it, once the red zone is whole again.
    assert acl.aclrtMemset(*map(ctypes.c_size_t, (tensor.data_ptr() + 3 * MIB + 2048, 8, 0xFF, 8))) == 0
    with bug(f"past the end of a block of {3 * MIB} bytes, at offset {3 * MIB + 2048}"):
        couloir.check_memory()


def without_record_stream(use):
    """A side stream is late with a tensor that has been freed, while the tensor's own stream goes on."""
    side, tensor = torch.npu.Stream(), full(4096, 1)
    side.wait_stream(torch.npu.current_stream())
    stall(side)
    with torch.npu.stream(side):
        result = use(tensor)
    del tensor
    assert holds(full(4096, 2), 2)
    stall(side, False)
    torch.npu.synchronize()
    return result, side


@on("couloir", env=ON, violations=True)
def test_a_missing_record_stream_reads_poison():
    assert holds(without_record_stream(torch.clone)[0], 0xFF)


@on("couloir", env=ON, violations=True)
def test_a_missing_record_stream_that_writes_is_reported_with_its_streams():
    _, side = without_record_stream(lambda tensor: tensor.fill_(3) is None)
    own = torch.npu.current_stream().npu_stream
    hint = f"record_stream for stream {side.npu_stream:#x} missing"
    with bug(
        f"4096 bytes after its free, at offset 0.*{hint}.*on stream {own:#x}.*aten::fill_.*Allocated.*in empty"
    ):
        couloir.check_memory()


@on("couloir", env=ON)
def test_a_launch_through_a_stale_address_is_found():
    address = full(MIB, 1).data_ptr()
    torch.npu.synchronize()
    write(address + 1000)
    with bug("after its free, at offset 1000"):
        couloir.check_memory()


def right_programs():
    """Each is right on torch_npu's allocator, and a fill in the order of the tensor's own stream would spoil it."""
    own, side, seen = torch.npu.current_stream(), torch.npu.Stream(), []
    for size in (512, 4 * MIB) * 4:
        # The side stream is ordered before the allocation.
        side.wait_stream(own)
        tensor = empty(size)
        with torch.npu.stream(side):
            copy = tensor.fill_(7).clone()
        # The owner waits only after the free, and after its next allocation.
        del tensor
        later = empty(size).view(-1)[:256]
        later[:0].fill_(1), empty(0).set_(later.untyped_storage())
        own.wait_stream(side)
        later.fill_(1)
        # A launch follows the free.
        write(empty(size).data_ptr(), size)
        seen.append(copy)
    return all(holds(copy, 7) for copy in seen)


@pytest.mark.parametrize("env", [ON, OPERATORS, SAMPLE], ids=["1", "2", "sample"])
def test_right_programs_stay_right(env):
    def scenario():
        assert right_programs()
        init_process_group()
        tensor = torch.ones(1024, device="npu")
        torch.distributed.all_reduce(tensor)
        with couloir.torch_npu.region("weights"):
            weights, _ = full(3 * MIB, 5), full(MIB, 6)
        del _
        for discard in (False, True):
            couloir.torch_npu.sleep("weights", discard=discard), couloir.torch_npu.wake("weights")
            assert discard or holds(weights, 5)
        assert holds(tensor, 1)
        couloir.check_memory()

    run(scenario, env=env)


@since_2_13
@on("couloir", env=OPERATORS)
def test_a_graph_replays_and_its_inputs_are_still_checked():
    graph, given = torch.npu.NPUGraph(), torch.ones(64, device="npu")
    with torch.npu.graph(graph):
        result = given + 1 + 1
        write(given.data_ptr() + 512)
    couloir.check_memory()
    graph.replay()
    with bug("past the end of a block of 256 bytes, at offset 512"):
        couloir.check_memory()
    assert holds(result, 3)


@on("couloir", env=ON)
def test_nothing_waits_while_there_is_room_and_the_quarantine_keeps_its_budget():
    def waits():
        return sum(gauge(f"aclrtSynchronize{what}WithTimeout") for what in ("Event", "Stream", "Device"))

    full(1, 0)
    before = waits()
    stall(torch.npu.current_stream())
    for _ in range(60):
        full(2 * MIB, 1)
    assert waits() == before
    stall(torch.npu.current_stream(), False)
    for _ in range(100):
        full(8 * MIB, 1)[:1].cpu()
    assert gauge("peak_physical") < 280 * MIB
    # Now the host runs ahead.
    for _ in range(100):
        full(8 * MIB, 1)
    assert gauge("peak_physical") < 300 * MIB
    torch.npu.synchronize()
    assert 64 * MIB < couloir.memory_stats()["couloir.pending_bytes"] <= 128 * MIB


@on("couloir", env=ON)
def test_a_stalled_stream_does_not_take_the_device_from_the_thread_that_it_waits_for():
    own, side = torch.npu.current_stream(), torch.npu.Stream()
    stall(own)
    for _ in range(100):
        full(8 * MIB, 1)
    with torch.npu.stream(side):
        other = full(700 * MIB, 2)
    stall(own, False)
    torch.npu.synchronize()
    assert holds(other[-8:], 2)
    couloir.check_memory()


@on("couloir", env=ON)
def test_memory_with_poison_on_its_way_is_not_handed_out():
    own, side, freed = torch.npu.current_stream(), torch.npu.Stream(), full(600 * MIB, 1)
    del freed
    side.wait_stream(own)
    stall(own)
    full(2 * MIB, 1)
    threading.Timer(4, stall, (own, False)).start()
    tensor = empty(500 * MIB)
    with torch.npu.stream(side):
        tensor.fill_(2)
    torch.npu.synchronize()
    assert holds(tensor[:8], 2)
    assert holds(tensor[-8:], 2)


@on("couloir", env=ON)
def test_tensors_stay_checked_when_more_than_the_budget_is_freed_at_once():
    for _ in range(4):
        gradients = [full(8 * MIB, 1) for _ in range(30)]
        gradients[0][:1].cpu()
        del gradients
    gradients = [empty(8 * MIB) for _ in range(30)]
    for each in gradients:
        write(each.data_ptr() + 8 * MIB + 64)
        with bug(f"past the end of a block of {8 * MIB} bytes"):
            couloir.check_memory()


@on("couloir", env=ON)
def test_the_quarantine_gives_way_to_a_request_for_nearly_everything():
    for size in (100, 20, 1000, 30, 1010):
        assert holds(full(size * MIB, 1)[-8:], 1)
    assert torch.npu.memory_stats()["num_ooms"] == 0
    full(100 * MIB, 1)
    couloir.set_limit(50 * MIB)
    assert gauge("physical") <= 50 * MIB


@on("couloir", env=SAMPLE)
def test_a_sample_lies_against_an_unmapped_page_and_a_devices_error_finds_its_story():
    # A sample that is freed serves the next, so they go on although nothing ever waits for the device.
    for _ in range(8):
        while peek((tensor := empty(992)).data_ptr() + 1024) or not couloir.explain_address(tensor.data_ptr()):
            pass
    address = tensor.data_ptr()
    error = RuntimeError(f"error code is 507035, page fault, va={address + 1024:#x}")
    assert "past the end of a block of 992 bytes, at offset 1024" in couloir.explain_address(error)
    del tensor
    torch.npu.synchronize()
    torch.npu.empty_cache()
    assert peek(address) is None
    assert re.search("in a freed block of 992 bytes.*Freed at", couloir.explain_address(address), re.DOTALL)


@since_2_13
@pytest.mark.parametrize("is_recorded", [False, True])
def test_the_stream_sanitizer_hears_of_our_tensors(tmp_path, is_recorded):
    code = f"""
        from torch_npu.npu._sanitizer import npu_sanitizer
        side = torch.npu.Stream()
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            y = x + 1
        if {is_recorded}:
            x.record_stream(side)
        del x
        print(torch.npu.get_allocator_backend(), len(npu_sanitizer.event_handler.record_stream_errors))
    """
    result = train(tmp_path, code, TORCH_NPU_SANITIZER="1", COULOIR_WITH="torch_npu")
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (0, [f"couloir {int(not is_recorded)}"]), (
        result.stderr
    )
