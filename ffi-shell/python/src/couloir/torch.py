"""PyTorch's CPU tensors in couloir's host pool."""

import ctypes

import torch

from . import _compile, _native
from ._compile import ShimError
from ._installation import Installation

__all__ = ["ShimError", "install"]


def install(*, limit: float | str | None = None) -> Installation:
    """Allocates new CPU tensors from couloir, in every thread. Existing tensors stay where they are.

    The first call with each version of torch compiles a small shim, and raises `ShimError` if it cannot.
    In a `with` block, the previous allocator takes over again at the end. `limit` is passed to
    `couloir.set_limit`.
    """
    shim, pool = _shim(), _native.host_pool()
    if limit is not None:
        pool.set_limit(limit)
    if not shim.couloir_torch_cpu_install(pool.handle):
        raise _native.Error("another library has replaced couloir as the CPU allocator of torch")
    return Installation(shim.couloir_torch_cpu_uninstall)


@_native.once
def _shim() -> ctypes.CDLL:
    shim = _compile.load("torch_cpu", torch)
    shim.couloir_torch_cpu_install.restype = ctypes.c_bool
    return shim
