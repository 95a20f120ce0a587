"""Prints which functions each GPU call compiles at new sizes, once each regime is warm. The interpreter must be off."""

import contextlib
import itertools
import json

import triton
from contracts.calls import resized

from topkern import UnsupportedError, _ops, use_backend
from topkern._measure.offline import compile_only
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

BATCHES = 1, 2, 3, 4, 6, 8, 15, 16, 31, 32, 63, 64, 127, 128, 255, 256, 1023, 4096, 8200
WARM = [*itertools.product(BATCHES, [65536]), *itertools.product((1, 3, 8, 16, 127, 1023), [33000, 49153])]
NEW = [(5, 65536), (11, 40000), (48, 65000), (100, 50001), (777, 33333), (9001, 65536)]

asked = set()


def compiled_at(case, sizes):
    inputs = case.inputs(Sampler("meta"))
    cache = next((inputs[name] for name in ("kv_cache", "k_cache", "index_cache") if name in inputs), None)
    page_size = inputs.get("page_size") or (16 if cache is None else cache.shape[1])
    asked.clear()
    for batch, length in sizes:
        case.function(**resized(case.operation.name, inputs, batch, length, page_size))
    return set(asked)


def survey():
    # Returning True skips the compiler.
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **rest: asked.add((fn.name, str(key))) or True
    cases = {case.operation.name: case for case in reversed(_ops.compiled())}
    for (name, case), backend in itertools.product(cases.items(), ("triton", "gluon")):
        with contextlib.suppress(UnsupportedError), compile_only(TARGETS["sm90"]), use_backend(backend):
            if warm := compiled_at(case, WARM):
                yield f"{name} {backend}", sorted({function for function, _ in compiled_at(case, NEW) - warm})


if __name__ == "__main__":
    print(json.dumps(dict(survey())))
