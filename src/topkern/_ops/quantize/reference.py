"""The definition, in FP64. It stops short of the rounding to e4m3, which a judge must allow for."""

import torch
from torch import Tensor


def next_power_of_two(x: Tensor) -> Tensor:
    """The least power of two at or above each value. A GPU's `log2` and `exp2` are not exact at powers of two."""
    mantissa, _ = torch.frexp(x)
    return torch.where(mantissa == 0.5, x, x / mantissa)


def scales(x: Tensor, block: tuple[int, int] | None = (1, 128), pow2_scales: bool = False) -> Tensor:
    sizes = x.double().abs().nan_to_num(0, 0)
    if block is None:
        largest = torch.cat([sizes.flatten(), sizes.new_zeros(1)]).max()
    else:
        largest = sizes
        for dim, size in list(zip((-1, -2), block[::-1], strict=True))[: x.dim()]:
            if x.shape[dim]:
                largest = torch.stack([part.amax(dim) for part in largest.split(size, dim)], dim)
    exact = largest.clamp_min(1e-10) / 448
    return next_power_of_two(exact) if pow2_scales else exact


def spread(scales: Tensor, shape: torch.Size, block: tuple[int, int] | None = (1, 128)) -> Tensor:
    """Each element's scale."""
    if block is not None:
        for dim, size in list(zip((-1, -2), block[::-1], strict=True))[: len(shape)]:
            scales = scales.index_select(dim, torch.arange(shape[dim], device=scales.device) // size)
    return scales.double().expand(shape)
