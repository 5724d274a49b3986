"""An image that one user builds with a compiler, and another runs with none."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import couloir

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")

# The interpreter may be in root's home, so the imports come first.
RUN_AS_NOBODY = """
import os, torch, couloir.torch
os.setgroups([]), os.setgid(65534), os.setuid(65534)
os.environ.update(PATH="", HOME="/nonexistent")
couloir.torch.install()
tensor = torch.ones(1 << 20)
print(couloir.memory_stats()["requested_bytes.all.current"] >= tensor.nbytes)
"""


@pytest.fixture
def image():
    """A folder that all can read, with a copy of the package."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copytree(Path(couloir.__file__).parent, folder / "couloir")
        (folder / "tmp").mkdir()
        (folder / "tmp").chmod(0o1777)
        yield folder


def python_in(image, *arguments, umask=0o022, **env):
    inherited = {name: value for name, value in os.environ.items() if name not in ("COULOIR_CACHE_DIR", "CXX")}
    env = {**inherited, "XDG_CACHE_HOME": image / "home", "TMPDIR": image / "tmp", **env}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=image, env=env, umask=umask, capture_output=True, text=True, timeout=120)


def build_shims(image, *arguments, **options):
    return python_in(image, "-m", "couloir", "build-shims", *arguments, **options)


@as_root
def test_another_user_finds_what_was_built_ahead_whatever_the_umask(image):
    assert "ShimError" in python_in(image, "-c", RUN_AS_NOBODY).stderr
    built = build_shims(image, umask=0o077)
    assert built.stdout.startswith(f"torch: {image}/couloir.shims/torch_cpu-"), built.stderr
    after = python_in(image, "-c", RUN_AS_NOBODY)
    assert after.stdout == "True\n", after.stderr


@as_root
def test_another_user_can_read_the_cache_that_install_filled(image):
    python_in(image, "-c", "import couloir.torch; couloir.torch.install()", COULOIR_CACHE_DIR=image / "cache")
    after = python_in(image, "-c", RUN_AS_NOBODY, COULOIR_CACHE_DIR=image / "cache")
    assert after.stdout == "True\n", after.stderr


def test_where_the_package_cannot_be_written_to_it_uses_the_cache_and_says_so(image):
    (image / "couloir.shims").write_text("a file is in the way")
    built = build_shims(image, "torch", COULOIR_CACHE_DIR=image / "cache")
    assert built.returncode == 0
    assert f"other users need COULOIR_CACHE_DIR={image}/cache," in built.stderr
    assert len(list(image.glob("cache/torch_cpu-*.so"))) == 1


@pytest.mark.parametrize(
    ("arguments", "env", "status", "message"),
    [
        (["numpy"], {}, 2, "none for 'numpy'"),
        (["torch_npu"], {}, 1, "torch_npu is not installed"),
        ([], {"CXX": "absent-c++"}, 1, "CXX=absent-c++ was not found"),
    ],
)
def test_what_cannot_be_built_fails_the_command(image, arguments, env, status, message):
    result = build_shims(image, *arguments, **env)
    assert result.returncode == status
    assert message in result.stderr
    assert "Traceback" not in result.stderr
