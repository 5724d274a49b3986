"""Takes the place of vllm-ascend's `CaMemAllocator`. Each of its tags is a region."""

import contextlib
import gc
import importlib
import threading
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from . import _memory, _npu_shim, torch_npu
from ._native import Error


def install() -> None:
    camem = importlib.import_module("vllm_ascend.device_allocator.camem")
    if camem.CaMemAllocator.instance is not None:
        raise Error("vllm-ascend has already made its own CaMemAllocator")
    torch_npu.install()
    # Every caller goes through `get_instance()`, which returns this if it is set.
    camem.CaMemAllocator.instance = Allocator(camem)


class Allocator:
    def __init__(self, camem: Any) -> None:
        self.default_tag: str = camem.CaMemAllocator.default_tag
        # Each of these is in only some releases.
        self.sleep_persistent_tag: str | None = getattr(camem.CaMemAllocator, "sleep_persistent_tag", None)
        self._deferrable: Collection[str] | None = getattr(camem, "DEFERRABLE_TAGS", None)
        self._tags: list[str] = []
        self._thread = threading.local()

    @contextlib.contextmanager
    def use_memory_pool(self, tag: str | None = None) -> Iterator[None]:
        tag = self.default_tag if tag is None else tag
        # Connectors register the cache for transfers.
        region, was_inside = torch_npu.region(tag, aligned=tag == "kv_cache"), self._is_inside_pool()
        if tag not in self._tags:
            self._tags.append(tag)
        # The original can allocate under a tag that is asleep, and a region cannot.
        torch_npu.wake(tag)
        self._thread.is_inside_pool = True
        try:
            with region:
                yield
        finally:
            self._thread.is_inside_pool = was_inside

    def use_allocation_tag(self, tag: str) -> contextlib.AbstractContextManager[None]:
        """Only what is allocated inside a pool has a tag."""
        return self.use_memory_pool(tag) if self._is_inside_pool() else contextlib.nullcontext()

    def sleep(self, offload_tags: Collection[str] | str | None = None, discardable: Collection[int] = ()) -> None:
        offloaded = _as_tags(self.default_tag if offload_tags is None else offload_tags)
        # First, so that garbage is not saved.
        gc.collect()
        for tag in self._tags:
            if tag != self.sleep_persistent_tag:
                _sleep(tag, discardable if tag == "weights" else (), is_offloaded=tag in offloaded)
        _npu_shim.torch_npu().npu.empty_cache()

    def discard(self, tags: Collection[str] | str) -> None:
        for tag in _as_tags(tags).intersection(self._tags):
            _sleep(tag, (), is_offloaded=False)

    def wake_up(self, tags: Collection[str] | str | None = None) -> None:
        wanted = _as_tags(self._tags if tags is None else tags)
        for tag in self._tags:
            if tag in wanted or (self._deferrable is not None and tag not in self._deferrable):
                torch_npu.wake(tag)

    def get_current_usage(self) -> int:
        """Like the original's, it includes what is asleep."""
        stats = (_memory.memory_stats(torch_npu.region(tag)) for tag in self._tags)
        return sum(max(s["reserved_bytes.all.current"], s["allocated_bytes.all.current"]) for s in stats)

    def release_pools(self) -> None:
        """The original must drop its MemPools before the interpreter ends. A region has none."""

    def _is_inside_pool(self) -> bool:
        return getattr(self._thread, "is_inside_pool", False)


def _as_tags(tags: Iterable[str] | str) -> set[str]:
    return {tags} if isinstance(tags, str) else set(tags)


def _sleep(tag: str, discardable: Collection[int], is_offloaded: bool) -> None:
    if not torch_npu.is_asleep(tag):
        # The original keeps its pinned memory too, so that only the first sleep is slow.
        torch_npu.keep_backup(tag, keep=is_offloaded and not discardable)
        torch_npu.sleep(tag, discard=discardable if is_offloaded else True)
