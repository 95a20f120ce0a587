"""What PyTorch's own operators can do. They read no FP8, so each route gets a copy of the weights or the cache."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from topkern._core.unstable import onednn_linear
from topkern._measure.cpu.tasks import AttentionTask, ExpertsTask, IndexerTask, Routes, Task
from topkern._measure.timing import Thunk

NAME = "PyTorch"
DTYPES = {"FP32": torch.float32, "BF16": torch.bfloat16, "FP16": torch.float16}
KEYS_AT_ONCE = 2048  # their scores stay in cache


def is_installed() -> bool:
    return True


def waker(route: str) -> None:
    return None


def routes(task: Task) -> Routes:
    """MKL spreads a product with few rows over threads badly, so FP32 is also tried with the sides swapped."""
    if isinstance(task, ExpertsTask):
        if task.weights.layer.packed:  # a decoded copy would be four times the model
            return {}
        ways = [*itertools.product(DTYPES, ("linear", "grouped_mm")), ("FP32", "transposed")]
        ways += [("FP32", "oneDNN")] * torch.backends.mkldnn.is_available()
        return {f"{name} {how}": functools.partial(_experts, task, name, how) for name, how in ways}
    # The dtype that is stored, and the one that is multiplied.
    formats = {name: (dtype, dtype) for name, dtype in DTYPES.items()}
    formats["BF16 as FP32"] = torch.bfloat16, torch.float32
    if isinstance(task, IndexerTask):
        return {f"{name} mm, topk": functools.partial(_indexer, task, *pair) for name, pair in formats.items()}
    ways = [*itertools.product(formats, ("mm", "SDPA")), ("FP32", "transposed"), ("BF16 as FP32", "transposed")]
    return {f"{name} {how}": functools.partial(_attention, task, *formats[name], how) for name, how in ways}


PRODUCTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "linear": functional.linear,
    "transposed": lambda x, w: (w @ x.T).T,
}


def _product(how: str) -> Callable[[Tensor, Tensor], Tensor]:
    if how != "oneDNN":
        return PRODUCTS[how]
    linear, _ = onednn_linear()
    return lambda x, w: linear(x, w, None, "none", [], "")


def _weights(task: ExpertsTask, name: str, is_packed: bool) -> tuple[Any, ...]:
    if is_packed:
        _, lay_out = onednn_linear()
        return task.weights.packed(lambda w: lay_out(w, len(task.x)), task.experts)
    return task.weights.converted(lambda w: w.to(DTYPES[name]), task.experts)


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, 1)
    return functional.silu(gate).mul_(up)


def _experts(task: ExpertsTask, name: str, how: str) -> Thunk:
    dtype, is_packed = DTYPES[name], how == "oneDNN"
    if task.is_whole and name == "FP32":  # the run's peak of memory
        task.weights.release((NAME, sample) for sample in (*DTYPES, "packed"))
    w13, w2 = task.held(NAME, "packed" if is_packed else name, functools.partial(_weights, task, name, is_packed))
    product = None if how == "grouped_mm" else _product(how)

    def call() -> Tensor:
        order, counts = task.topk_ids.flatten().argsort(), task.topk_ids.flatten().bincount(minlength=task.experts)
        tokens, mix = order // task.topk_ids.shape[1], task.topk_weights.flatten()[order, None]
        x, out = task.x.to(dtype), torch.zeros(task.x.shape)
        if product is None:
            ends = counts.cumsum(0).int()
            act = _swiglu(functional.grouped_mm(x[tokens], w13.mT, offs=ends))
            return out.index_add_(0, tokens, functional.grouped_mm(act, w2.mT, offs=ends) * mix).to(task.x.dtype)
        used = counts.nonzero().flatten()
        sizes = counts[used].tolist()
        for e, rows, factors in zip(used.tolist(), tokens.split(sizes), mix.split(sizes), strict=True):
            out.index_add_(0, rows, product(_swiglu(product(x[rows], w13[e])), w2[e]) * factors)
        return out.to(task.x.dtype)

    return call


def _attention(task: AttentionTask, stored: torch.dtype, dtype: torch.dtype, how: str) -> Thunk:
    """A KV head's query heads are passed as its queries, which is many times quicker than `enable_gqa`."""
    caches = [task.stored(x, stored) for x in (task.keys, task.values) if x is not None]
    out = task.q.new_empty(*task.q.shape[:3], task.d_v)
    shape = len(task.keys), task.keys.shape[1] if task.indices is None else task.indices.shape[1], task.keys.shape[2]
    # Buffers are kept, as fresh ones cost page faults.
    gathered, widened = ([torch.empty(shape, dtype=kind) for _ in caches] for kind in (stored, dtype))

    def rows(i: int, which: int) -> Tensor:
        x = caches[which]
        if task.indices is not None:
            x = torch.index_select(x[0], 0, task.indices[i], out=gathered[which][0])[None]
        return x if stored == dtype else widened[which].copy_(x)

    def call() -> Tensor:
        for i, q in enumerate(task.q.to(dtype)):
            keys = rows(i, 0)
            values = keys if task.values is None else rows(i, 1)
            if how == "SDPA":  # its quick kernel needs values as wide as the keys
                y = functional.scaled_dot_product_attention(q[None], keys[None], values[None], scale=task.scale)
                out[i] = y[0, ..., : task.d_v]
            elif how == "transposed":
                out[i] = (values[..., : task.d_v].mT @ (keys @ q.mT).mul_(task.scale).softmax(1)).mT
            else:
                out[i] = (q @ keys.mT).mul_(task.scale).softmax(2) @ values[..., : task.d_v]
        return out

    return call


def _indexer(task: IndexerTask, stored: torch.dtype, dtype: torch.dtype) -> Thunk:
    parts, q, weights = task.keys.to(stored).split(KEYS_AT_ONCE), task.q.to(dtype).T, task.weights.to(dtype)

    def call() -> Tensor:
        scores = torch.cat([(part.to(dtype) @ q).relu_() @ weights for part in parts])
        return scores.topk(task.topk, sorted=False).indices

    return call
