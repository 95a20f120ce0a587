"""The definitions, in FP64."""

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._ops.cache.formats.layout import Format
from topkern._ops.quantize.reference import next_power_of_two

LEAST_PEAK = 1e-10  # a writer scales a group as if it held at least this, so no scale is zero


def byte_columns(packing: Format, page_size: int, slots: Tensor) -> Tensor:
    """[t, bytes a token]: where in its flattened page each slot has its codes, its scales and its tail."""
    sizes = packing.codes, packing.scale_bytes, 2 * packing.tail
    places, offset = packing.places(page_size, packing.token_bytes), slots.long()[:, None] % page_size
    runs = zip(places, sizes, strict=True)
    return torch.cat([at.start + offset * at.stride + torch.arange(n, device=slots.device) for at, n in runs], 1)


def read(cache: Tensor, slots: Tensor, packing: Format | None, scale: float = 1.0) -> Tensor:
    """[t, width] real values; zeros for a slot out of range."""
    pages, page_size, width = cache.shape
    rows = torch.zeros(len(slots), packing.width if packing else width, dtype=torch.float64, device=cache.device)
    live = (slots >= 0) & (slots.long() < pages * page_size)
    slots = slots[live].long()
    if packing is None:
        stored = cache.view(torch.uint8) if cache.dtype == FP8 else cache
        rows[live] = stored[slots // page_size, slots % page_size].view(cache.dtype).double() * scale
    elif len(slots):
        column = byte_columns(packing, page_size, slots)
        token = cache.view(torch.uint8)[slots[:, None] // page_size, column // width, column % width]
        codes, scales, tail = token.split([packing.codes, packing.scale_bytes, 2 * packing.tail], 1)
        scales = _typed(scales, torch.float8_e8m0fnu if packing.exponent_scales else torch.float32)
        values = _typed(codes, FP8) * scales.repeat_interleave(packing.group, 1)[:, : packing.codes]
        rows[live] = torch.cat([values, _typed(tail, torch.bfloat16)], 1) if packing.tail else values
    return rows


def _typed(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return raw.flatten().clone().view(dtype).view(len(raw), -1).float().double()


def stored_values(rows: Tensor, cache_dtype: torch.dtype, packing: Format | None, scale: float = 1.0) -> Tensor:
    """What `read` gives after `rows` were appended."""
    if packing is None:
        return _through_fp8(rows.double(), scale) if cache_dtype == FP8 else rows.to(cache_dtype).double()
    groups = rows[:, : packing.codes].double().unflatten(1, (-1, packing.group))
    peak = torch.where(groups.isfinite(), groups.abs(), 0).amax(2, keepdim=True)
    values = _through_fp8(groups, next_power_of_two(peak.clamp_min(LEAST_PEAK) / 448)).flatten(1)
    nearest = torch.cat([values, rows[:, packing.codes :].bfloat16().double()], 1)
    # What FP16 holds is not rounded up to 2 ** 16, but down to the number before: e4m3 has 4 bits, and BF16 has 8.
    step = nearest.new_tensor([2**-4] * packing.codes + [2**-8] * packing.tail)
    return torch.where((rows.double().abs() <= 65504) & (nearest.abs() > 65504), nearest * (1 - step), nearest)


def _through_fp8(x: Tensor, scale: Tensor | float) -> Tensor:
    codes = torch.where(x == 0, 0, x / scale).clamp(-448, 448).float().to(FP8)
    return torch.where(x.isfinite(), codes.double() * scale, torch.nan)


def last_writers(slots: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """The slots that an append writes, and the row that each ends up with."""
    last = {slot: row for row, slot in enumerate(slots.tolist()) if 0 <= slot < capacity}
    written, rows = (torch.tensor(list(x), dtype=torch.int64, device=slots.device) for x in (last, last.values()))
    return written, rows
