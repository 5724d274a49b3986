import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import couloir

WORKSPACE = Path(__file__).resolve().parents[3]


def run_python(code, *, cwd=None, **env):
    """Runs code in a new interpreter, and returns the result once it has exited cleanly."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    env = {**os.environ, **{name: str(value) for name, value in env.items()}}
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def python():
    return run_python


@pytest.fixture(scope="session")
def cargo_built():
    """Builds a package of the workspace, and gives the path of one of its files."""

    def build(package, file):
        subprocess.run(["cargo", "build", "-q", "--release", "-p", package], cwd=WORKSPACE, check=True)
        return WORKSPACE / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / file

    return build


@pytest.fixture(scope="session")
def simulator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sim")
    subprocess.run([WORKSPACE / "tests/sim/install.sh", folder], check=True)
    return folder / "libascendcl.so"


@pytest.fixture(autouse=True)
def no_garbage_or_limit_from_another_test():
    gc.collect()
    yield
    couloir.set_limit(None)
