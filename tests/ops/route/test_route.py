"""`moe_route` on each back end."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import DEVICE, ON_GPU, backend_fixture, running_on, same_bits
from support.vectors import each_vector, load_vector
from topkern import moe_route
from topkern._core.checks import FLOATS
from topkern._ops.route import cases, torch_route
from topkern._ops.route.api import SCORINGS
from topkern._testing.case import Sampler

backend = backend_fixture("torch", "cpu", "triton")
NAN, INF = math.nan, math.inf


def route_one(logits, bias=None, **options):
    options = {"top_k": 2, "scoring": "sigmoid", "bias": bias and torch.tensor(bias, dtype=torch.float32)} | options
    weights, ids = moe_route(torch.tensor([logits], dtype=torch.bfloat16), **options)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    return weights[0].tolist(), ids[0].tolist()


@each_vector("route_[0124]_*")
def test_flashinfer_s_recorded_routing(name):
    recorded, facts = load_vector(name)
    args, method = facts["args"], facts["args"]["routing_method_type"]
    weights, ids = moe_route(
        recorded["routing_logits"], top_k=args["top_k"], scoring="sigmoid" if method == 2 else "softmax",
        bias=recorded.get("routing_bias"), n_groups=args["n_group"] or 1, topk_groups=args["topk_group"] or 1,
        renormalize=method != 0, scale=args["routed_scaling_factor"] or 1,
    )  # fmt: skip
    (ids, ours), (want, theirs) = ids.sort(), recorded["topk_ids"].sort()
    assert torch.equal(ids, want)
    torch.testing.assert_close(
        weights.gather(1, ours), recorded["topk_weights"].gather(1, theirs).float(), rtol=4e-3, atol=0
    )


def test_a_large_bias_is_added_in_fp32():
    assert route_one([0] * 8, [7 + 0.001 * i for i in range(8)])[1] == [7, 6]


def test_dropped_groups_lose_to_negative_scores():
    assert route_one([0] * 4, [-1, -1.1, -2, -2], n_groups=2)[1] == [0, 1]


def test_weights_come_from_the_unbiased_scores():
    assert route_one([-18, -19, -30, -30], [12, 12, 0, 0]) == (pytest.approx([0.731, 0.269], abs=1e-3), [0, 1])


def test_scores_that_vanish_weigh_nothing():
    assert route_one([-200] * 4) == ([0, 0], [0, 1])


def test_a_group_ranks_by_two_scores_only_with_a_bias():
    logits = [3, -9, 1, 1]
    assert route_one(logits, n_groups=2)[1] == [0, 1]
    assert route_one(logits, [0] * 4, n_groups=2)[1] == [2, 3]
    assert route_one(logits, [0] * 4, n_groups=4, topk_groups=2)[1] == [0, 2]


def test_ties_go_to_the_lower_id_and_group():
    assert route_one([1, 2, 1, 2, 2], top_k=4)[1] == [1, 3, 4, 0]
    assert route_one([-0.0, 0.0, -0.0])[1] == [0, 1]
    assert route_one([0] * 12, [0] * 12, top_k=5, n_groups=3, topk_groups=2)[1] == [0, 1, 2, 3, 4]


def test_scores_that_round_alike_keep_the_order_of_their_logits():
    assert route_one([20, 30, 25])[1] == [1, 2]


def test_masked_experts_and_nan_come_last_but_before_dropped_groups():
    assert route_one([NAN, -INF, 1, -200], top_k=4)[1] == [2, 3, 1, 0]
    assert route_one([0, 0, 0, NAN, -INF, 5], top_k=3, n_groups=2)[1] == [5, 4, 3]
    assert route_one([-INF, 0, -INF], scoring="softmax") == ([1, 0], [1, 0])


def test_softplus_is_accurate_at_both_ends():
    logits = [1e4, 30, 0, -10, -17, -60]
    weights, _ = route_one(logits, top_k=6, scoring="sqrt_softplus", renormalize=False)
    want = [math.sqrt(max(z, 0) + math.log1p(math.exp(-abs(z)))) for z in torch.tensor(logits).bfloat16().tolist()]
    assert weights == pytest.approx(want, rel=5e-6, abs=0)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_bad_token_harms_only_itself_and_repeats_no_expert(scoring, bad):
    sample = Sampler(DEVICE)
    logits = sample.normal(4, 24)
    options = {"top_k": 5, "scoring": scoring, "bias": sample.normal(24), "n_groups": 4, "topk_groups": 2}
    clean = moe_route(logits, **options)
    logits[1] = bad
    result = moe_route(logits, **options)
    assert all(same_bits(a[[0, 2, 3]], b[[0, 2, 3]]) for a, b in zip(result, clean, strict=True))
    assert len(set(result[1][1].tolist()) & set(range(24))) == 5


@settings(max_examples=20)
@given(st.integers(1, 7), st.integers(1, 40), st.sampled_from(SCORINGS), st.sampled_from(FLOATS), st.data())
def test_any_sizes_and_strides(n_groups, size, scoring, dtype, data):
    sample, experts, topk_groups = Sampler(DEVICE), n_groups * size, data.draw(st.integers(1, n_groups))
    pool = torch.full((experts, 2, 3), NAN, dtype=dtype)
    inputs = {
        "logits": pool[:, 1].T.copy_(sample.normal(3, experts)),
        "bias": sample.normal(experts, 2)[:, 1] if data.draw(st.booleans()) else None,
        "top_k": data.draw(st.integers(1, min(size * topk_groups, 16))),
        "renormalize": data.draw(st.booleans()),
    } | {"scoring": scoring, "n_groups": n_groups, "topk_groups": topk_groups, "scale": 2.5}
    assert cases.verify(inputs, moe_route(**inputs)) < 3e-6


@pytest.mark.parametrize("scoring", SCORINGS)
def test_a_token_s_bits_depend_on_neither_batch_nor_tactic(backend, scoring):
    logits, options = Sampler(DEVICE).normal(34, 100), {"top_k": 6, "scoring": scoring}
    together = moe_route(logits, **options)
    if backend == "torch":
        tactic = torch_route.Tactic(100)
    elif backend == "cpu":
        tactic = None
    else:
        tactic = pytest.importorskip("topkern._ops.route.triton_route").Tactic(rows=1, warps=1)
    with running_on(f"{backend}_route", tactic):
        assert same_bits(moe_route(logits[-2:], **options), tuple(x[-2:] for x in together))


def test_no_tokens():
    assert [x.shape for x in moe_route(torch.empty(0, 8), top_k=3)] == [(0, 3), (0, 3)]


@pytest.mark.skipif(ON_GPU, reason="relies on memory that is never touched being free")
def test_offsets_past_32_bits():
    logits = torch.empty(3, 2**30 + 16, dtype=torch.bfloat16)[:, :3].copy_(torch.eye(3))
    assert [moe_route(x, top_k=1)[1].flatten().tolist() for x in (logits, logits.T)] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": 0}, ValueError, "top_k must be at least 1, got 0"),
        ({"top_k": 9}, ValueError, "top_k must be at most 8, got 9"),
        ({"top_k": 2.0}, TypeError, "top_k must be an int, got float"),
        ({"top_k": 3, "n_groups": 4}, ValueError, "top_k must be at most the 2 experts of the groups that are kept"),
        ({"n_groups": 3}, ValueError, "n_groups must divide the 8 experts of logits, got 3"),
        ({"n_groups": 2, "topk_groups": 3}, ValueError, "topk_groups must be at most 2, got 3"),
        ({"scoring": "relu"}, ValueError, "scoring must be 'softmax', 'sigmoid' or 'sqrt_softplus', got 'relu'"),
        ({"scoring": "raw"}, ValueError, "scoring must be"),
        ({"scale": NAN}, ValueError, "scale must be finite"),
        ({"bias": torch.zeros(4, device=DEVICE)}, ValueError, r"bias must have shape \[experts\] with experts = 8"),
        ({"logits": torch.zeros(8)}, ValueError, r"logits must have shape \[t, experts\], got \[8\]"),
        ({"logits": torch.zeros(2, 8, dtype=torch.int32)}, TypeError, "logits must be bfloat16 or"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        moe_route(**{"logits": torch.zeros(2, 8), "top_k": 2} | options)
