"""How quantised weights are stored, and the modules in which `load` keeps them.

Those use the names of transformers' FP8 modules. Their own forward decodes each matrix as it goes: slow, but
differentiable and right on any device. `patch` puts the kernels in its place.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from topkern._core.checks import FP8, dtype_name
from topkern._ops.moe.formats import BLOCK_FP8, PACKED, WeightFormat, typed_scale
from topkern._ops.moe.product import apply_scales, decode
from topkern.transformers._gates import Gate, find_gate
from topkern.transformers._replacement import is_differentiated

MXFP4, NVFP4, INT4 = (PACKED[name] for name in ("mxfp4", "nvfp4", "int4"))
FP8_BLOCK = BLOCK_FP8.block_rows, BLOCK_FP8.block_columns
MATRICES = ("gate_up_proj", "down_proj")
SCALES, FACTOR, BIAS = "_scale_inv", "_factor", "_bias"  # after a matrix's name
OPTIONAL_TENSORS = {  # by parameter, the argument of `fused_moe`
    name + suffix: f"{matrix}_{role}"
    for name, matrix in zip(MATRICES, ("w13", "w2"), strict=True)
    for suffix, role in ((SCALES, "scale"), (FACTOR, "factor"), (BIAS, "bias"))
}

ExpertWeights = dict[str, Any]  # arguments of `fused_moe`: w13, w2, and those of their others that a module has


def format_of(codes: Tensor, scales: Tensor | None) -> WeightFormat | None:
    if scales is None:
        return None
    if codes.dtype in (torch.uint8, torch.int8):
        return NVFP4 if scales.dtype == FP8 else MXFP4
    return {FP8: BLOCK_FP8, torch.int32: INT4}.get(codes.dtype)


def scales_shape(shape: tuple[int, ...], stored: WeightFormat) -> tuple[int, ...]:
    return *shape[:-2], *stored.scale_shape(*shape[-2:])


def shape_of(codes: Tensor, stored: WeightFormat) -> tuple[int, ...]:
    """Of the weights that the codes stand for."""
    return *codes.shape[:-1], codes.shape[-1] * codes.itemsize * stored.packing


def dequantise(codes: Tensor, scales: Tensor, dtype: torch.dtype, stored: WeightFormat | None = None) -> Tensor:
    """One matrix, rounded once. The dtypes tell its format, unless `stored` does."""
    stored, codes = stored or format_of(codes, scales), codes.detach()
    assert stored is not None
    if stored.nibble or (codes.is_cpu and not torch.compiler.is_compiling()):  # elsewhere a cast of FP8 is quick
        codes = decode(codes.view(stored.dtype), None, stored=stored)
    return apply_scales(codes.to(dtype), scales.detach(), stored.block_rows, stored.block_columns)


def why_not_scaled(module: Any, codes: Tensor, scales: Tensor | None) -> str | None:
    """Why the kernels cannot read a quantised module's matrices."""
    if scales is None or (stored := format_of(codes, scales)) is None:
        return f"its weights are {dtype_name(codes.dtype)}, not FP8 or four-bit codes with their scales"
    if stored == BLOCK_FP8 and tuple(getattr(module, "block_size", FP8_BLOCK) or ()) != FP8_BLOCK:
        return "its scales are not for blocks of 128 x 128"
    if getattr(module, "activation_scheme", "dynamic") != "dynamic":
        return "its activations have static scales"
    if scales.shape != scales_shape(shape_of(codes, stored), stored):
        return "its scales do not tile its weights"
    if stored == MXFP4 and scales.itemsize > 1:
        return "its four-bit weights have scales that are not exponents"
    return None


def check_codes(module: nn.Module, codes: Tensor) -> None:
    """Refuse codes that other code has taken for floats, as `Module.to(dtype)` does in transformers' FP8 layers."""
    if "parametrizations" in module._modules:
        raise TypeError(
            "quantised weights cannot take a parametrisation, such as an adapter on the experts' parameters, which "
            "would ignore their scales; load the model with dequantize=True in its quantization_config"
        )
    if codes.is_floating_point() and codes.dtype != FP8:
        raise TypeError(
            f"this layer's FP8 weights were cast to {dtype_name(codes.dtype)} without their scales; choose the dtype "
            "when loading, or load the model with topkern.transformers.load"
        )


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
        check_codes(self, weights["w2"])
        return decoded_experts(hidden_states, top_k_index, top_k_weights, weights, self.gate_function)


def weights_of(module: Any) -> ExpertWeights:
    """Views of what a module of experts holds now."""
    w13, w2, own = module.gate_up_proj, module.down_proj, vars(module)
    weights: ExpertWeights = {"w13": w13.mT, "w2": w2.mT} if own.get("is_transposed") else {"w13": w13, "w2": w2}
    for name, argument in OPTIONAL_TENSORS.items():
        # Pruning and sharding turn parameters into plain attributes.
        if (name in module._parameters or name in own) and (tensor := getattr(module, name)) is not None:
            weights[argument] = typed_scale(tensor) if name.endswith(SCALES) else tensor
    if (stored := format_of(w2, weights.get("w2_scale"))) and stored.nibble:
        weights.update({name: weights[name].view(torch.uint8) for name in ("w13", "w2")}, weight_format=stored.name)
    return weights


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

    def product(x: Tensor, expert: int, name: str) -> Tensor:
        codes, scales = weights[name][expert], weights[f"{name}_scale"][expert]
        out = x @ dequantise(codes, scales, torch.float32, PACKED.get(weights.get("weight_format", ""))).T
        if (factor := weights.get(f"{name}_factor")) is not None:
            out = out * factor[expert].view(-1).repeat_interleave(out.shape[1] // factor[expert].numel())
        return out if (bias := weights.get(f"{name}_bias")) is None else out + bias[expert]

    def one_expert(x: Tensor, expert: int) -> Tensor:
        return product(gate.apply(product(x, expert, "w13")), expert, "w2")

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[(ids >= 0) & (ids < len(weights["w2"]))].unique().tolist():
        tokens, ranks = torch.where(ids == expert)
        weighted = _recomputed(one_expert, x[tokens].float(), expert) * shares[tokens, ranks, None]
        out = out.index_add(0, tokens, weighted.float())
    return out.to(x.dtype)


def _recomputed(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Autograd would otherwise keep every decoded matrix of the model until the backward pass."""
    if torch.is_grad_enabled() and not is_differentiated():
        return checkpoint(function, *args, use_reentrant=False)
    return function(*args)
