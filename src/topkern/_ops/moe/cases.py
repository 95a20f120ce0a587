"""Cases for `fused_moe` and `fp8_linear`."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FP8
from topkern._core.launch import cdiv
from topkern._ops.moe import api, reference
from topkern._ops.moe.formats import E8M0, PACKED, format_of
from topkern._ops.moe.problem import BLOCK, BY_TOKEN
from topkern._testing import case
from topkern._testing.case import Case, Inputs, Sampler, relative_error, spread_out, within, worst_row_error
from topkern._testing.made_up import Tuning
from topkern._testing.outline import TOKENS, Outline

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CODE_SPREAD = 108.0  # of made-up FP8 codes: 448 is four deviations
FACTOR = 1e-3
JUDGED_TOKENS = 256

# By the narrowest dtype that an activation may be rounded to: relative L2 of out, and of its worst row.
LIMITS = {FP32: (2e-5, 4e-5), FP16: (8e-4, 1.6e-3), BF16: (6e-3, 1.2e-2), FP8: (6e-2, 0.12)}
LINEAR_LIMITS = LIMITS | {FP8: (3.5e-2, 6e-2)}  # one rounding, not two


def _rounding(x: torch.dtype, w: torch.dtype) -> torch.dtype:
    if x == FP32:
        return FP32
    return FP8 if w == FP8 else BF16 if x == FP8 else x


def judge(got: Tensor, want: Tensor, limits: tuple[float, float]) -> float:
    error = within("out", relative_error(got, want), limits[0])
    within("out's worst row", worst_row_error(got, want), limits[1])
    return error


def _scales(sample: Sampler, size: float, *shape: int) -> Tensor:
    """Spread fourfold, so that a wrong index shows."""
    return torch.exp2(sample.uniform(*shape) * 2 - 1) * (size / CODE_SPREAD)


def _weights(sample: Sampler, experts: int, n: int, k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    values, size = torch.empty(experts, n, k, dtype=dtype, device=sample.device), max(k, 1) ** -0.5
    if sample.device.type != "meta":
        for part in values.split(max((1 << 24) // max(n * k, 1), 1)):  # FP32 for all at once may not fit
            part.copy_(sample.normal(*part.shape, dtype=dtype, std=CODE_SPREAD if dtype == FP8 else size))
    return values, _scales(sample, size, experts, cdiv(n, BLOCK), cdiv(k, BLOCK)) if dtype == FP8 else None


def _packed_weights(sample: Sampler, experts: int, n: int, k: int, name: str) -> tuple[Tensor, Tensor]:
    """Random codes. The scales of a format with factors leave `FACTOR` to those."""
    stored, size = PACKED[name], max(k, 1) ** -0.5
    size *= CODE_SPREAD / (4.6 if stored.nibble == "int4" else 2.9) / (FACTOR if stored.has_factor else 1)
    scale = _scales(sample, size, experts, *stored.scale_shape(n, k))
    scale = scale.to(E8M0).view(torch.uint8) if name == "mxfp4" else scale.to(stored.scale_dtypes[0])
    return sample.integers(0, 256, experts, n, k // 2, dtype=torch.uint8), scale


@functools.lru_cache(maxsize=32)
def _choices(tokens: int, routed: int, top_k: int, skewed: bool, seed: int) -> Tensor:
    """Drawn on the CPU, so that every device touches the same experts."""
    scores = torch.rand(tokens, max(routed, top_k), generator=torch.Generator().manual_seed(seed), device="cpu")
    if skewed:  # from three times the mean load down to none
        scores = scores.log() / (3 * torch.linspace(1, 0.05, scores.shape[1], device="cpu") ** 2)
    return scores.topk(top_k).indices


def fused_moe(**inputs: Any) -> Tensor:
    """The public function with the private options beside it."""
    return api.FUSED_MOE.run(**inputs).out


@dataclass(frozen=True)
class Layer:
    tokens: int
    experts: int
    hidden: int
    inter: int
    top_k: int = 8
    routed: int = 0  # all experts, if more than the local ones
    x_dtype: torch.dtype = BF16
    w_dtype: torch.dtype = FP8
    skewed: bool = False
    hostile: bool = False  # int64 ids that repeat and fall on both sides of the local range
    swiglu_limit: float | None = None
    packed: str | None = None  # a four-bit format, in place of `w_dtype`
    scale_dtype: torch.dtype = FP32  # beside FP8
    has_bias: bool = False
    activation: str = "swiglu"
    interleaved: bool = False
    up_first: bool = False
    shuffled: bool = False
    blocked: bool = False
    per_expert: tuple[str, ...] = ()

    @property
    def private(self) -> bool:
        return self.up_first or self.shuffled or self.blocked or bool(self.per_expert)

    def _ids(self, seed: int) -> Tensor:
        ids = _choices(self.tokens, self.routed or self.experts, self.top_k, self.skewed, seed)
        return torch.where(ids < self.experts, ids, -1).int()

    def _routing(self, sample: Sampler) -> Inputs:
        shape = self.tokens, self.top_k
        routing: Inputs = {"topk_weights": sample.uniform(*shape).softmax(-1)}
        if self.hostile:
            ids = (sample.uniform(*shape) ** 2 * (self.experts + 2)).long() + 2
            ids[:1, :1], ids[1::3, -1:], ids[2::5, :1] = 3, -1, 1
            return routing | {"topk_ids": ids, "expert_offset": 2}
        if sample.generator is None:
            return routing | {"topk_ids": sample.integers(0, 1, *shape)}
        return routing | {"topk_ids": self._ids(sample.generator.initial_seed()).to(sample.device)}

    def _matrix(self, sample: Sampler, name: str, n: int, k: int) -> Inputs:
        made: Inputs = {}
        if self.packed:
            made[name], made[f"{name}_scale"] = _packed_weights(sample, self.experts, n, k, self.packed)
            if PACKED[self.packed].has_factor:
                made[f"{name}_factor"] = (sample.uniform(self.experts, *[2] * (name == "w13")) + 0.5) * FACTOR
        else:
            w, scale = _weights(sample, self.experts, n, k, self.w_dtype)
            made[name] = w.view(self.experts, k // BLOCK, n, BLOCK) if self.blocked else w
            made[f"{name}_scale"] = None if scale is None else scale.to(self.scale_dtype)
        return made | ({f"{name}_bias": sample.normal(self.experts, n, dtype=BF16, std=0.5)} if self.has_bias else {})

    def inputs(self, sample: Sampler) -> Inputs:
        is_fp8 = self.x_dtype == FP8
        x = sample.normal(self.tokens, self.hidden, dtype=self.x_dtype, std=CODE_SPREAD if is_fp8 else 1)
        made: Inputs = {"x": x, **self._routing(sample), "swiglu_limit": self.swiglu_limit}
        if is_fp8:
            across = cdiv(self.hidden, BLOCK)
            # The private layouts come with the token last.
            scale = _scales(sample, 1, across, self.tokens).to(self.scale_dtype).T
            made["x_scale"] = scale if self.private else scale.contiguous()
        made |= self._matrix(sample, "w13", 2 * self.inter, self.hidden)
        made |= self._matrix(sample, "w2", self.hidden, self.inter)
        made |= {"weight_format": self.packed, "activation": None if self.activation == "swiglu" else self.activation}
        made |= {name: True for name in ("interleaved", "up_first", "shuffled", "blocked") if getattr(self, name)}
        made |= {name: sample.uniform(self.experts) * 1.5 + 0.5 for name in self.per_expert}
        return {name: value for name, value in made.items() if value is not None}

    def verify(self, inputs: Inputs, result: Tensor) -> float:
        rows = spread_out(self.tokens, JUDGED_TOKENS)
        by_token = {name: inputs[name][rows] for name in BY_TOKEN if name in inputs}
        want = reference.fused_moe(**(inputs | by_token))
        return judge(result[rows], want, LIMITS[_rounding(self.x_dtype, BF16 if self.packed else self.w_dtype)])

    def named(self, name: str) -> Case:
        return Case(name, fused_moe if self.private else api.fused_moe, self.inputs, self.verify)

    def benchmark(self, name: str) -> Case:
        """Costs are those of seed 0."""
        ids = self._ids(0)
        local, values = ids[ids >= 0], 3 * self.hidden * self.inter
        stored = format_of(self.w_dtype, self.packed)
        scales = stored.scale_dtypes[0].itemsize * values // (stored.block_rows * stored.block_columns)
        nbytes = len(local.unique()) * (values // stored.packing + scales) + 4 * self.tokens * self.hidden
        return replace(self.named(name), flops=2 * len(local) * values, nbytes=nbytes, fp8=not self.packed)


@dataclass(frozen=True)
class Linear:
    leading: tuple[int, ...]
    n: int
    k: int
    x_dtype: torch.dtype = BF16
    bias: bool = False
    w_dtype: torch.dtype = FP8
    scale_dtype: torch.dtype = FP32

    def inputs(self, sample: Sampler) -> Inputs:
        (w, scale), is_fp8 = _weights(sample, 1, self.n, self.k, self.w_dtype), self.x_dtype == FP8
        x = sample.normal(*self.leading, self.k, dtype=self.x_dtype, std=CODE_SPREAD if is_fp8 else 1)
        made = {"x": x, "w": w[0]} | ({} if scale is None else {"w_scale": scale[0].to(self.scale_dtype)})
        if is_fp8:
            made["x_scale"] = _scales(sample, 1, *self.leading, cdiv(self.k, BLOCK)).to(self.scale_dtype)
        return made | ({"bias": sample.normal(self.n, dtype=BF16 if is_fp8 else x.dtype)} if self.bias else {})

    def verify(self, inputs: Inputs, result: Tensor) -> float:
        tokens = math.prod(self.leading)
        rows = spread_out(tokens, JUDGED_TOKENS)
        by_token = {name: x.reshape(tokens, x.shape[-1])[rows] for name, x in inputs.items() if name in BY_TOKEN}
        want = reference.fp8_linear(**(inputs | by_token))
        return judge(result.reshape(tokens, self.n)[rows], want, LINEAR_LIMITS[_rounding(self.x_dtype, self.w_dtype)])

    def named(self, name: str) -> Case:
        return Case(name, api.fp8_linear, self.inputs, self.verify)


_LIKE_GPT_OSS: Inputs = {"has_bias": True, "interleaved": True, "activation": "swiglu_oai", "swiglu_limit": 7.0}


def checks() -> list[Case]:
    small = Layer(tokens=3, experts=3, hidden=256, inter=128, top_k=2, hostile=True)
    foreign = replace(small, x_dtype=FP8, up_first=True, shuffled=True, per_expert=("alpha", "beta", "limit"))
    # Where FP8 rounds twice, a case needs a few hundred activations, or chance alone takes it past the limit.
    layers = {
        "one-token-fp8": Layer(tokens=1, experts=4, hidden=256, inter=1024, top_k=3),
        # The busiest expert has a full tile and a short one, and hidden outlasts the ring of the Hopper kernel.
        "many-tokens-fp8": replace(small, tokens=56, experts=2, hidden=640, top_k=7),
        "ragged-fp8": replace(
            small, tokens=4, hidden=320, inter=288, x_dtype=FP16, swiglu_limit=1.5, activation="situ"
        ),
        "odd-fp8": replace(small, tokens=8, hidden=259, inter=323, scale_dtype=BF16, **_LIKE_GPT_OSS),
        "foreign-layout-fp8": replace(foreign, blocked=True),
        "foreign-ragged-fp8": replace(foreign, hidden=192, inter=80, scale_dtype=E8M0),
        "bf16": replace(small, w_dtype=BF16, swiglu_limit=1.5),
        "fp16-ragged": replace(small, hidden=160, inter=96, x_dtype=FP16, w_dtype=FP16, **_LIKE_GPT_OSS),
        "quantised-x-bf16": replace(small, inter=64, x_dtype=FP8, w_dtype=BF16),
        "fp32": replace(small, hidden=192, inter=32, x_dtype=FP32),
        "mxfp4": replace(small, tokens=9, hidden=288, inter=160, packed="mxfp4", **_LIKE_GPT_OSS),
        "nvfp4": replace(small, hidden=160, inter=96, packed="nvfp4", activation="situ"),
        "int4": replace(small, hidden=128, inter=64, packed="int4", x_dtype=FP16),
    }
    linears = {
        "one-token-fp8": Linear((), 200, 264, bias=True),
        "few-tokens-fp8": Linear((2, 9), 200, 1100, FP16, bias=True),
        "many-tokens-fp8": Linear((150,), 257, 272, bias=True),
        "quantised-x-fp8": Linear((2, 3), 200, 264, FP8, scale_dtype=E8M0),
        "fp32": Linear((70,), 128, 130, FP32),
        "bf16": Linear((2,), 200, 264, bias=True, w_dtype=BF16),
        "many-tokens-fp16": Linear((19,), 200, 264, FP16, w_dtype=FP16),
    }
    # Both products have more tiles to claim than the device has processors, and the pairs are sorted in chunks.
    busy = Layer(tokens=130, experts=2, hidden=640, inter=128, hostile=True), Layer(300, 48, 2048, 512)
    return [
        *(layer.named(f"moe-{name}") for name, layer in layers.items()),
        case.sized_by_device(*(layer.named("moe-many-tiles-fp8") for layer in busy)),
        *(linear.named(f"linear-{name}") for name, linear in linears.items()),
    ]


MODELS = {"MA": Layer(0, 256, 7168, 256), "MB": Layer(0, 32, 7168, 2048, routed=256), "MC": Layer(0, 128, 2048, 768)}
PACKED_MODELS = {
    "MD": Layer(0, 256, 4096, 2048, top_k=6, packed="mxfp4", swiglu_limit=10.0),  # DeepSeek-V4-Flash
    "MG": Layer(0, 128, 2880, 2880, top_k=4, packed="mxfp4", **_LIKE_GPT_OSS),  # gpt-oss-120b
}
_SMALL_MODELS = {
    "MA": Layer(0, 16, 256, 128),
    "MB": Layer(0, 4, 256, 256, routed=16),
    "MC": Layer(0, 12, 128, 128),
    "MD": replace(PACKED_MODELS["MD"], experts=8, hidden=256, inter=128),
    "MG": replace(PACKED_MODELS["MG"], experts=8, hidden=160, inter=160),
}
_SMALL_TOKENS = {1: 1, 16: 4, 128: 16, 1024: 64, 8192: 128}


def benchmarks(full: bool) -> list[Case]:
    def sized(label: str, model: str, tokens: int) -> Case:
        layer = (MODELS | PACKED_MODELS if full else _SMALL_MODELS)[model]
        layer = replace(layer, tokens=tokens if full else _SMALL_TOKENS[tokens], skewed=label == "MS")
        return layer.benchmark(f"{label}-{tokens}-{layer.packed or 'fp8'}")

    uniform = [sized(model, model, tokens) for model in _SMALL_MODELS for tokens in _SMALL_TOKENS]
    return [*uniform, sized("MS", "MC", 1024)]


def compiled() -> list[Case]:
    """Every kernel takes one token."""
    return [
        replace(MODELS["MA"], tokens=1).named("moe-full-fp8"),
        replace(MODELS["MA"], tokens=1, packed="mxfp4", **_LIKE_GPT_OSS).named("moe-full-mxfp4"),
        Linear((1024,), 7168, 2048).named("linear-full-fp8"),
    ]


_AS_IN_THE_CALL = (
    "tokens", "experts", "hidden", "inter", "top_k", "x_dtype", "w_dtype", "up_first", "shuffled", "blocked",
    "per_expert", "packed", "has_bias", "activation", "interleaved",
)  # fmt: skip


def _made_up_layer(outline: Outline, ragged: bool) -> Case:
    """Typical routing is uniform over the local experts, since a call does not tell how many others there are."""
    sizes = {name: getattr(outline.problem, name) for name in _AS_IN_THE_CALL}
    return Layer(**sizes, hostile=ragged, swiglu_limit=2.0 if outline.problem.clamped else None).named("moe-tuned")


def _made_up_linear(outline: Outline, ragged: bool) -> Case:
    problem = outline.problem
    shape = Linear(problem.leading, problem.n, problem.k, problem.x_dtype, problem.has_bias, problem.w_dtype)
    return shape.named("linear-tuned")


TUNING = {
    "fused_moe": Tuning(_made_up_layer, ("tokens",), dict.fromkeys(BY_TOKEN, "batch"), ignored=("whole_rows",)),
    "fp8_linear": Tuning(_made_up_linear, ("tokens",), {"x": TOKENS, "x_scale": TOKENS}, ignored=("leading",)),
}
