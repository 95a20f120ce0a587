"""A layer's routed experts on `fused_moe`: floats, a checkpoint's codes, or floats that `patch` quantises."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import topkern
from topkern._core.checks import FLOATS, FP8, dtype_name
from topkern.transformers import _packed, _replacement
from topkern.transformers._gates import find_gate, gate_settings
from topkern.transformers._halves import most_tokens
from topkern.transformers._packed import BIAS, FP8_BLOCK, MATRICES, SCALES, ExpertWeights, weights_of
from topkern.transformers._replacement import NewForward, Options, is_differentiated, why_not_plain


def concerns(module: nn.Module) -> bool:
    return hasattr(module, "is_concatenated") or type(module).__name__.endswith("Experts")


def why_not(module: Any, options: Options) -> str | None:
    reason = None if type(module) is _packed.PackedExperts else why_not_computed(module)
    if reason := reason or why_not_plain(module) or why_not_weights(module):
        return reason
    is_absent = _replacement.is_offloaded(module) or module.down_proj.is_meta
    if options.fp8_experts and _holds_floats(module) and is_absent:
        return "its weights are not in memory, so they cannot be quantised"
    return None


def why_not_computed(module: Any) -> str | None:
    """Why `fused_moe` does not compute what one of transformers' modules does, whatever its weights' format."""
    if not hasattr(module, "is_concatenated") or not hasattr(type(module).forward, "__wrapped__"):
        return f"{type(module).__name__} does not follow transformers' interface for experts"
    if not module.has_gate:
        return "its experts have no gate"
    if getattr(module, "has_post_expert_norm", False):
        return "a norm follows each expert"
    if not all(isinstance(getattr(module, name, None), Tensor) for name in MATRICES):
        return "it has no gate_up_proj and down_proj"
    if any(module.has_bias != (getattr(module, name + BIAS, None) is not None) for name in MATRICES):
        return "its biases are not gate_up_proj_bias and down_proj_bias"
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    if others := [name for name in names if name not in (*MATRICES, *_packed.OPTIONAL_TENSORS)]:
        return f"fused_moe has no place for {others[0]}"
    return _why_other_code(module) or (None if find_gate(module) else "fused_moe lacks its activation")


def why_not_weights(module: Any) -> str | None:
    weights = weights_of(module)
    w13, w2, packing = weights["w13"], weights["w2"], 2 if "weight_format" in weights else 1
    hidden, inter = w2.shape[-2], packing * w2.shape[-1]
    if w2.dtype == FP8 and inter % FP8_BLOCK[0]:  # a checkpoint starts new blocks at the up rows
        return f"its FP8 experts are {inter} wide, which is no multiple of 128"
    if packing > 1 and (hidden % 32 or inter % 32):
        return "its sizes are no multiples of 32"
    if not _holds_floats(module) or w2.dtype not in FLOATS or w13.dtype != w2.dtype:
        for name in MATRICES:
            if reason := _packed.why_not_scaled(module, getattr(module, name), getattr(module, name + SCALES, None)):
                return reason
    if w2.dim() != 3 or w13.shape != (len(w2), 2 * inter, hidden // packing):
        return "its weights are not [experts, 2 * inter, hidden] and [experts, hidden, inter]"
    return None


def install(module: Any, options: Options) -> "Experts":
    if options.fp8_experts and _holds_floats(module):
        return QuantisedExperts(module)
    return TransposedExperts(module) if vars(module).get("is_transposed") else Experts(module)


class Experts(NewForward):
    def __init__(self, module: Any, storage: str | None = None) -> None:
        super().__init__(module)
        gate, down = find_gate(module), module.down_proj
        assert gate is not None
        self.gate, self.settings, self.most_tokens = gate, gate_settings(module), most_tokens(down)
        self.gate_options = gate._asdict()
        storage = storage or weights_of(module).get("weight_format", "").upper() or dtype_name(down.dtype)
        self.description = ", ".join(["fused MoE", storage, *gate.describe()])

    def why_idle(self) -> str | None:
        if gate_settings(self.module) != self.settings:
            return "its activation has changed since it was patched"
        return super().why_idle() or _why_other_code(self.module)

    def serve(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, inputs = self.module, (hidden_states, top_k_index, top_k_weights)
        weights = weights_of(module)
        w13, w2 = weights["w13"], weights["w2"]
        if "w2_scale" in weights:
            _packed.check_codes(module, w2)
            is_trained = module.training and torch.is_grad_enabled()
            return self.stock(*inputs) if is_trained else self.run_quantised(*inputs, weights)
        is_slower = top_k_index.numel() > self.most_tokens * w2.shape[0]
        are_plain = {type(w13), type(w2)} <= {nn.Parameter, Tensor} and w13.dtype == w2.dtype and w2.dtype in FLOATS
        if is_slower or not are_plain or is_differentiated(hidden_states, top_k_weights, module):
            return self.stock(*inputs)
        if hidden_states.dtype == w2.dtype:  # they differ under autocast
            return self.run(*inputs, weights)
        return self.run(hidden_states.to(w2.dtype), top_k_index, top_k_weights, weights).to(hidden_states.dtype)

    def run_quantised(self, x: Tensor, ids: Tensor, shares: Tensor, weights: ExpertWeights) -> Tensor:
        if is_differentiated(x, shares, weights.get("w13_bias"), weights.get("w2_bias")):
            return _packed.decoded_experts(x, ids, shares, weights, self.gate)
        return self.run(x, ids, shares, weights)

    def run(self, x: Tensor, ids: Tensor, shares: Tensor, weights: ExpertWeights) -> Tensor:
        return topkern.fused_moe(x, topk_weights=shares, topk_ids=ids, **weights, **self.gate_options)


class TransposedExperts(Experts):
    """The quick kernels read along a matrix's inputs. So these weights change their strides, but no value."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        _lay_out(module, lambda weight: weight.mT.contiguous().mT)

    def remove(self) -> None:
        _lay_out(self.module, Tensor.contiguous)
        super().remove()


class QuantisedExperts(Experts):
    """Frees the module's weights. Its own are integer buffers, which follow `.to(device)` and ignore `.half()`."""

    def __init__(self, module: Any) -> None:
        originals, floats = [getattr(module, name) for name in MATRICES], weights_of(module)
        with torch.no_grad():  # first, so that running out of memory leaves the module whole
            quantised = [topkern.quantize_fp8(floats[name].detach(), block=FP8_BLOCK) for name in ("w13", "w2")]
        super().__init__(module, f"quantised to FP8 from {dtype_name(module.down_proj.dtype)}")
        self.trainable = [weight.requires_grad for weight in originals]
        module.register_buffer("topkern_dtype", originals[0].new_empty(0).detach(), persistent=False)
        for name, (codes, scales) in zip(MATRICES, quantised, strict=True):
            module.register_buffer(f"{name}_codes", codes.view(torch.uint8), persistent=False)
            module.register_buffer(f"{name}_scales", scales.view(torch.int32), persistent=False)
            setattr(module, name, None)
        self.hooks = [
            module.register_state_dict_pre_hook(_refuse_state),
            module.register_load_state_dict_pre_hook(_refuse_state),
        ]

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_removed:
            raise RuntimeError(f"experts that patch quantised to FP8 cannot run, since {self.why_idle()}; unpatch them")
        return super().stock(*args, **kwargs)

    def serve(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.module.training and torch.is_grad_enabled():
            raise RuntimeError("experts that patch quantised to FP8 cannot be trained; call eval() or unpatch")
        return self.run_quantised(hidden_states, top_k_index, top_k_weights, self._stored())

    def remove(self) -> None:
        warnings.warn("the experts keep their FP8 rounding, since patch freed the originals", stacklevel=3)
        module, held, dtype = self.module, self._stored(), self.module.topkern_dtype.dtype
        experts = [zip(held[name], held[f"{name}_scale"], strict=True) for name in ("w13", "w2")]
        restored = [torch.stack([_packed.dequantise(*expert, dtype) for expert in each]) for each in experts]
        for name, weight, trainable in zip(MATRICES, restored, self.trainable, strict=True):
            setattr(module, name, nn.Parameter(weight.mT.contiguous() if module.is_transposed else weight, trainable))
            delattr(module, f"{name}_codes")
            delattr(module, f"{name}_scales")
        del module.topkern_dtype
        for hook in self.hooks:
            hook.remove()
        super().remove()

    def _stored(self) -> ExpertWeights:
        module, held = self.module, self.module._buffers
        return {
            "w13": held["gate_up_proj_codes"].view(FP8),
            "w2": held["down_proj_codes"].view(FP8),
            "w13_scale": held["gate_up_proj_scales"].view(torch.float32),
            "w2_scale": held["down_proj_scales"].view(torch.float32),
            "w13_bias": module.gate_up_proj_bias if module.has_bias else None,
            "w2_bias": module.down_proj_bias if module.has_bias else None,
        }


def _lay_out(module: nn.Module, arrange: Callable[[Tensor], Tensor]) -> None:
    for name, weight in module.named_parameters(recurse=False):
        if name in MATRICES and not weight.is_meta:
            with torch.inference_mode(weight.is_inference()):
                weight.data = arrange(weight.data)


def _refuse_state(*_: Any) -> None:
    raise RuntimeError("a checkpoint has no place for experts that patch quantised to FP8; unpatch the model first")


def _holds_floats(module: Any) -> bool:
    return getattr(module, "down_proj_scale_inv", None) is None


def _why_other_code(module: Any) -> str | None:
    name = _replacement.setting(vars(module).get("config"), "_experts_implementation")
    if (function := ALL_EXPERTS_FUNCTIONS.get(name)) is not None and not _replacement.is_stock(function):
        return f"its experts_implementation, {name}, is not one of transformers' own"
    for part in module._modules.values():  # its forward may be anyone's, since `find_gate` has tried it
        if reason := _replacement.why_hooked(part):
            return f"its activation {reason}"
    return None
