"""The CPU's cases: single layers of real models, at sizes that one request gives them."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from topkern._core.checks import FP8
from topkern._measure.cpu.tasks import AttentionTask, ExpertsTask, IndexerTask, Task, Weights
from topkern._ops.cache.formats import FORMATS
from topkern._ops.cache.formats.views import field_views, read_rows, typed
from topkern._ops.cache.index_format import index_format
from topkern._ops.dsa import cases as dsa
from topkern._ops.mla import cases as mla
from topkern._ops.moe import cases as moe
from topkern._ops.quest import cases as quest
from topkern._ops.sketch import cases as sketch
from topkern._testing.case import Case, Inputs, Sampler

LAYERS = {
    "moe-small": ("FP8 MoE, small layer", moe.Layer(256, 128, 2048, 768)),
    "moe-large": ("FP8 MoE, large layer", moe.Layer(256, 16, 7168, 2048)),
    # 64 of the model's experts, with the plain SwiGLU that every peer has.
    "mxfp4-v4": ("MXFP4 MoE, V4-Flash", moe.Layer(256, 64, 4096, 2048, top_k=6, packed="mxfp4")),
    "mxfp4-oss": ("MXFP4 MoE, gpt-oss", moe.Layer(256, 64, 2880, 2880, top_k=4, packed="mxfp4")),
}
TOKENS = 1, 16, 256
HEADS = 16, 128
TOPK = 2048


class Workload(NamedTuple):
    title: str
    case: Case
    task: Callable[[Inputs], Task]
    is_a_read: bool = False  # it does little more than read its bytes

    @property
    def is_slow(self) -> bool:
        """Whether a quick run leaves it out."""
        return self.series.startswith(("moe-large", "sketch")) or self.case.name.endswith(("-128", "-256"))

    @property
    def is_extra(self) -> bool:
        """Whether it runs only by name. Only optional peers read four-bit weights, and they load them slowly."""
        return self.series.startswith("mxfp4")

    @property
    def has_weights(self) -> bool:
        return self.case.operation.name == "fused_moe"

    @property
    def series(self) -> str:
        """Shared by the cases that differ only in their tokens or heads."""
        return self.case.name.rstrip("0123456789")


@functools.lru_cache(maxsize=1)
def weights_of(layer: moe.Layer) -> Weights:
    return Weights(layer)


def experts(name: str, title: str, layer: moe.Layer, tokens: int) -> Workload:
    """`layer` has the most tokens of its series, whose cases share their weights."""
    shape = replace(layer, tokens=tokens)

    def inputs(sample: Sampler) -> Inputs:
        if sample.device.type == "meta":
            return shape.inputs(sample)
        routed, weights = replace(shape, hidden=0, inter=0).inputs(sample), weights_of(layer)
        return routed | {"x": weights.first["x"][:tokens]} | weights.as_shipped(layer.experts)

    def task(given: Inputs) -> ExpertsTask:
        return ExpertsTask(given["x"], given["topk_weights"], given["topk_ids"], weights_of(layer), layer.experts)

    def verify(given: Inputs, result: Any) -> float:
        want = weights_of(layer).exact(given["topk_weights"], given["topk_ids"])
        return moe.judge(result, want, moe.LIMITS[layer.x_dtype])

    case = replace(shape.benchmark(name), inputs=inputs, verify=verify)
    return Workload(title, case, task, is_a_read=tokens == 1)


def attention(name: str, title: str, shape: mla.AnyWorkload) -> Workload:
    def inputs(sample: Sampler) -> Inputs:
        made = shape.inputs(sample)
        return made | ({"indices": made["indices"].sort().values} if "indices" in made else {})  # as the indexer's

    def task(given: Inputs) -> AttentionTask:
        indices = given["indices"].flatten(0, -2) if "indices" in given else None
        if "kv" in given:
            keys = given["kv"]
        elif indices is None:
            keys = given["kv_cache"][given["block_table"][0]].flatten(0, 1)
        else:  # the rows that are not listed are never read
            cache, slots = given["kv_cache"], indices[0].long()
            keys = torch.empty(cache.shape[:2].numel(), shape.d_qk)
            keys[slots] = read_rows(
                FORMATS[given["cache_format"]], cache, slots // cache.shape[1], slots % cache.shape[1]
            )
        q = given["q"].view(-1, 1, shape.heads, shape.d_qk)
        return AttentionTask(q, keys[None], None, indices, shape.d_v, given["softmax_scale"])

    return Workload(title, replace(shape.named(name), inputs=inputs), task)


def indexer(name: str, title: str, length: int, topk: int) -> Workload:
    shape = dsa.Decode(lengths=(length,), exact=False)
    case = shape.choosing(name, topk)

    def task(given: Inputs) -> IndexerTask:
        """Its keys are in the order of their slots, less those of page 0, which is unused."""
        codes, scales, _ = field_views(index_format(shape.d), given["index_cache"][1:])
        keys = codes.view(FP8).float() * typed(scales, torch.float32)
        return IndexerTask(given["q"][0, 0].float(), keys.flatten(0, 1), given["weights"][0, 0], topk)

    def verify(given: Inputs, result: Any) -> float:
        case.verify(given, result)
        return task(given).error(result - shape.page_size)

    return Workload(title, replace(case, verify=verify), task)


def against_dense(name: str, title: str, step: Case) -> Workload:
    def task(given: Inputs) -> AttentionTask:
        keys, values = (given[cache].flatten(0, 1).transpose(0, 1) for cache in ("k_cache", "v_cache"))
        d = keys.shape[2]
        return AttentionTask(given["q"].view(1, len(keys), -1, d), keys, values, None, d, d**-0.5)

    return Workload(title, replace(step, name=name), task)


def workloads() -> list[Workload]:
    """Within a series, the arithmetic for each byte rises."""
    found = [
        experts(f"{name}-{n}", f"{title}, {n} token{'s' * (n > 1)}", layer, n)
        for name, (title, layer) in LAYERS.items()
        for n in TOKENS
    ]
    shapes: dict[str, tuple[str, mla.AnyWorkload]] = {
        "mla": ("MLA decode", mla.Decode(lengths=(8192,), heads=0)),
        "sparse-decode": (
            "Sparse MLA decode", mla.SparseDecode(batch=1, topk=TOPK, heads=0, context=65536, cache_format="dsv32"),
        ),
        "sparse-prefill": ("Sparse MLA prefill", mla.Prefill(queries=16, topk=TOPK, heads=0, rows=32768)),
    }  # fmt: skip
    found += [
        attention(f"{name}-{heads}", f"{title}, {heads} heads", replace(shape, heads=heads))
        for name, (title, shape) in shapes.items()
        for heads in HEADS
    ]
    return [
        *found,
        indexer("indexer", "Indexer, best 2,048 of 32,768 keys", 32768, TOPK),
        against_dense("quest", "Quest against dense attention", quest.benchmark("quest", 1, 8, 32768, TOPK)),
        against_dense("sketch", "Key sketch against dense attention", sketch.benchmark("sketch", 1, 8, 32768, TOPK)),
    ]
