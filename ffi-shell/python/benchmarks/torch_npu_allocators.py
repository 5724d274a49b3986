"""Compares couloir with torch_npu's own allocator, under the real torch_npu on the simulator.

Each contender runs in a process of its own. Memory and driver calls are the simulator's counts.
"""

import argparse
import collections
import csv
import ctypes
import functools
import gzip
import multiprocessing
import os
import random
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch_npu

import couloir.torch_npu
from couloir import _compile, _npu_shim

MIB = 1 << 20
TRACES = Path(__file__).resolve().parents[3] / "benches" / "traces"
CONTENDERS = ("couloir", "native", "expandable")
MEMORY_CALLS = (
    "Malloc MallocAlign32 Free MallocPhysical MapMem UnmapMem FreePhysical ReserveMemAddress ReleaseMemAddress"
)
acl = ctypes.CDLL("libascendcl.so")


def gauge(name: str) -> int:
    value = ctypes.c_uint64()
    if acl.couloirSimGet(name.encode(), 0, ctypes.byref(value)) != 0:
        raise RuntimeError(f"the simulator has no gauge {name}")
    return value.value


def host_waits() -> int:
    return couloir.memory_stats()["couloir.host_waits"] if torch.npu.get_allocator_backend() == "couloir" else 0


def become(contender: str) -> None:
    # Large enough that nobody is pressed.
    acl.couloirSimSet(b"capacity", b"128G")
    if contender == "couloir":
        couloir.torch_npu.install()
    elif contender == "expandable":
        # Each segment reserves 9/8 of this card, which is more than the driver gives in one call.
        acl.couloirSimSet(b"max_reservation", b"256G")
        torch_npu._C._npu_npuCachingAllocator_set_allocator_settings("expandable_segments:True")


def process(contender: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"), become, (contender,))


def measure(contender: str, work: Callable[..., Any], *arguments: object) -> Any:
    with process(contender) as child:
        return child.submit(work, *arguments).result()


@functools.lru_cache(1)
def read(trace: Path) -> list[dict[str, str]]:
    with gzip.open(trace, "rt") if trace.suffix == ".gz" else trace.open() as file:
        return list(csv.DictReader(file))


def peak_live(trace: Path) -> int:
    sizes, now, peak = {}, 0, 0
    for event in read(trace):
        if event["op"] == "alloc":
            sizes[event["id"]] = int(event["bytes"])
            peak = max(peak, now := now + sizes[event["id"]])
        elif event["op"] == "free":
            now -= sizes.pop(event["id"])
    return peak


def replay(trace: Path, passes: int) -> None:
    streams = collections.defaultdict(torch.npu.Stream, {"0": torch.npu.current_stream()})
    events = read(trace)
    for _ in range(passes):
        live = {}
        for event in events:
            if event["op"] == "alloc":
                torch.npu.set_stream(streams[event["stream"] or "0"])
                live[event["id"]] = torch.empty(int(event["bytes"]), dtype=torch.uint8, device="npu")
            elif event["op"] == "use":
                live[event["id"]].record_stream(streams[event["stream"]])
            elif event["op"] == "free":
                del live[event["id"]]
            elif event["op"] == "step":
                torch.npu.synchronize()


def with_room(trace: Path) -> tuple[int, int, int]:
    """The peak, the memory calls and couloir's waits in two passes."""
    replay(trace, 2)
    return gauge("peak_physical"), sum(gauge(f"aclrt{call}") for call in MEMORY_CALLS.split()), host_waits()


def completes(trace: Path, capacity: int) -> bool:
    acl.couloirSimSet(b"capacity", str(capacity).encode())
    # torch_npu leaves a report in the working directory when it runs out of memory.
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            replay(trace, 1)
        except torch.OutOfMemoryError:
            return False
    return True


def compare_traces(folder: Path) -> None:
    titles = (f"{name}, {unit} |" for unit in ("%", "calls") for name in CONTENDERS)
    print("| Trace |", *titles, "Our waits | Complete on a snug device |")
    rows = []
    for trace in sorted(folder.resolve().glob("*.csv.gz")):
        live = peak_live(trace)
        peaks, calls, waits = zip(*(measure(contender, with_room, trace) for contender in CONTENDERS), strict=True)
        rows.append((*(100 * live / peak for peak in peaks), *calls))
        snug = [name for name in CONTENDERS if measure(name, completes, trace, int(1.03 * live) + 8 * MIB)]
        figures = (*(f"{x:.1f} |" for x in rows[-1][:3]), *(f"{x:,} |" for x in calls))
        print(f"| {trace.name.split('.')[0]} |", *figures, f"{waits[0]} | {', '.join(snug)} |", flush=True)
    columns = list(zip(*rows, strict=True))
    print(
        "| **mean, total** |",
        *(f"{statistics.mean(c):.1f} |" for c in columns[:3]),
        *(f"{sum(c):,} |" for c in columns[3:]),
    )


def one_pass(trace: Path) -> tuple[int, int]:
    """The peak, and the estimated nanoseconds in the driver."""
    replay(trace, 1)
    return gauge("peak_physical"), gauge("driver_ns")


def smallest_card(contender: str, trace: Path, live: int, roomy: int) -> int:
    """To within a two-hundredth. A card with all that it holds when there is room is enough."""
    fails, enough = live, roomy
    while enough - fails > live // 200:
        middle = (fails + enough) // 2
        fails, enough = (fails, middle) if measure(contender, completes, trace, middle) else (middle, enough)
    return enough


def compare_jobs(traces: list[Path]) -> None:
    print("Each cell has", ", ".join(CONTENDERS))
    print("| Job | Live, GiB | Smallest card, GiB | Held with room, GiB | In the driver, s |")
    for trace in traces:
        live = peak_live(trace)
        peaks, times = zip(*(measure(contender, one_pass, trace) for contender in CONTENDERS), strict=True)
        cards = [smallest_card(name, trace, live, peak) for name, peak in zip(CONTENDERS, peaks, strict=True)]
        sizes = (" / ".join(f"{size / 2**30:.1f}" for size in row) for row in ([live], cards, peaks))
        seconds = " / ".join(f"{time / 1e9:.2f}" for time in times)
        print(f"| {trace.name.split('.')[0]} |", " | ".join([*sizes, seconds]), "|", flush=True)


def all_reduce(count: int, is_captured: bool) -> int:
    def layers() -> None:
        for _ in range(count):
            layer = torch.empty(8 * MIB, device="npu")
            torch.distributed.all_reduce(layer)

    # In its other modes torch_npu keeps a collective's tensors itself, or never withdraws their use.
    os.environ["MULTI_STREAM_MEMORY_REUSE"] = "1"
    torch.npu.set_device(0)
    with tempfile.TemporaryDirectory() as folder:
        store = torch.distributed.FileStore(f"{folder}/store", 1)
        torch.distributed.init_process_group("hccl", store=store, rank=0, world_size=1)
        torch.distributed.all_reduce(torch.empty(8 * MIB, device="npu"))
        torch.npu.synchronize()
        if is_captured:
            with torch.npu.graph(torch.npu.NPUGraph()):
                layers()
        else:
            layers()
        torch.npu.synchronize()
    return gauge("peak_physical")


def compare_collectives() -> None:
    print("\n| All-reduces of 32 MiB |", *(f"{name}, peak MiB |" for name in CONTENDERS))
    for name, arguments in {"640 eager": (640, False), "64 captured": (64, True)}.items():
        print(
            f"| {name} |", *(f"{measure(contender, all_reduce, *arguments) // MIB} |" for contender in CONTENDERS)
        )


def time_warm_calls(library: str, slot_count: int) -> float:
    torch.npu.init()
    chance, count = random.Random(1), 20_000
    slots = (ctypes.c_int64 * count)(*(chance.randrange(slot_count) for _ in range(count)))
    sizes = (ctypes.c_int64 * count)(*(int(2 ** chance.uniform(6, 24)) for _ in range(count)))
    function = ctypes.CDLL(library).time_warm_calls
    function.restype = ctypes.c_double
    return float(function(slots, sizes, count, slot_count))


def compare_warm_calls(rounds: int) -> None:
    print("\n| Live tensors |", *(f"{name}, ns |" for name in CONTENDERS), "couloir / the faster |")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "warm.so")
        flags = _compile._flags(torch, [Path(torch_npu.__file__).parent])
        _compile._build(Path(__file__).with_name("npu_warm.cpp"), flags, library)
        for slot_count in (1, 1000):
            children = [process(contender) for contender in CONTENDERS]
            # They take turns, and the first rounds only warm them.
            times = [
                [child.submit(time_warm_calls, str(library), slot_count).result() for child in children]
                for _ in range(rounds + 5)
            ][5:]
            for child in children:
                child.shutdown()
            medians = (statistics.median(column) for column in zip(*times, strict=True))
            ratio = statistics.median(ours / min(theirs) for ours, *theirs in times)
            print(f"| {slot_count:,} |", *(f"{median:.0f} |" for median in medians), f"{ratio:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("traces", "collectives", "warm"))
    parser.add_argument("--traces", type=Path, default=TRACES, help="a folder of traces")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--jobs", type=Path, nargs="+", help="only find the smallest card for each of these traces")
    arguments = parser.parse_args()
    # The shim is built once, and not in each process.
    _npu_shim.shim()
    if arguments.jobs:
        compare_jobs([trace.resolve() for trace in arguments.jobs])
        return
    if arguments.only in (None, "traces"):
        compare_traces(arguments.traces)
    if arguments.only in (None, "collectives"):
        compare_collectives()
    if arguments.only in (None, "warm"):
        compare_warm_calls(arguments.rounds)


if __name__ == "__main__":
    main()
