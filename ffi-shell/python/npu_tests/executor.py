"""Runs a program of `programs.py` on whichever allocator the process has, and says what went wrong."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import torch
from npu import GRAPHS_RACE, acl, empty, full, gauge, out_of_memory_error, stall
from programs import STREAMS, THREADS

import couloir.torch_npu

# The bytes at each end of a tensor whose values are checked.
END = 8


@dataclass
class Outcome:
    # Pairs of a kind and a step: the first that had it. A hang counts once for each stall.
    faults: set = field(default_factory=set)
    peak: int = 0


class Executor:
    def __init__(self, steps):
        self.steps, self.outcome = steps, Outcome()
        self.streams = [torch.npu.current_stream(), *(torch.npu.Stream() for _ in range(STREAMS - 1))]
        self.threads = [
            ThreadPoolExecutor(1, initializer=torch.npu.set_device, initargs=(0,)) for _ in range(THREADS)
        ]
        self.is_ours, self.regions = torch.npu.get_allocator_backend() == "couloir", {}
        self.pools = [torch.npu.graph_pool_handle() for _ in range(2)]
        self.tensors, self.graphs, self.workspaces, self.stalled = {}, {}, {}, None
        self.seen, self.expected = empty((len(steps), 2, END)), {}

    def run(self):
        for number, (thread, action, *arguments) in enumerate(self.steps):
            self.number = number
            step = self.threads[thread].submit(getattr(self, action), *arguments)
            while wait([step], 0.01).not_done:
                # The peer is waiting for a later step, so a real job would stop here for ever.
                if self.stalled and gauge("blocked_threads"):
                    self.outcome.faults.add(("hang", number))
                    self.release()
            try:
                step.result()
            except out_of_memory_error() as error:
                if "out of memory" not in str(error):
                    raise
                self.note("out of memory", self.number)
                break
            if gauge("violations"):
                self.note("race", self.number)
        self.release(), self.synchronize()
        if gauge("violations"):
            self.note("race", self.number)
        seen = self.seen.cpu()
        for number, value in self.expected.items():
            if (seen[number] != value).any():
                self.note("wrong value", number)
        self.outcome.peak = gauge("peak_physical")
        return self.outcome

    def note(self, kind, number):
        if kind not in dict(self.outcome.faults):
            self.outcome.faults.add((kind, number))

    def on(self, stream):
        return torch.npu.stream(self.streams[stream])

    def region(self, tag):
        """On torch_npu's allocator, memory that can sleep by itself is a MemPool, as in vllm-ascend."""
        if tag is None:
            return contextlib.nullcontext()
        if tag not in self.regions:
            self.regions[tag] = couloir.torch_npu.region(tag) if self.is_ours else torch.npu.MemPool()
        return self.regions[tag] if self.is_ours else torch.npu.use_mem_pool(self.regions[tag])

    def expect(self, tensor, value):
        self.seen[self.number, 0].copy_(tensor[:END]), self.seen[self.number, 1].copy_(tensor[-END:])
        self.expected[self.number] = value

    def allocate(self, name, size, stream, tag):
        with self.on(stream), self.region(tag):
            self.tensors[name] = empty(size)

    def free(self, name, stream):
        with self.on(stream):
            del self.tensors[name]

    def write(self, name, stream, value):
        with self.on(stream):
            self.tensors[name].fill_(value)

    def read(self, name, stream, value):
        with self.on(stream):
            self.expect(self.tensors[name], value)

    def record_stream(self, name, stream):
        self.tensors[name].record_stream(self.streams[stream])

    def wait(self, stream, other):
        self.streams[stream].wait_stream(self.streams[other])

    def free_ahead_of_launch(self, stream, size):
        with self.on(stream):
            self.workspaces[stream] = empty(size).data_ptr()

    def launch(self, stream, size):
        handle, address = map(ctypes.c_void_p, (self.streams[stream].npu_stream, self.workspaces.pop(stream)))
        acl.couloirSimFill(handle, address, ctypes.c_size_t(size), ctypes.c_uint64(0))

    def stall(self, stream):
        # What came before has finished, as it would have on a device that keeps up.
        self.synchronize()
        stall(self.streams[stream])
        self.stalled = self.streams[stream].npu_stream

    def release(self):
        if self.stalled:
            acl.couloirSimStall(ctypes.c_void_p(self.stalled), 0)
        self.stalled = None

    def finish_stream(self, stream):
        self.streams[stream].synchronize()

    def capture(self, name, size, stream, pool):
        # As `torch.npu.graph` does it under vllm-ascend, which keeps it from emptying the cache.
        self.synchronize()
        graph = torch.npu.NPUGraph()
        with self.on(stream):
            graph.capture_begin(self.pools[pool])
            try:
                self.graphs[name] = graph, full(size, name % 250 + 1)[: 2 * END].clone()
            finally:
                graph.capture_end()

    def replay(self, name, stream):
        if GRAPHS_RACE:
            return
        graph, output = self.graphs[name]
        with self.on(stream):
            graph.replay()
            self.expect(output, name % 250 + 1)

    def synchronize(self):
        torch.npu.synchronize()

    def empty_cache(self):
        torch.npu.empty_cache()

    def sleep_and_wake(self):
        self.synchronize()
        for tag in self.regions if self.is_ours else ():
            couloir.torch_npu.sleep(tag), couloir.torch_npu.wake(tag)
