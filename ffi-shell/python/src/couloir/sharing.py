"""NPU tensors for other processes, with no copy. Both sides need `couloir.torch_npu.install()`.

`torch.multiprocessing` works without this, and opens a tensor's pages to every process. Here they are only for the
processes that are named, and one that is killed holds nothing back.
"""

import contextlib
import ctypes
import importlib
import operator
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from . import _bindings as c
from . import _native, _npu_shim, _pools, torch_npu
from ._native import library

__all__ = ["ANY_PROCESS", "Export", "export", "import_tensor", "own_pages", "process_id"]

#: In place of a process's id: every process that can use the device.
ANY_PROCESS = 2**64 - 1
# NCHW, NHWC, ND and NCDHW.
_PLAIN_FORMATS = (0, 1, 2, 30)


def process_id() -> int:
    """The id by which an exporter allows this process. It is not `os.getpid()`."""
    return _pools.find("npu").number("process_id")


@contextlib.contextmanager
def own_pages() -> Iterator[None]:
    """Gives each of this thread's new tensors pages that no other will ever have: an importer sees only it."""
    _pools.find("npu")
    outer = _npu_shim.shim().couloir_npu_choose_own_pages(True)
    try:
        yield
    finally:
        _npu_shim.shim().couloir_npu_choose_own_pages(outer)


class Export:
    """Keeps a tensor's memory where others can import it, until it is closed or dropped. `export` makes it."""

    def __init__(self, handle: Any, storage: Any) -> None:
        # The storage is kept, so that torch_npu's own cache gives its block to no other tensor.
        self._end = weakref.finalize(self, lambda _: library.couloir_export_destroy(handle), storage)
        data = c.couloir_range()
        _native.check(library.couloir_export_bytes(handle, ctypes.byref(data)))
        #: What `import_tensor` takes, to be sent in any way.
        self.bytes: bytes = ctypes.string_at(data.addr, data.len)

    def close(self) -> None:
        """Ends the export. Call it once the importers have dropped their tensors."""
        self._end()

    def __enter__(self) -> "Export":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def export(tensor: Any, to: int | Iterable[int]) -> Export:
    """Lets the processes whose `process_id()` is in `to` import a contiguous tensor. It waits for no work.

    They can reach whatever else lies on the tensor's pages, now or later, unless it was made under `own_pages()`.
    """
    ids = [operator.index(each) for each in (to if isinstance(to, Iterable) else [to])]
    if not all(0 <= each <= ANY_PROCESS for each in ids):
        raise ValueError(f"expected ids from process_id(), not {ids}")
    if not tensor.is_contiguous() or tensor.nbytes == 0:
        raise ValueError("only a contiguous tensor that is not empty can be exported")
    pool = next((pool for pool in torch_npu._open_pools() if pool.owns(tensor.data_ptr())), None)
    if pool is None:
        raise ValueError("the tensor is not in one of couloir's NPU pools")
    if _npu_shim.torch_npu().get_npu_format(tensor) not in _PLAIN_FORMATS:
        raise ValueError("the tensor is in one of the NPU's private formats, which an importer would misread")
    allowed = (ctypes.c_uint64 * len(ids))(*ids)
    handle = pool.result("export", c.couloir_export, tensor.data_ptr(), tensor.nbytes, allowed, len(ids))
    return Export(handle, tensor.untyped_storage())


def import_tensor(data: bytes) -> Any:
    """The bytes of an export, as a `uint8` tensor on the current NPU: `view` gives it a type and a shape.

    It stays valid even if the exporter dies. Its memory is unmapped when it and its views are gone.
    """
    torch, data = importlib.import_module("torch"), bytes(memoryview(data))
    handle, place = _pools.find("npu").result("import", c.couloir_import, data, len(data)), c.couloir_range()
    try:
        _native.check(library.couloir_import_range(handle, ctypes.byref(place)))
        # This makes a storage that holds an import of its own. There is no counter or event of torch_npu's.
        device = torch.npu.current_device()
        storage = torch.UntypedStorage._new_shared_npu(device, data, place.len, 0, b"", 0, b"", False)
    finally:
        library.couloir_import_destroy(handle)
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (place.len,), (1,))
