"""Compiles the MoE kernels with no GPU, and prints JSON. The interpreter must be off."""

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


def compiled_for(device):
    for case in (shape.named(str(shape.x_dtype)) for shape in SHAPES):
        for kernel in case.operation.kernels:
            for compiled in compile_case(case, kernel.name, device) if kernel.backend != "torch" else ():
                facts = usage(compiled, kernel.backend == "gluon" and "wgmma" in compiled.asm["ptx"])
                yield facts._asdict() | {"x": case.name}


if __name__ == "__main__":
    print(json.dumps(list(compiled_for(TARGETS[sys.argv[1]]))))
