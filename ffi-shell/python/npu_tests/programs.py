"""Random programs that keep torch_npu's rule and no stricter one.

The rule: a freed block goes back to the stream that allocated it, unless `record_stream` named others. So any
stream may use a tensor in silence, if the tensor's own waits for it before its own next allocation.

A program is a list of steps `(thread, action, *arguments)`, which `executor.py` runs.
Streams and tensors are numbers.
"""

import random
from dataclasses import dataclass, field

THREADS = 3
# The last stream never allocates.
STREAMS = 5
OWNERS = range(STREAMS - 1)
MIB = 1 << 20


@dataclass
class Tensor:
    size: int
    owner: int
    value: int
    users: set  # those that the next write must wait for
    writer: int
    silent: set = field(default_factory=set)  # users that no `record_stream` has named


@dataclass
class Graph:
    size: int
    lane: tuple  # Graphs of one pool that were captured on one stream share memory, so they take turns.


class Writer:
    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.steps, self.tensors, self.graphs, self.last_replay = [], {}, {}, {}
        self.debts = [set() for _ in OWNERS]  # whom each must wait for before it allocates again
        self.unlaunched = {}  # by thread, the stream and size of a workspace that was freed ahead of its kernel
        self.stalled, self.held_up = None, set()
        self.largest = chance.choice([4, 32, 128, 320]) * MIB
        self.budget = self.largest * chance.choice([2, 4, 8])
        self.sizes = [self.new_size() for _ in range(4)]
        self.tags = [None] * 3 + chance.sample(["weights", "cache"], chance.randrange(3))
        # Each program leans on some actions, and lacks others altogether.
        rare = [self.free_ahead_of_launch, self.stall, self.capture, self.replay, self.finish_stream, self.pay]
        self.actions = [self.allocate, self.use, self.free] * 8 + [self.calm_step]
        self.actions += [action for action in rare for _ in range(chance.choice([0, 1, 3]))]

    def write(self, length):
        while len(self.steps) < length:
            self.thread = self.chance.randrange(THREADS)
            # Between a workspace's free and its launch, that thread does nothing else.
            self.launch() if self.thread in self.unlaunched else self.chance.choice(self.actions)()
        for thread in list(self.unlaunched):
            self.thread = thread
            self.launch()
        return self.steps

    def add(self, *step):
        self.steps.append((self.thread, *step))

    def new_size(self):
        return self.chance.choice([self.chance.randrange(16, MIB), self.chance.randrange(MIB, self.largest)])

    def size(self):
        return self.chance.choice([*self.sizes, self.new_size()])

    def live(self):
        return sum(each.size for each in [*self.tensors.values(), *self.graphs.values()])

    def wait(self, stream, others):
        for other in sorted(others - {stream}):
            self.add("wait", stream, other)
            if other in self.held_up:
                self.held_up.add(stream)

    def pay(self, stream=None):
        stream = self.chance.choice(OWNERS) if stream is None else stream
        self.wait(stream, self.debts[stream])
        self.debts[stream].clear()

    def owner_for(self, size):
        """A stream that may allocate now, if there is room."""
        busy = {stream for stream, _ in self.unlaunched.values()}
        stream = self.chance.choice([each for each in OWNERS if each not in busy])
        if self.live() + size > self.budget:
            return self.free()
        self.pay(stream)
        return stream

    def allocate(self):
        size, name = self.size(), len(self.steps)
        if (owner := self.owner_for(size)) is None:
            return
        user = self.chance.choice([owner, self.chance.randrange(STREAMS)])
        # Another stream may wait for the owner before the allocation just as well as after it.
        self.wait(user, {owner})
        self.add("allocate", name, size, owner, self.chance.choice(self.tags))
        self.tensors[name] = Tensor(size, owner, 0, set(), user)
        self.access(name, user, is_write=True)

    def use(self):
        if self.tensors:
            name = self.chance.choice(list(self.tensors))
            self.access(name, self.chance.randrange(STREAMS), is_write=self.chance.random() < 0.3)

    def access(self, name, stream, is_write):
        tensor = self.tensors[name]
        self.wait(stream, tensor.users if is_write else {tensor.writer})
        if is_write:
            tensor.value, tensor.writer, tensor.users = len(self.steps) % 250 + 1, stream, set()
        self.add("write" if is_write else "read", name, stream, tensor.value)
        tensor.users.add(stream)
        if stream != tensor.owner and self.chance.random() < 0.5:
            self.add("record_stream", name, stream)
        else:
            tensor.silent.add(stream)

    def free(self):
        if self.tensors:
            tensor = self.tensors.pop(name := self.chance.choice(list(self.tensors)))
            self.add("free", name, self.chance.randrange(STREAMS))
            self.debts[tensor.owner] |= tensor.silent

    def free_ahead_of_launch(self):
        """As vllm-ascend's operators do with their workspace."""
        if (stream := self.owner_for(size := self.size())) is not None:
            self.add("free_ahead_of_launch", stream, size)
            self.unlaunched[self.thread] = stream, size

    def launch(self):
        self.add("launch", *self.unlaunched.pop(self.thread))

    def stall(self):
        """A stream waits for a peer, which answers only after the steps up to `release`."""
        if self.stalled is None:
            self.stalled = self.chance.randrange(STREAMS)
            self.held_up = {self.stalled}
            self.add("stall", self.stalled)
        elif self.chance.random() < 0.5:
            self.add("release")
            self.stalled, self.held_up = None, set()

    def finish_stream(self):
        if free := sorted(set(range(STREAMS)) - self.held_up):
            self.add("finish_stream", self.chance.choice(free))

    def capture(self):
        size, name = self.size(), len(self.steps)
        # The default stream cannot capture.
        if len(self.graphs) < 4 and self.is_calm() and (stream := self.owner_for(size)):
            pool = self.chance.randrange(2)
            self.add("capture", name, size, stream, pool)
            self.graphs[name] = Graph(size, (pool, stream))

    def replay(self):
        if self.graphs:
            name, stream = self.chance.choice(list(self.graphs)), self.chance.randrange(STREAMS)
            lane = self.graphs[name].lane
            self.wait(stream, {self.last_replay.get(lane, stream)})
            self.add("replay", name, stream)
            self.last_replay[lane] = stream

    def is_calm(self):
        """Whether the program may wait for the whole device, and count on it."""
        return self.stalled is None and not self.unlaunched

    def calm_step(self):
        if self.is_calm():
            self.add(*self.chance.choice([("synchronize",), ("empty_cache",), ("sleep_and_wake",)]))


def program(seed, length=300):
    return Writer(seed).write(length)
