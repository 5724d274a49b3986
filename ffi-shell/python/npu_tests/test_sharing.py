"""Tensors that pass between processes, on torch_npu's allocator and on ours."""

import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
from npu import MIB, empty, full, gauge, holds, run

import couloir
from couloir import sharing
from couloir.torch_npu import mem_pool, region, sleep, wake


@pytest.fixture
def talk(tmp_path):
    """Runs two scenarios on one card, each with its end of a pipe. Each comes with its allocator."""

    def talk(first, second, *, second_dies=False, **machine):
        def run_side(side, end, other_end):
            other_end.close()
            run(lambda: side[1](end), side[0], machine={"card": tmp_path / "card", **machine})

        ends = multiprocessing.Pipe()
        sides = ((first, *ends), (second, *reversed(ends)))
        couloir._npu_shim.shim()
        processes = [multiprocessing.get_context("fork").Process(target=run_side, args=side) for side in sides]
        for process in processes:
            process.start()
        for each in ends:
            each.close()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0, int(second_dies)], "see the captured output"

    return talk


def sender(sizes):
    def send(pipe):
        for size in sizes:
            tensor = full(size, 3)
            pipe.send(tensor[1:])
            assert pipe.recv() == "written"
            assert holds(tensor[1:], 4)
        del tensor
        torch.npu.empty_cache()
        assert gauge("card_physical") <= 2 * MIB
        pipe.send("done")

    return send


def receive(pipe):
    while not isinstance(tensor := pipe.recv(), str):
        assert holds(tensor, 3)
        tensor += 1
        del tensor
        torch.npu.empty_cache()
        pipe.send("written")


@pytest.mark.parametrize("virtual_memory", [1, 0])
@pytest.mark.parametrize(("theirs", "ours"), [("couloir",) * 2, ("native", "couloir"), ("couloir", "native")])
def test_tensors_pass_whichever_allocator_each_side_has(talk, theirs, ours, virtual_memory):
    talk((theirs, sender([100, MIB, 9 * MIB, 100])), (ours, receive), virtual_memory=virtual_memory)


def test_expandable_segments_are_read(talk):
    talk(("expandable", sender([100, 30 * MIB])), ("couloir", receive))


@pytest.mark.parametrize("receiver", ["couloir", "native"])
def test_a_stitched_tensor_on_pages_of_two_lengths_is_for_couloir_alone(talk, receiver):
    def send(pipe):
        with region("weights"):
            kept = [empty(size * MIB - 32) for size in (4, 2, 6, 2)]
            del kept[2], kept[0]
            tensor = full(10 * MIB - 32, 3)
        assert couloir.memory_stats(region("weights"))["couloir.stitched_bytes"] > 0
        pipe.send(tensor)
        pipe.recv()

    def try_to_receive(pipe):
        if receiver == "couloir":
            assert holds(pipe.recv(), 3)
        else:
            with pytest.raises(RuntimeError, match="future version"):
                pipe.recv()
        pipe.send("done")

    talk(("couloir", send), (receiver, try_to_receive))


def test_a_region_sleeps_only_once_its_receivers_have_let_go(talk):
    def send(pipe):
        with region("weights"):
            tensor = full(3 * MIB, 3)
        for _ in range(3):
            pipe.send(tensor)
            calls = gauge("aclrtMemExportToShareableHandle")
            pipe.send(tensor)
            assert gauge("aclrtMemExportToShareableHandle") == calls
            pipe.recv()
            with pytest.raises(couloir.Error, match=f"3.00 MiB at {tensor.data_ptr():#x}"):
                sleep("weights")
            pipe.send("let go")
            pipe.recv()
            sleep("weights")
            assert gauge("card_physical") == 0
            wake("weights")

    def hold(pipe):
        for _ in range(3):
            tensors = pipe.recv(), pipe.recv()
            assert holds(tensors[1], 3)
            assert (couloir.memory_stats()["couloir.imported_bytes"], torch.npu.memory_reserved()) == (4 * MIB, 0)
            pipe.send("holding")
            pipe.recv()
            del tensors
            pipe.send("gone")

    talk(("couloir", send), ("couloir", hold))


def test_our_own_export_is_for_the_named_process_and_survives_its_death(talk):
    def send(pipe):
        neighbour = full(100, 1)
        with sharing.own_pages():
            tensor = torch.full((2, 50), 2.5, device="npu")
        assert tensor.data_ptr() % (2 * MIB) == 0
        assert empty(100).data_ptr() - neighbour.data_ptr() < 2 * MIB
        torch.npu.synchronize()
        other = pipe.recv()
        with sharing.export(tensor, to=sharing.process_id()) as export:
            pipe.send(export.bytes)
            pipe.recv()
        pipe.send("ended")
        pipe.recv()
        export = sharing.export(tensor[1], to=[other])
        del tensor
        pipe.send(export.bytes)
        assert pipe.recv() == "read"
        with pytest.raises(EOFError):
            pipe.recv()
        del export, neighbour
        torch.npu.empty_cache()
        assert gauge("physical") == 0

    def read_and_die(pipe):
        pipe.send(sharing.process_id())
        data = pipe.recv()
        with pytest.raises(couloir.Error, match="not for this process"):
            sharing.import_tensor(data)
        pipe.send("refused")
        pipe.recv()
        for bad, why in ((data, "has ended it"), (data[:-1], "cut short"), (b"text", "not an export")):
            with pytest.raises(ValueError, match=why):
                sharing.import_tensor(bad)
        pipe.send("refused")
        data = pipe.recv()
        assert sharing.import_tensor(data).view(torch.float32).cpu().tolist() == [2.5] * 50
        assert couloir.memory_stats()["couloir.imported_bytes"] == 0
        _held = sharing.import_tensor(data)
        pipe.send("read")
        os.kill(os.getpid(), signal.SIGKILL)

    talk(("couloir", send), ("couloir", read_and_die), second_dies=True)


def test_what_cannot_be_exported_is_named(tmp_path):
    def scenario():
        for tensor, why in (
            (empty(10)[::2], "contiguous"),
            (empty(0), "not empty"),
            (torch.ones(1), "not in one of"),
        ):
            with pytest.raises(ValueError, match=why):
                sharing.export(tensor, sharing.ANY_PROCESS)
        for to in ([], -1):
            with pytest.raises(ValueError, match="process"):
                sharing.export(empty(1), to)

    run(scenario, machine={"card": tmp_path})


def pretend_to_send(tensor):
    """Returns the call by which a receiver lets go."""
    counter = tensor.untyped_storage()._share_npu_()[4:6]
    return lambda: torch.UntypedStorage._release_ipc_counter_npu(*counter)


@pytest.mark.parametrize("allocator", ["native", "couloir"])
def test_tensors_that_their_receivers_have_dropped_are_reused_before_the_device_is_full(tmp_path, allocator):
    def scenario():
        for let_go in [pretend_to_send(full(100 * MIB, 1)) for _ in range(3)]:
            let_go()
        _kept = [empty(100 * MIB) for _ in range(3)]
        assert gauge("peak_physical") < 320 * MIB

    run(scenario, allocator, machine={"card": tmp_path})


def test_record_stream_holds_a_tensor_that_has_been_sent(tmp_path):
    def scenario():
        side, tensor = torch.npu.Stream(), full(8 * MIB, 1)
        pretend_to_send(tensor)()
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side):
            tensor.fill_(2)
        tensor.record_stream(side)
        del tensor
        later = full(8 * MIB, 3)
        torch.npu.synchronize()
        assert holds(later, 3)

    run(scenario, machine={"card": tmp_path})


def test_a_receiver_whose_counter_cannot_be_read_has_not_let_go(tmp_path):
    def scenario():
        with region("weights"):
            tensor = full(MIB, 1)
        let_go = pretend_to_send(tensor)
        torch.npu.synchronize()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            couloir._npu_shim.shim().couloir_npu_end_unused_exports()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        with pytest.raises(couloir.Error, match=f"{tensor.data_ptr():#x}"):
            sleep("weights")
        let_go()
        sleep("weights")

    run(scenario, machine={"card": tmp_path})


@pytest.mark.parametrize("collect", [torch.npu.ipc_collect, torch.npu.empty_cache, lambda: empty(950 * MIB)])
def test_what_a_killed_receiver_held_is_collected_and_not_before(talk, collect):
    def send(pipe):
        pipe.send(full(128 * MIB, 4))
        receiver = pipe.recv()
        torch.npu.ipc_collect(), torch.npu.empty_cache()
        assert torch.npu.memory_allocated() > 128 * MIB
        os.kill(receiver, signal.SIGKILL)
        while Path(f"/proc/{receiver}").exists():
            time.sleep(0.01)
        collect()
        assert torch.npu.memory_allocated() == 0

    def hold(pipe):
        _held = pipe.recv()
        pipe.send(os.getpid())
        pipe.recv()

    talk(("couloir", send), ("couloir", hold), second_dies=True)


def test_a_receiver_keeps_no_file_open_for_tensors_that_it_has_dropped(talk):
    def send(pipe):
        for _ in range(30):
            pipe.send(full(MIB, 4))
            pipe.recv()
            # The next counter is then in a new file.
            torch.npu.ipc_collect()

    def drop(pipe):
        files = []
        for _ in range(30):
            pipe.recv()
            files.append(len(list(Path("/proc/self/fd").iterdir())))
            pipe.send("gone")
        assert min(files[20:]) <= max(files[:10])

    talk(("couloir", send), ("couloir", drop))


def test_a_forced_sleep_frees_what_a_killed_receiver_without_couloir_held(talk):
    def send(pipe):
        with region("weights"):
            kept = full(3 * MIB, 3)
            with sharing.own_pages():
                pipe.send([full(3 * MIB, 4), full(40 * MIB, 4)])
        with pytest.raises(EOFError):
            pipe.recv()
        torch.npu.empty_cache()
        assert torch.npu.memory_allocated() > 43 * MIB
        with pytest.raises(couloir.Error, match=r"sleep\(\.\.\., force=True\)"):
            sleep("weights")
        sleep("weights", force=True)
        assert gauge("physical") == 0
        wake("weights")
        assert holds(kept, 3)
        sleep("weights"), wake("weights")
        del kept
        torch.npu.empty_cache()
        assert (torch.npu.memory_allocated(), gauge("physical")) == (0, 0)

    def hold_and_die(pipe):
        _held = pipe.recv()
        os.kill(os.getpid(), signal.SIGKILL)

    talk(("couloir", send), ("native", hold_and_die), second_dies=True)


@pytest.mark.parametrize("receiver", ["couloir", "native"])
def test_a_receiver_that_outlives_a_forced_sleep_reaches_nothing_of_the_senders(talk, receiver):
    def send(pipe):
        for _ in range(3):
            with region("weights"), sharing.own_pages():
                kept = full(3 * MIB, 3)
            with region("weights"):
                pipe.send([kept, full(MIB, 3)])
                pipe.recv()
                sleep("weights", force=True), wake("weights")
                later = full(MIB, 5)
            torch.npu.synchronize()
            pipe.send("write")
            pipe.recv()
            assert holds(kept, 3)
            assert holds(later, 5)
            del kept, later
            torch.npu.empty_cache()
            assert (torch.npu.memory_allocated(), gauge("card_physical")) == (0, 0)

    def write_late(pipe):
        for _ in range(3):
            tensors = pipe.recv()
            torch.npu.synchronize()
            pipe.send("holding")
            pipe.recv()
            assert [holds(tensor, 3) and holds(tensor.fill_(9), 9) for tensor in tensors] == [True] * 2
            del tensors
            torch.npu.empty_cache()
            pipe.send("gone")

    talk(("couloir", send), (receiver, write_late))


@pytest.mark.parametrize("tag", ["weights", None])
def test_rounds_of_tensors_that_are_never_received_leak_nothing(tmp_path, tag):
    def scenario():
        with region("other"):
            pretend_to_send(empty(MIB))
        with region(tag):
            kept = full(3 * MIB, 3)
        held, files = [], []
        for _ in range(30):
            with region(tag):
                pretend_to_send(kept), pretend_to_send(empty(100 * MIB))
            sleep(region(tag), force=True, discard=True), wake(region(tag))
            torch.npu.empty_cache()
            files.append(len(list(Path("/proc/self/fd").iterdir())))
            held.append((torch.npu.memory_allocated(), gauge("card_physical"), gauge("mappings")))
        # Other threads open files for a moment.
        assert min(files[20:]) <= max(files[:10])
        assert held == held[:1] * 30
        assert held[0][1] < 10 * MIB
        with pytest.raises(couloir.Error, match="force=True"):
            sleep("other")

    run(scenario, machine={"card": tmp_path})


def test_a_forced_sleep_that_is_refused_cuts_nobody_off(tmp_path):
    def scenario():
        with region("weights"):
            exported, let_go = full(MIB, 1), pretend_to_send(full(8 * MIB, 2))
        allocated = torch.npu.memory_allocated()
        with sharing.export(exported, sharing.ANY_PROCESS), pytest.raises(couloir.Error, match=r"exports first$"):
            sleep("weights", force=True)
        assert torch.npu.memory_allocated() == allocated
        with pytest.raises(couloir.Error, match="force=True"):
            sleep("weights")
        let_go()
        sleep("weights")

    run(scenario, machine={"card": tmp_path})


def test_a_storage_that_is_resized_while_exported_is_freed_when_the_last_export_ends(tmp_path):
    def scenario():
        tensor = full(100 * MIB, 1)
        exports = [sharing.export(tensor, sharing.ANY_PROCESS) for _ in range(2)]
        tensor.untyped_storage().resize_(0)
        for export in exports:
            torch.npu.empty_cache()
            assert gauge("physical") >= 100 * MIB
            export.close()
        torch.npu.empty_cache()
        assert gauge("physical") == 0

    run(scenario, machine={"card": tmp_path})


@pytest.mark.parametrize("make", [mem_pool, torch.npu.MemPool])
def test_a_mem_pool_refuses_own_pages(make):
    def scenario():
        pools.append(make())
        with torch.npu.use_mem_pool(pools[0]), sharing.own_pages(), pytest.raises(RuntimeError, match="own pages"):
            empty(100)

    pools = []
    run(scenario)


@pytest.mark.parametrize(("receiver", "aliasing"), [("native", 1), ("couloir", 0)])
def test_tensors_with_their_own_pages_can_all_be_held_by_any_receiver(talk, receiver, aliasing):
    def send(pipe):
        with sharing.own_pages():
            tensors = [full(size, 3) for size in (100, 3 * MIB, MIB, 3 * MIB)]
        pipe.send(tensors)
        pipe.recv()

    def hold(pipe):
        assert [holds(tensor, 3) for tensor in pipe.recv()] == [True] * 4
        pipe.send("done")

    talk(("couloir", send), (receiver, hold), aliasing=aliasing)
