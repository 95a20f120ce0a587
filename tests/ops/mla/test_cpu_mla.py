"""What is the CPU kernel's own: its parts, waves and tiles, and its safety."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import guard_pages
from support.backends import device_for, needs_vectors, running_on, same_bits
from support.garbage import garbage
from topkern import mla_decode, sparse_mla_decode, sparse_mla_prefill
from topkern._core.checks import FP8
from topkern._core.settings import override
from topkern._ops.mla import cpu_attend, reference
from topkern._ops.mla.cases import Decode, Prefill, SparseDecode
from topkern._testing.case import Sampler
from topkern._tuning.recording import recording
from topkern._vector import Launch

pytestmark = needs_vectors

SMALL = {"d_qk": 100, "d_v": 40, "q_dtype": torch.float32, "hostile": True}


@pytest.mark.parametrize("heads", [5, 70])
@pytest.mark.parametrize("sizes", [SMALL, {"d_qk": 64, "d_v": 48, "hostile": True}], ids=["fp32", "bf16"])
def test_every_tactic(heads, sizes):
    case, outlines = Decode(lengths=(2300, 3), s_q=2, heads=heads, **sizes).named(""), []
    with running_on("cpu"), recording(lambda call: True, outlines.append):
        case.run("cpu")
    for tactic in cpu_attend.tactics(outlines[0].problem):
        with running_on("cpu", tactic):
            case.run("cpu")  # raises WrongResult past the case's limits


@pytest.mark.parametrize(
    "shape",
    [
        Decode(lengths=(80_000, 5, 40_000), heads=2, **SMALL),
        Decode(lengths=(100,) * 300, heads=2, **SMALL),
        Decode(lengths=(600, 90), s_q=120, heads=3, **SMALL),
        Decode(lengths=(700,), s_q=2, heads=128, **SMALL),
        Decode(lengths=(700,), s_q=2, heads=128, hostile=True),
    ],
    ids=["long-parts", "many-waves", "many-drafts", "narrowed-tiles", "narrowed-tiles-bf16"],
)
def test_large_calls_have_the_same_bits_on_many_threads(shape, monkeypatch):
    monkeypatch.setattr(guard_pages, "THREADS", (1, 32))
    with running_on("cpu"):
        shape.named("").run("cpu")  # raises WrongResult past the case's limits


def test_a_request_has_the_same_bits_in_any_batch_without_being_asked():
    inputs = Decode(lengths=(5, 3000, 900), heads=40, **SMALL | {"hostile": False}).inputs(Sampler("cpu"))
    alone = {name: inputs[name][2:] for name in ("q", "seq_lens")} | {"block_table": inputs["block_table"][2:, :15]}
    with running_on("cpu"):
        out, lse = mla_decode(**inputs)
        assert same_bits(mla_decode(**inputs | alone), (out[2:], lse[2:]))


@pytest.mark.parametrize("slope", [0.01, 0.15, 3, -3])
def test_logits_that_keep_rising_or_falling(slope):
    case = Prefill(queries=1, heads=2, topk=250, max_logits=True, **SMALL).named("")
    inputs = case.inputs(Sampler("cpu")) | {"indices": torch.arange(1, 251)[None], "softmax_scale": 1.0}
    inputs["q"][0, 0], inputs["q"][0, 0, -1], inputs["kv"][:, -1] = 0, 1, torch.arange(600) * slope
    inputs["q"][0, 1] *= torch.arange(100).lt(99) / 10
    with running_on("cpu"):
        assert case.verify(inputs, sparse_mla_prefill(**inputs)) < 2e-5


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("column", [0, -1], ids=["in-the-value", "past-it"])
@pytest.mark.parametrize(("dtype", "heads"), [(torch.float32, 1), (torch.bfloat16, 32)])
def test_a_key_that_is_not_finite_gives_what_pytorch_does(value, column, dtype, heads):
    kv, results = torch.ones(3, 100, dtype=dtype), []
    kv[1, column] = value
    for backend in ("cpu", "torch"):
        with running_on(backend):
            arguments = torch.ones(2, heads, 100, dtype=dtype), kv, torch.tensor([[0, 1, 2], [1, -1, -1]])
            results.append(sparse_mla_prefill(*arguments, softmax_scale=1, d_v=48, return_max_logits=True))
    torch.testing.assert_close(*results, equal_nan=True)


def columns_of_any_size(values):
    return values * 10.0 ** torch.linspace(-20, 20, 512)


def some_keys_huge(values):
    return values * torch.where(torch.arange(600) % 2 == 0, 1e4, 1)[:, None]


def all_largest(values):
    return torch.full_like(values, -1.9921875)


@pytest.mark.parametrize("change", [lambda values: values, columns_of_any_size, some_keys_huge, all_largest])
@pytest.mark.parametrize("spread", [0, 0.02, 2, 10])
def test_integers_cost_no_column_its_accuracy(change, spread):
    """With BF16 results and many heads, values are weighed in integers. The even keys have no weight."""
    torch.manual_seed(0)
    q, kv = torch.zeros(1, 64, 576), torch.randn(600, 576)
    q[..., 512:], kv[:, :512] = torch.randn(64, 64) * spread / 8, change(kv[:, :512])
    if change is some_keys_huge:
        q[..., -1], kv[::2, -1] = 1, -1000
    arguments = q.bfloat16(), kv.bfloat16(), torch.arange(600)[None]
    want = reference.sparse_mla_prefill(*arguments, softmax_scale=1)[0][0]
    with running_on("cpu"):
        got = sparse_mla_prefill(*arguments, softmax_scale=1)[0][0].double()
    sizes = arguments[1][1::2, :512].double().abs().mean(0)
    assert ((got - want).abs() <= 2**-8 * want.abs() + 5e-4 * sizes).all()
    assert (got - want).div(sizes).norm() <= 1.05 * (want.bfloat16() - want).div(sizes).norm() + 1e-9


def a_sink_that_is_small_but_for_one_column(q, kv):
    kv[0] *= 0.01
    kv[0, 3], kv[:, -1], kv[0, -1], q[..., -1] = 1, 0, 8, 1.25


def values_near_the_least_normal_number(q, kv):
    kv[:, :512] *= 1e-36


@pytest.mark.parametrize("change", [a_sink_that_is_small_but_for_one_column, values_near_the_least_normal_number])
def test_small_values_keep_their_digits(change):
    torch.manual_seed(0)
    q, kv = torch.randn(1, 32, 576) * 0.02, torch.randn(96, 576)
    change(q, kv)
    arguments = q.bfloat16(), kv.bfloat16(), torch.arange(96)[None]
    want = reference.sparse_mla_prefill(*arguments, softmax_scale=1)[0][..., 4:]
    with running_on("cpu"):
        got = sparse_mla_prefill(*arguments, softmax_scale=1)[0][..., 4:]
    assert (got - want).norm() <= 1.05 * (want.bfloat16() - want).norm()


@pytest.mark.parametrize("scale", [0.3, -0.07, 0, 1e-40, 1e-20])
def test_products_in_bf16_take_any_softmax_scale(scale):
    case = Prefill(queries=2, heads=5, topk=50, max_logits=True).named("")
    inputs = case.inputs(Sampler("cpu")) | {"softmax_scale": scale}
    with running_on("cpu"):
        assert case.verify(inputs, sparse_mla_prefill(**inputs)) < 2e-3


@pytest.mark.parametrize("heads", [16, 32])
def test_scales_that_are_no_powers_of_two_cost_nothing_beside_those_that_are(heads):
    case = SparseDecode(batch=2, heads=heads, topk=1200, context=1200, cache_format="dsv32").named("")
    inputs = case.inputs(Sampler("cpu"))
    slots = inputs["indices"][0, 0, 500:700].long()
    inputs["kv_cache"].view(torch.uint8).view(-1, 656).view(torch.float32)[slots, 128:132] *= 1.37
    with running_on("cpu"):
        assert case.verify(inputs, sparse_mla_decode(**inputs)) < 1.8e-3


@pytest.mark.parametrize(("cache_format", "width", "nbytes"), [("dsv32", 576, 656), ("dsv4", 512, 584)])
@pytest.mark.parametrize("exponent", [-126, -119, -109])
def test_the_least_scales_lose_nothing(cache_format, width, nbytes, exponent):
    cache, q = torch.zeros(1, 1, nbytes, dtype=torch.uint8), torch.zeros(1, 1, 8, width, dtype=torch.bfloat16)
    cache.view(FP8)[..., 0], q[..., 0] = 1.125, 2.0**118
    if cache_format == "dsv32":
        cache.view(torch.float32)[..., 128] = 2.0**exponent
    else:
        cache[..., 576:583] = 127 + exponent
    with running_on("cpu"):
        out, lse = sparse_mla_decode(q, cache, torch.tensor([[[0]]]), softmax_scale=1, cache_format=cache_format)
    assert (out[..., 0] == 1.125 * 2.0**exponent).all()
    assert lse.flatten().tolist() == pytest.approx([1.125 * 2.0 ** (118 + exponent)] * 8, rel=1e-5)


@pytest.mark.parametrize("stored", [{}, {"kv_dtype": FP8}, {"cache_format": "dsv32"}], ids=["bf16", "fp8", "dsv32"])
def test_the_two_caches_may_each_step_along_a_row(stored):
    inputs = SparseDecode(batch=1, heads=4, topk=20, extra_topk=9, **stored).inputs(Sampler("cpu"))
    spread = {
        name: inputs[name].repeat_interleave(step, -1)[..., ::step] for name, step in (("q", 2), ("extra_cache", 3))
    }
    with running_on("cpu"):
        assert same_bits(sparse_mla_decode(**inputs | spread), sparse_mla_decode(**inputs))


@pytest.mark.parametrize(
    "shape", [Decode(lengths=(1 << 20,) * 256, s_q=4, heads=128), Prefill(queries=1 << 16, heads=16, topk=2048)]
)
def test_scratch_does_not_grow_with_the_call(shape, monkeypatch):
    launches, case = [], shape.named("")
    monkeypatch.setattr(Launch, "__call__", lambda launch, *args: launches.append(launch))
    with override(backend="cpu", device=device_for("cpu")):
        case.function(**case.inputs(Sampler("meta")))
    assert launches[0].layout.shared <= 32 << 20 and launches[0].layout.private <= 1.2 * 2**20


@settings(max_examples=30)
@given(data=st.data(), dtype=st.sampled_from([torch.int32, torch.int64]), page_size=st.sampled_from([1, 5]))
def test_garbage_slots_pages_and_lengths_give_what_pytorch_does(data, dtype, page_size):
    common = {"heads": 3, "q_dtype": torch.float32}
    packed = SparseDecode(batch=2, topk=9, context=15, page_size=page_size, extra_topk=4, **common)
    lists = {"indices": (30, 2, 1, 9), "topk_lens": (9, 2), "extra_indices": (30, 2, 1, 4), "extra_topk_lens": (4, 2)}
    common |= {"d_qk": 100, "d_v": 40}
    for shape, changed in (
        (Prefill(queries=2, topk=9, rows=20, **common), {"indices": (20, 2, 9), "topk_lens": (9, 2)}),
        (
            Decode(lengths=(9, 9), s_q=2, page_size=page_size, **common),
            {"block_table": (19, 2, 6), "seq_lens": (30, 2)},
        ),
        (replace(packed, cache_format="dsv32"), lists),
        (replace(packed, cache_format="dsv4", d_qk=512), lists),
    ):
        case, results = shape.named(""), []
        inputs = case.inputs(Sampler("cpu")) | {name: garbage(data.draw, dtype, *x) for name, x in changed.items()}
        for backend in ("cpu", "torch"):
            with running_on(backend):
                results.append(case.function(**inputs))
        torch.testing.assert_close(*results, atol=2e-5, rtol=2e-5)
