import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import couloir
import couloir.numpy


@pytest.fixture(scope="module")
def replay(cargo_built):
    program = cargo_built("couloir-cli", "couloir")
    return lambda trace: json.loads(subprocess.check_output([program, "replay", trace, "--json"]))


def steps_in(trace):
    return sum(line.startswith("step") for line in trace.read_text().splitlines())


def test_a_recording_replays_to_the_same_peak(tmp_path, replay):
    trace = tmp_path / "trace.csv"
    with couloir.numpy.install():
        earlier = np.ones(12345)
        couloir.reset_peak_memory_stats()
        with couloir.record(trace):
            for size in (1000, 700_000, 90_000):
                np.sqrt(np.arange(size) + earlier[0]).resize(2 * size)
                couloir.mark_step()
        peak = couloir.memory_stats()["requested_bytes.all.peak"]
        np.ones(5_000_000)
    assert replay(trace)["peak_live_bytes"] == peak
    assert steps_in(trace) == 3


def test_the_variable_records_until_exit_and_leaves_out_forked_children(tmp_path, python, replay):
    trace = tmp_path / "trace.csv"
    code = """
        import couloir, numpy, os, sys
        couloir.numpy.install()
        kept = numpy.ones(1 << 20)
        couloir.mark_step()
        if os.fork() == 0:
            numpy.ones(1 << 22)
            sys.exit()
        os.wait()
        print(couloir.memory_stats()["requested_bytes.all.peak"])
    """
    peak = int(python(code, COULOIR_TRACE=trace).stdout)
    assert replay(trace)["peak_live_bytes"] == peak
    assert steps_in(trace) == 1


def test_a_file_that_cannot_be_made_is_an_os_error(tmp_path):
    for write in (couloir.record, couloir.dump_snapshot):
        with pytest.raises(FileNotFoundError, match="absent"):
            write(tmp_path / "absent" / "file")


def test_a_second_recording_is_refused_and_the_first_goes_on(tmp_path):
    with couloir.record(tmp_path / "first.csv"):
        with pytest.raises(ValueError, match="already recording"):
            couloir.record(tmp_path / "second.csv")
        couloir.mark_step()
    assert steps_in(tmp_path / "first.csv") == 1


def test_pytorchs_viewer_reads_a_snapshot(tmp_path):
    snapshot = tmp_path / "snapshot.pickle"
    with couloir.numpy.install():
        array = np.ones(654_321)
    couloir.dump_snapshot(snapshot)

    blocks = [block for segment in pickle.loads(snapshot.read_bytes())["segments"] for block in segment["blocks"]]
    assert (array.ctypes.data, array.nbytes) in [(block["address"], block["requested_size"]) for block in blocks]
    viewer = Path(torch.__file__).parent / "cuda/_memory_viz.py"
    assert "total_allocated" in subprocess.check_output(
        [sys.executable, "-P", viewer, "stats", snapshot], text=True
    )
