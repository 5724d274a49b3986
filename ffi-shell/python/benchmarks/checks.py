"""Measures what COULOIR_CHECK costs under PyTorch and NumPy on the host, beside AddressSanitizer's runtime.

Each run is a new process, the contenders take turns, and the table compares medians with couloir unchecked.
AddressSanitizer is preloaded, so it too needs no rebuild. It then guards and quarantines what `malloc` gives.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from workloads import WORKLOADS

CONTENDERS = ["off", "sample", "1", "2", "AddressSanitizer"]


def environment(contender: str) -> dict[str, str]:
    if contender != "AddressSanitizer":
        return {"COULOIR_CHECK": contender}
    asan = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    # It can intercept C++ exceptions only if their library is loaded with it. By name, that is Python's own.
    return {"LD_PRELOAD": f"{asan} libstdc++.so.6", "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0"}


def run(workload: str, contender: str, scale: float) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("workloads.py")), workload, f"--scale={scale}"]
    command += [] if contender == "AddressSanitizer" else ["--couloir"]
    env = {**os.environ, "COULOIR_WITH": "off", **environment(contender)}
    return dict(json.loads(subprocess.check_output(command, env=env)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=WORKLOADS, help="run this workload; may be repeated")
    parser.add_argument("--against", action="append", choices=CONTENDERS[1:], help="run this contender; likewise")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of steps")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    names = ["off", *(options.against or CONTENDERS[1:])]
    print("| Workload | Check | Seconds | Fastest | Slowest | Time / off | Peak MiB | Peak / off |")
    print("|---|---|" + "--:|" * 6)
    for workload in options.only or WORKLOADS:
        runs: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
        for number in range(options.rounds):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                runs[name].append(run(workload, name, options.scale))
        times = {name: [each["seconds"] for each in rounds] for name, rounds in runs.items()}
        peaks = {name: statistics.median(each["peak_mib"] for each in rounds) for name, rounds in runs.items()}
        for name in names:
            seconds, off = statistics.median(times[name]), statistics.median(times["off"])
            cells = f"{seconds:.2f} | {min(times[name]):.2f} | {max(times[name]):.2f} | {seconds / off:.3f}"
            print(
                f"| {workload} | {name} | {cells} | {peaks[name]:,.0f} | {peaks[name] / peaks['off']:.3f} |",
                flush=True,
            )
        if len({each["digest"] for rounds in runs.values() for each in rounds}) > 1:
            sys.exit(f"the results of {workload} differ between runs")
    print("\nEvery run of a workload gave the same results, bit for bit.")


if __name__ == "__main__":
    main()
