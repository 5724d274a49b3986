"""The few real modules of vLLM, vllm-ascend and SGLang that deal with memory, without the rest of those servers.

Their wheels must be on the path. Each package's own `__init__` is skipped, and what the modules import from the
rest is supplied here.
"""

import ctypes
import importlib.machinery
import logging
import sys
import types
from pathlib import Path

import torch

_acl = ctypes.CDLL("libascendcl.so")


def _module(name, **members):
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(members)


def _bare_packages(*names):
    for name in names:
        top, *rest = name.split(".")
        folder = Path(importlib.machinery.PathFinder.find_spec(top).origin).parent.joinpath(*rest)
        _module(name, __path__=[str(folder)])


def _memcpy(to, room, source, size, kind):
    return _acl.aclrtMemcpy(
        ctypes.c_void_p(to), ctypes.c_size_t(room), ctypes.c_void_p(source), ctypes.c_size_t(size), kind
    )


def _loaded_library(name):
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if name in line)


def prepare_vllm():
    _bare_packages("vllm", "vllm.utils", "vllm_ascend", "vllm_ascend.patch", "vllm_ascend.patch.platform")
    logger = logging.getLogger("vllm")
    logger.warning_once = logger.warning
    platform = types.SimpleNamespace(
        current_device=lambda: f"npu:{torch.npu.current_device()}",
        mem_get_info=torch.npu.mem_get_info,
        is_integrated_gpu=lambda _: False,
        is_cuda=lambda: False,
        is_rocm=lambda: False,
        device_name="npu",
    )
    _module("vllm.logger", logger=logger, init_logger=lambda _: logger)
    _module("vllm.platforms", current_platform=platform)
    _module("vllm.platforms.interface", in_wsl=lambda: False)
    _module("vllm.utils.system_utils", find_loaded_library=_loaded_library)
    _module("vllm.utils.torch_utils", PIN_MEMORY=True)
    # CANN's Python binding.
    _module("acl", __path__=[])
    _module("acl.rt", memcpy=_memcpy)


def prepare_sglang():
    _bare_packages("sglang", "sglang.srt", "sglang.srt.utils")
    _module("sglang.srt.utils.device", is_xpu=lambda: False)


class Worker:
    """Makes the calls that vllm-ascend's worker makes, on whichever allocator `CaMemAllocator` gives."""

    def __init__(self):
        from vllm_ascend.device_allocator import camem

        self.allocator = camem.CaMemAllocator.get_instance()
        self.backend = None
        if hasattr(camem, "DEFERRABLE_TAGS"):
            from vllm_ascend.device_allocator.sleep_mode_backend import CaMemBackend

            self.backend = CaMemBackend()
        torch.npu.set_device(0)

    def allocate(self, tag, sizes):
        with self.allocator.use_memory_pool(tag=tag):
            return [torch.empty(size, dtype=torch.uint8, device="npu") for size in sizes]

    def sleep(self, level, parameters=()):
        torch.npu.synchronize()
        if self.backend:
            self.backend.suspend({each.untyped_storage().data_ptr() for each in parameters if level == 2})
        else:
            self.allocator.sleep(offload_tags=("weights",) if level == 1 else ())

    def wake_up(self, tags=None):
        self.backend.resume(tags) if self.backend else self.allocator.wake_up(tags=tags)
