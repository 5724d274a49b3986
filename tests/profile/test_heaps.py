"""COULOIR_PROFILE under the malloc and `HostHeap`, as Go's `pprof` reads it. .ci/steps/46-profile.sh runs this."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

MIB = 1 << 20
TARGET = Path(os.environ["TARGET"])
MALLOC = TARGET / "release/libcouloir_malloc.so"


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    built = tmp_path_factory.mktemp("built") / "holders"
    source = Path(__file__).with_name("holders.c")
    subprocess.run(["cc", "-O2", "-fno-builtin", "-D_GNU_SOURCE", "-pthread", source, "-o", built, "-ldl"], check=True)
    return built


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*command, status=0, **variables):
    """Returns what it wrote to standard error. The time limit only turns a deadlock into a failure."""
    variables = {"LD_PRELOAD": MALLOC, "COULOIR_PROFILE": "heap.pb", **variables}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == status, result.stderr
    return result.stderr


def holders(profile, *options, with_callees=False):
    command = ["pprof", "-top", "-unit=B", "-nodefraction=0", *options, profile]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("cum%\n")[2]
    rows = [line.split(maxsplit=5) for line in table.splitlines()]
    return {row[5]: float(row[3 if with_callees else 0].rstrip("B")) for row in rows}


def large_holders(profile, *options):
    return {name: size for name, size in holders(profile, *options).items() if size >= 16 * MIB}


def test_pprof_names_what_took_a_real_program_to_its_limit():
    code = "held = []\nwhile True: held.append(bytearray(50_000))"
    errors = run(sys.executable, "-c", code, status=1, COULOIR_LIMIT="512MiB")
    assert "MemoryError" in errors
    assert f"the profile at a limit is in {Path.cwd()}/heap.pb" in errors
    subprocess.run(["pprof", "-top", "-cum", "-show=ByteArray|bytearray", "heap.pb"], check=True)
    assert holders("heap.pb", with_callees=True)["PyByteArray_Resize"] > 350 * MIB


def test_each_large_holder_under_the_malloc_is_within_a_tenth(program):
    assert run(program, "sizes") == ""
    expected = dict.fromkeys(["small", "zeroed", "aligned", "grown"], 2048 * MIB)
    assert large_holders("heap.pb") == pytest.approx(expected, rel=0.1)
    assert "freed" not in holders("heap.pb")
    assert holders("heap.pb", "-sample_index=inuse_objects", "-unit=count")["small"] == pytest.approx(131072, rel=0.1)


def test_each_large_holder_in_a_host_heap_is_within_a_tenth():
    run(TARGET / "debug/examples/who_holds_it", "call.pb", LD_PRELOAD="")
    expected = {f"who_holds_it::{name}": 2048 * MIB for name in ("small", "medium", "large")}
    for profile in ("call.pb", "heap.pb"):
        assert large_holders(profile) == pytest.approx(expected, rel=0.1)
        assert not [name for name in holders(profile) if "couloir" in name or "freed" in name]


def test_a_call_writes_a_profile_if_there_is_one(program):
    run(program, "call", status=errno.ENOTSUP, COULOIR_PROFILE="")
    assert os.listdir() == []
    run(program, "call")
    assert large_holders("call.pb") == {"parent": 64 * MIB}


def test_children_have_files_of_their_own(program):
    run(program, "family", COULOIR_PROFILE=Path.cwd() / "heap.pb")
    assert large_holders("heap.pb") == {"parent": 64 * MIB}
    children = sorted((large_holders(file) for file in Path().glob("heap.*.pb")), key=len)
    assert children == [{"child": 32 * MIB}, {"child": 32 * MIB, "parent": 64 * MIB}]


def test_the_programs_of_a_script_keep_their_files_and_a_new_run_replaces_the_first(program):
    run(
        "/bin/sh",
        "-c",
        f"sleep 0.05; for mode in call child; do LD_PRELOAD={MALLOC} {program} $mode; done",
        LD_PRELOAD="",
    )
    (second,) = Path().glob("heap.*.pb")
    assert (large_holders("heap.pb"), large_holders(second)) == ({"parent": 64 * MIB}, {"child": 32 * MIB})
    run(program, "child")
    assert large_holders("heap.pb") == {"child": 32 * MIB}


@pytest.mark.parametrize("mode", ["limit", "cancelled"])
def test_a_limit_has_one_file_and_one_message_and_is_no_cancellation_point(program, mode):
    assert run(program, mode, COULOIR_LIMIT="128MiB").count("profile") == 1
    assert sorted(os.listdir()) == ["heap.exit.pb", "heap.pb"]
    assert large_holders("heap.pb").keys() == {"hoard"}


def test_a_child_can_sample_whatever_other_threads_were_doing(program):
    assert run(program, "forks") == ""


def test_a_path_that_cannot_be_written_gives_one_message(program):
    errors = run(program, "limit", COULOIR_LIMIT="16MiB", COULOIR_PROFILE="absent/heap.pb")
    assert len(re.findall("COULOIR_PROFILE.*absent/heap.pb", errors)) == 1
    assert os.listdir() == []


def test_a_program_that_registers_unwind_tables_does_not_hang():
    subprocess.run(["cc", "-D_GNU_SOURCE", Path(__file__).with_name("jit.c"), "-o", "jit"], check=True)
    assert run("./jit") == ""
