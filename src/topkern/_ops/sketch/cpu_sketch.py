"""A decode step on the CPU's kernels, in three launches."""

from topkern._ops.sketch import cpu_gqa, cpu_sketch_topk, cpu_sketch_update
from topkern._ops.sketch.decode_api import Steps

_STEPS = Steps(cpu_sketch_update, cpu_sketch_topk, cpu_gqa)
why_not, prepare = _STEPS.why_not, _STEPS.prepare
