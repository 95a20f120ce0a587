"""Host microseconds of a repeated eager call of each operation. Needs gcc and Triton, and no GPU.

Calls go through Triton's real launcher into a mock of libcuda that returns at once. So the driver's own time, and
PyTorch's look-ups of the current device and stream, are left out, and results come from the CPU's allocator.
"""

import argparse
import platform
import statistics
import sys
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton

import topkern
from topkern import _ops
from topkern._core.device import interpreter_is_on
from topkern._ops.dsa import cases as dsa
from topkern._ops.mla.cases import FP8, Decode, Prefill, SparseDecode
from topkern._ops.moe.cases import MODELS
from topkern._ops.route import cases as route
from topkern._testing.case import Case

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "launcher"))
from mock_driver import blank_inputs, posing_as_hopper  # type: ignore[import-not-found]

CALLS_PER_ROUND = 200


def cases() -> dict[str, tuple[str, Case]]:
    """label: (back end, case). Results are small, since a CPU maps large ones afresh where a GPU reuses them."""
    known = {case.name: case for case in _ops.checks() + _ops.compiled()}
    decode = Decode(lengths=(4096, 70), heads=16, q_dtype=FP8).named("")
    sparse = SparseDecode(batch=2, heads=16, topk=2048, context=4096, cache_format="dsv32")
    return {
        "sparse_mla_prefill": ("gluon", Prefill(queries=3, heads=64, topk=128, q_dtype=FP8).named("")),
        "mla_decode, Gluon": ("gluon", decode),
        "mla_decode, Triton": ("triton", decode),
        "sparse_mla_decode": ("gluon", sparse.named("")),
        "mla_cache_append": ("triton", known["append-dsv32-prefill"]),
        "dsa_decode_topk": ("gluon", dsa.Decode(lengths=(4096, 70)).choosing("", 2048)),
        "moe_route": ("triton", route.case("", 16, 256, biased=True, **route.DEEPSEEK_V3)),
        "fused_moe, 1 token": ("triton", replace(MODELS["MC"], tokens=1).named("")),
        "fused_moe, Gluon": ("gluon", replace(MODELS["MC"], tokens=2).named("")),
        "merge_attention": ("triton", known["merge-two-parts"]),
        "topk_indices": ("triton", known["topk-resident"]),
        "quest_update": ("triton", known["quest-update-full"]),
        "quest_select": ("triton", known["quest-select-ragged"]),
        "quest_decode": ("triton", known["Q2-bf16"]),
    }


def microseconds(call: Callable[[], object], rounds: int) -> list[float]:
    call()
    return [1e6 * seconds / CALLS_PER_ROUND for seconds in timeit.repeat(call, number=CALLS_PER_ROUND, repeat=rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=50, help=f"rounds of {CALLS_PER_ROUND} calls")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error(f"--rounds must be at least 1, got {rounds}")
    if interpreter_is_on():
        parser.error("TRITON_INTERPRET must be off")
    print(f"Python {platform.python_version()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"{'microseconds':20} {'best':>7} {'median':>7}")
    with posing_as_hopper():
        for label, (backend, case) in cases().items():
            with topkern.use_backend(backend):
                times = microseconds(partial(case.function, **blank_inputs(case)), rounds)
            print(f"{label:20} {min(times):7.1f} {statistics.median(times):7.1f}", flush=True)


if __name__ == "__main__":
    main()
