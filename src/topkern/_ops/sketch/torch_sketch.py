"""A decode step on the PyTorch kernels."""

from topkern._ops.sketch import torch_gqa, torch_sketch_topk, torch_sketch_update
from topkern._ops.sketch.decode_api import Steps

_STEPS = Steps(torch_sketch_update, torch_sketch_topk, torch_gqa)
why_not, prepare = _STEPS.why_not, _STEPS.prepare
