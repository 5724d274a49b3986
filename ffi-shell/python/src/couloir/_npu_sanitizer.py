"""Tells torch_npu's stream sanitizer of our tensors, as its own allocator does."""

import atexit
import ctypes
import importlib
import sys
from typing import Any

from . import _bindings as c
from . import _npu_shim

# The sanitizer's callbacks for each event, and whether they take the stream. Older releases lack some.
_CALLBACKS = {
    c.COULOIR_NPU_ALLOCATED: ("NPUMemoryAllocationCallbacks", False),
    c.COULOIR_NPU_FREED: ("NPUMemoryDeallocationCallbacks", False),
    c.COULOIR_NPU_STREAM_RECORDED: ("NPURecordStreamCallbacks", True),
    c.COULOIR_NPU_STREAM_ERASED: ("NPUEraseStreamCallbacks", True),
}
_STREAM_MODE = 0


def follow() -> None:
    """TORCH_NPU_SANITIZER starts the sanitizer as torch_npu is imported, and a program can do so later."""
    extension = _npu_shim.torch_npu()._C
    activate = extension._activate_npu_trace

    def activate_and_listen(mode: int) -> Any:
        result = activate(mode)
        _listen_if(mode == _STREAM_MODE)
        return result

    extension._activate_npu_trace = activate_and_listen
    if module := sys.modules.get("torch_npu.npu._sanitizer"):
        _listen_if(module.npu_sanitizer.enabled and module.npu_sanitizer.mode == _STREAM_MODE)


def _listen_if(is_wanted: bool) -> None:
    if is_wanted:
        listen = _npu_shim.shim().couloir_npu_listen
        listen(_listener)
        # Tensors are freed after the interpreter has gone.
        atexit.register(listen, None)


def _tell(event: int, address: int, stream: int | None) -> None:
    name, has_stream = _CALLBACKS[event]
    if callbacks := getattr(importlib.import_module("torch_npu.utils._npu_trace"), name, None):
        callbacks.fire_callbacks(*((address, stream or 0) if has_stream else (address,)))


_listener = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(_tell)
