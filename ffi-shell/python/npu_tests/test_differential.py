"""What is right on torch_npu's allocator is right on ours. COULOIR_SEEDS=N runs more programs."""

import math
import os
from bisect import bisect

import pytest
from executor import Executor
from npu import MIB, run
from programs import program


def outcome(seed, allocator, capacity, env=None):
    # With no patience, work finishes as soon as anybody asks. Otherwise it lags.
    machine = {"capacity": capacity, "patience": [0, 8, 1000][seed % 3]}
    return run(lambda: Executor(program(seed)).run(), allocator, machine=machine, env=env, violations=None)


@pytest.mark.parametrize("seed", range(int(os.environ.get("COULOIR_SEEDS", "24"))))
def test_a_random_program_has_no_fault_that_it_lacks_on_torch_npus_allocator(seed):
    roomy = {allocator: outcome(seed, allocator, "64G") for allocator in ("native", "couloir")}
    assert roomy["native"].faults == set(), "the program itself is wrong"
    assert roomy["couloir"].faults == set()

    # When memory runs out, either allocator may take a workspace whose kernel has yet to be launched.
    may_race = any(action == "launch" for _, action, *_ in program(seed))
    stalls = [step for step, (_, action, *_) in enumerate(program(seed)) if action == "stall"]
    theirs, ours = roomy["native"].peak, roomy["couloir"].peak
    for capacity in (int(each) // MIB * MIB + 4 * MIB for each in (theirs, 0.8 * theirs, 0.9 * ours, 0.7 * ours)):
        known, found = (outcome(seed, allocator, capacity).faults for allocator in ("native", "couloir"))
        # Once the program has stopped or gone wrong on their allocator, there is nothing to compare with.
        end = min((step for kind, step in known if kind != "hang"), default=math.inf)
        excused = {"hang", "out of memory", *(("race", "wrong value") if may_race else ())}
        extra = {(kind, step) for kind, step in found if step < end or kind not in excused}
        # Any wait within one stall is the same hang.
        hung = {bisect(stalls, step) for kind, step in known if kind == "hang"}
        extra -= {(kind, step) for kind, step in extra if kind == "hang" and bisect(stalls, step) in hung}
        assert extra == set(), f"on {capacity // MIB} MiB, where torch_npu's allocator has {known}"


@pytest.mark.parametrize("seed", range(int(os.environ.get("COULOIR_SEEDS", "24"))))
def test_checks_find_nothing_in_a_random_program_and_change_nothing(seed):
    # A finding would end the program's process. The second level waits, so a stall would look like a hang.
    level = ["1", "sample", "1", "2"][seed % 4]
    faults = outcome(seed, "couloir", "64G", {"COULOIR_CHECK": level}).faults
    assert {kind for kind, _ in faults} <= ({"hang"} if level == "2" else set())
