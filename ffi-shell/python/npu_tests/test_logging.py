"""What a program hears of couloir, with a logger and without."""

import os
import subprocess
import sys

HANDLER = (
    "import logging, sys; logging.basicConfig(stream=sys.stdout, format='%(levelname)s %(name)s: %(message)s')\n"
)
ALLOCATE = "import torch, torch_npu; torch.empty(1 << 20, device='npu')\n"


def heard(program, **variables):
    """The lines of standard output and of standard error that couloir has written."""
    env = {**os.environ, "COULOIR_WITH": "torch_npu", **variables}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [[line for line in text.splitlines() if "couloir: " in line] for text in (done.stdout, done.stderr)]


def test_a_program_with_no_logger_is_told_that_stitching_is_off():
    output, (warning,) = heard(ALLOCATE, COULOIR_SIM_ALIASING="0")
    assert not output
    assert warning.startswith("couloir: warning: device 0 cannot map a page twice")


def test_a_logger_gets_the_records_instead_and_the_variable_sets_its_level():
    (warning, info), errors = heard(HANDLER + ALLOCATE, COULOIR_SIM_ALIASING="0", COULOIR_LOG="info")
    assert warning.startswith("WARNING couloir: device 0 cannot map a page twice")
    assert info.startswith("INFO couloir: device 0: couloir")
    assert not errors


def test_a_logger_that_is_set_up_late_gets_a_record_of_another_thread():
    late = "import torch, torch_npu, threading\n" + HANDLER
    work = "worker = threading.Thread(target=lambda: torch.empty(8, device='npu')); worker.start(); worker.join()"
    (warning,), _ = heard(late + work, COULOIR_SIM_ALIASING="0")
    assert warning.startswith("WARNING couloir: device 0")


def test_a_handler_gets_a_record_while_the_main_thread_is_blocked():
    program = """
import logging.handlers, queue, threading, torch, torch_npu
records = queue.Queue()
logging.getLogger("couloir").addHandler(logging.handlers.QueueHandler(records))
threading.Timer(0.2, lambda: torch.empty(8, device="npu")).start()
print("couloir: ", records.get(timeout=200).getMessage())
"""
    (warning,), _ = heard(program, COULOIR_SIM_ALIASING="0")
    assert "cannot map a page twice" in warning
