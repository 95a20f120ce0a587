"""A layer's routed experts on `fused_moe`: floats, a checkpoint's FP8, or floats that `patch` quantises."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

import topkern
from topkern._core.checks import FLOATS, FP8, dtype_name
from topkern.transformers._halves import most_tokens
from topkern.transformers._replacement import NewForward, Options, is_offloaded, needs_gradient, why_not_plain
from topkern.transformers._scales import BLOCK, as_fp32, dequantise, warn_if_gradient_is_lost, why_not_block_scaled

WEIGHTS = ("gate_up_proj", "down_proj")
SCALES = tuple(f"{name}_scale_inv" for name in WEIGHTS)
# The value of each of transformers' flags that `fused_moe` computes, and what the other value means.
FLAGS = {
    "has_gate": (True, "its experts have no gate"),
    "has_bias": (False, "its experts have biases"),
    "is_transposed": (False, "its weights are stored transposed"),
    "is_concatenated": (True, "its gate and up rows are interleaved"),
    "has_post_expert_norm": (False, "a norm follows each expert"),
}


def concerns(module: nn.Module) -> bool:
    return hasattr(module, "is_concatenated") or type(module).__name__.endswith("Experts")


def why_not(module: Any, options: Options) -> str | None:
    if not hasattr(module, "is_concatenated") or not hasattr(type(module).forward, "__wrapped__"):
        return f"{type(module).__name__} does not follow transformers' interface for experts"
    for flag, (served, otherwise) in FLAGS.items():
        if getattr(module, flag, served) != served:
            return otherwise
    if not all(isinstance(getattr(module, name, None), Tensor) for name in WEIGHTS):
        return "it has no gate_up_proj and down_proj"
    if reason := why_not_plain(module) or _why_not_weights(module):
        return reason
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    if others := [name for name in names if name not in WEIGHTS + SCALES]:
        return f"fused_moe has no place for {others[0]}"
    if not _gate_is_swiglu(module):
        return "its activation is not SwiGLU, plain or clamped before the SiLU"
    if options.fp8_experts and module.down_proj.dtype != FP8 and (is_offloaded(module) or module.down_proj.is_meta):
        return "its weights are not in memory, so they cannot be quantised"
    return None


def install(module: Any, options: Options) -> "Experts":
    return QuantisedExperts(module) if options.fp8_experts and module.down_proj.dtype != FP8 else Experts(module)


class Experts(NewForward):
    def __init__(self, module: Any, storage: str | None = None) -> None:
        super().__init__(module)
        self.limit, self.most_tokens = _limit(module), most_tokens(module.down_proj)
        self.description = f"fused MoE, {storage or dtype_name(module.down_proj.dtype)}"
        if self.limit is not None:
            self.description += f", clamped at {self.limit:g}"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, inputs = self.module, (hidden_states, top_k_index, top_k_weights)
        weights = [getattr(module, name) for name in WEIGHTS]
        if weights[0].dtype == FP8:
            if module.training and torch.is_grad_enabled():
                return self.stock(*inputs)
            return self.run(*inputs, weights, [as_fp32(getattr(module, name)) for name in SCALES])
        is_slower = top_k_index.numel() > self.most_tokens * len(weights[0])
        if weights[0].dtype not in FLOATS or is_slower or needs_gradient(module, hidden_states, top_k_weights):
            return self.stock(*inputs)
        x = hidden_states.to(weights[0].dtype)  # they differ under autocast
        return self.run(x, top_k_index, top_k_weights, weights, [None, None]).to(hidden_states.dtype)

    def run(self, x: Tensor, ids: Tensor, shares: Tensor, weights: list[Tensor], scales: list[Any]) -> Tensor:
        warn_if_gradient_is_lost(x)
        (w13, w2), (w13_scale, w2_scale) = weights, scales
        return topkern.fused_moe(
            x, w13, w2, shares, ids, w13_scale=w13_scale, w2_scale=w2_scale, swiglu_limit=self.limit
        )


class QuantisedExperts(Experts):
    """Frees the module's weights. Its own are integer buffers, which follow `.to(device)` and ignore `.half()`."""

    def __init__(self, module: Any) -> None:
        originals = [getattr(module, name) for name in WEIGHTS]
        with torch.no_grad():  # first, so that running out of memory leaves the module whole
            quantised = [_quantise(weight) for weight in originals]
        super().__init__(module, f"quantised to FP8 from {dtype_name(module.down_proj.dtype)}")
        self.trainable = [weight.requires_grad for weight in originals]
        module.register_buffer("topkern_dtype", originals[0].new_empty(0).detach(), persistent=False)
        for name, (codes, scales) in zip(WEIGHTS, quantised, strict=True):
            module.register_buffer(f"{name}_codes", codes.view(torch.uint8), persistent=False)
            module.register_buffer(f"{name}_scales", scales.view(torch.int32), persistent=False)
            setattr(module, name, None)
        self.hooks = [
            module.register_state_dict_pre_hook(_refuse_state),
            module._register_load_state_dict_pre_hook(_refuse_state),
        ]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.module.training and torch.is_grad_enabled():
            raise RuntimeError("experts that patch quantised to FP8 cannot be trained; call eval() or unpatch")
        return self.run(hidden_states, top_k_index, top_k_weights, *self._stored())

    def remove(self, module: Any) -> None:
        warnings.warn("the experts keep their FP8 rounding, since patch freed the originals", stacklevel=3)
        dtype = module.topkern_dtype.dtype
        restored = [
            torch.stack([dequantise(*expert, dtype) for expert in zip(codes, scales, strict=True)])
            for codes, scales in zip(*self._stored(), strict=True)
        ]
        for name, weight, trainable in zip(WEIGHTS, restored, self.trainable, strict=True):
            setattr(module, name, nn.Parameter(weight, requires_grad=trainable))
            delattr(module, f"{name}_codes")
            delattr(module, f"{name}_scales")
        del module.topkern_dtype
        for hook in self.hooks:
            hook.remove()
        super().remove(module)

    def _stored(self) -> tuple[list[Tensor], list[Tensor]]:
        codes = [getattr(self.module, f"{name}_codes").view(FP8) for name in WEIGHTS]
        return codes, [getattr(self.module, f"{name}_scales").view(torch.float32) for name in WEIGHTS]


def _quantise(weights: Tensor) -> tuple[Tensor, Tensor]:
    return topkern.quantize_fp8(weights.detach(), block=(BLOCK, BLOCK))


def _refuse_state(*_: Any) -> None:
    raise RuntimeError("a checkpoint has no place for experts that patch quantised to FP8; unpatch the model first")


def _why_not_weights(module: Any) -> str | None:
    w13, w2 = module.gate_up_proj, module.down_proj
    if w13.dtype not in FLOATS or w2.dtype != w13.dtype:
        if w2.dtype == FP8 and w2.shape[-1] % BLOCK:  # a checkpoint starts new blocks at the up rows, unlike fused_moe
            return f"its FP8 experts are {w2.shape[-1]} wide, which is no multiple of {BLOCK}"
        for weight, name in zip((w13, w2), SCALES, strict=True):
            if reason := why_not_block_scaled(module, weight, getattr(module, name, None)):
                return reason
    if w2.dim() != 3 or w13.shape != (len(w2), 2 * w2.shape[2], w2.shape[1]):
        return "its weights are not [experts, 2 * inter, hidden] and [experts, hidden, inter]"
    return None


def _limit(module: Any) -> float | None:
    limits = (getattr(module, name, None) for name in ("limit", "swiglu_limit"))
    return next((float(limit) for limit in limits if isinstance(limit, int | float) and 0 < limit < torch.inf), None)


def _gate_is_swiglu(module: Any) -> bool:
    """Try it: models spell their clamps, soft caps and activations in too many ways to read them off."""
    sizes = torch.tensor([0.3, 1.0, 2.5, 6.0, 40.0, 1e4], dtype=torch.float32, device="cpu")
    probe = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2)
    gate, up = probe.chunk(2, 1)
    if (limit := _limit(module)) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    expected = nn.functional.silu(gate) * up
    try:
        actual = module._apply_gate(probe.clone())
    except (AttributeError, RuntimeError, TypeError, ValueError):  # it needs more than one gate and one up value
        return False
    return actual.shape == expected.shape and torch.allclose(actual.float(), expected, rtol=1e-5, atol=1e-8)
