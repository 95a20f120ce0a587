"""FP8 linear layers, `load`'s and transformers', on `fp8_linear`, which needs no kernel from the Hub."""

from typing import Any

import torch
from torch import Tensor, nn

import topkern
from topkern._core.checks import FP8, dtype_name
from topkern._ops.moe.formats import typed_scale
from topkern.transformers._packed import FP8_BLOCK, PackedLinear, check_codes, decoded_linear, why_not_scaled
from topkern.transformers._replacement import NewForward, Options, is_differentiated, why_not_plain


def concerns(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and hasattr(module, "weight_scale_inv")


def why_not(module: Any, options: Options) -> str | None:
    if not is_known(module):
        return f"{type(module).__name__} is not an FP8 linear layer that topkern serves"
    return why_not_plain(module) or why_not_weights(module)


def why_not_weights(module: Any) -> str | None:
    if module.weight.dtype != FP8:
        return f"its weights are {dtype_name(module.weight.dtype)}, not float8_e4m3fn"
    if (groups := getattr(module, "n_groups", None)) and module.out_features // groups % FP8_BLOCK[0]:
        return "its groups share blocks"
    return why_not_scaled(module, module.weight, module.weight_scale_inv)


def is_known(module: nn.Module) -> bool:
    kind = type(module)
    is_stock = kind.__name__ in ("FP8Linear", "FP8GroupedLinear") and kind.__module__.startswith("transformers.")
    return is_stock or kind is PackedLinear


def install(module: nn.Module, options: Options) -> "Linear":
    return Linear(module)


class Linear(NewForward):
    description = "FP8 linear"

    def serve(self, input: Tensor) -> Tensor:
        module = self.module
        weight, bias = module.weight, module.bias
        check_codes(module, weight)
        if module.training and torch.is_grad_enabled():
            return self.stock(input)
        if is_differentiated(input, bias):
            return decoded_linear(module, input)
        scales, bias = typed_scale(module.weight_scale_inv), None if bias is None else bias.to(input.dtype)
        if (groups := vars(module).get("n_groups")) is None:
            return topkern.fp8_linear(input, weight, scales, bias=bias)
        biases = [None] * groups if bias is None else bias.chunk(groups)
        operands = zip(input.unbind(-2), weight.chunk(groups), scales.chunk(groups), biases, strict=True)
        return torch.stack([topkern.fp8_linear(x, w, scale, bias=b) for x, w, scale, b in operands], -2)
