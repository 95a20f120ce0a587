"""Compiles the MoE kernels with no GPU, and prints JSON. The interpreter must be off."""

import itertools
import json
import sys
from dataclasses import replace

from topkern._core.checks import FP8
from topkern._measure.offline import compile_case, usage
from topkern._ops.moe.cases import BF16, FP16, FP32, MODELS, PACKED_MODELS, Linear
from topkern._ops.moe.formats import E8M0
from topkern._testing.targets import TARGETS

LAYER = replace(MODELS["MC"], tokens=2)
FOREIGN = replace(LAYER, x_dtype=FP8, up_first=True, shuffled=True, blocked=True, per_expert=("alpha", "beta", "limit"))
SHAPES = [
    FOREIGN,
    replace(LAYER, tokens=1024),
    replace(LAYER, w_dtype=BF16),
    replace(LAYER, x_dtype=FP32),
    replace(LAYER, hidden=2880, inter=704, x_dtype=FP16, swiglu_limit=7.0),
    replace(PACKED_MODELS["MG"], tokens=2),
    replace(LAYER, packed="nvfp4", x_dtype=FP16, activation="situ"),
    replace(LAYER, packed="int4", x_dtype=FP8),
    replace(LAYER, packed="int4", x_dtype=FP32),
    replace(LAYER, x_dtype=FP16, w_dtype=FP16),
    replace(LAYER, scale_dtype=E8M0, activation="situ"),
    Linear((1,), 7168, 2048, bias=True),
    Linear((64,), 576, 7168, bias=True),
]
WIDTHS = [replace(LAYER, x_dtype=x, w_dtype=w) for x, w in itertools.product((BF16, FP16, FP32), (FP8, FP16, FP32))]


def compiled_for(device, shapes, only=""):
    for case in (shape.named("") for shape in shapes):
        for kernel in case.operation.kernels:
            if kernel.backend != "torch" and kernel.name.startswith(only):
                for compiled in compile_case(case, kernel.name, device):
                    yield usage(compiled, kernel.backend == "gluon" and "wgmma" in compiled.asm["ptx"])._asdict()


if __name__ == "__main__":
    job = (TARGETS["sm90"], WIDTHS, "triton_gemv") if sys.argv[1] == "widths" else (TARGETS[sys.argv[1]], SHAPES)
    print(json.dumps(list(compiled_for(*job))))
