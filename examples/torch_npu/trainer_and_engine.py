"""A trainer hands each round's weights to an engine on the same NPU, with no copy. The engine sleeps in between.

COULOIR_WITH=torch_npu python trainer_and_engine.py
"""

from multiprocessing.connection import Connection

import torch
import torch.multiprocessing

import couloir
from couloir.torch_npu import region, sleep, wake

ROUNDS, SIZE = 3, 4 << 20


def engine(trainer: Connection) -> None:
    with region("weights"):
        weights = torch.empty(SIZE, device="npu")
    with region("kv_cache"):
        cache = torch.empty(16 * SIZE, device="npu")
    for _ in range(ROUNDS):
        sleep("kv_cache", discard=True)
        sleep("weights", discard=True)
        asleep = torch.npu.memory_reserved()
        trainer.send("the card is yours")

        update = trainer.recv()  # The trainer's own memory, mapped here.
        imported = couloir.memory_stats()["couloir.imported_bytes"]
        wake("weights")
        weights.copy_(update)
        del update
        wake("kv_cache")
        cache.zero_()
        trainer.send((weights.cpu().mean().item(), imported, asleep))


def main() -> None:
    context = torch.multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    process = context.Process(target=engine, args=(other_end,))
    process.start()
    other_end.close()
    weights = torch.zeros(SIZE, device="npu")
    for step in range(1, ROUNDS + 1):
        pipe.recv()
        weights += 1
        pipe.send(weights)
        mean, imported, asleep = pipe.recv()
        print(
            f"round {step}: the engine read {mean} from {imported >> 20} MiB of ours, and slept in {asleep} bytes"
        )
        if mean != step:
            raise SystemExit("the engine read the wrong weights")
    process.join()
    raise SystemExit(process.exitcode)


if __name__ == "__main__":
    main()
