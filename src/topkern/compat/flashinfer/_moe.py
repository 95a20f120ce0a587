"""The two MoE functions, with FlashInfer 0.7.8's signatures."""

from torch import Tensor

from topkern._core.checks import check_int
from topkern._ops.moe.api import FUSED_MOE
from topkern.compat.flashinfer._experts import bind_sizes, layer_arguments, refuse_unserved
from topkern.compat.flashinfer._routing import route, unpack


def trtllm_fp8_block_scale_moe(
    routing_logits: Tensor | None,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    num_fused_shared_experts: int | None = None,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    *,
    gemm1_bias: Tensor | None = None,
    gemm2_bias: Tensor | None = None,
    workspace_buffer: Tensor | None = None,
) -> Tensor:
    """Route each token, then run its local experts. Returns [tokens, hidden], BF16 for FP8 `hidden_states`.

    The layouts are FlashInfer's: `hidden_states_scale` is [hidden / 128, tokens], and `gemm1_weights` holds the up rows
    before the gate rows. An option that is not served raises UnsupportedError. `enable_pdl`, `tune_max_num_tokens` and
    `workspace_buffer` cannot change a result, and are not needed.
    """
    shared = 0 if num_fused_shared_experts is None else check_int("num_fused_shared_experts", num_fused_shared_experts)
    tensors = bind_sizes(
        hidden_states, num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts, shared
    )
    refuse_unserved(
        tensors, do_finalize, fp8_quantization_type, activation_type, valid_hidden_size, valid_intermediate_size,
        gemm1_bias=gemm1_bias, gemm2_bias=gemm2_bias,
    )  # fmt: skip
    layer = layer_arguments(
        tensors, hidden_states, hidden_states_scale, gemm1_weights, gemm1_weights_scale, gemm2_weights,
        gemm2_weights_scale, local_expert_offset, use_shuffled_weight, weight_layout, gemm1_alpha, gemm1_beta,
        gemm1_clamp_limit, output,
    )  # fmt: skip
    weights, ids = route(
        tensors, routing_logits, routing_bias, routing_method_type, n_group, topk_group, routed_scaling_factor,
        norm_topk_prob, shared, routing_replay_out,
    )  # fmt: skip
    return FUSED_MOE.run(topk_weights=weights, topk_ids=ids, **layer).out


def trtllm_fp8_block_scale_routed_moe(
    topk_ids: Tensor | tuple[Tensor, Tensor],
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gemm1_lora_delta: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    activation_type: int = 3,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    workspace_buffer: Tensor | None = None,
) -> Tensor:
    """`trtllm_fp8_block_scale_moe` for experts that are already chosen.

    `topk_ids` is (ids, weights), or int32s with the id in the high half and the BF16 weight in the low. As in
    FlashInfer, the weights are used as they are, so the routing arguments do nothing.
    """
    tensors = bind_sizes(
        hidden_states, num_experts, top_k, intermediate_size, local_expert_offset, local_num_experts, 0
    )
    refuse_unserved(
        tensors, do_finalize, fp8_quantization_type, activation_type, valid_hidden_size, valid_intermediate_size,
        gemm1_lora_delta=gemm1_lora_delta,
    )  # fmt: skip
    layer = layer_arguments(
        tensors, hidden_states, hidden_states_scale, gemm1_weights, gemm1_weights_scale, gemm2_weights,
        gemm2_weights_scale, local_expert_offset, use_shuffled_weight, weight_layout, gemm1_alpha, gemm1_beta,
        gemm1_clamp_limit, output,
    )  # fmt: skip
    weights, ids = unpack(tensors, topk_ids)
    return FUSED_MOE.run(topk_weights=weights, topk_ids=ids, **layer).out
