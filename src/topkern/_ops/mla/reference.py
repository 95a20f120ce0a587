"""The definitions, in FP64. Arguments are those of the public functions."""

import itertools
from typing import Any

import torch
from torch import Tensor


def _real(x: Tensor, scale: Any) -> Tensor:
    return x.double() * float(scale) if x.dtype == torch.float8_e4m3fn else x.double()


def attend(q: Tensor, keys: Tensor, softmax_scale: float, d_v: int, sink: Tensor | None) -> tuple[Tensor, ...]:
    """One query [h, d] against its keys [n, d]. Returns out, lse and the largest logit."""
    logits = q @ keys.T * softmax_scale
    lse = logits.logsumexp(1)
    total = lse if sink is None else torch.logaddexp(lse, sink.double())
    return (logits - total[:, None]).exp() @ keys[:, :d_v], lse, logits.amax(1) if len(keys) else lse


def stack(results: list[tuple[Tensor, ...]], queries: torch.Size) -> tuple[Tensor, ...]:
    return tuple(torch.stack(parts).unflatten(0, queries) for parts in zip(*results, strict=True))


def sparse_mla_prefill(
    q: Tensor, kv: Tensor, indices: Tensor, *, softmax_scale: float, d_v: int = 512, q_scale: Any = None,
    kv_scale: Any = None, sink: Tensor | None = None, topk_lens: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    results = []
    for i, listed in enumerate(indices.long()):
        listed = listed if topk_lens is None else listed[: max(int(topk_lens[i]), 0)]
        keys = kv[listed[(listed >= 0) & (listed < len(kv))]]
        results.append(attend(_real(q[i], q_scale), _real(keys, kv_scale), softmax_scale, d_v, sink))
    return stack(results, q.shape[:1])


def mla_decode(
    q: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, *, softmax_scale: float, d_v: int = 512,
    causal: bool = True, q_scale: Any = None, kv_scale: Any = None, sink: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    (pages, page_size, _), s_q = kv_cache.shape, q.shape[1]
    results = []
    for request, table in enumerate(block_table.long()):
        for j in range(s_q):
            seen = int(seq_lens[request]) - (s_q - 1 - j) * causal
            position = torch.arange(min(max(seen, 0), len(table) * page_size), device=q.device)
            page = table[position // page_size]
            stored = (page >= 0) & (page < pages)
            keys = kv_cache[page[stored], position[stored] % page_size]
            results.append(attend(_real(q[request, j], q_scale), _real(keys, kv_scale), softmax_scale, d_v, sink))
    return stack(results, q.shape[:2])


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
        raise ValueError(f"cache_format must be 'dsv32' or 'dsv4', got {cache_format!r}")
    return torch.cat([codes * scales, tail], 1)


def sparse_mla_decode(
    q: Tensor, kv_cache: Tensor, indices: Tensor, *, softmax_scale: float, cache_format: str | None = None,
    d_v: int = 512, q_scale: Any = None, kv_scale: Any = None, sink: Tensor | None = None,
    topk_lens: Tensor | None = None, extra_cache: Tensor | None = None, extra_indices: Tensor | None = None,
    extra_topk_lens: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    def keys_of(cache: Tensor, lists: Tensor, lengths: Tensor | None, request: int, j: int) -> Tensor:
        slot, (pages, page_size, _) = lists[request, j].long(), cache.shape
        if lengths is not None:
            slot = slot[: max(int(lengths[request] if lengths.dim() == 1 else lengths[request, j]), 0)]
        slot = slot[(slot >= 0) & (slot < pages * page_size)]
        if cache_format is None:
            return _real(cache[slot // page_size, slot % page_size], kv_scale)
        return _unpack(cache, cache_format, slot)

    results = []
    for request, j in itertools.product(*map(range, q.shape[:2])):
        keys = keys_of(kv_cache, indices, topk_lens, request, j)
        if extra_cache is not None and extra_indices is not None:
            keys = torch.cat([keys, keys_of(extra_cache, extra_indices, extra_topk_lens, request, j)])
        results.append(attend(_real(q[request, j], q_scale), keys, softmax_scale, d_v, sink))
    return stack(results, q.shape[:2])
