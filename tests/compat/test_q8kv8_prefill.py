"""SGLang's q8kv8 prefill. In the base case q is 0 and the live rows hold 1 and 3, at a scale of 0.5."""

import math

import numpy as np
import pytest
import torch

from support.backends import DEVICE, backend_fixture, needs_gpu, same_bits
from topkern._core.checks import FP8
from topkern._core.settings import override
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS
from topkern.compat.sglang import sparse_mla_q8kv8_prefill_fwd as prefill

backend = backend_fixture("torch", "cpu", "triton")
on_pytorch = pytest.mark.parametrize("backend", ["torch"], indirect=True)


def base_case(heads=2, topk=3, **changes):
    kv, indices = torch.full((8, 1, 64), torch.nan), torch.full((1, 1, topk), -1, dtype=torch.int32)
    kv[5], kv[6], indices[..., 0], indices[..., -1] = 1, 3, 5, 6
    tensors = {"q": torch.zeros(1, heads, 64).to(FP8), "kv": kv.to(FP8), "indices": indices}
    return tensors | {"sm_scale": 1.0, "q_scale": 1.0, "kv_scale": 0.5, "d_v": 32} | changes


def buffers():
    out, statistics = torch.full((1, 2, 32), torch.nan, dtype=torch.bfloat16), torch.full((2, 1, 2), torch.nan)
    return {"out": out, "max_logits": statistics[0], "lse": statistics[1]}


def assert_results(results, *values):
    assert [x.dtype for x in results] == [torch.bfloat16, torch.float32, torch.float32]
    for x, value in zip(results, values, strict=True):
        torch.testing.assert_close(x, torch.full_like(x, value))


def test_scales_are_python_numbers_numpy_numbers_or_tensors():
    call = base_case(q=Sampler(DEVICE).normal(1, 2, 64, dtype=FP8), sm_scale=0.01)
    want = prefill(**call | {"q_scale": torch.tensor([2.0]), "kv_scale": torch.tensor([0.3])})
    assert not same_bits(want, prefill(**call))
    for q_scale, kv_scale in ((2, 0.3), (np.int64(2), np.float32(0.3)), (np.float16(2), np.float64(0.3))):
        assert same_bits(prefill(**call | {"q_scale": q_scale, "kv_scale": kv_scale}), want)


def test_a_sink_needs_no_lengths():
    assert_results(prefill(**base_case(attn_sink=torch.zeros(2))), 2 / 3, 0, math.log(2))


@pytest.mark.parametrize(("heads", "topk"), [(1, 2), (12, 200), (96, 3)])
def test_any_head_count_and_any_topk(heads, topk):
    assert_results(prefill(**base_case(heads, topk)), 1, 0, math.log(2))


@pytest.mark.parametrize(
    ("length", "want"), [(-1, (0, -math.inf, math.inf)), (1, (0.5, 0, 0)), (9, (1, 0, math.log(2)))]
)
def test_given_buffers_are_filled_and_lengths_are_clamped(length, want):
    given = buffers()
    got = prefill(**base_case(topk_length=torch.tensor([length])), **given)
    assert all(x is y for x, y in zip(got, given.values(), strict=True))
    assert_results(got, *want)


@on_pytorch
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_a_wrong_call_writes_nothing(kv_heads):
    given, call = buffers(), base_case()
    call |= {name: call[name].expand(-1, kv_heads, -1) for name in ("kv", "indices")}
    for changes, kind, message in (
        ({"lse": given["max_logits"]}, ValueError, "max_logits and lse are both written"),
        ({"lse": given["out"].view(torch.float32)[0, :1, 4:6]}, ValueError, "out and lse are both written"),
        ({"lse": torch.zeros(2, 1)}, ValueError, r"lse must have shape \[1, 2\]"),
        ({"max_logits": torch.zeros(1, 2).half()}, TypeError, "max_logits must be float32"),
        ({"q_scale": None}, ValueError, "q_scale is required because q is FP8"),
        ({"kv_scale": torch.ones(2)}, ValueError, "kv_scale must have one element"),
        ({"kv_scale": "1"}, TypeError, "kv_scale must be a number or a tensor"),
    ):
        with pytest.raises(kind, match=message):
            prefill(**call | given | changes)
    assert all(x.isnan().all() for x in given.values())


@on_pytorch
def test_no_value_is_read_and_one_graph_holds_the_call():
    call = base_case(topk_length=torch.tensor([3]), kv_scale=torch.tensor([0.5]))
    with override(device=TARGETS["sm90"]):  # reading a meta tensor raises
        assert prefill(**{key: x.to("meta") if torch.is_tensor(x) else x for key, x in call.items()})[0].is_meta
    torch.compiler.reset()
    given = {name: x.clone() for name, x in buffers().items()}
    torch.compile(prefill, fullgraph=True, backend="aot_eager")(**call, **given)
    assert_results(list(given.values()), 1, 0, math.log(2))


@needs_gpu
def test_a_captured_graph_follows_new_lengths_and_scales():
    call = base_case(topk_length=torch.tensor([1]), kv_scale=torch.tensor([4.0])) | buffers()
    prefill(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = prefill(**call)
    call["topk_length"].fill_(3)
    call["kv_scale"].fill_(0.5)
    graph.replay()
    assert_results(results, 1, 0, math.log(2))
