"""Who builds a shim, and where it is kept. A copy of a small library stands in for the compiler's output."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from couloir import _shim_cache
from couloir._shim_cache import ShimError

FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "answer.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", path], input=b"int answer() { return 42; }", check=True)
    return path


class Ranks:
    def __init__(self, library):
        self.library, self.builds, self.started = library, FORK.Value("i", 0), []

    def load(self, seconds=0.0):
        def build(output):
            with self.builds.get_lock():
                self.builds.value += 1
            time.sleep(seconds)
            shutil.copy(self.library, output)

        shim = _shim_cache.load("shim.so", build)
        assert shim.answer() == 42
        return Path(shim._name)

    def start(self, seconds=0.0):
        self.started.append(FORK.Process(target=self.load, args=(seconds,)))
        self.started[-1].start()
        return self.started[-1]

    def start_endless_build(self):
        builder, deadline = self.start(600), time.monotonic() + 30
        while not self.builds.value:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return builder


def succeeds(process):
    process.join(30)
    return process.exitcode == 0


@pytest.fixture
def ranks(library, tmp_path, monkeypatch):
    monkeypatch.setenv("COULOIR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    ranks = Ranks(library)
    yield ranks
    for process in ranks.started:
        process.kill()


@pytest.mark.parametrize("is_writable", [True, False])
def test_ranks_that_start_together_build_once(ranks, tmp_path, is_writable):
    if not is_writable:
        (tmp_path / "cache").write_text("a file is in the way")
    assert all(map(succeeds, [ranks.start(0.5) for _ in range(4)]))
    assert ranks.builds.value == 1


def test_one_of_those_that_wait_takes_over_from_a_killed_builder(ranks):
    builder = ranks.start_endless_build()
    waiting = [ranks.start(0.3) for _ in range(3)]
    time.sleep(0.5)
    assert ranks.builds.value == 1
    builder.kill()
    assert all(map(succeeds, waiting))
    assert ranks.builds.value == 2


def test_a_stopped_builder_is_not_awaited_for_ever(ranks, monkeypatch, caplog):
    builder = ranks.start_endless_build()
    with ranks.builds.get_lock():
        os.kill(builder.pid, signal.SIGSTOP)
    monkeypatch.setattr(_shim_cache, "LONGEST_WAIT_SECONDS", 0.3)
    ranks.load()
    assert "is still locked" in caplog.text


def test_a_file_system_with_no_locks_still_keeps_the_shim(ranks, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", refuse)
    assert ranks.load() == tmp_path / "cache/shim.so"


@pytest.mark.parametrize("flaw", ["link", "open to all"])
def test_a_temporary_folder_that_others_could_fill_is_not_used(ranks, tmp_path, flaw):
    (tmp_path / "cache").write_text("a file is in the way")
    shared = tmp_path / f"couloir-{os.geteuid()}"
    if flaw == "link":
        shared.symlink_to(tempfile.mkdtemp())
    else:
        shared.mkdir()
        shared.chmod(0o777)
    assert ranks.load().parent != shared
    assert list(shared.iterdir()) == []


def test_a_failure_also_says_why_the_shim_that_is_there_was_not_used(ranks, tmp_path):
    def fail(_):
        raise ShimError("no compiler")

    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/shim.so").write_bytes(b"")
    with pytest.raises(ShimError, match=r"no compiler\nNo shim could be loaded from .*cache: .*too short"):
        _shim_cache.load("shim.so", fail)
