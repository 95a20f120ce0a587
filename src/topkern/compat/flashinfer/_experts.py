"""FlashInfer's description of a layer of experts, checked and turned into arguments of `fused_moe`'s operation."""

from typing import Any

import torch
from torch import Tensor

from topkern._core.checks import FP8, check_int
from topkern._core.launch import cdiv
from topkern._core.memory import check_written
from topkern._fp8 import require_scale
from topkern._ops.moe.problem import BLOCK
from topkern.compat._arguments import flag
from topkern.compat.flashinfer._arguments import Tensors, once_a_signature, present, refuse
from topkern.compat.flashinfer._enums import ActivationType, Fp8QuantizationType, WeightLayout

FP32 = (torch.float32,)


@once_a_signature
def bind_sizes(
    hidden_states: Tensor, num_experts: Any, top_k: Any, intermediate_size: Any, offset: Any, local: Any, shared: int
) -> Tensors:
    tensors = Tensors(hidden_states)
    experts, inter = check_int("num_experts", num_experts, 1), check_int("intermediate_size", intermediate_size, 1)
    offset, local = check_int("local_expert_offset", offset), check_int("local_num_experts", local)
    if offset + local > experts:
        raise ValueError(
            f"local_expert_offset + local_num_experts must be at most num_experts = {experts}, got {offset} + {local}"
        )
    if shared and local != experts:
        raise ValueError(f"num_fused_shared_experts needs all {experts} experts local, got local_num_experts = {local}")
    tensors.bind("num_experts", experts, "num_experts")
    tensors.bind("top_k", check_int("top_k", top_k, 1), "top_k")
    tensors.bind("local", local + shared, "local_num_experts" + (" + num_fused_shared_experts" if shared else ""))
    for name, size, source in (("hidden", tensors["hidden"], "hidden_states"), ("inter", inter, "intermediate_size")):
        tensors.bind(name, size, source)
        tensors.bind(f"{name}/128", cdiv(size, BLOCK), source)
    tensors.bind("2*inter", 2 * inter, "intermediate_size")
    tensors.bind("2*inter/128", cdiv(2 * inter, BLOCK), "intermediate_size")
    return tensors


def refuse_unserved(
    tensors: Tensors, do_finalize: Any, quantization: Any, activation: Any, valid_hidden: Any, valid_inter: Any,
    **extras: Any,
) -> None:  # fmt: skip
    if not flag("do_finalize", do_finalize):
        raise refuse("do_finalize", do_finalize, "True")
    if quantization != Fp8QuantizationType.DeepSeekFp8:
        raise refuse("fp8_quantization_type", quantization, "1 (DeepSeekFp8)")
    if activation != ActivationType.Swiglu:
        raise refuse("activation_type", activation, "3 (Swiglu)")
    if valid_hidden is not None and valid_hidden != tensors["hidden"]:
        raise refuse("valid_hidden_size", valid_hidden, f"None or the whole {tensors['hidden']}")
    if valid_inter is not None and valid_inter != tensors["inter"]:
        raise refuse("valid_intermediate_size", valid_inter, f"None or the whole {tensors['inter']}")
    for name, value in extras.items():
        if value is not None:
            raise refuse(name, value, "None")


@once_a_signature
def _check_layer(
    tensors: Tensors, x: Tensor, x_scale: Any, w13: Any, w13_scale: Any, w2: Any, w2_scale: Any, shuffled: Any,
    layout: Any, alpha: Any, beta: Any, limit: Any, output: Any,
) -> None:  # fmt: skip
    if layout not in (WeightLayout.MajorK, WeightLayout.BlockMajorK):
        raise refuse("weight_layout", layout, "0 (MajorK) or 2 (BlockMajorK)")
    blocked, hidden, inter = bool(layout == WeightLayout.BlockMajorK), tensors["hidden"], tensors["inter"]
    shuffled = flag("use_shuffled_weight", shuffled)
    for name, is_on, step in (("weight_layout=2", blocked, BLOCK), ("use_shuffled_weight", shuffled, 16)):
        if is_on and (hidden % step or inter % step):
            raise ValueError(f"{name} needs {step} to divide hidden and intermediate_size, got {hidden} and {inter}")
    tensors.require("gemm1_weights", w13, "local hidden/128 2*inter 128" if blocked else "local 2*inter hidden", (FP8,))
    tensors.require("gemm2_weights", w2, "local inter/128 hidden 128" if blocked else "local hidden inter", (FP8,))
    require_scale("gemm1_weights_scale", w13_scale, "gemm1_weights", w13)
    require_scale("gemm2_weights_scale", w2_scale, "gemm2_weights", w2)
    require_scale("hidden_states_scale", x_scale, "hidden_states", x)
    if x.dtype == FP8:
        tensors.require("hidden_states_scale", x_scale, "hidden/128 tokens", FP32)
    tensors.require("gemm1_weights_scale", w13_scale, "local 2*inter/128 hidden/128", FP32)
    tensors.require("gemm2_weights_scale", w2_scale, "local hidden/128 inter/128", FP32)
    for name, values in (("gemm1_alpha", alpha), ("gemm1_beta", beta), ("gemm1_clamp_limit", limit)):
        tensors.optional(name, values, "local", FP32)
    if output is not None:
        tensors.require("output", output, "tokens hidden", (torch.bfloat16 if x.dtype == FP8 else x.dtype,))


def layer_arguments(
    tensors: Tensors, x: Tensor, x_scale: Any, w13: Any, w13_scale: Any, w2: Any, w2_scale: Any, offset: int,
    shuffled: Any, layout: Any, alpha: Any, beta: Any, limit: Any, output: Any,
) -> dict[str, Any]:  # fmt: skip
    """All of MoeArgs but the routing."""
    _check_layer(tensors, x, x_scale, w13, w13_scale, w2, w2_scale, shuffled, layout, alpha, beta, limit, output)
    # Asked here, before the router has written routing_replay_out.
    check_written("output", output)
    return {
        "x": x,
        "x_scale": x_scale.T if x.dtype == FP8 else None,
        "w13": w13,
        "w13_scale": w13_scale,
        "w2": w2,
        "w2_scale": w2_scale,
        "expert_offset": int(offset),
        "up_first": True,
        "shuffled": bool(shuffled),
        "blocked": bool(layout == WeightLayout.BlockMajorK),
        "alpha": present(alpha),
        "beta": present(beta),
        "limit": present(limit),
        "out": output,
    }
