"""How quantised weights are stored, and what they stand for."""

from typing import Any

import torch
from torch import Tensor, nn

from topkern._core.checks import FP8, dtype_name
from topkern._ops.moe.formats import BLOCK_FP8, PACKED, WeightFormat
from topkern._ops.moe.product import apply_scales, decode

MXFP4, NVFP4, INT4 = (PACKED[name] for name in ("mxfp4", "nvfp4", "int4"))
FP8_BLOCK = BLOCK_FP8.block_rows, BLOCK_FP8.block_columns


def format_of(codes: Tensor, scales: Tensor | None) -> WeightFormat | None:
    if scales is None:
        return None
    if codes.dtype in (torch.uint8, torch.int8):
        return NVFP4 if scales.dtype == FP8 else MXFP4
    return {FP8: BLOCK_FP8, torch.int32: INT4}.get(codes.dtype)


def scales_shape(shape: tuple[int, ...], stored: WeightFormat) -> tuple[int, ...]:
    return *shape[:-2], *stored.scale_shape(*shape[-2:])


def shape_of(codes: Tensor, stored: WeightFormat) -> tuple[int, ...]:
    """Of the weights that the codes stand for."""
    return *codes.shape[:-1], codes.shape[-1] * codes.itemsize * stored.packing


def dequantise(codes: Tensor, scales: Tensor, dtype: torch.dtype, stored: WeightFormat | None = None) -> Tensor:
    """One matrix, rounded once. Its blocks are the kernels' unless `stored` has others."""
    stored, codes = stored or format_of(codes, scales), codes.detach()
    assert stored is not None
    if stored.nibble or (codes.is_cpu and not torch.compiler.is_compiling()):  # elsewhere a cast of FP8 is quick
        codes = decode(codes.view(stored.dtype), None, stored=stored)
    return apply_scales(codes.to(dtype), scales.detach(), stored.block_rows, stored.block_columns)


def why_not_scaled(module: Any, codes: Tensor, scales: Tensor | None) -> str | None:
    """Why the kernels cannot read a quantised module's matrices."""
    if scales is None or (stored := format_of(codes, scales)) is None:
        return f"its weights are {dtype_name(codes.dtype)}, not FP8 or four-bit codes with their scales"
    if stored == BLOCK_FP8 and tuple(getattr(module, "block_size", FP8_BLOCK) or ()) != FP8_BLOCK:
        return "its scales are not for blocks of 128 x 128"
    if getattr(module, "activation_scheme", "dynamic") != "dynamic":
        return "its activations have static scales"
    if scales.shape != scales_shape(shape_of(codes, stored), stored):
        return "its scales do not tile its weights"
    if stored == MXFP4 and scales.itemsize > 1:
        return "its four-bit weights have scales that are not exponents"
    return None


def check_codes(module: nn.Module, codes: Tensor) -> None:
    """Refuse codes that other code has taken for floats, as `Module.to(dtype)` does in transformers' FP8 layers."""
    if "parametrizations" in module._modules:
        raise TypeError(
            "quantised weights cannot take a parametrisation, such as an adapter on the experts' parameters, which "
            "would ignore their scales; load the model with dequantize=True in its quantization_config"
        )
    if codes.is_floating_point() and codes.dtype != FP8:
        raise TypeError(
            f"this layer's FP8 weights were cast to {dtype_name(codes.dtype)} without their scales; choose the dtype "
            "when loading, or load the model with topkern.transformers.load"
        )
