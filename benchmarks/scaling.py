"""Time and memory of each family of operations on a CPU, at one size and at ten times that size.

    python benchmarks/scaling.py [NAME...]

Memory is the peak of what a call allocates, its results included. Each result is verified first.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace

import torch

from topkern._measure import machine
from topkern._measure.timing import WallTimer
from topkern._ops.cache import cases as cache
from topkern._ops.cache.formats import FORMATS
from topkern._ops.dsa import cases as dsa
from topkern._ops.mla import cases as mla
from topkern._ops.moe import cases as moe
from topkern._ops.quantize import cases as quantize
from topkern._ops.quest import cases as quest
from topkern._ops.route import cases as route
from topkern._ops.topk import cases as topk
from topkern._testing.case import Case, Sampler

CPU = torch.device("cpu")
PACKED = mla.SparseDecode(batch=1, heads=64, topk=512, context=1024, cache_format="dsv32")
ROWS = cache.CacheWorkload(packing=FORMATS["dsv32"], page_size=64)
# name: (what grows, its first size, the case at a size)
JOBS: dict[str, tuple[str, int, Callable[[int], Case]]] = {
    "sparse_mla_prefill": ("queries", 32, lambda n: mla.Prefill(queries=n, heads=64, topk=512, rows=8192).named("")),
    "mla_decode": ("keys", 16384, lambda n: mla.Decode(lengths=(n, n), heads=16).named("")),
    "sparse_mla_decode": ("requests", 8, lambda n: replace(PACKED, batch=n).named("")),
    "mla_cache_append": ("tokens", 4096, lambda n: replace(ROWS, tokens=n, pages=n // 32).append("")),
    "topk_indices": ("columns", 32768, lambda n: topk._causal("", 64, n, 2048)),
    "dsa_prefill_topk": ("keys", 16384, lambda n: dsa.Prefill(t=32, n=n, exact=False).choosing("", 2048)),
    "dsa_decode_topk": ("keys", 32768, lambda n: dsa.Decode(lengths=(n, n), exact=False).choosing("", 2048)),
    "quest_decode": ("keys", 16384, lambda n: quest.benchmark("", 1, 8, n, 2048)),
    "quantize_fp8": ("tokens", 512, lambda n: quantize.case("", (n, 7168), (1, 128))),
    "moe_route": ("tokens", 8192, lambda n: route.case("", n, 256, biased=True, **route.DEEPSEEK_V3)),
    "fused_moe": ("tokens", 8192, lambda n: moe.Layer(tokens=n, experts=16, hidden=256, inter=128, top_k=4).named("")),
}


def peak_bytes(call: Callable[[], object]) -> int:
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), default=0)


def measure(case: Case) -> tuple[float, float]:
    """Milliseconds and MiB."""
    inputs, timer = case.inputs(Sampler(CPU)), WallTimer(seconds=3)
    captured = timer.capture(functools.partial(case.function, **inputs))
    case.verify(inputs, captured.result)
    return timer.burst([captured])[0].us / 1e3, peak_bytes(captured.call) / 2**20


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="operations; by default, all")
    names = parser.parse_args(argv).names or list(JOBS)
    if unknown := [name for name in names if name not in JOBS]:
        parser.error(f"NAME must be one of {', '.join(JOBS)}, got {unknown[0]}")
    print(f"topkern on {machine.device_line(CPU)}\n")
    print("| Operation | What grows tenfold | ms | Growth | MiB | Growth |\n|---|---|---|---|---|---|")
    for name in names:
        what, size, case_at = JOBS[name]
        (ms, mib), (more_ms, more_mib) = measure(case_at(size)), measure(case_at(10 * size))
        figures = f"{ms:.1f} | {more_ms / ms:.1f} | {mib:.1f} | {more_mib / mib:.1f}"
        print(f"| `{name}` | {size:,} {what} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
