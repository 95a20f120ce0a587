"""SGLang's `QuestAlgorithm`, batched."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FLOATS, FP32_MAX, INDICES, Shapes, check_dtype
from topkern._ops.sglang_quest.api import _quest_pooled_bounds, _quest_pooled_scores
from topkern._ops.topk.api import topk_indices


class QuestAlgorithm:
    """Chooses one set of pages for each request: the best `sparsity_ratio` of its history, and its recent pages.

    No method syncs or loops over requests, so each hook that a subclass overrides is called once for the whole batch.
    """

    def __init__(self, config: Any, device: torch.device, **kwargs: Any) -> None:
        self.config, self.device, self.page_size = config, device, config.page_size
        self.sparsity_ratio = config.sparse_extra_config.get("sparsity_ratio", 0.7)
        self.num_recent_pages = config.sparse_extra_config.get("num_recent_pages", 4)
        for name, value, least in (("page_size", self.page_size, 1), ("num_recent_pages", self.num_recent_pages, 0)):
            if value < least:
                raise ValueError(f"{name} must be at least {least}, got {value}")
        if not isinstance(self.sparsity_ratio, numbers.Real) or not math.isfinite(self.sparsity_ratio):
            raise ValueError(f"sparsity_ratio must be a finite number, got {self.sparsity_ratio!r}")
        self.req_to_token_pool: Any = None
        self.states: Any = None
        self.page_k_min: dict[int, Tensor] = {}
        self.page_k_max: dict[int, Tensor] = {}
        self.page_valid: dict[int, Tensor] = {}

    def initialize_representation_pool(
        self, start_layer: int, end_layer: int, token_to_kv_pool: Any, req_to_token_pool: Any, states: Any
    ) -> None:
        """Allocate the summaries of layers `start_layer <= i < end_layer`."""
        self.start_layer, self.end_layer = start_layer, end_layer
        self.token_to_kv_pool, self.req_to_token_pool, self.states = token_to_kv_pool, req_to_token_pool, states
        tokens = token_to_kv_pool.get_key_buffer(start_layer).shape[0]
        self._initialize_representation_pools(start_layer, end_layer, -(-tokens // self.page_size))

    def construct_representations(
        self, layer_id: int, req_pool_indices: Tensor, seq_lens: Tensor, k_buffer: Tensor, forward_batch: Any
    ) -> None:
        """In prefill, summarise the full pages of each request whose prompt has just become whole."""
        if not forward_batch.forward_mode.is_extend():
            return
        built = self.states.repr_constructed[req_pool_indices]
        # A prompt with no full page counts as built too, or its later pages would never be summarised.
        ready = ~built & (seq_lens >= self.states.prompt_lens[req_pool_indices])
        end_page = seq_lens // self.page_size * ready
        self._compute_page_representations(layer_id, req_pool_indices, seq_lens, 0, end_page, k_buffer)
        if layer_id == self.end_layer - 1:
            last = self.states.last_constructed_page
            last[req_pool_indices] = torch.where(ready, end_page.to(last.dtype), last[req_pool_indices])
            self.states.repr_constructed[req_pool_indices] = built | ready

    def update_representations(
        self, layer_id: int, req_pool_indices: Tensor, seq_lens: Tensor, k_buffer: Tensor, forward_batch: Any
    ) -> None:
        """In decode, summarise the pages that have filled since."""
        if not forward_batch.forward_mode.is_decode_or_idle():
            return
        start_page = self.states.last_constructed_page[req_pool_indices]
        built = self.states.repr_constructed[req_pool_indices]
        end_page = torch.maximum(start_page, seq_lens // self.page_size * built)
        self._compute_page_representations(layer_id, req_pool_indices, seq_lens, start_page, end_page, k_buffer)
        if layer_id == self.end_layer - 1:
            self.states.last_constructed_page[req_pool_indices] = end_page.to(start_page.dtype)

    def retrieve_topk(
        self, queries: Tensor, layer_id: int, req_pool_indices: Tensor, sparse_mask: Tensor, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """int32 logical pages [b, width], ascending and padded with -1, and how many each request has.

        Lengths come from `kwargs["forward_batch"].seq_lens`. The width is what the longest possible request would keep:
        one that fills `kwargs["attn_metadata"].page_table` if that is given, else a row of `req_to_token`.
        """
        seq_lens = getattr(kwargs.get("forward_batch"), "seq_lens", None)
        if seq_lens is None:
            raise ValueError("forward_batch with seq_lens is required for TopK retrieval")
        if self.req_to_token_pool is None:
            raise RuntimeError("initialize_representation_pool must be called before retrieve_topk")
        shapes = Shapes()
        shapes.bind("b", queries.shape[0], "queries")
        shapes.check("req_pool_indices", req_pool_indices, "b", INDICES)
        shapes.check("sparse_mask", sparse_mask, "b", (torch.bool,))
        shapes.check("forward_batch.seq_lens", seq_lens, "b", INDICES)
        seq_lens, sparse_mask = (x.to(queries.device) for x in (seq_lens, sparse_mask))

        first_slots = self.req_to_token_pool.req_to_token[:, :: self.page_size]
        if (page_table := getattr(kwargs.get("attn_metadata"), "page_table", None)) is not None:
            first_slots = first_slots[:, : page_table.shape[1]]
        width = first_slots.shape[1]
        position = torch.arange(width, device=queries.device)
        pages = ((seq_lens + (self.page_size - 1)) // self.page_size).clamp(0, width) * sparse_mask
        phys_pages = torch.where(position < pages[:, None], first_slots[req_pool_indices] // self.page_size, 0)
        scores = self._retrieve_page_scores(layer_id, phys_pages, req_pool_indices, queries)
        return self._choose(scores, position, pages)

    def _choose(self, scores: Tensor, position: Tensor, pages: Tensor) -> tuple[Tensor, Tensor]:
        """One top-k for all, though each request has its own k: one that keeps fewer picks columns past its end."""
        history = (pages - self.num_recent_pages).clamp_min(0)
        # In FP64, as Python computes it: 0.7 of 90 pages is 62.
        kept = (history.double() * self.sparsity_ratio).long().clamp_min(1).minimum(history)
        longest = max(len(position) - self.num_recent_pages, 0)
        dropped = longest - min(max(int(longest * self.sparsity_ratio), 1), longest)
        k = max(len(position) - dropped, 1)
        # As in torch.topk, NaN ranks first and -inf last, and either can be chosen.
        scores = scores.float().nan_to_num(FP32_MAX).masked_fill_(position >= history[:, None], torch.inf)
        chosen = topk_indices(scores, k, ends=(history - kept + k).clamp_max(len(position)))
        return chosen.masked_fill_(chosen >= pages[:, None], -1), (pages - history + kept).int()

    def _initialize_representation_pools(self, start_layer: int, end_layer: int, total_num_pages: int) -> None:
        shape = total_num_pages, *self.token_to_kv_pool.get_key_buffer(start_layer).shape[1:]
        for layer_id in range(start_layer, end_layer):
            self.page_k_min[layer_id] = torch.zeros(shape, dtype=torch.float32, device=self.device)
            self.page_k_max[layer_id] = torch.zeros(shape, dtype=torch.float32, device=self.device)
            self.page_valid[layer_id] = torch.zeros(total_num_pages, dtype=torch.bool, device=self.device)

    def _compute_page_representations(
        self,
        layer_id: int,
        reqs: Tensor,
        seq_lens: Tensor,
        start_page: int | Tensor,
        end_page: Tensor,
        k_buffer: Tensor,
    ) -> None:
        """Summarise pages `start_page <= p < end_page`. A request with nothing to do comes with an empty range."""
        if not isinstance(start_page, Tensor):
            start_page = torch.full_like(end_page, start_page)
        table, pool = self.req_to_token_pool.req_to_token, self._pool_of(layer_id)
        _quest_pooled_bounds(k_buffer, table, reqs, seq_lens, start_page, end_page, self.page_size, *pool)

    def _retrieve_page_scores(
        self, layer_id: int, phys_pages: Tensor, req_pool_indices: Tensor, queries: Tensor
    ) -> Tensor:
        """FP32 scores of `phys_pages` [b, n]. Past a request's end they hold page 0, and the score is not used."""
        pool = self._pool_of(layer_id)
        return _quest_pooled_scores(_mean_of_each_group(queries, *pool[0].shape[1:]), *pool, phys_pages)

    def _pool_of(self, layer_id: int) -> tuple[Tensor, Tensor, Tensor]:
        if layer_id not in self.page_k_min:
            layers = list(self.page_k_min)
            raise ValueError(f"layer_id must be one of {layers}, as in initialize_representation_pool, got {layer_id}")
        return self.page_k_min[layer_id], self.page_k_max[layer_id], self.page_valid[layer_id]


def _mean_of_each_group(queries: Tensor, kv_heads: int, head_dim: int) -> Tensor:
    """[b, kv_heads, head_dim], in the queries' dtype. The messages begin as SGLang's do."""
    check_dtype("queries", queries, FLOATS)
    if queries.dim() == 2:
        if queries.shape[1] % head_dim != 0:
            raise ValueError(
                f"Quest query hidden size {queries.shape[1]} not divisible by head_dim {head_dim}. head_dim comes from "
                "the key buffer, so the likely cause is that queries and keys have different head sizes (as in MLA, "
                "whose cache holds latent rows), or that hidden states were passed instead of projected queries"
            )
        queries = torch.unflatten(queries, 1, (queries.shape[1] // head_dim, head_dim))
    if queries.dim() != 3 or queries.shape[2] != head_dim:
        wanted = f"[b, heads, {head_dim}] or [b, heads * {head_dim}]"
        raise ValueError(f"Unsupported query shape for Quest: {queries.shape}; queries must be {wanted}")
    heads = queries.shape[1]
    if heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"Query heads {heads} not divisible by KV heads {kv_heads}")
    return queries if heads == kv_heads else torch.unflatten(queries, 1, (kv_heads, heads // kv_heads)).mean(2)
