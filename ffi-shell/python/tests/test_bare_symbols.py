"""couloir_torch_npu_alloc and couloir_torch_npu_free, called as torch_npu calls them."""

import ctypes
import random

import pytest
from machine import MIB, Machine, run_in_child

import couloir

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class Bare(Machine):
    def __init__(self, library):
        super().__init__(library)
        self.couloir = ctypes.CDLL(couloir.library_path())
        self.alloc, self.free = self.couloir["couloir_torch_npu_alloc"], self.couloir["couloir_torch_npu_free"]
        self.alloc.restype, self.alloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
        self.free.argtypes = [ctypes.c_void_p, *self.alloc.argtypes]
        self.streams = [ctypes.c_void_p() for _ in range(3)]
        assert self.acl.aclInit(None) == self.acl.aclrtSetDevice(0) == 0
        assert not any(self.acl.aclrtCreateStream(ctypes.byref(stream)) for stream in self.streams)


@pytest.mark.parametrize("settings", [{}, {"COULOIR_MODE": "tight"}, {"COULOIR_SIM_VIRTUAL_MEMORY": "0"}])
def test_memory_stays_with_its_stream_and_its_pages_stay_put_even_when_the_device_is_full(
    simulator, settings, monkeypatch
):
    def test():
        bare, chance, live, used, failures = Bare(simulator), random.Random(1), [], [], 0
        bare.alloc(1, 0, bare.streams[0])
        releases = ["aclrtUnmapMem", "aclrtFree", "aclrtRecordEvent"]
        before = [bare[call] for call in releases]
        for word in range(400):
            size, stream = chance.choice([512, 40_000, MIB, 3 * MIB, 9 * MIB]), chance.choice(bare.streams)
            if address := bare.alloc(size, 0, stream):
                assert all(
                    owner is stream for start, end, owner in used if start < address + size and address < end
                )
                used.append((address, address + size + 32, stream))
                bare.fill(stream, address, size + 32, word)
                live.append((address, size, stream, word))
            failures += address is None
            if len(live) > 12:
                address, size, stream, word = live.pop(chance.randrange(len(live)))
                bare.check(stream, address, size + 32, word)
                bare.free(address, size, 0, stream)
        bare.synchronize()
        assert 0 < failures < 200
        assert bare["violations"] == 0
        assert bare["aclrtRecordEvent"] == 0
        assert [bare[call] for call in releases] == before

    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    run_in_child(test)


def test_a_stream_reuses_its_memory_at_once_with_no_driver_call(simulator):
    def test():
        bare = Bare(simulator)
        first = bare.alloc(5 * MIB, 0, bare.streams[0])
        calls = bare["calls"]
        bare.free(first, 5 * MIB, 0, bare.streams[0])
        assert bare.alloc(5 * MIB, 0, bare.streams[0]) == first
        assert bare["calls"] == calls

        handle = couloir._native.Handle()
        assert bare.couloir.couloir_torch_npu_pool(0, ctypes.byref(handle)) == 0
        assert couloir._native.Pool(handle).stats().live_bytes == 5 * MIB

    run_in_child(test)


def test_nothing_gives_null_quietly_and_failures_are_printed(simulator, capfd):
    def test():
        bare = Bare(simulator)
        stream = bare.streams[0]
        assert bare.alloc(0, 0, stream) is None
        bare.free(None, 0, 0, stream)
        block = bare.alloc(64, 0, stream)
        assert [bare.alloc(size, device, stream) for size, device in [(65 * MIB, 0), (1, 7), (1, -1)]] == [None] * 3
        for _ in range(2):
            bare.free(block, 64, 0, stream)

    run_in_child(test)
    printed = capfd.readouterr().err.splitlines()
    for line, words in zip(printed, ["the device is full", "device 7", "-1 is not", "freed twice"], strict=True):
        assert words in line
