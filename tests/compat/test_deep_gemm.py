"""DeepGEMM's indexer logits: its recorded calls, its signatures and its traps."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.backends import DEVICE, backend_fixture, same_bits
from support.vectors import each_vector, load_vector
from topkern import UnsupportedError, dsa_decode_topk, dsa_prefill_topk, topk_indices
from topkern._ops.dsa import reference
from topkern._ops.dsa.cases import Decode, Prefill
from topkern._testing.case import Sampler, worst_row_error
from topkern.compat import deep_gemm
from topkern.engines._takeover import plain_signature

backend = backend_fixture("torch", "cpu", "triton", "gluon")
once = pytest.mark.parametrize("backend", ["torch"], indirect=True)

LIMIT = 1e-3
_PREFILL = "q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end"
_PAGED = "q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len"
SIGNATURES = {  # sgl-deep-gemm 0.1.4.post1; the fp8_fp4 pair is from DeepGEMM 2.8.1, with June 2026's keywords
    "fp8_mqa_logits": f"({_PREFILL}, clean_logits=True, max_seqlen_k=0)",
    "fp8_paged_mqa_logits": f"({_PAGED}, clean_logits=False, indices=None)",
    "get_paged_mqa_logits_metadata": "(context_lens, block_kv, num_sms, indices=None)",
    "get_num_sms": "()",
    "fp8_fp4_mqa_logits": (
        f"({_PREFILL}, max_seqlen_k=0, logits_dtype=torch.float32, schedule_meta=None, *, clean_logits=None)"
    ),
    "fp8_fp4_paged_mqa_logits": f"({_PAGED}, logits_dtype=torch.float32, indices=None, *, clean_logits=False)",
}


def prefill_arguments(t=3):
    x = Prefill(t=t, n=150, heads=8).inputs(Sampler(DEVICE))
    x["starts"] += 30 * torch.arange(t, dtype=torch.int32)
    want = reference.prefill_logits(**x).float()
    return [x["q"], (x["k"], x["k_scale"]), x["weights"], x["starts"], x["ends"]], want


def paged_arguments():
    x = Decode(lengths=(100, 65), s_q=2, heads=8).inputs(Sampler(DEVICE))
    lengths = x["seq_lens"][:, None] - torch.tensor([1, 0], dtype=torch.int32)
    return [x["q"], x["index_cache"][:, :, None], x["weights"].flatten(0, 1), lengths, x["block_table"], None, 300]


def assert_matches(got, want):
    """Where the peer's logits are defined."""
    assert (got.shape, got.dtype) == (want.shape, want.dtype) and got.stride(0) * 4 % 1024 == 0
    seen = want.isfinite()
    assert worst_row_error(got.where(seen, 0), want.where(seen, 0).double()) <= LIMIT


@once
def test_names_order_and_defaults():
    assert {name: plain_signature(getattr(deep_gemm, name)) for name in deep_gemm.__all__} == SIGNATURES


@each_vector("indexer_prefill")
def test_the_recorded_prefill(name):
    t, facts = load_vector(name)
    got = deep_gemm.fp8_mqa_logits(
        t["q"], (t["kv"], t["kv_scale"]), t["weights"], t["ks"], t["ke"], facts["args"]["clean_logits"]
    )
    assert_matches(got, t["logits"])
    assert torch.equal(got == -math.inf, t["logits"] == -math.inf)


@each_vector("indexer_paged*")
def test_the_recorded_decode_steps(name):
    t, facts = load_vector(name)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(t["context_lens"], 64, deep_gemm.get_num_sms())
    given = [t[name] for name in ("q", "kv_cache", "weights", "context_lens", "block_table")]
    assert_matches(deep_gemm.fp8_paged_mqa_logits(*given, schedule, facts["args"]["max_context_len"]), t["logits"])


def as_sets(indices):
    return [set(row) - {-1} for row in indices.tolist()]


@once
@each_vector("indexer_p*[dl]")
def test_the_recorded_choices(name):
    """The peer counts from a row's start. Its FP8 products differ from ours by enough to swap two keys at the cut."""
    t, _ = load_vector(name)
    if "ks" in t:
        recorded = torch.where(t["topk_indices"] < 0, -1, t["topk_indices"] + t["ks"][:, None])
        ours = dsa_prefill_topk(t["q"], t["kv"], t["kv_scale"], t["weights"], t["ks"], t["ke"], topk=2048)
        named = recorded
    else:
        recorded, cache, table = t["topk_indices"], t["kv_cache"][:, :, 0], t["block_table"]
        ours = dsa_decode_topk(t["q"], cache, t["weights"][:, None], table, t["context_lens"][:, 0], topk=2048)[:, 0]
        named = torch.where(recorded < 0, -1, table.gather(1, recorded.clamp_min(0).long() // 64) * 64 + recorded % 64)
    assert as_sets(topk_indices(t["logits"], 2048)) == as_sets(recorded)
    assert sum(len(a ^ b) for a, b in zip(as_sets(ours), as_sets(named), strict=True)) <= 2


def test_shifted_logits_start_at_each_row_s_first_key():
    (q, *rest), want = prefill_arguments()
    for got in (deep_gemm.fp8_mqa_logits(q, *rest, False, 100), deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, 100)):
        assert got.shape == (3, 100)
        assert torch.equal(got[:2], torch.stack([want[0, :100], want[1, 30:130]]))
        assert torch.equal(got[2, :90], want[2, 60:])


@pytest.mark.parametrize("options", [{}, {"max_seqlen_k": 0}, {"clean_logits": True}], ids=str)
def test_a_width_of_zero_means_every_column(options):
    (q, *rest), want = prefill_arguments()
    assert torch.equal(deep_gemm.fp8_fp4_mqa_logits((q, None), *rest, **options), want)


def test_drafts_past_the_table_take_no_key_from_the_tokens_before_them():
    q, cache, weights, _, *rest = paged_arguments()
    logits = deep_gemm.fp8_fp4_paged_mqa_logits(
        (q, None), cache, weights, torch.tensor([129, 65]), *rest, clean_logits=True
    )
    assert (logits > -math.inf).sum(1).tolist() == [128, 128, 64, 65]


def test_the_paged_forms_agree():
    q, cache, weights, lengths, *rest = paged_arguments()
    clean = deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths, *rest, True)
    seen = torch.arange(300) < lengths.view(4, 1)
    assert torch.equal(clean > -math.inf, seen)
    assert same_bits(deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths[:, 1], *rest, True), clean)
    narrow = deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache, weights, lengths, *rest, torch.bfloat16)
    assert same_bits(narrow[seen], clean[seen].bfloat16()) and narrow.stride(0) == 512


@once
def test_the_schedule_is_a_tensor_that_engines_can_copy():
    schedule = deep_gemm.get_paged_mqa_logits_metadata(torch.tensor([[5], [7]]), 64, 132)
    assert (schedule.shape, schedule.dtype, schedule.device) == ((133, 2), torch.int32, DEVICE)


@once
def test_the_shim_adds_only_views():
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.extend([] if operator.is_view else [operator.name()])
            return operator(*args, **kwargs or {})

    names, prefill, paged = [], prefill_arguments()[0], paged_arguments()
    with Calls():
        deep_gemm.fp8_mqa_logits(*prefill)
        deep_gemm.fp8_paged_mqa_logits(*paged)
    assert [name for name in names if "empty" not in name] == [
        "topkern::_dsa_prefill_logits",
        "topkern::_dsa_decode_logits",
    ]


@once
@pytest.mark.thorough
def test_it_traces_as_one_graph():
    def both(prefill, paged):
        return deep_gemm.fp8_mqa_logits(*prefill), deep_gemm.fp8_paged_mqa_logits(*paged, True)

    torch.compiler.reset()
    given = prefill_arguments()[0], paged_arguments()
    assert same_bits(torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")(*given), both(*given))


@once
def test_what_is_not_served_is_refused_by_name():
    (q, kv, *rest), _ = prefill_arguments()
    paged_q, *paged = paged_arguments()
    pair = paged_q, None
    packed, scales = torch.zeros(3, 8, 64, dtype=torch.int8), torch.zeros(3, 8, dtype=torch.int32)
    for error, message, function, *args in [
        (UnsupportedError, r"q\[1\], as FP4 has", "fp8_fp4_mqa_logits", (packed, scales), kv, *rest, 9),
        (UnsupportedError, r"q\[1\], as FP4 has", "fp8_fp4_paged_mqa_logits", (packed, scales), *paged),
        (UnsupportedError, "indices must be None", "fp8_paged_mqa_logits", paged_q, *paged, False, scales),
        (UnsupportedError, "indices must be None", "fp8_fp4_paged_mqa_logits", pair, *paged, torch.float32, scales),
        (UnsupportedError, "indices must be None", "get_paged_mqa_logits_metadata", scales, 64, 132, scales),
        (TypeError, "q must be float8_e4m3fn", "fp8_mqa_logits", packed, kv, *rest),
        (TypeError, "q must be a pair", "fp8_fp4_mqa_logits", q, kv, *rest, 9),
        (TypeError, "kv must be a pair", "fp8_mqa_logits", q, kv[0], *rest),
        (TypeError, "max_seqlen_k must be an int, got bool", "fp8_fp4_mqa_logits", (q, None), kv, *rest, True),
        (TypeError, "logits_dtype must be a torch.dtype", "fp8_fp4_paged_mqa_logits", pair, *paged, False),
        (TypeError, "logits_dtype must be float32 or", "fp8_fp4_mqa_logits", (q, None), kv, *rest, 9, torch.half),
        (ValueError, r"kv\[1\] is required because kv\[0\] is FP8", "fp8_mqa_logits", q, (kv[0], None), *rest),
        (ValueError, "cu_seq_len_k_end must have shape", "fp8_mqa_logits", q, kv, *rest[:2], rest[2][:1]),
        (ValueError, "kv_cache must have shape", "fp8_paged_mqa_logits", paged_q, paged[0][..., :68], *paged[1:]),
        (ValueError, "weights must have shape", "fp8_paged_mqa_logits", paged_q, paged[0], paged[1][:2], *paged[2:]),
        (ValueError, "max_context_len must be at least 0", "fp8_paged_mqa_logits", paged_q, *paged[:-1], -1),
    ]:  # fmt: skip
        with pytest.raises(error, match=message):
            getattr(deep_gemm, function)(*args)
