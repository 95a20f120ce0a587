"""A decode step on the PyTorch kernels."""

from topkern._ops.sketch import torch_gqa, torch_sketch_topk, torch_sketch_update
from topkern._ops.sketch.decode_api import StepKernels

_KERNELS = StepKernels(torch_sketch_update, torch_sketch_topk, torch_gqa)
why_not, prepare = _KERNELS.why_not, _KERNELS.prepare
