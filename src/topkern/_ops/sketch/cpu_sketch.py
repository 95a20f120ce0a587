"""A decode step on the CPU's kernels, in three launches."""

from topkern._ops.sketch import cpu_gqa, cpu_sketch_topk, cpu_sketch_update
from topkern._ops.sketch.decode_api import StepKernels

_KERNELS = StepKernels(cpu_sketch_update, cpu_sketch_topk, cpu_gqa)
why_not, prepare = _KERNELS.why_not, _KERNELS.prepare
