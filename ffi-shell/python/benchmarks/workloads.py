"""Runs one workload in this process and prints its figures as JSON. compare.py starts it."""

import argparse
import hashlib
import importlib
import json
import random
import resource
import time
from collections.abc import Callable, Iterator
from typing import Any

# Set-up returns the steps. Each yields its result, so that contenders can be seen to agree.
Steps = Iterator[Any]


def mobilenet(steps: int) -> Steps:
    """MobileNetV3-large inference on batches of 4 to 16 square images, 224 to 512 pixels a side."""
    import torch
    import torchvision

    torch.manual_seed(0)
    shapes = random.Random(0)
    model = torchvision.models.mobilenet_v3_large()
    # With its initial batch statistics the model gives nearly the same answer to any input.
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model(torch.randn(2, 3, 64, 64))
    model.eval()

    def step() -> Any:
        batch, side = shapes.randint(4, 16), shapes.randrange(224, 513, 32)
        with torch.inference_mode():
            return model(torch.randn(batch, 3, side, side)).numpy()

    return (step() for _ in range(steps))


def transformer(steps: int) -> Steps:
    """AdamW training of a four-layer language model of width 256, on 8 sequences of 64 to 256 tokens."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    shapes, words, width = random.Random(0), 8000, 256
    layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(words, width), *layers, nn.Linear(width, words))
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> Any:
        tokens = torch.randint(words, (8, shapes.randrange(64, 257, 16)))
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach().numpy()

    return (step() for _ in range(steps))


def tiny_tensors(steps: int) -> Steps:
    """A recurrent cell of width 16 on one sample, so that calling each operator is all of the work."""
    import torch

    torch.manual_seed(0)
    weights = torch.randn(16, 16)

    def step() -> Any:
        state = torch.ones(1, 16)
        for _ in range(5_000):
            state = torch.tanh(state @ weights + 0.1)
        return state.numpy()

    return (step() for _ in range(steps))


def pipeline(steps: int) -> Steps:
    """Standardising, filtering and reducing tables of 20 to 120 MB, with a temporary for each operation."""
    import numpy as np

    shapes, numbers = random.Random(0), np.random.default_rng(0)

    def step() -> Any:
        table = numbers.random((shapes.randint(40_000, 240_000), 64))
        scores = (table - table.mean(axis=0)) / table.std(axis=0)
        features = np.concatenate([np.where(scores > 0, scores, 0.1 * scores), np.sqrt(table)], axis=1)
        kept = features[scores[:, 0] > -1]
        return (np.diff(kept, axis=0) ** 2).sum(axis=0)

    return (step() for _ in range(steps))


def tiny_arrays(steps: int) -> Steps:
    """Arithmetic on arrays of three numbers, for which NumPy has a cache of its own."""
    import numpy as np

    def step() -> Any:
        position, speed = np.ones(3), np.zeros(3)
        for _ in range(20_000):
            speed = speed - position * 0.01
            position = position + speed * 0.01
        return position

    return (step() for _ in range(steps))


# Each workload's framework, and its number of steps.
WORKLOADS: dict[str, tuple[Callable[[int], Steps], str, int]] = {
    "mobilenet": (mobilenet, "torch", 12),
    "transformer": (transformer, "torch", 6),
    "tiny_tensors": (tiny_tensors, "torch", 20),
    "pipeline": (pipeline, "numpy", 6),
    "tiny_arrays": (tiny_arrays, "numpy", 8),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--couloir", action="store_true", help="install couloir first")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of steps")
    options = parser.parse_args()
    set_up, framework, count = WORKLOADS[options.workload]
    if options.couloir:
        importlib.import_module(f"couloir.{framework}").install()

    steps, digest = set_up(max(1, round(count * options.scale))), hashlib.sha256()
    before, started = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    for result in steps:
        digest.update(result.tobytes())
    seconds, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF)
    figures = {
        "seconds": seconds,
        "cpu_seconds": after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime,
        "faults": after.ru_minflt - before.ru_minflt,
        "peak_mib": after.ru_maxrss / 1024,
        "digest": digest.hexdigest(),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
