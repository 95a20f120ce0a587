"""Preallocated storage behind transformers' own cache layers, for latent attention and its indexer.

The layer keeps its class, and its tensors become views of `Rows.data`. Whatever rebinds them (beams, `crop`, a stock
model's step) is noticed at the next step, which copies them to new rows. So every method of the layer stays right.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, cache_utils

from topkern._core import unstable
from topkern.transformers._attention import check_static_room, plain_layer, room_for

PAGE_SIZE = 64
_STORAGE_LAYERS = tuple(
    getattr(cache_utils, name)
    for growth in ("Dynamic", "Static")
    for indexer in ("", "Indexed", "Compressed")  # versions differ on the name
    if hasattr(cache_utils, name := f"{growth}{indexer}Layer")
)


class CacheRows:
    def __init__(self, data: Tensor) -> None:
        self.data = data  # [b, capacity, width], in whole pages
        self.views: Sequence[Tensor] = ()  # what the layer was last given

    def backs(self, held: Sequence[Tensor | None]) -> bool:
        if any(view is not tensor for view, tensor in zip(self.views, held, strict=True)):
            return False
        if torch.compiler.is_compiling():
            return True
        writable = torch.is_inference_mode_enabled() or not self.data.is_inference()
        return writable and self.views[0].data_ptr() == self.data.data_ptr()  # pickle parts views from their base


def storage_layer(cache: Cache, index: int) -> Any:
    """The cache's layer, or None if it is more than plain storage."""
    layer = plain_layer(cache, index)
    return layer if type(layer) in _STORAGE_LAYERS else None


def append_latents(layer: Any, latent: Tensor, rotary: Tensor) -> Tensor:
    """Add [b, 1, tokens, rank] and [b, 1, tokens, rope] side by side. Returns all rows, [b, capacity, rank + rope]."""
    if not layer.is_initialized:
        layer.lazy_initialization(latent, rotary)
    start, (_, _, tokens, rank) = layer.get_seq_length(), latent.shape
    new = torch.cat([latent, rotary], 3)[:, 0]
    rows, columns = _reserve(layer, "topkern_latents", (layer.keys, layer.values), new, start)
    _write(rows.data, new, start)
    if not rows.views or not _is_static(layer):
        both = rows.data[:, None, :columns]
        layer.keys, layer.values = rows.views = both[..., :rank].detach(), both[..., rank:].detach()
    if _is_static(layer):
        layer.cumulative_length.add_(tokens)
    return rows.data


def append_index_keys(layer: Any, keys: Tensor, live_before: Tensor | None) -> Tensor:
    """Add the indexer's keys, [b, tokens, d], after the step's latents. Returns all rows, [b, capacity, d].

    transformers 5.17 keeps them by column. Later versions leave padding out: there, `live_before` is [b, 1].
    """
    tokens = keys.shape[1]
    start = layer.get_seq_length() - tokens
    if live_before is None and not layer.is_indexer_initialized:
        layer.lazy_initialization_indexer(keys)
    held = layer.indexer_keys if live_before is None else layer.compressed_states.get("indexer")
    rows, columns = _reserve(layer, "topkern_index_keys", (held,), keys, start)
    _write(rows.data, keys, start if live_before is None else live_before)
    if not rows.views or not _is_static(layer):
        rows.views = (rows.data[:, :columns].detach(),)
        if live_before is None:
            layer.indexer_keys = rows.views[0]
        else:
            layer.compressed_states["indexer"] = rows.views[0]
    if live_before is None and _is_static(layer):
        layer.indexer_cumulative_length.add_(tokens)
    return rows.data


def append_entries(layer: Any, held: dict[str, Any], name: str, new: Tensor) -> Tensor:
    """Add [b, entries, d] to `held[name]`, which a dynamic layer keeps. Returns all rows, [b, capacity, d]."""
    start = 0 if held.get(name) is None else held[name].shape[1]
    rows, columns = _reserve(layer, f"topkern_{name}_entries", (held.get(name),), new, start)
    _write(rows.data, new, start)
    rows.views = (rows.data[:, :columns].detach(),)
    held[name] = rows.views[0]
    return rows.data


def whole_pages(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[b, capacity, width] as a paged cache and its block table."""
    batch, capacity, width = rows.shape
    size = capacity if capacity % PAGE_SIZE else PAGE_SIZE
    table = torch.arange(batch * capacity // size, dtype=torch.int32, device=rows.device)
    return rows.reshape(-1, size, width), table.view(batch, -1)


def live_pages(rows: Tensor, live: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A cache of one-token pages, a table of those that `live`, [b or 1, columns], shows, and their count."""
    batch, capacity, width = rows.shape
    # As wide as the rows, so that the kernels' plans outlast a step.
    live = torch.nn.functional.pad(live.expand(batch, -1), (0, capacity - live.shape[1]))
    return rows.reshape(-1, 1, width), live_first(live) + first_slots(rows), live.sum(1)


def live_first(live: Tensor) -> Tensor:
    """Each request's live columns in order, then its others."""
    columns, count = torch.arange(live.shape[1], device=live.device).expand_as(live), live.cumsum(1)
    places = torch.where(live, count - 1, count[:, -1:] + columns - count)
    return torch.empty_like(places).scatter_(1, places, columns)


def first_slots(rows: Tensor) -> Tensor:
    """Where each request starts once the rows are flattened, [b, 1]."""
    return torch.arange(len(rows), dtype=torch.int32, device=rows.device)[:, None] * rows.shape[1]


def as_slots(columns: Tensor, rows: Tensor) -> Tensor:
    """Each request's columns, [b or 1, tokens, n], as slots of the flattened rows. -1 stays."""
    return torch.where(columns < 0, -1, columns + first_slots(rows)[..., None])


def _is_static(layer: Any) -> bool:
    return isinstance(layer, cache_utils.StaticLayer)


def _reserve(layer: Any, name: str, held: Sequence[Tensor | None], new: Tensor, start: Any) -> tuple[CacheRows, int]:
    """Rows that hold `held` side by side and have room for `new`, and the number of columns that the layer shows."""
    batch, tokens, width = new.shape
    kept, columns = (layer.max_cache_len,) * 2 if _is_static(layer) else (start, start + tokens)
    parts = [part for part in held if part is not None and part.numel()]
    if parts and len(parts[0]) != batch:
        raise ValueError(f"the cache holds a batch of {len(parts[0])}, got {batch}")
    if _is_static(layer):
        check_static_room(layer, start, tokens, new)
    rows = getattr(layer, name, None)
    if rows is not None and rows.backs(held) and columns <= rows.data.shape[1]:
        return rows, columns
    capacity = columns if _is_static(layer) else room_for(columns)
    rows = CacheRows(new.new_zeros(batch, -(-capacity // PAGE_SIZE) * PAGE_SIZE, width))
    if parts:
        for target, part in zip(rows.data.split([part.shape[-1] for part in parts], 2), parts, strict=True):
            target.detach()[:, :kept] = part.detach().flatten(1, -2)[:, :kept]
    if _is_static(layer) and not torch.compiler.is_compiling():
        unstable.mark_static_address(rows.data)
    setattr(layer, name, rows)
    return rows, columns


def _write(data: Tensor, new: Tensor, start: int | Tensor) -> None:
    if isinstance(start, int):
        data[:, start : start + new.shape[1]] = new
    else:
        requests = torch.arange(len(data), device=data.device)[:, None]
        data[requests, start + torch.arange(new.shape[1], device=data.device)] = new.to(data.dtype)
