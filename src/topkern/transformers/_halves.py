"""Linear layers and RMS norms with 16-bit weights on a CPU, where PyTorch's own operators are slow.

A step calls hundreds of these. So they write `forward` itself, and go around nn.Module's slow `__getattr__`.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import topkern
from topkern._core import settings
from topkern._core.checks import HALVES, dtype_name
from topkern._core.processor import host_unit, why_not_vectors
from topkern._ops.norm.api import _rms_norm
from topkern.transformers._replacement import NewForward, Options, is_differentiated, why_not_plain

FEW_TOKENS = 4  # up to which memory bounds a product, whatever the CPU's instructions
SMALL_MATRIX = 2**19  # weights
_REFUSALS = (topkern.UnsupportedError, TypeError, ValueError)  # of a forced GPU back end, a layout and a shape


def most_tokens(weight: Tensor) -> float:
    """Beyond this many, PyTorch is the quicker: where the CPU multiplies 16-bit floats, since our sums are in FP32."""
    is_native = weight.is_cpu and not why_not_vectors() and host_unit().multiplies(weight.dtype)
    return FEW_TOKENS if is_native else math.inf


def concerns(module: Any) -> bool:
    if type(module) is not nn.Linear and not is_llama_norm(type(module).forward):
        return False
    weight = getattr(module, "weight", None)  # a packed layer may have none
    return weight is not None and weight.is_cpu and weight.dtype in HALVES


def why_not(module: nn.Module, options: Options) -> str | None:
    if reason := why_not_vectors():
        return f"the cpu back end {reason}"
    return why_not_plain(module)


def install(module: nn.Module, options: Options) -> "Linear | Norm":
    return Linear(module) if type(module) is nn.Linear else Norm(module)


class Linear(NewForward):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.description = f"linear, {dtype_name(module.weight.dtype)}"
        most = most_tokens(module.weight)
        # Without 16-bit products PyTorch has a good kernel for one token, and on a small matrix our call costs more.
        least = 2 if most == math.inf and module.weight.numel() < SMALL_MATRIX else 1
        self.least_inputs, self.most_inputs = least * module.in_features, most * module.in_features

    def forward(self, input: Tensor) -> Tensor:
        held = self.module._parameters
        if _is_served(self, input) and "bias" in held and self.least_inputs <= input.numel() <= self.most_inputs:
            try:
                return topkern.fp8_linear(input, held["weight"], bias=held["bias"])
            except _REFUSALS:
                _check_settings()
        return self.stock(input)


class Norm(NewForward):
    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.description = f"RMS norm, {dtype_name(module.weight.dtype)}"

    def forward(self, hidden_states: Tensor) -> Tensor:
        if _is_served(self, hidden_states):
            try:
                return _rms_norm(hidden_states, self.module._parameters["weight"], self.module.variance_epsilon)
            except _REFUSALS:
                _check_settings()
        return self.stock(hidden_states)


def _check_settings() -> None:
    """A wrong environment variable raises ValueError too, and must not pass for a refusal."""
    if not torch.compiler.is_compiling():
        settings.current()


def _is_served(layer: NewForward, x: Tensor) -> bool:
    """The model may have been moved, cast or quantised since it was patched."""
    weight = layer.module._parameters.get("weight")
    is_plain = type(weight) is nn.Parameter and type(x) is Tensor
    if not is_plain or not weight.is_cpu or x.dtype != weight.dtype or x.dtype not in HALVES:
        return False
    return not (layer.why_idle() or is_differentiated(x, layer.module) or torch.is_autocast_enabled("cpu"))


def is_llama_norm(forward: Any) -> bool:
    """Each model has its own copy of the class, and some differ by a rounding or an offset. So the code is compared."""
    ours, theirs = LlamaRMSNorm.forward.__code__, getattr(forward, "__code__", None)
    return all(getattr(ours, part) == getattr(theirs, part, None) for part in ("co_code", "co_consts", "co_names"))
