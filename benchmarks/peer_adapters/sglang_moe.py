"""SGLang 1.0.1's FP8 MoE layer: the fastest, on this card, of its Triton kernels and its layer around DeepGEMM."""

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peer_adapters import sglang
from topkern._core.checks import FP8
from topkern._measure.peers import Rival
from topkern._measure.timing import timer_for
from topkern._testing.case import Case, Inputs

NAME = "SGLang"
FILES = (sglang.ARCHIVE,)
BUILD = sglang.BUILD
BLOCK = 128
MASKED_BYTES = 32 << 30  # DeepGEMM's masked layout has room for every token at every expert


class Tiles(NamedTuple):
    """A configuration of SGLang's Triton GEMM, under its names."""

    BLOCK_SIZE_M: int
    BLOCK_SIZE_N: int
    GROUP_SIZE_M: int
    num_stages: int
    USE_TMA: bool = False

    def config(self) -> dict[str, int]:
        return {name: value for name, value in self._asdict().items() if value} | {"BLOCK_SIZE_K": 128, "num_warps": 4}


# For the first GEMM and the second. SGLang ships no tuned file for these shapes on an H100, and its generic tiles
# would make it an easy peer.
_NARROW = Tiles(16, 32, 1, 6), Tiles(16, 64, 1, 5)
_PLAIN = Tiles(16, 64, 1, 5), Tiles(16, 64, 1, 4)
_FEW = Tiles(16, 64, 1, 3), Tiles(16, 128, 1, 2, True)
_GROUPED = Tiles(16, 64, 16, 3), Tiles(16, 128, 64, 2, True)
_LARGE = Tiles(64, 128, 32, 3, True), Tiles(64, 128, 32, 3, True)
# The fastest of four to six that were tried on an H200, by w2's shape and the number of tokens.
TUNED: dict[tuple[int, ...], dict[int, tuple[Tiles, Tiles]]] = {
    (256, 7168, 256): {
        1: (Tiles(16, 64, 1, 5), Tiles(16, 128, 16, 2, True)), 16: _FEW, 128: _GROUPED,
        1024: (Tiles(64, 128, 1, 4), Tiles(64, 128, 64, 3, True)), 8192: _LARGE,
    },
    (32, 7168, 2048): {1: _NARROW, 16: _FEW, 128: _PLAIN, 1024: _LARGE, 8192: _LARGE},
    (128, 2048, 768): {1: _NARROW, 16: _PLAIN, 128: _GROUPED, 1024: _LARGE, 8192: _LARGE},
}  # fmt: skip


class Layer(NamedTuple):
    """A call of `fused_moe` as SGLang takes it."""

    x: Tensor
    w13: Tensor
    w2: Tensor
    w13_scale: Tensor
    w2_scale: Tensor
    weights: Tensor
    ids: Tensor  # local, and -1 for an expert that is elsewhere
    all_experts: int

    @classmethod
    def of(cls, inputs: Inputs) -> "Layer":
        x, w2 = inputs["x"], inputs["w2"]
        if x.dtype != torch.bfloat16 or w2.dtype != FP8 or inputs.get("swiglu_limit") is not None:
            raise ValueError("SGLang's layer is timed with a BF16 x, FP8 weights and no swiglu_limit")
        ids = inputs["topk_ids"].long() - inputs.get("expert_offset", 0)
        is_local = (ids >= 0) & (ids < len(w2))
        # SGLang takes the number of all experts as a hint of each one's load. The share of local slots tells it.
        ranks = round(ids.numel() / max(int(is_local.sum()), 1))
        tensors = (inputs[name].contiguous() for name in ("x", "w13", "w2", "w13_scale", "w2_scale"))
        weights, all_experts = inputs["topk_weights"].float(), len(w2) * max(ranks, 1 if is_local.all() else 2)
        return cls._make((*tensors, weights.contiguous(), ids.where(is_local, -1).int().contiguous(), all_experts))


def prepare(case: Case, inputs: Inputs, bundle: Path) -> Rival:
    layer = Layer.of(inputs)
    calls = {NAME: _triton(layer, bundle), "DeepGEMM": _deep_gemm(layer, bundle)}
    timer = timer_for(layer.x.device)
    timings = timer.burst([timer.capture(call) for call in calls.values()])
    _, name = min(zip(timings, calls, strict=True))
    torch.cuda.empty_cache()  # the race's graphs held their scratch
    return Rival(calls[name], functools.partial(case.verify, inputs), name)


def _triton(layer: Layer, bundle: Path) -> Callable[[], Tensor]:
    peer = sglang.load(bundle, f"{sglang.RUNNER}.triton_utils")
    configs = []
    if tuned := TUNED.get(tuple(layer.w2.shape)):
        configs = [tiles.config() for tiles in tuned[min(tuned, key=lambda tokens: abs(tokens - len(layer.x)))]]

    def call() -> Tensor:
        with peer.override_config(*configs) if configs else contextlib.nullcontext():
            return peer.fused_moe.fused_experts_impl(
                layer.x, layer.w13, layer.w2, layer.weights, layer.ids, use_fp8_w8a8=True, w1_scale=layer.w13_scale,
                w2_scale=layer.w2_scale, block_shape=[BLOCK, BLOCK], filter_expert=layer.all_experts > len(layer.w2),
            )  # fmt: skip

    return call


def layout_for(tokens: int, experts: int, hidden: int, inter: int) -> str:
    """The masked layout is the faster wherever it fits. A row is FP8 going into each GEMM and BF16 coming out."""
    return "masked" if experts * tokens * (3 * hidden + 5 * inter) <= MASKED_BYTES else "compact"


def _deep_gemm(layer: Layer, bundle: Path) -> Callable[[], Tensor]:
    gemms, runner = sglang.load(bundle, "deep_gemm"), sglang.load(bundle, sglang.RUNNER)
    peer = sglang.load(bundle, f"{sglang.RUNNER}.deep_gemm")
    (experts, hidden, inter), (tokens, top_k) = layer.w2.shape, layer.ids.shape
    os.environ["SGLANG_DEEPGEMM_STANDARD_LAYOUT"] = layout_for(tokens, experts, hidden, inter)
    config = runner.MoeRunnerConfig(
        num_experts=layer.all_experts, num_local_experts=experts, hidden_size=hidden,
        intermediate_size_per_partition=inter, top_k=top_k, inplace=False,
    )  # fmt: skip
    weights = peer.DeepGemmMoeQuantInfo(layer.w13, layer.w2, True, layer.w13_scale, layer.w2_scale, [BLOCK, BLOCK])
    batch = SimpleNamespace(
        hidden_states=layer.x, topk_output=(layer.weights, layer.ids, None), hidden_states_pre_quant=None
    )

    def call() -> Tensor:
        state: dict[str, Any] = {}
        before = gemms.get_pdl()
        gemms.set_pdl(True)  # as SGLang's server sets it
        try:
            rows = peer.pre_permute_standard_to_deep_gemm(batch, weights, config, state)
            rows = peer.DeepGemmRunnerCore(config).run(rows, weights, state)
        finally:
            gemms.set_pdl(before)
        return peer.post_permute_deep_gemm_to_standard(rows, weights, config, state).hidden_states

    return call
