"""PyTorch's CPU tensors in couloir's host pool."""

import ctypes
from typing import TYPE_CHECKING

import torch

from . import _checks, _compile, _host, _native
from ._installation import Installation
from ._settings import HostSettings
from ._shim_cache import ShimError

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["ShimError", "install"]


def install(
    *, limit: float | str | None = None, decay: float | None = None, **settings: "Unpack[HostSettings]"
) -> Installation:
    """Allocates new CPU tensors from couloir, in every thread. Existing tensors stay where they are.

    The first call with each version of torch compiles a small shim, and raises `ShimError` if it cannot.
    In a `with` block, the previous allocator takes over again at the end. `limit` is passed to
    `couloir.set_limit`. Memory that goes unused for `decay` seconds, 10 at first, goes back to the system.
    The other `settings` count only if this is the first use of the host's pool.
    """
    shim, pool = _shim(), _host.pool(limit, decay, settings)
    _checks.follow_operators(_host.check_level)
    if not shim.couloir_torch_cpu_install(pool.handle):
        raise _native.Error("another library has replaced couloir as the CPU allocator of torch")
    return Installation(shim.couloir_torch_cpu_uninstall)


@_native.once
def _shim() -> ctypes.CDLL:
    return _compile.Shim("torch_cpu", torch).load()
