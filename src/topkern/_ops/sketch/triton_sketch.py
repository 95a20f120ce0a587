"""A decode step on the Triton kernels."""

from topkern._ops.sketch import triton_gqa, triton_sketch_topk, triton_sketch_update
from topkern._ops.sketch.decode_api import Steps

_STEPS = Steps(triton_sketch_update, triton_sketch_topk, triton_gqa)
why_not, prepare = _STEPS.why_not, _STEPS.prepare
