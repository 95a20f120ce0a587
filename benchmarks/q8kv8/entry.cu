// A plain C entry to SGLang's FP8 sparse prefill kernel, called by peer_adapters/q8kv8.py.
#include "kernel.cuh"

template <int D_QK>
void launch(const SparseMlaQ8Kv8PrefillParams& params, cudaStream_t stream) {
  using sm90::fwd::run_sparse_mla_q8kv8_prefill_kernel;
  if (params.attn_sink) run_sparse_mla_q8kv8_prefill_kernel<D_QK, true, true>(params, stream);
  else if (params.topk_length) run_sparse_mla_q8kv8_prefill_kernel<D_QK, true, false>(params, stream);
  else run_sparse_mla_q8kv8_prefill_kernel<D_QK, false, false>(params, stream);
}

// `t` holds the addresses of ten contiguous tensors. Returns CUDA's error code.
extern "C" __attribute__((visibility("default")))
int q8kv8(void** t, int s_q, int s_kv, int h, int d, int topk, float sm_scale, void* stream) {
  SparseMlaQ8Kv8PrefillParams params{
      s_q, s_kv, h, 1, d, 512, topk, sm_scale * (float)M_LOG2E,
      (uint8_t*)t[0], (uint8_t*)t[1], (int*)t[2],                // q, kv, indices
      (float*)t[3], (int*)t[4], (float*)t[5], (float*)t[6],      // sink, topk_length, q_scale, kv_scale
      h * d, d, d, d, topk, topk,                                // two strides each of q, kv and indices
      (cutlass::bfloat16_t*)t[7], (float*)t[8], (float*)t[9]};   // out, max_logits, lse
  if (d == 512) launch<512>(params, (cudaStream_t)stream);
  else launch<576>(params, (cudaStream_t)stream);
  return (int)cudaGetLastError();
}
