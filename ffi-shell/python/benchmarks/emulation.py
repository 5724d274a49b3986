"""Lets real models train on the simulator, which has few operators.

An emulated operator allocates its outputs, and queues a read of each input and a write of each output. So
allocations, streams and races are those of a real run, and values mean nothing. A collective runs torch_npu's real
process group, with one rank.
"""

import collections
import ctypes
from typing import Any

import torch
import torch_npu
from torch._guards import active_fake_mode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

acl = ctypes.CDLL("libascendcl.so")
# A read touches only this much at each end of a tensor.
END = 4096
# These touch no bytes, so the real ones run.
REAL = """
    _has_compatible_shallow_copy_type _pin_memory _unsafe_view detach empty empty_like empty_strided
    is_pinned is_set_to new_empty new_empty_strided record_stream resize_ set_
""".split()  # noqa: SIM905


def join_fake_world(ranks: int) -> None:
    torch.npu.set_device(0)
    torch.distributed.Backend.backend_capability.setdefault("fake", []).append("npu")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def on_npu(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.device.type == "npu"]


def extent(tensor: Any) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size()) if tensor.numel() else 0


def on_meta(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def shadow(tensor: Any) -> Any:
        is_number = tensor.dim() == 0 and not on_npu(tensor)
        return (
            tensor
            if is_number
            else torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        )

    kwargs = {name: "meta" if name == "device" else value for name, value in kwargs.items() if name != "pin_memory"}
    return operator(*tree_map_only(torch.Tensor, shadow, args), **tree_map_only(torch.Tensor, shadow, kwargs))


class Emulation(TorchDispatchMode):  # type: ignore[misc]
    """With a `lag`, each operator has finished once that many more have been launched."""

    def __init__(self, lag: int | None) -> None:
        super().__init__()
        self.lag, self.unfinished = lag, collections.deque[Any]()
        self.hccl = torch_npu._C._distributed_c10d.ProcessGroupHCCL(torch.distributed.HashStore(), 0, 1)
        self.sinks: dict[int, ctypes.c_void_p] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        inputs, target = on_npu((args, kwargs)), torch.device(kwargs.get("device") or "meta").type
        is_real = name in REAL or operator.is_view or operator.namespace == "profiler" or active_fake_mode()
        if is_real or not (inputs or target == "npu"):
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":
            return self.collective(operator, args, kwargs, inputs)
        if name == "_local_scalar_dense":
            torch.npu.current_stream().synchronize()
            return 0
        if name == "_to_copy" and target == "cpu":
            torch.npu.current_stream().synchronize()
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)

        schema = operator._schema
        given = {each.name: value for each, value in zip(schema.arguments, args, strict=False)} | kwargs
        written = on_npu(
            [given.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        )
        result: Any
        if name == "all_gather_copy_in":
            written, result = [args[1]], (args[1].narrow(0, args[3] * args[4], args[3]), args[1])
        elif schema.is_mutable:
            result = (written or args)[0] if schema.returns else None
        else:
            shapes = on_meta(operator, args, kwargs)
            result = tree_map_only(
                torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="npu"), shapes
            )
            written = on_npu(result)
        self.launch(inputs, written)
        return result

    def collective(self, operator: Any, args: Any, kwargs: dict[str, Any], tensors: list[Any]) -> Any:
        by_size = sorted(tensors, key=lambda tensor: tensor.numel())
        for tensor in {tensor.untyped_storage().data_ptr(): tensor for tensor in by_size}.values():
            self.hccl.allreduce([tensor.view(-1)]).wait()
        return on_meta(operator, args, kwargs)

    def launch(self, read: list[Any], written: list[Any]) -> None:
        handle, address, size = torch.npu.current_stream().npu_stream, ctypes.c_void_p, ctypes.c_size_t
        if handle not in self.sinks:
            acl.aclrtMalloc(ctypes.byref(self.sinks.setdefault(handle, address())), size(END), 0)
        for tensor in filter(extent, read):
            length = min(extent(tensor), END)
            for start in (tensor.data_ptr(), tensor.data_ptr() + extent(tensor) - length):
                acl.couloirSimCopy(address(handle), self.sinks[handle], address(start), size(length))
        for tensor in filter(extent, written):
            if tensor.is_contiguous():
                acl.couloirSimFill(
                    address(handle), address(tensor.data_ptr()), size(extent(tensor)), ctypes.c_uint64(0)
                )
        if self.lag is not None:
            self.unfinished.append(torch.npu.current_stream().record_event())
            if len(self.unfinished) > self.lag:
                self.unfinished.popleft().synchronize()
