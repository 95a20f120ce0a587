"""`kv_b_proj` as a matrix that latent attention multiplies by itself, in place of calling the layer."""

from typing import Any

import torch
from torch import Tensor, nn

from topkern._core.checks import FLOATS, FP8
from topkern.transformers import _fp8_linear
from topkern.transformers._formats import dequantise, why_not_scaled
from topkern.transformers._replacement import why_wrapped


def why_not_absorbed(projection: Any) -> str | None:
    if type(projection) is not nn.Linear and not _fp8_linear.is_known(projection):
        return f"kv_b_proj is a {type(projection).__name__}, not a plain linear layer"
    if reason := why_wrapped(projection):
        return f"kv_b_proj {reason}"
    weight: Any = projection._parameters.get("weight")
    if type(weight) not in (nn.Parameter, Tensor) or projection.bias is not None:
        return "kv_b_proj has packed or sharded weights, or a bias"
    if type(projection) is nn.Linear and weight.dtype in FLOATS:
        return None
    reason = why_not_scaled(projection, weight, projection._parameters.get("weight_scale_inv"))
    return reason and f"kv_b_proj cannot be absorbed: {reason}"


class Absorbed:
    """The layer's present weights, as floats.

    FP8 ones are decoded at each step, except on a CPU, where comparing them with a copy is a hundred times quicker.
    No cheaper sign is safe: a write through `.data` leaves a tensor's address and version as they were, and the replay
    of a CUDA graph checks nothing.
    """

    def __init__(self) -> None:
        self.decoded: Tensor | None = None
        self.sources: tuple[Tensor, ...] = ()

    def weight(self, projection: Any, dtype: torch.dtype) -> Tensor:
        codes = projection.weight
        if codes.dtype != FP8:
            return codes.to(dtype)
        if not codes.is_cpu or torch.compiler.is_compiling():
            return dequantise(codes, projection.weight_scale_inv, dtype)
        sources = _words(codes), _words(projection.weight_scale_inv)
        if self.decoded is None or self.decoded.dtype != dtype or not all(map(torch.equal, sources, self.sources)):
            self.decoded = dequantise(codes, projection.weight_scale_inv, dtype)
            self.sources = tuple(source.clone() for source in sources)
        return self.decoded


def _words(tensor: Tensor) -> Tensor:
    """Its bits, in the widest integers that hold them."""
    bits = tensor.detach().reshape(-1).view(torch.uint8)
    return bits if len(bits) % 8 or bits.storage_offset() % 8 else bits.view(torch.int64)
