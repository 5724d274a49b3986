"""A memory manager for Huawei Ascend accelerators and their hosts.

`couloir.torch.install()`, `couloir.numpy.install()` and `couloir.torch_npu.install()` put a framework on it.
The functions here watch and steer the pools behind them.
"""

import importlib
from typing import TYPE_CHECKING

from . import _logging, _native
from ._checks import catch_memory_bugs, check_memory, explain_address
from ._installation import Installation
from ._memory import empty_cache, get_limit, memory_stats, reset_peak_memory_stats, set_limit
from ._native import Error, MemoryBug
from ._profile import write_profile
from ._recording import Recording, dump_snapshot, mark_step, record

__all__ = [
    "Error",
    "Installation",
    "MemoryBug",
    "Recording",
    "catch_memory_bugs",
    "check_memory",
    "dump_snapshot",
    "empty_cache",
    "explain_address",
    "get_limit",
    "library_path",
    "mark_step",
    "memory_stats",
    "record",
    "reset_peak_memory_stats",
    "set_limit",
    "write_profile",
]
__version__: str = _native.library.couloir_version().decode()
_logging.start()


def library_path() -> str:
    """The path of the libcouloir_ffi.so that this package carries."""
    return str(_native.LIBRARY)


if TYPE_CHECKING:
    from . import numpy as numpy
    from . import sharing as sharing
    from . import torch as torch
    from . import torch_npu as torch_npu
else:

    def __getattr__(name: str) -> object:
        # Each of these imports its framework, so it waits until it is wanted.
        if name in ("numpy", "sharing", "torch", "torch_npu"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
