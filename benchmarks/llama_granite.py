"""A Granite MoE model in llama.cpp with Q8_0 weights, for model_speed.py. Needs llama-cpp-python and gguf."""

import ctypes
import os
import struct
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import torch
from torch import Tensor

from topkern._measure.cpu.ggml import to_q8_0

FP16 = 1  # as ggml numbers it
ROW_HEADER = 12  # bytes: the type of a layer's rows, and their size


def _paired(x: Tensor, heads: int) -> Tensor:
    """Within each head of the first dimension: llama.cpp rotates neighbours, and transformers the two halves."""
    return x.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _tensors(model: Any) -> dict[str, Tensor]:
    config, body = model.config, model.model
    found = {"token_embd": body.embed_tokens.weight, "output_norm": body.norm.weight}
    found |= {} if config.tie_word_embeddings else {"output": model.lm_head.weight}
    for i, layer in enumerate(body.layers):
        attention, moe = layer.self_attn, layer.block_sparse_moe
        gate, up = moe.experts.gate_up_proj.chunk(2, 1)
        parts = {
            "attn_norm": layer.input_layernorm.weight,
            "attn_q": _paired(attention.q_proj.weight, config.num_attention_heads),
            "attn_k": _paired(attention.k_proj.weight, config.num_key_value_heads),
            "attn_v": attention.v_proj.weight,
            "attn_output": attention.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            "ffn_gate_inp": next(moe.router.parameters()),
            "ffn_gate_exps": gate,
            "ffn_up_exps": up,
            "ffn_down_exps": moe.experts.down_proj,
        }
        found |= {f"blk.{i}.{name}": weight for name, weight in parts.items()}
    return found


def convert(model: Any, path: Path) -> None:
    """Norms and routers stay in FP32, as llama.cpp's own quantiser leaves them."""
    config, writer = model.config, gguf.GGUFWriter(path, "granitemoe")
    facts = {
        "context_length": config.max_position_embeddings, "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers, "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads, "head_count_kv": config.num_key_value_heads,
        "rope_freq_base": config.rope_parameters["rope_theta"], "layer_norm_rms_eps": config.rms_norm_eps,
        "expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok,
        "attention_scale": config.attention_multiplier, "embedding_scale": config.embedding_multiplier,
        "residual_scale": config.residual_multiplier, "logit_scale": config.logits_scaling,
        "vocab_size": config.vocab_size, "tokenizer_model": "no_vocab",
    }  # fmt: skip
    for name, value in facts.items():
        getattr(writer, f"add_{name}")(value)
    for name, weight in _tensors(model).items():
        values = weight.detach().float().contiguous()
        if values.dim() == 1 or name.endswith("gate_inp"):
            writer.add_tensor(f"{name}.weight", values.numpy())
        else:
            blocks = to_q8_0(values.flatten(0, -2)).view(*values.shape[:-1], -1)
            writer.add_tensor(f"{name}.weight", blocks.numpy(), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama.llama_log_callback
def _silence(level: int, text: bytes, data: Any) -> None:
    """Its log runs to hundreds of lines."""


def load(path: Path) -> Any:
    llama.llama_log_set(_silence, None)
    llama.llama_backend_init()
    if not (model := llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())):
        raise OSError(f"llama.cpp could not load {path}")
    return model


class Context:
    """Continues from `cached`, transformers' keys and values for `prompt`. A call takes tokens and gives logits."""

    def __init__(self, model: Any, flash: bool, prompt: Tensor, cached: Sequence[tuple[Tensor, Tensor]], room: int):
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = len(prompt) + room
        options.flash_attn_type = int(flash)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self.context = llama.llama_init_from_model(model, options)
        weakref.finalize(self, llama.llama_free, self.context)
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        if not self._restore(cached, flash):
            self(prompt)

    def __call__(self, tokens: Tensor) -> Tensor:
        ids = (llama.llama_token * len(tokens))(*tokens.tolist())
        if status := llama.llama_decode(self.context, llama.llama_batch_get_one(ids, len(ids))):
            raise RuntimeError(f"llama_decode gave the status {status}")
        logits = llama.llama_get_logits_ith(self.context, -1)
        row = ctypes.cast(logits, ctypes.POINTER(ctypes.c_float * self.vocabulary)).contents
        return torch.frombuffer(row, dtype=torch.float32).clone()

    def _restore(self, cached: Sequence[tuple[Tensor, Tensor]], flash: bool) -> bool:
        """Spares minutes of prefill. The layout of a saved sequence is private, so one token's is compared first."""
        self(torch.zeros(1, dtype=torch.int32))
        own = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self.context, 0))()
        llama.llama_state_seq_get_data(self.context, own, len(own), 0)
        llama.llama_memory_clear(llama.llama_get_memory(self.context), True)
        lead, cells, rest = bytes(own).partition(_cells(1))
        layers = _layers([(keys[:, :, :1], values[:, :, :1]) for keys, values in cached], flash)
        between = rest[: -len(layers)]
        if not (cells and rest[len(between) :].startswith(layers[:ROW_HEADER])):
            return False
        state = bytearray().join([lead, _cells(cached[0][0].shape[2]), between, _layers(cached, flash)])
        data = (ctypes.c_uint8 * len(state)).from_buffer(state)
        return llama.llama_state_seq_set_data(self.context, data, len(state), 0) == len(state)


def _cells(tokens: int) -> bytes:
    """One stream and its length; then each token's position, in one sequence, the first."""
    return struct.pack("II", 1, tokens) + b"".join(struct.pack("iIi", position, 1, 0) for position in range(tokens))


def _layers(cached: Sequence[tuple[Tensor, Tensor]], flash: bool) -> bytes:
    """All keys, then all values, which are transposed without flash attention."""
    (_, heads, _, d), parts = cached[0][0].shape, []

    def by_channel(x: Tensor) -> Tensor:
        return x[0].half().mT.flatten(0, 1)

    def by_token(channels: Tensor) -> list[bytes]:
        return [struct.pack("=iQ", FP16, 2 * heads * d), channels.T.contiguous().numpy().tobytes()]

    for keys, _ in cached:
        parts += by_token(_paired(by_channel(keys), heads))
    for _, values in cached:
        channels = by_channel(values)
        parts += by_token(channels) if flash else [struct.pack("iII", FP16, 2, heads * d), channels.numpy().tobytes()]
    return b"".join(parts)
