"""Compares couloir with glibc, jemalloc and tcmalloc under PyTorch and NumPy.

Each run is a new process, the contenders take turns, and the table gives medians. The time is that of the
steps, the first included; the peak is the resident memory of the whole process.
"""

import argparse
import ctypes.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from workloads import WORKLOADS

# What each contender preloads. couloir takes the tensors or arrays, and leaves the rest to glibc.
CONTENDERS = {"glibc": None, "jemalloc": "jemalloc", "tcmalloc": "tcmalloc_minimal", "couloir": None}
Runs = dict[str, list[dict[str, Any]]]


def preload(contender: str) -> str:
    name = CONTENDERS[contender]
    library = ctypes.util.find_library(name) if name else ""
    if library is None:
        sys.exit(f"{contender} is not installed (Debian: libjemalloc2, libtcmalloc-minimal4)")
    return library


def run(workload: str, contender: str, scale: float) -> dict[str, Any]:
    command = [sys.executable, str(Path(__file__).with_name("workloads.py")), workload, f"--scale={scale}"]
    command += ["--couloir"] if contender == "couloir" else []
    output = subprocess.check_output(command, env={**os.environ, "LD_PRELOAD": preload(contender)})
    return dict(json.loads(output))


def print_rows(workload: str, runs: Runs) -> None:
    def median(contender: str, figure: str) -> float:
        return statistics.median(float(run[figure]) for run in runs[contender])

    for contender, rounds in runs.items():
        times = [run["seconds"] for run in rounds]
        seconds, peak = median(contender, "seconds"), median(contender, "peak_mib")
        cells = [
            f"{seconds:.2f}",
            f"{min(times):.2f}",
            f"{max(times):.2f}",
            f"{seconds / median('glibc', 'seconds'):.2f}",
            f"{seconds / median('tcmalloc', 'seconds'):.2f}",
            f"{peak:,.0f}",
            f"{peak / median('glibc', 'peak_mib'):.2f}",
            f"{median(contender, 'cpu_seconds'):.2f}",
            f"{median(contender, 'faults'):,.0f}",
        ]
        print(f"| {workload} | {contender} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=WORKLOADS, help="run this workload; may be repeated")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of steps")
    parser.add_argument("--json", type=Path, help="also write every run to this file")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")

    figures = ["Seconds", "Fastest", "Slowest", "/ glibc", "/ tcmalloc", "Peak MiB", "/ glibc", "CPU s", "Faults"]
    print(f"| Workload | Allocator | {' | '.join(figures)} |")
    print("|---|---|" + "--:|" * len(figures))
    names, results = list(CONTENDERS), {}
    for workload in options.only or WORKLOADS:
        runs: Runs = {contender: [] for contender in names}
        for number in range(options.rounds):
            first = number % len(names)
            for contender in names[first:] + names[:first]:
                runs[contender].append(run(workload, contender, options.scale))
        print_rows(workload, runs)
        results[workload] = runs
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")
        if len({run["digest"] for rounds in runs.values() for run in rounds}) > 1:
            sys.exit(f"the results of {workload} differ between runs")
    print("\nEvery run of a workload gave the same results, bit for bit.")


if __name__ == "__main__":
    main()
