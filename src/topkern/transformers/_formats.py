"""How quantised weights are stored, and what they stand for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from topkern._core.checks import FP8, dtype_name
from topkern._fp8 import widen
from topkern._ops.moe import formats
from topkern._ops.moe.formats import PACKED, WeightFormat, typed_scale
from topkern._ops.moe.product import decode


class StoredFormat(NamedTuple):
    """A weight is its code's value times the scale of its block, and in NVFP4 times its matrix's factor."""

    name: str
    block: tuple[int, int]  # rows and columns that share a scale in the kernels
    is_four_bit: bool = True

    def columns(self, codes: Tensor) -> int:
        return codes.shape[-1] * (2 * codes.itemsize if self.is_four_bit else 1)


def _stored_as(read: WeightFormat) -> StoredFormat:
    return StoredFormat(read.name.upper(), (read.block_rows, read.block_columns), is_four_bit=read.nibble is not None)


BLOCK_FP8 = _stored_as(formats.BLOCK_FP8)
MXFP4, NVFP4, INT4 = (_stored_as(PACKED[name]) for name in ("mxfp4", "nvfp4", "int4"))


def format_of(codes: Tensor, scales: Tensor | None) -> StoredFormat | None:
    if scales is None:
        return None
    if codes.dtype in (torch.uint8, torch.int8):
        return NVFP4 if scales.dtype == FP8 else MXFP4
    return {FP8: BLOCK_FP8, torch.int32: INT4}.get(codes.dtype)


def blocks_in(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of the scales. The last blocks may be short."""
    return *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def dequantise(codes: Tensor, scales: Tensor, dtype: torch.dtype, block: tuple[int, int] | None = None) -> Tensor:
    """One matrix, rounded once. Its blocks are the kernels' unless given."""
    stored = format_of(codes, scales)
    assert stored is not None
    if stored.is_four_bit:
        values = decode(codes.view(torch.uint8), None, stored=PACKED[stored.name.lower()]).to(dtype)
    else:
        is_cast_slow = codes.is_cpu and not torch.compiler.is_compiling()
        values = (widen(codes.detach()) if is_cast_slow else codes.detach()).to(dtype)
    (rows, columns), (height, width) = values.shape, block or stored.block
    by_row = typed_scale(scales.detach()).float().repeat_interleave(height, 0)[:rows]
    if columns % width:
        return values.mul_(by_row.repeat_interleave(width, 1)[:, :columns])
    return values.unflatten(1, (-1, width)).mul_(by_row[..., None]).flatten(1)


def why_not_scaled(module: Any, codes: Tensor, scales: Tensor | None) -> str | None:
    """Why the kernels cannot read a quantised module's matrices."""
    if scales is None or (stored := format_of(codes, scales)) is None:
        return f"its weights are {dtype_name(codes.dtype)}, not FP8 or four-bit codes with their scales"
    if stored == BLOCK_FP8 and tuple(getattr(module, "block_size", stored.block) or ()) != stored.block:
        return "its scales are not for blocks of 128 x 128"
    if getattr(module, "activation_scheme", "dynamic") != "dynamic":
        return "its activations have static scales"
    if scales.shape != blocks_in((*codes.shape[:-1], stored.columns(codes)), stored.block):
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
