"""Gives couloir the Chrome traces that torch.profiler writes: check_chrome_trace.py COULOIR."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import profiler

CPU = [profiler.ProfilerActivity.CPU]


def replay(couloir, path, *flags):
    return subprocess.run([couloir, "replay", path, *flags], check=True, capture_output=True, text=True).stdout


def remember(kept):
    kept.append(torch.ones(1 << 18))


def train(path, leaks):
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10))
    optimizer, kept = torch.optim.Adam(model.parameters()), []
    # The profile begins mid-run, with blocks that have no event.
    schedule = profiler.schedule(wait=0, warmup=1, active=5, repeat=1)
    with profiler.profile(activities=CPU, profile_memory=True, with_stack=True, schedule=schedule) as profile:
        for _ in range(6):
            model(torch.randn(128, 256)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if leaks:
                remember(kept)
            profile.step()
    profile.export_chrome_trace(str(path))


def check_training(couloir, path, leaks):
    train(path, leaks)
    events = json.loads(path.read_text())["traceEvents"]
    peak = max(event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]")
    result = json.loads(replay(couloir, path, "--json"))
    assert (result["peak_live_bytes"], result["steps"], result["warnings"]) == (peak, 5, []), result
    growth = [line for line in replay(couloir, path).splitlines() if "grew by" in line]
    assert len(growth) == leaks, growth
    assert all('"aten::ones" from remember' in line and "1.00 MiB a step" in line for line in growth), growth


def check_failure(couloir, path):
    with profiler.profile(activities=CPU, profile_memory=True) as profile:
        kept = torch.ones(1 << 20)
        try:
            torch.empty(1 << 60, dtype=torch.uint8)
        except RuntimeError:
            del kept
    profile.export_chrome_trace(str(path))
    failed = json.loads(replay(couloir, path, "--json"))["failed_request"]
    assert (failed["bytes"], failed["served"]) == (1 << 60, False), failed
    assert replay(couloir, path).startswith("Out of memory because too much was live")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check_failure(sys.argv[1], Path(scratch) / "failure.json")
        for leaks in (False, True):
            check_training(sys.argv[1], Path(scratch) / "training.json", leaks)
