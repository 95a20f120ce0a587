"""Telling whether two calls share their compiled kernels, without compiling. The interpreter must be off."""

import triton

from topkern._core.device import TARGETS
from topkern._core.settings import override
from topkern._measure.offline import compile_only
from topkern._testing.case import Sampler


def keys_of_call(function, inputs):
    """The keys of the kernels that a call would compile."""
    keys = set()
    triton.knobs.runtime.jit_cache_hook = lambda key, **rest: keys.add(str(key)) or True  # True skips the compiler
    with compile_only(TARGETS["sm90"]):
        function(**inputs)
    return keys


def keys_of_case(backend, case):
    with override(backend=backend):
        return keys_of_call(case.function, case.inputs(Sampler("meta")))
