"""A stand-in for the torch_npu package: the calls that couloir makes, and a way for tests to play tensors."""

import ctypes
import functools
import sys
from pathlib import Path

import torch

from .version import __version__  # noqa: F401

# torch_npu.npu and torch_npu.npu.memory are this module too.
npu = memory = sys.modules[__name__]
library = ctypes.CDLL(str(Path(__file__).with_name("lib") / "libtorch_npu.so"))
library.use_stream.restype = ctypes.c_void_p
initialise = functools.cache(lambda: library.initialise())
installed = None


def call(name, *arguments):
    function = library[f"call_{name}"]
    function.restype = ctypes.c_char_p
    if failure := function(*arguments):
        kind, _, text = failure.decode().partition(":")
        raise (torch.OutOfMemoryError if kind == "OutOfMemoryError" else RuntimeError)(text)


def hook(name, *arguments):
    call(name, ctypes.c_void_p(installed.hooks[name]), *arguments)


def current_device():
    initialise()
    return library.get_device()


def use_stream(number, device=0):
    initialise()
    return ctypes.c_void_p(library.use_stream(device, number))


class NPUPluggableAllocator:
    def __init__(self, path, alloc_name, free_name):
        plug_in = ctypes.CDLL(path)
        self.alloc, self.free, self.hooks = plug_in[alloc_name], plug_in[free_name], {}

    def allocator(self):
        return self

    def __getattr__(self, setter):
        if f"void {setter}(" not in (Path(__file__).with_name("include") / PLUGGABLE_HEADER).read_text():
            raise AttributeError(setter)
        return functools.partial(self.hooks.__setitem__, setter.removeprefix("set_").removesuffix("_fn"))


PLUGGABLE_HEADER = "torch_npu/csrc/npu/NPUPluggableAllocator.h"


def change_current_allocator(allocator):
    global installed
    if initialise.cache_info().currsize:
        raise RuntimeError("Can't swap an already initialized allocator")
    installed = allocator


class MemPool:
    def __init__(self, allocator):
        self.plug_in = allocator


class Block:
    """A tensor's storage, or a MemPool's segment, on one stream."""

    def __init__(self, size, stream=0, device=0, pool=None):
        self.plug_in, self.size, self.device = pool.plug_in if pool else installed, size, device
        self.stream, self.data = use_stream(stream, device), ctypes.c_void_p()
        call("alloc", self.plug_in.alloc, ctypes.c_size_t(size), ctypes.byref(self.data))
        self.address = self.data.value

    def record_stream(self, stream, device=0):
        hook("record_stream", self.data, device, stream)

    def free(self):
        self.plug_in.free(self.data, ctypes.c_size_t(self.size), self.device, self.stream)
