import importlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.backends import DEVICE, backend_fixture, same_bits
from topkern import batch_invariant, explain, quest_decode, quest_select, quest_update
from topkern._core.settings import override
from topkern._ops.quest import reference
from topkern._ops.quest.cases import PagedBatch, for_select, for_update, paged_inputs, verify_decode
from topkern._testing.case import Sampler, verify_attention

backend = backend_fixture("torch", "cpu", "triton")


def base_case(heads=1):
    """q = 0, and two live tokens with values 1 and 3 in a cache that is otherwise NaN. Out is 2 and lse is ln 2."""
    k_cache, v_cache = torch.full((2, 8, 4, 1, 16), torch.nan)
    k_cache[5, :2], v_cache[5, 0], v_cache[5, 1] = 1, 1, 3
    return {
        "q": torch.zeros(1, heads, 16), "k_cache": k_cache, "v_cache": v_cache,
        "summaries": torch.full((8, 2, 1, 16), torch.nan), "block_table": torch.tensor([[5, 0, -1, 99]]),
        "seq_lens": torch.tensor([2]), "budget": 12,
    }  # fmt: skip


def with_tactic(backend, inputs, **changes):
    if backend == "torch":
        return override()
    tactic = importlib.import_module(f"topkern._ops.quest.{backend}_decode").Tactic
    return override(tactic=tactic(**explain(quest_decode, **inputs).tactic | changes))


def assert_state(result, out, lse):
    torch.testing.assert_close(result, (torch.full_like(result[0], out), torch.full_like(result[1], lse)))


@pytest.mark.parametrize("heads", [1, 8, 12, 20, 96])
@pytest.mark.parametrize("budget", [12, 800])
def test_unused_memory_never_matters(heads, budget):
    assert_state(quest_decode(**base_case(heads) | {"budget": budget}), 2, math.log(2))


@pytest.mark.parametrize("splits", [1, 2, 16])
def test_a_sink_scales_out_and_stays_out_of_lse(backend, splits):
    inputs = base_case() | {"sink": torch.zeros(1)}
    inputs |= {name: inputs[name].view(32, 1, 1, 16) for name in ("k_cache", "v_cache")}
    inputs |= {"summaries": torch.zeros(32, 2, 1, 16), "block_table": torch.tensor([[20, 21]])}
    with with_tactic(backend, inputs, splits=splits):
        assert_state(quest_decode(**inputs), 4 / 3, math.log(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_negative_scale_chooses_the_pages_with_the_least_products(dtype):
    k_cache, v_cache = torch.zeros(2, 16, 16, 1, 32, dtype=dtype)
    k_cache[9], v_cache[9] = -3, 5
    paging = torch.stack([k_cache.amin(1), k_cache.amax(1)], 1), torch.arange(16)[None], torch.tensor([256])
    q = torch.ones(1, 1, 64, dtype=dtype)[..., ::2]
    assert_state(quest_decode(q, k_cache, v_cache, *paging, budget=64, softmax_scale=-0.25), 5, 24 + math.log(16))


@pytest.mark.parametrize("size", [4000, 60000])
def test_a_huge_logit_in_fp16(size):
    inputs = {name: x.half() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in base_case().items()}
    inputs["q"][:], inputs["k_cache"][5, 0], inputs["k_cache"][5, 1] = size, -size, size
    out, lse = quest_decode(**inputs, softmax_scale=0.5)
    assert (out == 3).all() and lse.item() == pytest.approx(8 * size**2)


def test_wild_pages_are_skipped():
    table = torch.tensor([[-1, 2**32 + 1, 8, -(2**32), 5]])
    assert_state(quest_decode(**base_case() | {"block_table": table, "seq_lens": torch.tensor([18])}), 2, math.log(2))


def test_a_length_is_clamped_to_its_table():
    inputs = base_case() | {"block_table": torch.tensor([[5]]), "seq_lens": torch.tensor([2**32])}
    inputs |= {name: inputs[name][:, :2] for name in ("k_cache", "v_cache")}
    assert_state(quest_decode(**inputs), 2, math.log(2))


@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize("empty", ["length", "negative length", "pages", "table", "cache"])
def test_a_request_with_no_key_gets_an_empty_state(backend, empty, splits):
    inputs = base_case(2) | {"sink": torch.tensor([0, -math.inf]), "out": torch.full((1, 2, 16), torch.nan)}
    inputs |= {
        "length": {"seq_lens": torch.tensor([0])},
        "negative length": {"seq_lens": torch.tensor([2 - 2**32])},
        "pages": {"block_table": torch.full((1, 4), -1)},
        "table": {"block_table": inputs["block_table"][:, :0]},
        "cache": {name: inputs[name][:0] for name in ("k_cache", "v_cache", "summaries")},
    }[empty]
    with with_tactic(backend, inputs, splits=splits):
        result = quest_decode(**inputs)
    assert result[0] is inputs["out"]
    assert_state(result, 0, -math.inf)
    assert (quest_select(**for_select(inputs)) == -1).all()
    update = for_update(inputs)
    quest_update(**update)
    assert same_bits(update["summaries"], for_update(inputs)["summaries"])


def test_no_requests_give_empty_tensors():
    inputs = paged_inputs(Sampler(DEVICE), PagedBatch([])) | {"budget": 64}
    quest_update(**for_update(inputs))
    assert quest_select(**for_select(inputs)).shape == (0, 2, 4)
    assert [x.shape for x in quest_decode(**inputs)] == [(0, 8, 64), (0, 8)]


@pytest.mark.parametrize(("page_size", "budget"), [(16, 700), (1, 2**62)])
def test_a_budget_that_covers_the_request_is_dense_whatever_the_summaries(backend, page_size, budget):
    layout = PagedBatch([700], h_kv=1, page_size=page_size, dtype=torch.float32, ragged=False)
    inputs = paged_inputs(Sampler(DEVICE), layout) | {"budget": budget}
    inputs["summaries"].fill_(torch.nan)
    pages = inputs["block_table"][0, : -layout.padding]
    keys, values = (inputs[name][pages].view(-1, 64)[:700].double() for name in ("k_cache", "v_cache"))
    logits = inputs["q"].double() @ keys.T / 8
    with with_tactic(backend, inputs, splits=2):
        result = quest_decode(**inputs)
    assert verify_attention(result, (logits.softmax(2) @ values, logits.logsumexp(2)), torch.float32) < 2e-5


@pytest.mark.parametrize("width", [3000, 9000])
def test_attention_is_over_the_pages_that_select_returns(width):
    sample = Sampler(DEVICE)
    inputs = paged_inputs(sample, PagedBatch([width], h_kv=1, d=32, page_size=1, ragged=False)) | {"budget": 100}
    q = inputs["q"] = sample.normal(1, 4, 32, dtype=torch.bfloat16)
    positions = quest_select(**for_select(inputs))
    want = reference.attend(q, *(inputs[name] for name in ("k_cache", "v_cache", "block_table", "seq_lens")), positions)
    assert (positions >= 0).all()
    assert verify_attention(quest_decode(**inputs), want, q.dtype) < 4e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_strides_do_not_change_a_bit(dtype, axis):
    def interleaved(x):
        junk = torch.full_like(x, torch.nan if x.is_floating_point() else 3)
        where = min(axis, x.dim() - 1) % x.dim() + 1
        return torch.stack([junk, x], where).select(where, 1)

    sample = Sampler(DEVICE)
    packed = paged_inputs(sample, PagedBatch([300, 70], group=3, dtype=dtype)) | {"sink": sample.normal(6)}
    strided = {name: interleaved(x) for name, x in packed.items()}
    strided["summaries"].fill_(0)
    quest_update(*(strided[name] for name in ("k_cache", "summaries", "block_table", "seq_lens")))
    out = interleaved(torch.zeros(2, 6, 64, dtype=dtype))
    assert same_bits(quest_decode(**strided, budget=96, out=out), quest_decode(**packed, budget=96))


def test_a_nan_request_harms_only_itself():
    inputs = paged_inputs(Sampler(DEVICE), PagedBatch([200, 200], h_kv=1)) | {"budget": 64}
    clean, _ = quest_decode(**inputs)
    inputs["q"][0] = torch.nan
    out, _ = quest_decode(**inputs)
    assert out[0].isnan().all() and same_bits(out[1], clean[1])


def test_a_request_has_the_same_bits_in_any_batch_and_table():
    lengths = [900 if i == 7 else 3 * i for i in range(33)]
    inputs = paged_inputs(Sampler(DEVICE), PagedBatch(lengths, h_kv=1, d=16, d_v=16, dtype=torch.float32))
    inputs["budget"] = 512
    alone = inputs | {name: inputs[name][7:8] for name in ("q", "block_table", "seq_lens")}
    wide = alone | {"block_table": torch.nn.functional.pad(alone["block_table"], (0, 9000))}
    with batch_invariant():
        assert explain(quest_decode, **alone).tactic == explain(quest_decode, **inputs).tactic
        out, lse = quest_decode(**inputs)
        assert same_bits(quest_decode(**alone), (out[7:8], lse[7:8]))
        assert same_bits(quest_decode(**wide), (out[7:8], lse[7:8]))


@given(
    layout=st.builds(
        lambda **fields: PagedBatch(**fields),  # given the class, Hypothesis would draw its other fields too
        lengths=st.lists(st.integers(0, 600), min_size=1, max_size=2),
        h_kv=st.integers(1, 2),
        group=st.sampled_from([1, 2, 3, 17]),
        d=st.sampled_from([8, 64, 80, 256]),
        d_v=st.sampled_from([40, 96, 128]),
        page_size=st.sampled_from([1, 5, 16, 48, 64]),
        dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
        index_dtype=st.sampled_from([torch.int32, torch.int64]),
        heads_first=st.booleans(),
    ),
    kept=st.integers(0, 2),
    spare=st.integers(1, 400),
    splits=st.sampled_from([1, 2, 3]),
    scale=st.sampled_from([None, 0.0, -0.1, 0.3]),
    flat_q=st.booleans(),
)
@pytest.mark.thorough
def test_any_step_matches_the_reference(backend, layout, kept, spare, splits, scale, flat_q):
    sample = Sampler(DEVICE)
    inputs = paged_inputs(sample, layout) | {"budget": 2 * kept * layout.page_size + spare, "softmax_scale": scale}
    inputs |= {"first_pages": kept, "recent_pages": kept, "sink": sample.normal(layout.h_kv * layout.group)}
    if flat_q:
        inputs["q"] = inputs["q"].flatten(1)
    with with_tactic(backend, inputs, splits=splits):
        assert verify_decode(inputs, quest_decode(**inputs)) < 4e-3


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("budget", 8, ValueError, r"budget must hold first_pages \+ recent_pages = 3 pages of 4 tokens, got 8"),
        ("budget", 0, ValueError, "budget must be at least 1, got 0"),
        ("budget", 12.0, TypeError, "budget must be an int, got float"),
        ("first_pages", -1, ValueError, "first_pages must be at least 0, got -1"),
        ("spread", -0.5, ValueError, "spread must be at least 0, got -0.5"),
        ("softmax_scale", math.nan, ValueError, "softmax_scale must be finite"),
        ("q", torch.zeros(1, 24), ValueError, r"q must have shape \[b, h_q \* d\] with d = 16"),
        ("q", torch.zeros(1, 0, 16), ValueError, "q must have a positive multiple of the 1 heads of summaries, got 0"),
        ("q", torch.zeros(1, 1, 8), ValueError, "q must have shape .* d = 16 as in k_cache"),
        ("v_cache", torch.zeros(8, 4, 1, 16).half(), TypeError, "v_cache must be float32 like q, got float16"),
        ("summaries", torch.zeros(7, 2, 1, 16), ValueError, "summaries must have shape .* pages = 8"),
        ("seq_lens", torch.zeros(1), TypeError, "seq_lens must be int32 or int64, got float32"),
        ("sink", torch.zeros(2), ValueError, "sink must have shape .* h_q = 1"),
        ("out", torch.zeros(1, 16), ValueError, r"out must have shape \[1, 1, 16\], got \[1, 16\]"),
    ],
)
def test_bad_arguments_are_named(name, value, error, message):
    with pytest.raises(error, match=message):
        quest_decode(**base_case() | {name: value.to(DEVICE) if isinstance(value, torch.Tensor) else value})
