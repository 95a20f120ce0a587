"""The definitions, in FP64. Arguments are those of the public functions."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _real(x: Tensor, scale: Any) -> Tensor:
    return x.double() * float(scale) if x.dtype == torch.float8_e4m3fn else x.double()


def _attend(
    q: Tensor, keys_of: Callable[[int, int], Tensor], softmax_scale: float, d_v: int = 512, q_scale: Any = None,
    sink: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Each query [h, d] against `keys_of(request, j)`, which are [n, d]. Returns out, lse and the largest logit."""
    results = []
    for request, j in itertools.product(*map(range, q.shape[:2])):
        keys = keys_of(request, j)
        logits = _real(q[request, j], q_scale) @ keys.T * softmax_scale
        lse = logits.logsumexp(1)
        total = lse if sink is None else torch.logaddexp(lse, sink.double())
        results.append(((logits - total[:, None]).exp() @ keys[:, :d_v], lse, logits.amax(1) if len(keys) else lse))
    return tuple(torch.stack(parts).unflatten(0, q.shape[:2]) for parts in zip(*results, strict=True))


def mla_decode(
    q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, *, causal: bool = True, kv_scale: Any = None,
    **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    pages, page_size, _ = kv_cache.shape

    def keys_of(request: int, j: int) -> Tensor:
        seen = int(seq_lens[request]) - (q.shape[1] - 1 - j) * causal
        position = torch.arange(min(max(seen, 0), block_table.shape[1] * page_size), device=q.device)
        page = block_table[request, position // page_size].long()
        stored = (page >= 0) & (page < pages)
        return _real(kv_cache[page[stored], position[stored] % page_size], kv_scale)

    return _attend(q, keys_of, **options)


def _unpack(cache: Tensor, cache_format: str, slot: Tensor) -> Tensor:
    page_size = cache.shape[1]
    page, offset = cache.view(torch.uint8)[slot // page_size].flatten(1), slot[:, None] % page_size

    def read(start: Tensor, count: int, dtype: torch.dtype) -> Tensor:
        return page.gather(1, start + torch.arange(count, device=cache.device)).view(dtype).double()

    if cache_format == "dsv32":
        codes, tail = read(offset * 656, 512, torch.float8_e4m3fn), read(offset * 656 + 528, 128, torch.bfloat16)
        scales = read(offset * 656 + 512, 16, torch.float32).repeat_interleave(128, 1)
    elif cache_format == "dsv4":
        codes, tail = read(offset * 576, 448, torch.float8_e4m3fn), read(offset * 576 + 448, 128, torch.bfloat16)
        scales = (read(page_size * 576 + offset * 8, 7, torch.uint8) - 127).exp2().repeat_interleave(64, 1)
    else:
        raise ValueError(f"the reference cannot decode the cache_format {cache_format!r}")
    return torch.cat([codes * scales, tail], 1)


def sparse_mla_decode(
    q: Tensor, kv_cache: Tensor, indices: Tensor, *, cache_format: str | None = None, kv_scale: Any = None,
    topk_lens: Tensor | None = None, extra_cache: Tensor | None = None, extra_indices: Tensor | None = None,
    extra_topk_lens: Tensor | None = None, **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    def listed(cache: Tensor, lists: Tensor, lengths: Tensor | None, request: int, j: int) -> Tensor:
        slot, (pages, page_size, _) = lists[request, j].long(), cache.shape
        if lengths is not None:
            slot = slot[: max(int(lengths[request] if lengths.dim() == 1 else lengths[request, j]), 0)]
        slot = slot[(slot >= 0) & (slot < pages * page_size)]
        if cache_format is None:
            return _real(cache[slot // page_size, slot % page_size], kv_scale)
        return _unpack(cache, cache_format, slot)

    sources = [(kv_cache, indices, topk_lens)]
    if extra_cache is not None and extra_indices is not None:
        sources.append((extra_cache, extra_indices, extra_topk_lens))
    return _attend(q, lambda request, j: torch.cat([listed(*source, request, j) for source in sources]), **options)


def sparse_mla_prefill(q: Tensor, kv: Tensor, indices: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """It is a decode step of requests with one query each, over pages of one row."""
    return tuple(x[:, 0] for x in sparse_mla_decode(q[:, None], kv[:, None], indices[:, None], **options))
