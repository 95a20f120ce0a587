"""A decode step on the Triton kernels."""

from topkern._ops.sketch import triton_gqa, triton_sketch_topk, triton_sketch_update
from topkern._ops.sketch.decode_api import StepKernels

_KERNELS = StepKernels(triton_sketch_update, triton_sketch_topk, triton_gqa)
why_not, prepare = _KERNELS.why_not, _KERNELS.prepare
