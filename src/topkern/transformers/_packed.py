"""The modules in which `load` keeps quantised weights, under the names that transformers' FP8 modules use.

Their own forward decodes each matrix as it goes: slow, but differentiable and right on any device. `patch` puts the
kernels in its place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from topkern._core.checks import dtype_name
from topkern._ops.moe.formats import typed_scale
from topkern.transformers._formats import check_codes, dequantise, format_of
from topkern.transformers._gates import Gate, find_gate
from topkern.transformers._replacement import is_differentiated

MATRICES = ("gate_up_proj", "down_proj")
SCALES, FACTOR, BIAS = "_scale_inv", "_factor", "_bias"  # after a matrix's name
OPTIONAL_TENSORS = {  # by parameter, the argument of `fused_moe`
    name + suffix: f"{matrix}_{role}"
    for name, matrix in zip(MATRICES, ("w13", "w2"), strict=True)
    for suffix, role in ((SCALES, "scale"), (FACTOR, "factor"), (BIAS, "bias"))
}


class Packed(nn.Module):
    """Codes and scales follow the module to another device, but never to another dtype."""

    _is_hf_initialized = True  # transformers would fill the codes with random floats

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_dtype(tensor: Tensor) -> Tensor:
            if any(tensor is stored for stored in self.stored().values()):
                example = fn(tensor.new_empty(0))
                if example.dtype != tensor.dtype:
                    return tensor.to(example.device)
            return fn(tensor)

        return super()._apply(keep_dtype, recurse)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, held in self.stored().items():
            given = state_dict.get(prefix + name, held)
            if given.dtype != held.dtype and held.dtype != torch.float32:
                raise TypeError(
                    f"{prefix}{name} is quantised and takes {dtype_name(held.dtype)}, got {dtype_name(given.dtype)}"
                )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def stored(self) -> dict[str, Tensor]:
        """Its codes, scales and factors."""
        return {name: x for name, x in self.named_parameters(recurse=False) if not name.endswith("bias")}


class PackedLinear(Packed, nn.Linear):
    """With `n_groups`, the input is [..., groups, k], and each group has its own rows of the weight.

    PEFT makes an adapter in `compute_dtype`, and gets the weights from `dequantize` where a layer has `W_q`.
    """

    def __init__(self, linear: Any) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.bias, self.n_groups = linear.bias, getattr(linear, "n_groups", None)
        self.compute_dtype = linear.weight.dtype

    def forward(self, input: Tensor) -> Tensor:
        check_codes(self, self.weight)
        return decoded_linear(self, input)

    W_q = property(lambda self: self.weight)

    def dequantize(self) -> Tensor:
        return dequantise(self.weight, self.get_parameter("weight" + SCALES), self.compute_dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.compute_dtype = fn(self.weight.new_empty(0, dtype=self.compute_dtype)).dtype
        return super()._apply(fn, recurse)


class PackedExperts(Packed):
    """Matrices are [experts, outputs, inputs], whatever the float module's layout."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.gate_function: Any = find_gate(experts)
        self.num_experts = len(experts.get_parameter(MATRICES[0]))
        for name in MATRICES:
            self.register_parameter(name + BIAS, getattr(experts, name + BIAS, None))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        weights = weights_of(self)
        check_codes(self, weights.w2)
        return decoded_experts(hidden_states, top_k_index, top_k_weights, weights, self.gate_function)


class ExpertWeights(NamedTuple):
    """Its fields are arguments of `fused_moe`."""

    w13: Tensor
    w2: Tensor
    w13_scale: Any = None
    w2_scale: Any = None
    w13_factor: Tensor | None = None
    w2_factor: Tensor | None = None
    w13_bias: Tensor | None = None
    w2_bias: Tensor | None = None
    weight_format: str | None = None


def weights_of(module: Any) -> ExpertWeights:
    """Views of what a module of experts holds now."""
    w13, w2 = module.gate_up_proj, module.down_proj
    # Pruning and sharding turn parameters into plain attributes.
    held = [name for name in OPTIONAL_TENSORS if name in module._parameters or name in vars(module)]
    others = {OPTIONAL_TENSORS[name]: getattr(module, name) for name in held}
    if vars(module).get("is_transposed"):
        w13, w2 = w13.mT, w2.mT
    if (stored := format_of(w2, others.get("w2_scale"))) and stored.nibble:
        w13, w2, others["weight_format"] = w13.view(torch.uint8), w2.view(torch.uint8), stored.name
    for name in ("w13_scale", "w2_scale"):
        if others.get(name) is not None:
            others[name] = typed_scale(others[name])
    return ExpertWeights(w13, w2, **others)


def decoded_linear(module: Any, x: Tensor) -> Tensor:
    groups = getattr(module, "n_groups", None)

    def product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
        weight = dequantise(codes, scales, x.dtype)
        if groups is None:
            return nn.functional.linear(x, weight)
        return torch.einsum("...gk,gnk->...gn", x, weight.unflatten(0, (groups, -1)))

    out = _recomputed(product, x, module.weight, module.weight_scale_inv)
    if (bias := module.bias) is None:
        return out
    return out + (bias if groups is None else bias.view(groups, -1)).to(out.dtype)


def decoded_experts(x: Tensor, ids: Tensor, shares: Tensor, weights: ExpertWeights, gate: Gate) -> Tensor:
    """`fused_moe` of quantised weights, in PyTorch's operators and FP32."""

    def product(x: Tensor, expert: int, codes: Tensor, scales: Tensor, factor: Any, bias: Any) -> Tensor:
        own = codes[expert].view(torch.int32) if weights.weight_format == "int4" else codes[expert]
        out = x @ dequantise(own, scales[expert], torch.float32).T
        if factor is not None:
            out = out * factor[expert].view(-1).repeat_interleave(out.shape[1] // factor[expert].numel())
        return out if bias is None else out + bias[expert]

    def one_expert(x: Tensor, expert: int) -> Tensor:
        gate_up = product(x, expert, weights.w13, weights.w13_scale, weights.w13_factor, weights.w13_bias)
        return product(gate.apply(gate_up), expert, weights.w2, weights.w2_scale, weights.w2_factor, weights.w2_bias)

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[(ids >= 0) & (ids < len(weights.w2))].unique().tolist():
        tokens, ranks = torch.where(ids == expert)
        weighted = _recomputed(one_expert, x[tokens].float(), expert) * shares[tokens, ranks, None]
        out = out.index_add(0, tokens, weighted.float())
    return out.to(x.dtype)


def _recomputed(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Autograd would otherwise keep every decoded matrix of the model until the backward pass."""
    if torch.is_grad_enabled() and not is_differentiated():
        return checkpoint(function, *args, use_reentrant=False)
    return function(*args)
