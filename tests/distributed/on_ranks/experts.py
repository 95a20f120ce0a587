import pytest
import torch
import torch.distributed as dist

import topkern
from on_ranks.common import backends, layer_for, quantised, strided
from support.backends import same_bits
from topkern._core.settings import override
from topkern._ops.moe import reference
from topkern._ops.moe.cases import Layer
from topkern._testing.case import Sampler, worst_row_error
from topkern.distributed import expert_parallel_moe

# Each rank's part is rounded to the dtype, and so is their sum.
LIMITS = {torch.bfloat16: 5e-3, torch.float16: 7e-4, torch.float32: 2e-6}


def assert_close(out, whole, limit):
    assert out.shape == whole["x"].shape
    assert worst_row_error(out, reference.fused_moe(**whole)) <= limit
    assert worst_row_error(out, topkern.fused_moe(**whole).double()) <= limit


def check_results_equal_one_ranks(rank, size):
    for tokens in ([5] * size, [9, 0, 1, 30][:size], [0] * (size - 1) + [3], [0] * size):
        for dtype, limit in LIMITS.items():
            mine, whole = layer_for(rank, size, tokens, dtype=dtype, hidden=37, inter=19, top_k=len(tokens) + 1)
            out = expert_parallel_moe(**mine)
            assert out.dtype == dtype
            assert_close(out, whole, limit)


def check_fp8(rank, size):
    limit = LIMITS[torch.bfloat16]
    for hidden in (256, 203):
        mine, whole = layer_for(rank, size, [7, 2, 0, 4][:size], fp8=True, hidden=hidden)
        out = expert_parallel_moe(**mine)
        assert_close(out, quantised(whole), limit)
        assert same_bits(expert_parallel_moe(**quantised(mine)), out)
        assert_close(expert_parallel_moe(**mine, fp8_dispatch=False), whole, limit)
    mine, whole = layer_for(rank, size, [3] * size, fp8=True, dtype=torch.float16)
    out = expert_parallel_moe(**mine)
    assert out.dtype == torch.float16
    assert_close(out, quantised(whole), limit)
    mine, whole = layer_for(rank, size, [3] * size, fp8=True, dtype=torch.float32)
    assert_close(expert_parallel_moe(**mine), whole, LIMITS[torch.float32])


def check_kernels_read_tokens_where_they_arrive(rank, size):
    """Kernels differ in what they quantise, so few tokens, or batch invariance, give both sides the same."""
    for tokens, invariant in ((2, False), (3, True)):
        mine, whole = layer_for(rank, size, [tokens] * size, fp8=True, inter=128, share=1, top_k=2)
        for backend in backends(size):
            with backend, override(batch_invariant=invariant):
                out, want = expert_parallel_moe(**mine), topkern.fused_moe(**quantised(whole))
            assert worst_row_error(out, want.double()) <= LIMITS[torch.bfloat16]


def check_the_limit_reaches_every_rank(rank, size):
    x, w13, w2 = torch.ones(1, 1), torch.tensor([[[20.0], [-20.0]]]), torch.ones(1, 1, 1)
    out = expert_parallel_moe(x, w13, w2, torch.ones(1, 1), torch.tensor([[(rank + 1) % size]]), swiglu_limit=10)
    assert abs(out.item() + 99.995) < 1e-3


def check_parts_are_summed_in_fp32(rank, size):
    """silu(32) * (1 / 32) is 1, so rank r's part is its w2. In BF16, 256 + 1 is 256."""
    for big in range(size):
        x, w13 = torch.ones(1, 1).bfloat16(), torch.tensor([[[32.0], [1 / 32]]]).bfloat16()
        w2 = torch.full((1, 1, 1), 256 if rank == big else 1).bfloat16()
        out = expert_parallel_moe(x, w13, w2, torch.ones(1, size), torch.arange(size)[None])
        assert out.item() == torch.tensor(255.0 + size).bfloat16().item()


def check_an_fp16_part_may_pass_the_range_of_the_sum(rank, size):
    x, w13 = torch.ones(1, 1).half(), torch.tensor([[[32.0], [32]]]).half()
    w2 = torch.full((1, 1, 1), [1025, -1024, 0, 0][rank]).half()
    out = expert_parallel_moe(x, w13, w2, torch.ones(1, size), torch.arange(size)[None])
    assert out.dtype == torch.float16 and out.item() == 1024


def check_four_bits_biases_and_activations(rank, size):
    options = {"packed": "nvfp4", "has_bias": True, "interleaved": True, "activation": "situ"}
    whole = Layer(3, 2 * size, 64, 32, top_k=3, **options).inputs(Sampler("cpu")) | {"gate_cap": 0.5}
    mine = {name: x[2 * rank : 2 * rank + 2] for name, x in whole.items() if name.startswith(("w13", "w2"))}
    with topkern.use_backend("torch"):  # spares each rank a compile
        assert_close(expert_parallel_moe(**whole | mine), whole, LIMITS[torch.bfloat16])
    with pytest.raises(ValueError, match="activation"):
        expert_parallel_moe(**whole | mine | ({"activation": "swiglu", "gate_cap": None} if rank else {}))


def check_ids_out_of_range_add_nothing(rank, size):
    mine, whole = layer_for(rank, size, [4] * size)
    ids = mine["topk_ids"].long()
    ids[0] = torch.tensor([-1, 2 * size, 2**32])
    ids[1, 1:] = torch.tensor([-(2**63), 2**63 - 1])
    weights = mine["topk_weights"].masked_fill((ids < 0) | (ids >= 2 * size), torch.nan)
    changed = {"topk_ids": ids, "topk_weights": weights}
    out = expert_parallel_moe(**mine | changed, out=torch.full_like(mine["x"], torch.nan))
    assert not out[0].any()
    assert_close(out, whole | changed, LIMITS[torch.bfloat16])


def check_all_tokens_go_to_one_rank(rank, size):
    mine, whole = layer_for(rank, size, [6] * size)
    changed = {"topk_ids": mine["topk_ids"] % 2 + 2}
    assert_close(expert_parallel_moe(**mine | changed), whole | changed, LIMITS[torch.bfloat16])


def check_empty_dimensions(rank, size):
    for empty in ("top_k", "share", "hidden", "inter"):
        mine, _ = layer_for(rank, size, [2] * size, **{empty: 0})
        assert same_bits(expert_parallel_moe(**mine), torch.zeros_like(mine["x"]))


def check_a_bad_token_harms_only_itself(rank, size):
    mine, _ = layer_for(rank, size, [4] * size, fp8=True)
    clean = expert_parallel_moe(**mine)
    mine["x"][0], mine["x"][1, 5] = torch.nan, torch.inf
    out = expert_parallel_moe(**mine)
    assert out[0].isnan().all() and not out[1].isfinite().any() and same_bits(out[2:], clean[2:])


def check_bits_depend_on_no_layout_or_mode(rank, size):
    mine, _ = layer_for(rank, size, [5] * size, fp8=True)
    mine["topk_weights"] = mine["topk_weights"].bfloat16()
    first = expert_parallel_moe(**mine)
    other = quantised(mine) | {"topk_ids": mine["topk_ids"].long(), "topk_weights": mine["topk_weights"].double()}
    out = strided(torch.full_like(first, torch.nan))
    assert expert_parallel_moe(**{name: strided(x) for name, x in other.items()}, out=out) is out
    assert same_bits(out, first)
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        assert same_bits(expert_parallel_moe(**mine), first)
    assert not expert_parallel_moe(**mine | {"x": mine["x"].clone().requires_grad_()}).requires_grad
    assert same_bits(expert_parallel_moe(**mine, out=mine["x"]), first)


def check_batch_invariance(rank, size):
    mine, _ = layer_for(rank, size, [9] * size, dtype=torch.float32, top_k=6)
    alone = {name: mine[name][4 : 4 + (rank == 0)] for name in ("x", "topk_weights", "topk_ids")}
    with topkern.batch_invariant():
        assert same_bits(expert_parallel_moe(**mine | alone), expert_parallel_moe(**mine)[4 : 4 + (rank == 0)])


def check_a_smaller_group(rank, size):
    """All but rank 0. Of two ranks, that leaves a group of one."""
    group = dist.new_group(list(range(1, size)))
    if rank > 0:
        mine, whole = layer_for(rank - 1, size - 1, [4] * (size - 1))
        assert_close(expert_parallel_moe(**mine, group=group), whole, LIMITS[torch.bfloat16])
