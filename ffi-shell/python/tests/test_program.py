"""The `couloir` program in the wheel."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import couloir

SCRIPT, MODULE = [Path(sys.executable).with_name("couloir")], [sys.executable, "-m", "couloir"]


@pytest.fixture(params=[SCRIPT, MODULE], ids=["script", "module"])
def program(request, tmp_path):
    def run(*arguments):
        # Neither cargo nor another copy of the program is on this PATH.
        command, env = [*request.param, *arguments], {"PATH": str(tmp_path)}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=False)

    return run


def test_it_has_the_version_of_the_package(program):
    result = program("--version")
    assert (result.returncode, result.stdout) == (0, f"couloir {couloir.__version__}\n")


def test_doctor_checks_the_host(program):
    result = program("doctor", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["passed"] > 0


def test_report_draws_a_recording(program, python, tmp_path):
    trace, page = tmp_path / "a trace.csv", tmp_path / "page.html"
    python("import couloir.numpy, numpy; couloir.numpy.install(); numpy.ones(1 << 20)", COULOIR_TRACE=trace)
    result = program("report", trace, "-o", page)
    assert result.returncode == 0, result.stderr
    assert "<svg" in page.read_text()


def test_its_status_and_message_reach_the_caller(program):
    result = program("no-such-command")
    assert result.returncode == 2
    assert "Usage: couloir " in result.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["help"], []])
def test_the_help_has_the_programs_commands_and_the_packages(program, arguments):
    result = program(*arguments)
    assert result.returncode == (0 if arguments else 2)
    said = result.stdout if arguments else result.stderr
    assert said.index("  doctor ") < said.index("  build-shims ")


@pytest.mark.parametrize("has_torch_npu", [False, True])
def test_doctor_is_told_of_a_python_that_has_torch_npu(python, tmp_path, has_torch_npu):
    # With no __init__.py it is only a folder of that name.
    (tmp_path / "torch_npu").mkdir()
    if has_torch_npu:
        (tmp_path / "torch_npu/__init__.py").write_text("raise SystemExit('imported')")
    code = """
        import sys, couloir.__main__ as launcher
        launcher._PROGRAM, sys.argv[1:] = "/bin/echo", ["doctor", "--json"]
        launcher._main()
    """
    expected = f"doctor --json --python {sys.executable}" if has_torch_npu else "doctor --json"
    assert python(code, PYTHONPATH=tmp_path).stdout.strip() == expected
