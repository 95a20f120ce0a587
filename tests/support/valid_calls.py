"""Small valid calls that between them give every public operation and shim each tensor that it can take."""

import inspect

import torch

import topkern
from topkern._core.checks import FP8
from topkern.compat import deep_gemm, flash_mla, flashinfer, sglang, vllm

BF16, FP32, INT32, BYTES = torch.bfloat16, torch.float32, torch.int32, torch.uint8


def ones(*shape, dtype=BF16):
    return torch.ones(shape).to(dtype)


def _native():
    scales = {"q_scale": ones(1, dtype=FP32), "kv_scale": ones(1, dtype=FP32)}
    attention = {"softmax_scale": 0.1, "d_v": 8, "sink": ones(3, dtype=FP32), **scales}
    pages = {"block_table": ones(2, 5, dtype=INT32), "seq_lens": ones(2, dtype=INT32)}
    decode = {"q": ones(2, 4, 3, 16, dtype=FP8), "kv_cache": ones(6, 7, 16, dtype=FP8), "out": ones(2, 4, 3, 8)}
    listed = {"indices": ones(2, 4, 9, dtype=INT32), "topk_lens": ones(2, dtype=INT32)}
    yield topkern.sparse_mla_prefill, attention | {
        "q": ones(2, 3, 16, dtype=FP8), "kv": ones(7, 16, dtype=FP8), "indices": ones(2, 5, dtype=INT32),
        "topk_lens": ones(2, dtype=INT32), "out": ones(2, 3, 8),
    }  # fmt: skip
    yield topkern.mla_decode, attention | decode | pages
    extra = {"extra_cache": ones(5, 2, 16, dtype=FP8)} | {f"extra_{name}": x for name, x in listed.items()}
    yield topkern.sparse_mla_decode, attention | decode | listed | extra
    yield topkern.merge_attention, {"outs": ones(2, 3, 8), "lses": ones(2, 3, dtype=FP32)}

    slots = {"slots": torch.tensor([0, 3])}
    plain = {"kv_cache": ones(6, 7, 16, dtype=FP8), "kv_scale": scales["kv_scale"], **slots}
    packed = {"kv_cache": ones(6, 7, 656, dtype=BYTES), "cache_format": "dsv32", **slots}
    yield topkern.mla_cache_append, plain | {"kv": 2 * ones(2, 16)}
    yield topkern.mla_cache_append, packed | {"kv": ones(2, 576)}
    yield topkern.mla_cache_gather, plain
    yield topkern.mla_cache_gather, packed
    index_cache = {"index_cache": ones(6, 7, 20, dtype=BYTES)}
    yield topkern.dsa_cache_append, index_cache | slots | {"k": ones(2, 16)}
    yield topkern.dsa_cache_gather, index_cache | slots
    yield topkern.quantize_fp8, {"x": ones(2, 16)}

    ranges = {"starts": ones(2, dtype=INT32), "ends": 5 * ones(2, dtype=INT32)}
    yield topkern.topk_indices, ranges | {"scores": ones(2, 7, dtype=FP32), "k": 3}
    yield topkern.dsa_prefill_topk, ranges | {
        "q": ones(2, 3, 16, dtype=FP8), "k": ones(7, 16, dtype=FP8), "k_scale": ones(7, dtype=FP32),
        "weights": ones(2, 3, dtype=FP32), "topk": 4,
    }  # fmt: skip
    weights = {"weights": ones(2, 4, 3, dtype=FP32)}
    yield topkern.dsa_decode_topk, index_cache | pages | weights | {"q": decode["q"], "topk": 4}

    quest = pages | {"summaries": 2 * ones(6, 2, 3, 8)}
    keys, query = {"k_cache": ones(6, 4, 3, 8)}, {"q": ones(2, 9, 8), "budget": 16}
    yield topkern.quest_update, quest | keys | {"new_lens": ones(2, dtype=INT32)}
    yield topkern.quest_select, quest | query | {"page_size": 4}
    values = {"v_cache": ones(6, 4, 3, 7), "sink": ones(9, dtype=FP32), "out": 2 * ones(2, 9, 7)}
    yield topkern.quest_decode, quest | keys | query | values
    sketched = pages | {"sketch": 2 * ones(6, 3, 144, dtype=torch.uint8)}
    yield topkern.sketch_update, sketched | keys | {"new_lens": ones(2, dtype=INT32)}
    rule = {"page_size": 4, "topk": 5, "first_tokens": 1, "recent_tokens": 2}
    yield topkern.sketch_topk, sketched | rule | {"q": query["q"]}
    yield topkern.sparse_gqa, keys | values | {"q": query["q"], "indices": ones(2, 3, 5, dtype=INT32)}

    yield topkern.moe_route, {"logits": ones(2, 8), "bias": ones(8, dtype=FP32), "top_k": 3}
    yield topkern.fused_moe, {
        "x": ones(2, 256, dtype=FP8), "x_scale": ones(2, 2, dtype=FP32), "w13": ones(3, 256, 256, dtype=FP8),
        "w13_scale": ones(3, 2, 2, dtype=FP32), "w2": ones(3, 256, 128, dtype=FP8),
        "w2_scale": ones(3, 2, 1, dtype=FP32), "topk_weights": ones(2, 2, dtype=FP32),
        "topk_ids": ones(2, 2, dtype=INT32), "out": ones(2, 256),
    }  # fmt: skip
    yield topkern.fp8_linear, {
        "x": ones(2, 128), "w": ones(5, 128, dtype=FP8), "w_scale": ones(1, 1, dtype=FP32), "bias": ones(5),
        "out": ones(2, 5),
    }  # fmt: skip


def _attention_shims():
    sink, one = {"attn_sink": ones(3, dtype=FP32)}, ones(1, dtype=FP32)
    prefill = sink | {
        "q": ones(2, 3, 16), "kv": ones(7, 1, 16), "indices": ones(2, 1, 5, dtype=INT32), "sm_scale": 0.1, "d_v": 8,
        "topk_length": ones(2, dtype=INT32), "out": 2 * ones(2, 3, 8), "max_logits": ones(2, 3, dtype=FP32),
        "lse": ones(2, 3, dtype=FP32),
    }  # fmt: skip
    for function in [peer.flash_mla_sparse_fwd for peer in (flash_mla, vllm, sglang)] + [vllm.flash_mla_sparse_prefill]:
        yield function, prefill
    as_fp8 = {name: prefill[name].to(FP8) for name in ("q", "kv")}
    yield sglang.sparse_mla_q8kv8_prefill_fwd, prefill | as_fp8 | {"q_scale": one, "kv_scale": one}

    decode = sink | {
        "q": ones(2, 4, 3, 16), "k_cache": ones(6, 7, 1, 16), "head_dim_v": 8, "tile_scheduler_metadata": None,
        "num_splits": None, "out": 2 * ones(2, 4, 3, 8),
    }  # fmt: skip
    dense = decode | {"block_table": ones(2, 5, dtype=INT32), "cache_seqlens": ones(2, dtype=INT32)}
    sparse = decode | {
        "block_table": None, "cache_seqlens": None, "indices": ones(2, 4, 9, dtype=INT32),
        "topk_length": ones(2, dtype=INT32), "extra_k_cache": ones(5, 2, 1, 16),
        "extra_indices_in_kvcache": ones(2, 4, 6, dtype=INT32), "extra_topk_length": ones(2, dtype=INT32),
    }  # fmt: skip
    dense_fp8 = dense | {name: dense[name].to(FP8) for name in ("q", "k_cache")} | {"descale_q": one, "descale_k": one}
    for peer in flash_mla, vllm, sglang:
        yield peer.flash_mla_with_kvcache, dense if peer is flash_mla else dense_fp8
        yield peer.flash_mla_with_kvcache, sparse
    yield vllm.flash_mla_with_kvcache_fp8, dense_fp8
    for function in vllm.get_mla_metadata, vllm.get_mla_metadata_dense_fp8, sglang.get_mla_metadata:
        yield function, dense | {"num_q_tokens_per_head_k": 12, "num_heads_k": 1}


def _deep_gemm():
    q, weights = ones(2, 3, 16, dtype=FP8), ones(2, 3, dtype=FP32)
    prefill = {
        "kv": (ones(7, 16, dtype=FP8), ones(7, dtype=FP32)), "weights": weights, "max_seqlen_k": 7,
        "cu_seq_len_k_start": ones(2, dtype=INT32), "cu_seq_len_k_end": ones(2, dtype=INT32),
    }  # fmt: skip
    paged = {
        "kv_cache": ones(6, 7, 1, 20, dtype=BYTES), "weights": weights, "context_lens": ones(2, dtype=INT32),
        "block_table": ones(2, 5, dtype=INT32), "schedule_meta": None, "max_context_len": 35,
    }  # fmt: skip
    yield deep_gemm.fp8_mqa_logits, prefill | {"q": q}
    yield deep_gemm.fp8_fp4_mqa_logits, prefill | {"q": (q, None)}
    yield deep_gemm.fp8_paged_mqa_logits, paged | {"q": q[:, None]}
    yield deep_gemm.fp8_fp4_paged_mqa_logits, paged | {"q": (q[:, None], None)}
    yield deep_gemm.get_paged_mqa_logits_metadata, paged | {"block_kv": 7, "num_sms": 4}


def _flashinfer():
    layer = {
        "hidden_states": ones(3, 256, dtype=FP8), "hidden_states_scale": ones(2, 3, dtype=FP32),
        "gemm1_weights": ones(4, 256, 256, dtype=FP8), "gemm1_weights_scale": ones(4, 2, 2, dtype=FP32),
        "gemm2_weights": ones(4, 256, 128, dtype=FP8), "gemm2_weights_scale": ones(4, 2, 1, dtype=FP32),
        "num_experts": 4, "top_k": 2, "n_group": 2, "topk_group": 1, "intermediate_size": 128,
        "local_expert_offset": 0, "local_num_experts": 4, "routed_scaling_factor": 2.5, "routing_method_type": 2,
        "routing_logits": ones(3, 4, dtype=FP32), "routing_bias": ones(4), "output": ones(3, 256),
        "routing_replay_out": 9 * ones(3, 2, dtype=torch.int16),
        **{f"gemm1_{name}": ones(4, dtype=FP32) for name in ("alpha", "beta", "clamp_limit")},
    }  # fmt: skip
    yield flashinfer.trtllm_fp8_block_scale_moe, layer
    for ids in ones(3, 2, dtype=INT32), (ones(3, 2, dtype=INT32), ones(3, 2)):
        yield flashinfer.trtllm_fp8_block_scale_routed_moe, layer | {"topk_ids": ids}


def valid_calls():
    """(function, keyword arguments), with tensors on the default device."""
    for function, arguments in (*_native(), *_attention_shims(), *_deep_gemm(), *_flashinfer()):
        taken = inspect.signature(function).parameters
        yield function, {name: x for name, x in arguments.items() if name in taken}
