"""The part of `couloir doctor` that needs torch_npu. The program runs it once for each device.

It reads the lines that start with "couloir: ". Each has one JSON value: {"fact": NAME, "text": TEXT}, or
{"begin": NAME} and later that check's "passed", {"skipped": REASON} or {"failed": REASON}.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from . import _compile, _npu_shim
from ._doctor_checks import OPTIONAL_CHECKS, Bench, CheckFailed, CheckSkipped, operators
from ._shim_cache import ShimError

# Settings for the user's own job. The first three would bound the memory, and the next two forbid graphs.
_UNSET = (
    *("PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_NPU_MEMORY_CACHING"),
    *("TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING", "RANK_TABLE_FILE"),
)
# HCCL stays on this host, leaves a running job its ports, and takes buffers of 8 MiB instead of 200.
_HCCL = {
    "HCCL_IF_IP": "127.0.0.1",
    "HCCL_SOCKET_IFNAME": "lo",
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
    "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
    "HCCL_BUFFSIZE": "8",
}
_CONTROL_RAISED = 3
_CONTROL_SECONDS = 120


class _Report:
    def __init__(self) -> None:
        self.has_failure = False

    def say(self, value: object) -> None:
        # The vendor's libraries print here too, and may be in the middle of a line.
        print(f"\ncouloir: {json.dumps(value)}\n", end="", flush=True)

    def fact(self, name: str, text: str) -> None:
        self.say({"fact": name, "text": text})

    def check(self, name: str, run: Callable[[], object]) -> bool:
        self.say({"begin": name})
        try:
            run()
        except CheckSkipped as reason:
            self.say({"skipped": str(reason)})
        except Exception as error:
            self.has_failure = True
            self.say({"failed": _describe(error)})
        else:
            self.say("passed")
            return True
        return False


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, CheckFailed | ShimError) else f"{type(error).__name__}: {error}".strip()


def _version(package: str) -> str:
    """From the metadata, which can be read where the import fails."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _compiler_version() -> str:
    try:
        command = [*_compile.compiler(), "--version"]
        said = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=True)
    except ShimError:
        return "none"
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        return _describe(error)
    return said.stdout.partition("\n")[0]


def _import() -> None:
    # If torch imported torch_npu, its error would hide the cause.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    for name in ("torch", "torch_npu"):
        importlib.import_module(name)


@contextlib.contextmanager
def _in_scratch_folder() -> Iterator[Path]:
    """Leaves the working directory for good, since CANN writes files there, at exit too. Gives the old one."""
    before = Path.cwd()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.chdir(scratch)
        yield before


def _unless_unsupported(bench: Bench, name: str, folder: Path) -> None:
    """Skips a check that raises on torch_npu's own allocator too, as a graph does on a chip that has none."""
    try:
        OPTIONAL_CHECKS[name](bench)
    except CheckFailed:
        raise
    except Exception as error:
        command = [sys.executable, "-m", "couloir._doctor", str(bench.device), "--control", name]
        with contextlib.suppress(subprocess.TimeoutExpired):
            control = subprocess.run(
                command, cwd=folder, capture_output=True, timeout=_CONTROL_SECONDS, check=False
            )
            if control.returncode == _CONTROL_RAISED:
                raise CheckSkipped(f"it fails without couloir too: {_describe(error)}") from error
        raise


def _control(device: int, name: str) -> int:
    _import()
    with _in_scratch_folder():
        bench = Bench(device)
        # A device that cannot even do this proves nothing about the check.
        bench.use_plain_tensors()
        operators(bench)
        try:
            OPTIONAL_CHECKS[name](bench)
        except Exception:
            return _CONTROL_RAISED
    return 0


def _examine(device: int, report: _Report) -> None:
    report.fact("python", platform.python_version())
    report.fact("torch", _version("torch"))
    report.fact("torch_npu", _version("torch_npu"))
    report.fact("compiler", _compiler_version())
    if not (report.check("import torch_npu", _import) and report.check("shim", _npu_shim.shim)):
        return
    report.fact("allocator class", "; ".join(_npu_shim.compare_class().differences) or "known")

    bench = Bench(device)

    def plain_tensors() -> None:
        bench.install_couloir()
        bench.use_plain_tensors()
        operators(bench)

    with _in_scratch_folder() as folder:
        if report.check("plain tensors", plain_tensors) and report.check(
            "stitch tensors", bench.use_stitched_tensors
        ):
            report.check("operators", partial(operators, bench))
            for name in OPTIONAL_CHECKS:
                report.check(name, partial(_unless_unsupported, bench, name, folder))


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m couloir._doctor")
    parser.add_argument("device", type=int)
    parser.add_argument("--control", choices=OPTIONAL_CHECKS, help="run one check on torch_npu's own allocator")
    arguments = parser.parse_args()
    # This interpreter is already set to install couloir, with the user's settings.
    if os.environ.pop("COULOIR_WITH", "") + os.environ.pop("COULOIR_CHECK", ""):
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    for name in _UNSET:
        os.environ.pop(name, None)
    os.environ.update(_HCCL)

    # After a failure on the device, torch_npu may hang or abort on the way out.
    if arguments.control:
        os._exit(_control(arguments.device, arguments.control))
    report = _Report()
    _examine(arguments.device, report)
    if report.has_failure:
        os._exit(0)


if __name__ == "__main__":
    _main()
