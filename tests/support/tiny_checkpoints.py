"""Quantised checkpoints, spelled as their writers spell them, each with a stock twin that holds the same values.

An encoder takes a key and its floats. It gives the tensors to store and the values that they stand for, or None.
"""

import copy
import functools
import json
import re

import safetensors.torch
import torch
import transformers

from support.backends import DEVICE
from support.tiny_models import build

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
V4 = {
    **{"hidden_size": 128, "num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1},
    **{"num_key_value_heads": 1, "head_dim": 64, "qk_rope_head_dim": 16, "q_lora_rank": 32, "sliding_window": 16},
    **{"o_groups": 2, "o_lora_rank": 128, "index_n_heads": 32, "index_head_dim": 32, "index_topk": 4, "hc_mult": 2},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "intermediate_size": 96},
    **{"swiglu_limit": 1.0, "initializer_range": 0.05, "hc_sinkhorn_iters": 3},
}
GPT_OSS = {
    **{"hidden_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24},
    **{"layer_types": ["sliding_attention", "full_attention"], "implementation": "eager"},
}


def quantise_plainly(weight, block=(128, 128), rounded=lambda scales: scales):
    """A matrix's FP8 codes, its scale for each block, and the values that they stand for."""
    scales = rounded(torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448)
    spread = torch.kron(scales.float(), weight.new_ones(block))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(FP8)
    return codes, scales, codes.float() * spread


def exponents(scales):
    return scales.log2().ceil().exp2().to(E8M0)


def is_linear(key, weight):
    return weight.dim() == 2 and "layers." in key and key.endswith(".weight") and not key.endswith("gate.weight")


def fp8(key, weight, suffix="weight_scale_inv", floats=("weights_proj",), **options):
    if not is_linear(key, weight) or any(name in key for name in floats):
        return None
    codes, scales, values = quantise_plainly(weight, **options)
    return {key: codes, key.removesuffix("weight") + suffix: scales}, values


def four_bits(shape, kind, group=None):
    """Random bytes, their scales, and the values that they stand for."""
    group = group or (16 if kind == "nvfp4" else 32)
    nibbles, sizes = torch.randint(16, shape), torch.rand(*shape[:-1], shape[-1] // group) * 0.03 + 0.005
    scales = {"mxfp4": exponents, "nvfp4": lambda x: (x * 64).to(FP8), "int4": torch.Tensor.bfloat16}[kind](sizes)
    values = (nibbles - 8 if kind == "int4" else E2M1[nibbles]) * scales.float().repeat_interleave(group, -1)
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte(), scales, values


def packed(key, weight, kind, modelopt=False, group=None, pattern=r"\.experts\."):
    """As compressed-tensors writes four bits, or ModelOpt."""
    if not is_linear(key, weight) or not re.search(pattern, key):
        return None
    codes, scales, values = four_bits(weight.shape, kind, group)
    tensors = {f"{key}_packed": codes, f"{key}_scale": scales.view(torch.uint8) if kind == "mxfp4" else scales}
    if kind == "int4":
        tensors |= {f"{key}_packed": codes.view(torch.int32), f"{key}_shape": torch.tensor(weight.shape)}
    if kind != "nvfp4":
        return tensors, values
    divisor, module = torch.rand(1) * 50 + 50, key.removesuffix(".weight")
    if modelopt:
        tensors = {key: codes, f"{key}_scale": scales, f"{key}_scale_2": 1 / divisor[0]}
        return tensors | {f"{module}.input_scale": torch.tensor(3.0)}, values / divisor
    return tensors | {f"{key}_global_scale": divisor, f"{module}.input_global_scale": torch.ones(1)}, values / divisor


def compressed_tensors(kind, group=None):
    weights = {"num_bits": 4, "type": "int" if kind == "int4" else "float", "symmetric": True, "strategy": "group"}
    weights["group_size"] = group or (16 if kind == "nvfp4" else 32)
    return {
        **{"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}},
        "format": f"{kind}-pack-quantized".removeprefix("int4-"),
    }


def quantise(folder, encoder, declared, rename=lambda key: key):
    """Rewrite a saved model. Returns a stock FP32 model of the same values."""
    file, stored, decoded = folder / "model.safetensors", {}, {}
    for key, weight in safetensors.torch.load_file(file).items():
        tensors, decoded[key] = encoder(key, weight) or ({key: weight.clone()}, weight.clone())
        stored |= {rename(name): tensor for name, tensor in tensors.items()}
    write(folder, decoded)
    config = json.loads((folder / "config.json").read_text())
    twin = getattr(transformers, config["architectures"][0]).from_pretrained(folder, experts_implementation="eager")
    twin = copy.deepcopy(twin)  # it maps the file
    write(folder, stored)
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": declared} if declared else {})))
    return twin.to(DEVICE)


def write(folder, tensors):
    (folder / "model.safetensors").unlink()
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def rewrite(folder, change):
    """`change` edits the dict of stored tensors in place."""
    tensors = {key: x.clone() for key, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    change(tensors)
    write(folder, tensors)


def make_fp8(folder, scale_fmt="float", **settings):
    """Turn a saved model into an FP8 checkpoint like DeepSeek's."""
    encoder = functools.partial(fp8, rounded=exponents) if scale_fmt == "ue8m0" else fp8
    return quantise(folder, encoder, {**FP8_CONFIG, "scale_fmt": scale_fmt, **settings})


def randomised(model):
    """Biases, sinks and hash tables start at zero, which would hide their loss."""
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort(1)[:, : tensor.shape[1]])
        elif name.endswith(("bias", "sinks")):
            tensor.normal_(std=0.3)
    return model


def save_gpt_oss(folder):
    def encoder(key, weight):
        if not key.endswith(("gate_up_proj", "down_proj")):
            return None
        codes, scales, values = four_bits(weight.mT.shape, "mxfp4")
        tensors = {f"{key}_blocks": codes.unflatten(2, (-1, 16)), f"{key}_scales": scales.view(torch.uint8)}
        return tensors, values.mT.contiguous()

    randomised(build("gpt_oss", **GPT_OSS)).save_pretrained(folder)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return quantise(folder, encoder, {"quant_method": "mxfp4", "modules_to_not_convert": kept})


def save_v4(folder, **changes):
    def encoder(key, weight):
        if ".experts." in key:
            codes, scales, values = four_bits(weight.shape, "mxfp4")
            return {key: codes.view(torch.int8), key.removesuffix("weight") + "scale": scales}, values
        return fp8(key, weight, "scale", ("compressor", "weights_proj"), rounded=exponents)

    def rename(key):
        key = key.removeprefix("model.").replace("embed_tokens", "embed").replace("hc_head.hc_", "hc_head_")
        return key.replace(".attn.norm.", ".attn.kv_norm.")

    randomised(build("deepseek_v4", "eager", **V4 | {"expert_dtype": "fp4"} | changes)).save_pretrained(folder)
    return quantise(folder, encoder, {**FP8_CONFIG, "fmt": "e4m3", "scale_fmt": "ue8m0"}, rename)
