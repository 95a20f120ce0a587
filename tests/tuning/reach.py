"""Which kernels calls of random sizes need that `warmup` did not reach: python -m tuning.reach BATCH LENGTH CALLS.

Triton's compiler is skipped. The interpreter must be off.
"""

import contextlib
import itertools
import json
import random
import sys
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from topkern import UnsupportedError, _ops, use_backend, warmup
from topkern._measure.offline import compile_only
from topkern._testing.case import Sampler
from topkern._testing.outline import shape_at
from topkern._testing.targets import TARGETS
from topkern._tuning.keys import is_tunable, tuning_of

asked = set()


def serve(case, inputs, sizes):
    axes = tuning_of(case.operation.name).axes
    case.function(**{
        name: x.new_empty(shape_at(x.shape, axes[name], sizes)) if name in axes and torch.is_tensor(x) else x
        for name, x in inputs.items()
    })  # fmt: skip


def measure(case, max_batch, max_length, calls):
    inputs, draw = case.inputs(Sampler("meta")), random.Random(0)
    cache = next((inputs[name] for name in ("kv_cache", "k_cache", "index_cache") if name in inputs), None)
    page_size = inputs.get("page_size") or (1 if cache is None else cache.shape[1])
    asked.clear()
    with warmup(max_batch=max_batch, max_length=max_length):
        serve(case, inputs, {"batch": 2})
        alone = len(asked)
    warm = set(asked)
    for _ in range(calls):
        batch, length = (round(most ** draw.random()) for most in (max_batch, max_length))
        serve(case, inputs, {"batch": batch, "length": length, "pages": -(-length // page_size)})
    return {"alone": alone, "warmed": len(warm), "missed": sorted({name for name, _ in asked - warm})}


def survey(max_batch, max_length, calls, names=()):
    """With no names, one case of each operation."""
    shapes = [*_ops.compiled(), *_ops.benchmarks(full=True)]
    cases = {case.name: case for case in shapes if is_tunable(case.operation.name)}
    names, found = names or {case.operation.name: name for name, case in cases.items()}.values(), {}
    with mock.patch.object(JITFunction, "_do_compile", lambda kernel, key, *_: asked.add((kernel.__name__, key))):
        for name, backend in itertools.product(names, ("triton", "gluon")):
            with contextlib.suppress(UnsupportedError), compile_only(TARGETS["sm90"]), use_backend(backend):
                found[f"{name} {backend}"] = measure(cases[name], max_batch, max_length, calls)
    return found


if __name__ == "__main__":
    print(json.dumps(survey(*map(int, sys.argv[1:]))))
