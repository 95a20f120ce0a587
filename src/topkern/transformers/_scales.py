"""FP8 weights with a scale for each 128 x 128 block, as transformers holds them."""

import warnings
from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FP8, dtype_name
from topkern._ops.fp8 import widen

BLOCK = 128


def why_not_block_scaled(module: Any, weight: Tensor, scales: Tensor | None) -> str | None:
    if weight.dtype != FP8:
        return f"its weights are {dtype_name(weight.dtype)}, not float8_e4m3fn"
    if tuple(getattr(module, "block_size", None) or ()) != (BLOCK, BLOCK):
        return f"its scales are not for blocks of {BLOCK} x {BLOCK}"
    if getattr(module, "activation_scheme", None) != "dynamic":
        return "its activations have static scales"
    if scales is None or scales.shape != (*weight.shape[:-2], *(-(-size // BLOCK) for size in weight.shape[-2:])):
        return "its scales do not tile its weights"
    return None


def as_fp32(scales: Tensor) -> Tensor:
    """Checkpoints also hold them as BF16, or as UE8M0 exponents, with that dtype or as bytes."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def dequantise(weight: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """One matrix."""
    rows, columns = weight.shape
    spread = as_fp32(scales).repeat_interleave(BLOCK, 0)[:rows].repeat_interleave(BLOCK, 1)[:, :columns]
    return (widen(weight) * spread).to(dtype)


def warn_if_gradient_is_lost(x: Tensor) -> None:
    if torch.is_grad_enabled() and x.requires_grad and not torch.compiler.is_compiling():
        warnings.warn("no gradient passes through topkern's FP8 layers; run under torch.no_grad()", stacklevel=1)
