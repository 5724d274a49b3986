"""COULOIR_PROFILE under the host plug-ins, as Go's `pprof` reads it. CI runs this on each Python."""

import shutil
import subprocess
import sys

import pytest

MIB = 1 << 20
needs_pprof = pytest.mark.skipif(not shutil.which("pprof"), reason="Go's pprof is not on the PATH")


def holders(profile, *options):
    """What each function allocated itself, and what it and its callees did."""
    command = ["pprof", "-top", "-unit=B", "-nodefraction=0", *options, profile]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout.partition("cum%\n")[2]
    rows = [line.split(maxsplit=5) for line in table.splitlines()]
    return {row[5]: (float(row[0].rstrip("B")), float(row[3].rstrip("B"))) for row in rows}


@needs_pprof
@pytest.mark.parametrize(
    ("framework", "empty"),
    [("numpy", "numpy.empty(size, 'uint8')"), ("torch", "torch.empty(size, dtype=torch.uint8)")],
)
def test_each_large_holder_is_within_a_tenth(python, tmp_path, framework, empty):
    # Each has over 3,600 samples, so a tenth is six standard deviations. The memory is never touched.
    python(
        f"""
        import couloir.{framework}, {framework}
        couloir.{framework}.install()
        def fill(size, kept):
            for _ in range((2 << 30) // size):
                kept.append({empty})
            return kept
        def small(): return fill(64 << 10, [])
        def größer(): return fill(600 << 10, [])
        def large(): return fill(64 << 20, [])
        def freed(): fill(1 << 20, [])
        held = small(), freed(), größer(), large()
        couloir.write_profile("call.pb")
        """,
        cwd=tmp_path,
        COULOIR_PROFILE="heap.pb",
    )
    for name in ("call.pb", "heap.pb"):
        found = holders(tmp_path / name)
        assert {name: found[name][1] for name in ("small", "größer", "large")} == pytest.approx(
            dict.fromkeys(("small", "größer", "large"), 2048 * MIB), rel=0.1
        )
        assert found.keys() == {"<module>", "fill", "small", "größer", "large"}
    assert [name for name, (own, _) in holders(tmp_path / "heap.pb", "-lines").items() if own] == [
        "fill <string>:6"
    ]


@needs_pprof
def test_the_limit_has_its_own_profile_however_often_it_is_hit(python, tmp_path):
    result = python(
        """
        import contextlib, couloir.numpy, numpy as np, os
        couloir.numpy.install(limit="256MiB")
        os.chdir("/")
        def hoard(): return np.empty(200 << 20, np.uint8)
        def later(): return np.empty(100 << 20, np.uint8)
        held = hoard()
        for _ in range(1000):
            with contextlib.suppress(MemoryError):
                later()
        del held
        held = later()
        """,
        cwd=tmp_path,
        COULOIR_PROFILE="heap.pb",
    )
    assert result.stderr == f"couloir: the profile at a limit is in {tmp_path}/heap.pb\n"
    assert sorted(file.name for file in tmp_path.iterdir()) == ["heap.exit.pb", "heap.pb"]
    assert holders(tmp_path / "heap.pb")["hoard"][0] == 200 * MIB
    assert holders(tmp_path / "heap.exit.pb") == {"later": (100 * MIB, 100 * MIB), "<module>": (0, 100 * MIB)}


@needs_pprof
def test_a_resized_array_counts_once_and_c_between_frames_is_passed_over(python, tmp_path):
    python(
        """
        import couloir.numpy, numpy as np
        couloir.numpy.install()
        class Cache:
            def grow(self, size): array.resize(size, refcheck=False)
        array = np.empty(32 << 20, np.uint8)
        list(map(Cache().grow, [64 << 20, 96 << 20, 48 << 20]))
        """,
        COULOIR_PROFILE=tmp_path / "heap.pb",
    )
    method = "Cache.grow" if sys.version_info >= (3, 11) else "grow"
    assert holders(tmp_path / "heap.pb") == {method: (48 * MIB, 48 * MIB), "<module>": (0, 48 * MIB)}


def test_a_call_that_cannot_write_says_why(python, tmp_path):
    code = """
        import couloir, pytest
        with pytest.raises({}, match={!r}):
            couloir.write_profile("absent/call.pb")
    """
    python(code.format("ValueError", "COULOIR_PROFILE"), cwd=tmp_path, COULOIR_PROFILE="")
    python(code.format("FileNotFoundError", "absent/call.pb"), cwd=tmp_path, COULOIR_PROFILE="heap.pb")
