"""A case's work in plain tensors, for libraries that cannot read topkern's paged and packed formats.

Each task judges a result against FP64, and has a `sample`: a small part of it, on which routes are tried first.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from topkern._measure.timing import Thunk
from topkern._ops.moe import reference
from topkern._ops.moe.cases import Layer
from topkern._ops.moe.problem import BLOCK
from topkern._ops.moe.product import decode
from topkern._testing.case import Sampler, relative_error, spread_out

Routes = dict[str, Callable[[], Thunk]]
"""By name, functions that make a call ready to be timed."""

Blocks = tuple[int, int, int]

SAMPLE_SHARE = 8  # of the keys
SAMPLE_EXPERTS_SHARE = 16
SAMPLE_LOAD = 16  # the most tokens of an expert in a sample
JUDGED_QUERIES = 4


class Weights:
    """A layer's experts, each a rotation of one random expert.

    So they differ and fill their own memory, while making, converting and judging them costs that of one. Expert e has
    its intermediate channels rotated by e blocks, which leaves its result alone, and its outputs by e blocks too.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer, self.block = layer, 32 if layer.packed else BLOCK
        self.first = replace(layer, experts=1, top_k=1).inputs(Sampler("cpu"))
        self._held: dict[Any, tuple[str, Any]] = {}
        self._first_result = reference.fused_moe(**self.first)  # now, while no peer holds memory

    def stacked(self, w13: Tensor, w2: Tensor, experts: int) -> tuple[Tensor, Tensor]:
        """From the first expert's matrices, in any format that keeps rows and blocks in order, or from its scales."""
        return _rotations(w13, self._up_blocks(2), experts), _rotations(w2, self._down_blocks(w2), experts)

    def converted(self, convert: Callable[[Tensor], Tensor], experts: int) -> tuple[Tensor, Tensor]:
        """`convert` takes an FP32 matrix."""
        w13, w2 = map(convert, self._real)
        return self.stacked(w13, w2, experts)

    def apart(self, convert: Callable[[Tensor], Tensor], experts: int) -> tuple[Tensor, ...]:
        """As `converted`, with gate and up in two tensors."""
        w13, w2 = map(convert, self._real)
        halves = [_rotations(half, self._up_blocks(1), experts) for half in w13.chunk(2)]
        return *halves, _rotations(w2, self._down_blocks(w2), experts)

    def packed(self, pack: Callable[[Tensor], Tensor], experts: int) -> tuple[list[Tensor], ...]:
        """For a format that reorders its values. `pack` copies each expert's FP32 matrices."""
        w13, w2 = self._real
        parts = (w13, self._up_blocks(2), torch.empty_like(w13)), (w2, self._down_blocks(w2), torch.empty_like(w2))
        return tuple([pack(_rotate(*part, e)) for e in range(experts)] for part in parts)

    def _up_blocks(self, panels: int) -> Blocks:
        return 1, panels, self.layer.inter // self.block

    def _down_blocks(self, w2: Tensor) -> Blocks:
        outer = self.layer.hidden // self.block
        return outer, len(w2) // outer, self.layer.inter // self.block

    def as_shipped(self, experts: int) -> dict[str, Tensor]:
        def make() -> dict[str, Tensor]:
            made: dict[str, Tensor] = {}
            for a, b in (("w13", "w2"), ("w13_scale", "w2_scale")):
                made[a], made[b] = self.stacked(self.first[a][0], self.first[b][0], experts)
            return made

        return self.held(("shipped", experts), "shipped", make)

    def held(self, slot: Any, name: str, make: Callable[[], Any]) -> Any:
        """Kept for later cases, until something of another name takes its slot."""
        if self._held.get(slot, ("",))[0] != name:
            self._held.pop(slot, None)
            self._held[slot] = name, make()
        return self._held[slot][1]

    def release(self, slots: Iterable[Any]) -> None:
        for slot in slots:
            self._held.pop(slot, None)

    def release_others(self, peer: str) -> None:
        """All that other peers hold, for whole layers and for samples."""
        owners = {slot: slot[0] if isinstance(slot, tuple) else slot for slot in self._held}
        self.release(slot for slot, owner in owners.items() if owner not in (peer, "shipped"))

    def exact(self, weights: Tensor, ids: Tensor) -> Tensor:
        """The FP64 result for the first tokens."""
        rows = zip(self._first_result, weights.double(), ids.tolist(), strict=False)
        return torch.stack([mix @ torch.stack([y.roll(-e * self.block) for e in chosen]) for y, mix, chosen in rows])

    @functools.cached_property
    def _real(self) -> list[Tensor]:
        return [decode(self.first[name][0], self.first[f"{name}_scale"][0]) for name in ("w13", "w2")]


def _rotations(matrix: Tensor, blocks: Blocks, count: int) -> Tensor:
    out = matrix.new_empty(count, *matrix.shape)
    for shift, target in enumerate(out):
        _rotate(matrix, blocks, target, shift)
    return out


def _rotate(matrix: Tensor, blocks: Blocks, out: Tensor, shift: int) -> Tensor:
    """Seen as [*blocks, rest], along its first and its third dimension."""
    source, target = (x.view(torch.uint8).view(*blocks, -1) for x in (matrix, out))
    for (a, new_a), (b, new_b) in itertools.product(_pieces(blocks[0], shift), _pieces(blocks[2], shift)):
        target[new_a, :, new_b] = source[a, :, b]
    return out


def _pieces(size: int, shift: int) -> list[tuple[slice, slice]]:
    """Where the two parts of a rotated range come from, and where they go."""
    cut = shift % size
    return [(slice(cut, size), slice(0, size - cut)), (slice(0, cut), slice(size - cut, size))]


@dataclass(frozen=True)
class ExpertsTask:
    x: Tensor  # the first tokens of `weights.first`
    topk_weights: Tensor
    topk_ids: Tensor
    weights: Weights
    experts: int

    MARGIN = 1.0  # only a peer's best route is built in full, as each takes gigabytes

    def error(self, out: Tensor) -> float:
        return relative_error(out, self.weights.exact(self.topk_weights, self.topk_ids))

    @property
    def is_whole(self) -> bool:
        return self.experts == self.weights.layer.experts

    def held(self, peer: str, route: str, make: Callable[[], Any]) -> Any:
        """A peer keeps one format of the whole layer, and every format of the sample."""
        return self.weights.held(peer if self.is_whole else (peer, route), route, make)

    def sample(self) -> "ExpertsTask":
        """Fewer experts, each with as many tokens."""
        experts, load = self.experts // SAMPLE_EXPERTS_SHARE, self.topk_ids.numel() / len(self.topk_ids.unique())
        x = self.weights.first["x"][: round(experts * min(load, SAMPLE_LOAD))]
        ids = torch.arange(len(x), dtype=torch.int32)[:, None] % experts
        return ExpertsTask(x, torch.ones(len(x), 1), ids, self.weights, experts)


@dataclass(frozen=True)
class AttentionTask:
    q: Tensor  # [queries, KV heads, heads of each, d]
    keys: Tensor  # [KV heads, n, d]
    values: Tensor | None  # likewise; None where they are the first d_v columns of the keys
    indices: Tensor | None  # [queries, topk]; None for all keys
    d_v: int
    scale: float

    MARGIN = 2.0  # a sample fits the caches better than the whole, so it only rules out the hopeless

    def error(self, out: Tensor) -> float:
        """`out` is [queries, KV heads, heads of each, d_v]."""
        return relative_error(out[spread_out(len(out), JUDGED_QUERIES)], self._exact)

    def stored(self, cache: Tensor, dtype: torch.dtype) -> Tensor:
        """A contiguous copy. For one query only the listed rows are written, which spares the others' memory."""
        out = torch.empty(cache.shape, dtype=dtype)
        if self.indices is None or len(self.indices) > 1:
            return out.copy_(cache)
        listed = self.indices[0].long()
        return out.index_copy_(1, listed, cache[:, listed].to(dtype))

    @functools.cached_property
    def _exact(self) -> Tensor:
        def attend(i: int, head: int) -> Tensor:
            listed = slice(None) if self.indices is None else self.indices[i]
            keys = self.keys[head, listed].double()
            values = keys[:, : self.d_v] if self.values is None else self.values[head, listed].double()
            return (self.q[i, head].double() @ keys.T * self.scale).softmax(1) @ values

        judged = range(len(self.q))[spread_out(len(self.q), JUDGED_QUERIES)]
        return torch.stack([torch.stack([attend(i, head) for head in range(len(self.keys))]) for i in judged])

    def sample(self) -> "AttentionTask":
        if self.indices is not None:
            keys = self.keys[:, self.indices[0]]
            return replace(self, q=self.q[:1], keys=keys, indices=torch.arange(keys.shape[1], dtype=torch.int32)[None])
        n = math.ceil(self.keys.shape[1] / SAMPLE_SHARE)
        return replace(self, keys=self.keys[:, :n], values=None if self.values is None else self.values[:, :n])


@dataclass(frozen=True)
class IndexerTask:
    q: Tensor  # FP32 [heads, d]
    keys: Tensor  # FP32 [n, d], with their scales applied
    weights: Tensor  # [heads]
    topk: int

    MARGIN = AttentionTask.MARGIN

    def error(self, chosen: Tensor) -> float:
        """The share of the best keys that is missed."""
        scores = self.weights.double() @ (self.q.double() @ self.keys.double().T).relu()
        return 1 - torch.isin(scores.topk(self.topk).indices, chosen).double().mean().item()

    def sample(self) -> "IndexerTask":
        return replace(self, keys=self.keys[: len(self.keys) // SAMPLE_SHARE], topk=self.topk // SAMPLE_SHARE)


Task = ExpertsTask | AttentionTask | IndexerTask
