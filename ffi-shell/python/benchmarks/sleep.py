"""Compares couloir with vllm-ascend's `CaMemAllocator` as a 7B model sleeps and wakes, by the simulator's counts.

It needs what npu_tests/test_servers.py does, with that folder on the path.
"""

import argparse
import importlib
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from torch_npu_allocators import acl, gauge

import _couloir_with
from couloir import _npu_shim

# Llama 2 7B in 16 bits, with its projections fused as vLLM fuses them.
HIDDEN, MLP, LAYERS, VOCABULARY, TOKENS = 4096, 11008, 32, 32000, 80_000
LAYER = [3 * HIDDEN * HIDDEN, HIDDEN * HIDDEN, 2 * MLP * HIDDEN, MLP * HIDDEN, HIDDEN, HIDDEN]
WEIGHTS = [2 * count for count in (VOCABULARY * HIDDEN, *LAYER * LAYERS, HIDDEN, VOCABULARY * HIDDEN)]
CACHE = [2 * TOKENS * HIDDEN] * 2 * LAYERS
HELD = ("physical", "pinned", "mappings", "reserved_addresses")


def measure(asked: str, level: int, cycles: int) -> list[str]:
    os.environ["COULOIR_WITH"] = asked
    servers = importlib.import_module("servers")
    servers.prepare_vllm()
    _couloir_with._start_under_vllm()
    worker = servers.Worker()
    weights, _cache = worker.allocate("weights", WEIGHTS), worker.allocate("kv_cache", CACHE)
    # Long copies are checked and counted, but move nothing. The pool's trial of stitching needed them to.
    acl.couloirSimSet(b"max_moved_copy", b"4K")
    awake, calls, held = gauge("physical"), [], []
    for _ in range(cycles):
        acl.couloirSimResetCounts()
        worker.sleep(level, weights)
        worker.wake_up(["weights"])
        worker.wake_up(["kv_cache"])
        calls.append(gauge("acl_calls"))
        held.append([gauge(name) for name in HELD])
    if gauge("violations"):
        raise RuntimeError("a rule of ACL's was broken")
    copied = gauge("copied_to_host") + gauge("copied_to_device")
    return [*(f"{n:,}" for n in (awake >> 20, calls[0], calls[-1], copied >> 20)), str(held[-1] == held[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=3)
    cycles = parser.parse_args().cycles
    _npu_shim.shim()
    print(
        "| Level | Allocator | MiB held | Calls, first cycle | Last cycle | MiB copied | Ends at the same bytes |"
    )
    for level in (1, 2):
        for name, asked in (("couloir", "vllm"), ("CaMemAllocator", "")):
            with ProcessPoolExecutor(1, get_context("fork")) as child:
                print(
                    "|", " | ".join([str(level), name, *child.submit(measure, asked, level, cycles).result()]), "|"
                )


if __name__ == "__main__":
    main()
