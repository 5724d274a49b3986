"""The peak memory of the real FSDP1, FSDP2 and DDP under torch_npu, on the simulator, as one rank of eight."""

import argparse
import functools
from typing import Any

import torch
from emulation import Emulation, join_fake_world
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch_npu_allocators import CONTENDERS, MIB, acl, gauge, host_waits, measure

from couloir import _npu_shim

RANKS, LAYERS, WIDTH, TOKENS = 8, 6, 4096, 2048


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 3 * WIDTH, bias=False, device="npu")
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False, device="npu")

    def forward(self, x: Any) -> Any:
        return x + self.down(torch.relu(self.up(x)))


def with_fsdp1(model: Any) -> Any:
    precision = fsdp.MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    policy = fsdp.wrap.ModuleWrapPolicy([Layer])
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, mixed_precision=precision, device_id=torch.device("npu:0")
    )


def with_fsdp2(model: Any) -> Any:
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    shard = functools.partial(fsdp.fully_shard, mesh=init_device_mesh("npu", (RANKS,)), mp_policy=policy)
    for layer in model:
        shard(layer)
    return shard(model)


def with_ddp(model: Any) -> Any:
    # The fake process group's own future has no tensor.
    def all_reduce(state, bucket):  # type: ignore[no-untyped-def]
        torch.distributed.all_reduce(bucket.buffer())
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model = nn.parallel.DistributedDataParallel(model.bfloat16(), init_sync=False)
    model.register_comm_hook(None, all_reduce)
    return model


WRAPPERS = {"FSDP1": with_fsdp1, "FSDP2": with_fsdp2, "DDP": with_ddp}
# The simulator's patience, and the emulation's lag. The last is the simulator's default, in which a device is
# faster for whoever polls it more.
PACES = {"keeps up": (0, None), "is 64 operators behind": (1 << 30, 64), "finishes at the ninth query": (8, None)}


def train(wrapper: str, steps: int, patience: int, lag: int | None) -> tuple[int, int, int]:
    """The peak MiB, the races, and the times that couloir made the host wait."""
    acl.couloirSimSet(b"patience", str(patience).encode())
    join_fake_world(RANKS)
    with Emulation(lag):
        model = WRAPPERS[wrapper](nn.Sequential(*(Layer() for _ in range(LAYERS))))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
        torch.npu.synchronize()
        torch.npu.empty_cache()
        acl.couloirSimResetPeaks()
        waits = host_waits()
        for _ in range(steps):
            for _ in range(2):
                batch = torch.zeros(TOKENS, WIDTH, device="npu", dtype=torch.bfloat16, requires_grad=True)
                model(batch).float().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            # As reading the loss does.
            torch.npu.current_stream().synchronize()
    return gauge("peak_physical") // MIB, gauge("violations"), host_waits() - waits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    _npu_shim.shim()
    print(
        "| | The device |", *(f"{each}, MiB |" for each in CONTENDERS), "couloir / expandable | Races | Our waits |"
    )
    for wrapper in WRAPPERS:
        for name, pace in PACES.items():
            peaks, races, waits = zip(
                *(measure(each, train, wrapper, steps, *pace) for each in CONTENDERS), strict=True
            )
            print(f"| {wrapper} | {name} |", *(f"{peak:,} |" for peak in peaks), end=" ")
            print(f"{peaks[0] / peaks[2]:.2f} | {sum(races)} | {waits[0]} |", flush=True)


if __name__ == "__main__":
    main()
