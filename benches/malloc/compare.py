#!/usr/bin/env python3
"""Time and peak resident size of a malloc beside glibc, jemalloc, tcmalloc and mimalloc, as Markdown.

Needs Debian's g++, python3, redis-tools, sqlite3, perl, lua5.4, libjemalloc2, libtcmalloc-minimal4 and libmimalloc.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

from workloads import SUITE, Workload, pattern

OURS = "couloir"
PEERS = {
    "glibc": "libc.so.6",
    "jemalloc": "libjemalloc.so.2",
    "tcmalloc": "libtcmalloc_minimal.so.4",
    "mimalloc": "libmimalloc.so",
}
CALLS = "calls"
# Patterns that time one step: each with its threads and its row.
STEPS = {
    "pair1": (1, "128 KiB"),
    "pair2": (2, "128 KiB, on two threads"),
    "large": (1, "1 MiB"),
    "large_mixed": (1, "0.5 to 4 MiB at random, 16 live"),
    "aligned": (1, "32 KiB aligned to 4 KiB"),
    "aligned_mixed": (1, "4 to 256 KiB at random, so aligned, 16 live"),
    "append": (1, "realloc by 16 bytes, up to 4 MiB"),
}
# Built afresh, so that no allocator is tuned by the caller's variables.
ENV = {"PATH": os.environ["PATH"], "PYTHONMALLOC": "malloc", "PYTHONHASHSEED": "0", "PERL_HASH_SEED": "0"}
# Only turns a deadlock into a failure.
LIMIT = 600

# Figures by row, then by allocator.
Figures = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Sample:
    seconds: float
    mib: float
    output: bytes


def locate(peer: str) -> Path:
    name, _, path = peer.partition("=")
    if path:
        return Path(path).resolve()
    listing = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True)
    found = re.search(rf"^\s*{re.escape(PEERS.get(name, name))}[.\d]* .* => (.*)$", listing, re.MULTILINE)
    if not found:
        sys.exit(f"{name} is not installed: install it, give {name}=PATH, or leave it out of --peers")
    return Path(found[1]).resolve()


def check_served(workload: Workload, library: Path, work: Path) -> None:
    """The loader only warns of a bad preload, and a program may bring an allocator of its own."""
    program = workload.worker or workload.command[0]
    env = ENV | {"LD_PRELOAD": str(library), "LD_BIND_NOW": "1", "LD_DEBUG": "bindings"}
    log = subprocess.run(
        [program, "--version"], cwd=work, env=env, input="", capture_output=True, text=True, timeout=LIMIT
    ).stderr
    # Not Redis's nallocx, which only rounds a number.
    symbols = "malloc|calloc|realloc|free|malloc_usable_size|[mrxsd]+allocx"
    sources = set(
        re.findall(rf"binding file {re.escape(program)} \S+ to (.*) \S+ normal symbol `(?:{symbols})'", log)
    )
    # A program that is not PIE also binds to its own stubs.
    sources.discard(program)
    if {Path(source).resolve() for source in sources} != {library}:
        sys.exit(f"{program} takes malloc from {sorted(sources)}, not from {library}")


def drive_redis(server: subprocess.Popen[bytes], requests: Path, work: Path) -> tuple[float, bytes]:
    client = ["redis-cli", "-s", str(work / "socket")]
    while subprocess.run([*client, "ping"], capture_output=True, timeout=LIMIT).returncode:
        if server.poll() is not None:
            sys.exit("Redis did not start")
        time.sleep(0.01)
    with requests.open("rb") as file:
        began = time.perf_counter()
        output = subprocess.check_output([*client, "--pipe"], stdin=file, timeout=LIMIT)
        seconds = time.perf_counter() - began
    questions = b"dbsize\nlrange l1 0 -1\nzrange z1 0 -1\nmget s1 s2 s3 s4 s5\nshutdown nosave\n"
    return seconds, output + subprocess.check_output(client, input=questions, timeout=LIMIT)


def measure(workload: Workload, library: Path, work: Path) -> Sample:
    command = ["./measure", "report", str(library), *workload.command]
    with subprocess.Popen(command, cwd=work, env=ENV, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        try:
            driven = drive_redis(process, workload.requests, work) if workload.requests else None
            output = process.communicate(timeout=LIMIT)[0]
        finally:
            process.kill()
    if process.returncode or not output:
        sys.exit(f"{workload.command[0]} failed on {library}, with status {process.returncode}")
    whole, kib = map(float, (work / "report").read_text().split())
    seconds, output = driven or (whole, output)
    return Sample(seconds, kib / 1024, output)


def sample(workload: Workload, libraries: dict[str, Path], rounds: int, work: Path) -> dict[str, list[Sample]]:
    # This also brings the program and the libraries into the page cache.
    for library in libraries.values():
        check_served(workload, library, work)
    names = list(libraries)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for turn in range(rounds):
        # Each round starts with another allocator, so that drift favours none.
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(measure(workload, libraries[name], work))
    return samples


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def report(seconds: Figures, mib: Figures, names: list[str]) -> Iterator[str]:
    peers = [name for name in names if name != OURS]
    fastest = {row: min(times[peer] for peer in peers) for row, times in seconds.items()}
    glibc = {row: peaks["glibc"] for row, peaks in mib.items()}
    for title, figures, base, digits in (
        ("seconds (over the fastest peer's)", seconds, fastest, 3),
        ("peak MiB (over glibc's)", mib, glibc, 1),
    ):
        rows = [
            [row, *(f"{values[name]:.{digits}f} ({values[name] / base[row]:.2f})" for name in names)]
            for row, values in figures.items()
        ]
        ratios = {name: [figures[row][name] / base[row] for row in figures] for name in names}
        means = {name: geometric_mean(ratios[name]) for name in names}
        rows.append(["**geometric mean**", *(f"**{means[name]:.3f}**" for name in names)])
        rows.append(["worst row", *(f"{max(ratios[name]):.2f}" for name in names)])
        if OURS in names:
            rows.append([f"{OURS}'s mean over this one's", *(f"{means[OURS] / means[name]:.3f}" for name in names)])
        yield table([title, *names], rows)


def main() -> None:
    rows = [*SUITE, CALLS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, help="libcouloir_malloc.so; without it only the peers run")
    parser.add_argument("--only", default=",".join(rows), help="rows, of %(default)s")
    parser.add_argument("--peers", default=",".join(PEERS), help="each NAME or NAME=PATH; glibc always runs")
    parser.add_argument("--rounds", type=int, default=3, help="runs for each median")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies each row's work")
    args = parser.parse_args()
    only = args.only.split(",")
    if not set(only) <= set(rows):
        parser.error(f"--only takes {','.join(rows)}")
    if args.rounds < 1 or args.scale <= 0:
        parser.error("--rounds and --scale must be positive")

    libraries = {OURS: args.library.resolve()} if args.library else {}
    # Even glibc is preloaded, to come before the jemalloc that Redis links.
    libraries |= {peer.partition("=")[0]: locate(peer) for peer in ["glibc", *args.peers.split(",")] if peer}
    names = list(libraries)
    seconds: Figures = {}
    mib: Figures = {}
    pairs = []
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        flags = ["-O2", "-fno-builtin", "-pthread", "-Wall", "-Wextra", "-Werror"]
        for name in ("measure", "patterns"):
            subprocess.run(["cc", *flags, Path(__file__).with_name(f"{name}.c"), "-o", work / name], check=True)
        for row in (row for row in SUITE if row in only):
            print(f"running {row}", file=sys.stderr)
            samples = sample(SUITE[row](work, args.scale), libraries, args.rounds, work)
            for name, runs in samples.items():
                if any(run.output != samples["glibc"][0].output for run in runs):
                    sys.exit(f"{row} prints something else on {name} than on glibc")
            seconds[row] = {name: median(run.seconds for run in runs) for name, runs in samples.items()}
            mib[row] = {name: median(run.mib for run in runs) for name, runs in samples.items()}
        for step, (threads, title) in STEPS.items() if CALLS in only else ():
            samples = sample(pattern(step)(work, args.scale), libraries, args.rounds, work)
            each = (median(int(run.output) for run in samples[name]) / threads / 1000 for name in names)
            pairs.append([title, *(f"{nanoseconds:.1f}" for nanoseconds in each)])

    used = ", ".join(f"{name} is {path.name}" for name, path in libraries.items())
    print(f"Medians of {args.rounds} at scale {args.scale:g} on {len(os.sched_getaffinity(0))} cores; {used}.\n")
    if seconds:
        print(*report(seconds, mib, names), sep="\n")
    if pairs:
        print(table(["ns to allocate and free", *names], pairs))


if __name__ == "__main__":
    main()
