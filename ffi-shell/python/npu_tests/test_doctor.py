"""The doctor's checks under torch_npu: that they pass on a sound machine, and fail on a broken one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from npu import MIB, acl, gauge, on, run, since_2_13

import couloir.torch_npu
from couloir import _doctor, _doctor_checks
from couloir._doctor_checks import OPTIONAL_CHECKS, Bench, CheckFailed


def facts_and_outcomes(values):
    facts, outcomes, values = {}, {}, iter(values)
    for value in values:
        if "fact" in value:
            facts[value["fact"]] = value["text"]
        else:
            outcomes[value["begin"]] = next(values)
    assert all(len(name) <= 19 and name.islower() for name in facts | outcomes)
    return facts, outcomes


def doctor(device, **env):
    command = [sys.executable, "-m", "couloir._doctor", str(device)]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "simulator: Race" not in result.stderr
    lines = (line for line in result.stdout.splitlines() if line.startswith("couloir: "))
    return facts_and_outcomes(json.loads(line.removeprefix("couloir: ")) for line in lines)


def examine(device=0):
    """Like `doctor`, in this process."""
    report, values = _doctor._Report(), []
    report.say = values.append
    _doctor._examine(device, report)
    return facts_and_outcomes(values)[1]


def stitched_bench():
    bench = Bench(0)
    bench.install_couloir()
    bench.use_plain_tensors()
    bench.use_stitched_tensors()
    return bench


def test_a_small_sound_device_passes_whatever_the_users_settings():
    theirs = {"COULOIR_WITH": "torch_npu", "COULOIR_LIMIT": "2MiB", "COULOIR_STITCH": "0", "COULOIR_TRACE": "t.csv"}
    facts, outcomes = doctor(1, COULOIR_SIM_CAPACITY="100M", TASK_QUEUE_ENABLE="2", **theirs)
    assert facts["torch_npu"].startswith(sys.modules["torch_npu"].__version__)
    assert facts.keys() == {"python", "torch", "torch_npu", "compiler", "allocator class"}
    assert "it fails without couloir too" in outcomes.pop("matmul")["skipped"]
    checks = ("import torch_npu", "shim", "plain tensors", "stitch tensors", "operators", "graph", "collective")
    assert outcomes == dict.fromkeys(checks, "passed")
    assert list(Path().iterdir()) == []


def test_without_cann_it_names_the_library_that_is_missing():
    facts, outcomes = doctor(0, LD_LIBRARY_PATH="", CXX="absent-c++")
    assert (facts["compiler"], list(outcomes)) == ("none", ["import torch_npu"])
    assert ".so" in outcomes["import torch_npu"]["failed"]


@pytest.mark.parametrize(
    "check", [_doctor_checks.operators, OPTIONAL_CHECKS["graph"], OPTIONAL_CHECKS["collective"]]
)
def test_a_check_fails_where_writes_through_a_second_mapping_are_lost(check):
    def scenario():
        bench = stitched_bench()
        # Only now, or the pool would find out as it opens, and not stitch.
        assert acl.couloirSimSet(b"coherent_aliases", b"0") == 0
        with pytest.raises(CheckFailed, match="differ from the CPU's"):
            check(bench)

    run(scenario, "native")


@on("native")
def test_every_tensor_is_a_view_and_a_stray_write_or_a_missing_one_is_seen():
    bench = stitched_bench()
    assert couloir.memory_stats()["couloir.view_bytes"] >= sum(tensor.nbytes for tensor in bench.tensors)
    assert gauge("peak_physical") < 64 * MIB
    with pytest.raises(CheckFailed, match=r"values of the output differ"):
        bench.compare(lambda left, _, output: output.copy_(left), lambda *_: None)
    with pytest.raises(CheckFailed, match=r"1 of the \d+ values of a neighbouring tensor .* at byte 9, is 0"):
        bench.compare(lambda *_: None, lambda *_: bench._guards[3][9:10].fill_(0))


@on("native", machine={"aliasing": 0})
def test_a_device_that_cannot_stitch_has_only_its_plain_tensors_checked():
    *_, plain, stitched = examine().values()
    assert (plain, stitched) == ("passed", {"skipped": "couloir does not stitch on this device"})


@on("native")
def test_tensors_that_come_out_unstitched_are_a_failure():
    # There are then no idle pages to stitch.
    _doctor_checks._PAGES_EACH = 0
    assert "bytes were stitched" in examine()["stitch tensors"]["failed"]


@on("native", violations=None)
def test_a_device_that_is_not_there_fails():
    assert "failed" in examine(7)["plain tensors"]


@since_2_13
@on("native")
def test_an_error_that_only_couloir_has_is_a_failure_and_not_a_skip():
    bench = stitched_bench()
    # The graph's temporary tensor does not fit.
    couloir.set_limit(couloir.memory_stats()["reserved_bytes.all.current"])
    with pytest.raises(torch.OutOfMemoryError):
        _doctor._unless_unsupported(bench, "graph", Path.cwd())


def test_the_programs_doctor_goes_on_to_torch_npu():
    command = [sys.executable, "-m", "couloir", "doctor", "--device", "1", "--require", "acl", "--json"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=600).stdout)
    section = report["sections"][-1]
    assert section["name"] == "torch_npu on device 1"
    assert sum(check["result"] == "ok" for check in section["checks"]) >= 5
