"""What the doctor runs on a device: ordinary operators, whose results must be the CPU's."""

import ctypes
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _bindings as c
from . import _memory, _pools

Tensor = Any
#: Takes two inputs and an output, on any device.
Work = Callable[[Tensor, Tensor, Tensor], object]

_PAGE = 2 << 20
# A square of float32 that reaches into a fourth page. Its products, of -1, 0 and 1, are exact even in float16.
_SIDE, _PAGES_EACH = 1280, 4
_GUARD_BYTE = 0xA5


class CheckFailed(Exception):
    pass


class CheckSkipped(Exception):
    pass


def _torch() -> Any:
    return importlib.import_module("torch")


class Bench:
    """Two inputs and an output on one device, and the tensors whose pages lie between theirs."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.tensors: list[Tensor] = []
        self._guards: list[Tensor] = []

    def install_couloir(self) -> None:
        # A tight pool stitches whenever it can.
        importlib.import_module("couloir.torch_npu").install(use_env=False, mode="tight", page_size=_PAGE)

    def use_plain_tensors(self) -> None:
        _torch().npu.set_device(self.device)
        self.tensors = [self._square() for _ in range(3)]

    def use_stitched_tensors(self) -> None:
        torch = _torch()
        blank = c.couloir_properties(ctypes.sizeof(c.couloir_properties))
        if not _pools.find(self.device).result("properties", lambda: blank).stitches:
            raise CheckSkipped("couloir does not stitch on this device")
        self.tensors = []
        torch.npu.empty_cache()
        # With its padding, each fills one page. Freeing every other one leaves no two idle pages side by side.
        pages = [torch.empty(_PAGE - 512, dtype=torch.uint8, device="npu") for _ in range(2 * 3 * _PAGES_EACH + 1)]
        self._guards = sorted(pages, key=lambda page: page.data_ptr())[::2]
        del pages
        for guard in self._guards:
            guard.fill_(_GUARD_BYTE)
        torch.npu.synchronize()
        for _ in range(3):
            before = self._stitched_bytes()
            self.tensors.append(self._square())
            if (stitched := self._stitched_bytes() - before) < self.tensors[-1].nbytes:
                raise CheckFailed(f"only {stitched} of a tensor's {self.tensors[-1].nbytes} bytes were stitched")

    def compare(self, on_cpu: Work, on_device: Work | None = None) -> None:
        """Gives the tensors new values, and requires the same of them all after the work."""
        torch = _torch()
        expected = [torch.randint(-1, 2, (_SIDE, _SIDE), dtype=torch.float32) for _ in self.tensors]
        for tensor, values in zip(self.tensors, expected, strict=True):
            tensor.copy_(values)
        on_cpu(*expected)
        (on_device or on_cpu)(*self.tensors)
        torch.npu.synchronize()
        names = ("the first input", "the second input", "the output")
        for name, tensor, values in zip(names, self.tensors, expected, strict=True):
            _require_equal(name, tensor.cpu(), values)
        for guard in self._guards:
            _require_equal("a neighbouring tensor", guard.cpu(), torch.full_like(guard, _GUARD_BYTE, device="cpu"))

    def _square(self) -> Tensor:
        return _torch().empty(_SIDE, _SIDE, dtype=_torch().float32, device="npu")

    def _stitched_bytes(self) -> int:
        return _memory.memory_stats(self.device)["couloir.stitched_bytes"]


def _require_equal(name: str, found: Tensor, expected: Tensor) -> None:
    found, expected = found.flatten(), expected.flatten()
    wrong = found != expected
    if count := int(wrong.sum()):
        first = int(wrong.byte().argmax())
        raise CheckFailed(
            f"{count} of the {len(found)} values of {name} differ from the CPU's. The first, at byte "
            f"{first * found.element_size()}, is {found[first].item()} and not {expected[first].item()}"
        )


def _elementwise(left: Tensor, right: Tensor, output: Tensor) -> None:
    _torch().add(left, right, alpha=3, out=output)
    output.add_(left + 2)
    right.copy_(output)
    left[1:-1].fill_(7)


def operators(bench: Bench) -> None:
    bench.compare(_elementwise)


def _graph(bench: Bench) -> None:
    npu = _torch().npu
    graph = npu.NPUGraph()
    with npu.graph(graph):
        _elementwise(*bench.tensors)
    npu.synchronize()
    # The values come after the capture, so only a replay can get them right.
    for _ in range(2):
        bench.compare(_elementwise, lambda *_: graph.replay())


def _collective(bench: Bench) -> None:
    distributed = importlib.import_module("torch.distributed")

    def gather_and_reduce(left: Tensor, _: Tensor, output: Tensor) -> None:
        distributed.all_gather_into_tensor(output, left)
        distributed.all_reduce(output)

    store = distributed.FileStore(str(Path("store").absolute()), 1)
    distributed.init_process_group("hccl", store=store, rank=0, world_size=1)
    try:
        bench.compare(lambda left, _, output: output.copy_(left), gather_and_reduce)
    finally:
        distributed.destroy_process_group()


def _matmul(bench: Bench) -> None:
    """The cube unit has its own ways to load and store."""
    bench.compare(lambda left, right, output: _torch().mm(left, right.t(), out=output))


#: Those that a chip or a release of CANN may lack.
OPTIONAL_CHECKS: dict[str, Callable[[Bench], None]] = {
    "graph": _graph,
    "collective": _collective,
    "matmul": _matmul,
}
