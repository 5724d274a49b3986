"""The simulated Ascend machine, for tests that each need a process of their own."""

import ctypes
import multiprocessing
import os

MIB = 1 << 20


class Machine:
    """Two devices of 64 MiB, with kernels held in a launch queue as torch_npu holds them."""

    def __init__(self, library):
        os.environ.update(COULOIR_SIM_LAUNCH_QUEUE="1", COULOIR_SIM_CAPACITY="64M", COULOIR_ACL_LIB=str(library))
        self.acl = ctypes.CDLL(str(library))

    def __getitem__(self, gauge):
        name, device = gauge if isinstance(gauge, tuple) else (gauge, 0)
        value = ctypes.c_uint64()
        assert self.acl.couloirSimGet(name.encode(), device, ctypes.byref(value)) == 0
        return value.value

    def _launch(self, kernel, stream, address, size, word):
        assert kernel(stream, ctypes.c_void_p(address), ctypes.c_size_t(size), ctypes.c_uint64(word)) == 0

    def fill(self, stream, address, size, word):
        self._launch(self.acl.couloirSimFill, stream, address, size, word)

    def check(self, stream, address, size, word):
        self._launch(self.acl.couloirSimCheck, stream, address, size, word)

    def synchronize(self):
        """Drains the launch queue, and waits for the current device."""
        assert self.acl.couloirSimDrainLaunchQueue() == 0
        assert self.acl.aclrtSynchronizeDevice() == 0


def run_in_child(test):
    child = multiprocessing.get_context("fork").Process(target=test, daemon=True)
    child.start()
    child.join(280)
    child.kill()
    assert child.exitcode == 0, "the child's traceback is in the captured output"
