"""Reading the parts of a packed row, in Triton and in Gluon."""

import triton
import triton.language as tl

from topkern._lang.basics import load_words
from topkern._ops.mla.call import MlaCall


@triton.jit
def load_scales(call: MlaCall, scales_ptr, index: tl.tensor, mask: tl.tensor):
    """A row's scales as they are stored; `scale_value` reads them."""
    if call.spec.packing.exponent_scales:
        return tl.load(scales_ptr + index, mask, other=0)
    else:
        return load_words(scales_ptr, index, mask, 1, tl.float32, call.spec.alignment >= 4)


@triton.jit
def scale_value(stored: tl.tensor):
    if stored.dtype == tl.uint8:  # an FP32 exponent field, except that 0 means 2 ** -127
        return tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        return stored


@triton.jit
def load_tail(call: MlaCall, codes_ptr, index: tl.tensor, mask: tl.tensor):
    """The BF16 values of the rows whose codes start at `codes_ptr`."""
    return load_words(codes_ptr + call.spec.tail_start, index, mask, 1, tl.bfloat16, call.spec.alignment >= 4)
