"""What `import torch_memory_saver` gives under COULOIR_WITH=sglang: that package's interface, on regions."""

import contextlib
from collections.abc import Iterator
from typing import Any

from couloir import _npu_shim, torch_npu

__all__ = ["TorchMemorySaver", "configure_subprocess", "torch_memory_saver"]


def configure_subprocess() -> contextlib.AbstractContextManager[None]:
    """A child has nothing to preload: it inherits COULOIR_WITH."""
    return contextlib.nullcontext()


class TorchMemorySaver:
    enabled = True
    # Programs set this to choose how the original hooks the allocator.
    hook_mode = "torch"

    def __init__(self) -> None:
        # By tag, and by whether the contents are saved, which the original decides for each allocation.
        self._regions: dict[tuple[str, bool], torch_npu.Region] = {}

    @contextlib.contextmanager
    def region(self, tag: str = "default", enable_cpu_backup: bool = False) -> Iterator[None]:
        torch_npu.install()
        # The cache is registered for transfers.
        region = torch_npu.region(f"{tag}+backup" if enable_cpu_backup else tag, aligned=tag == "kv_cache")
        with self._regions.setdefault((tag, bool(enable_cpu_backup)), region):
            yield

    @contextlib.contextmanager
    def cuda_graph(
        self,
        cuda_graph: Any,
        *arguments: Any,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        **options: Any,
    ) -> Iterator[None]:
        # The capture's own state is allocated as it begins, and must not be discarded with the tag.
        with (
            _npu_shim.torch_npu().npu.graph(cuda_graph, *arguments, **options),
            self.region(tag, enable_cpu_backup),
        ):
            yield

    @contextlib.contextmanager
    def disable(self) -> Iterator[None]:
        torch_npu.install()
        with torch_npu.region(None):
            yield

    def pause(self, tag: str | None = None) -> None:
        for (name, is_saved), region in list(self._regions.items()):
            if tag in (None, name):
                torch_npu.sleep(region, discard=not is_saved)

    def resume(self, tag: str | None = None) -> None:
        for (name, _), region in list(self._regions.items()):
            if tag in (None, name):
                torch_npu.wake(region)


torch_memory_saver = TorchMemorySaver()
