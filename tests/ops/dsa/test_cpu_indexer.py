"""What is the CPU kernel's own: its bounds through integers, its spans and rounds, and its safety."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import device_for, needs_vectors, running_on, same_bits
from support.garbage import garbage
from topkern import dsa_decode_topk, dsa_prefill_topk
from topkern._core.checks import FP8
from topkern._core.settings import override
from topkern._ops.dsa import cpu_indexer
from topkern._ops.dsa.api import SCRATCH_BYTES, _dsa_decode_logits, _dsa_prefill_logits
from topkern._ops.dsa.cases import Decode, Prefill
from topkern._ops.dsa.cpu_keys import PANEL, Keys, depth_of
from topkern._ops.dsa.cpu_scores import Query, ScoreSpec
from topkern._ops.dsa.problem import least_scratch
from topkern._ops.topk.reference import topk_indices
from topkern._testing.case import Sampler
from topkern._tuning.recording import recording
from topkern._vector import Array, CpuFunction, Launch, Pointer, Rows, Scratch, const, thread, when

pytestmark = needs_vectors
on_x86 = pytest.mark.skipif(not device_for("cpu").vector_unit.is_x86, reason="only x86 scores in integers")


def codes(low, high, *shape, signed=True):
    return (torch.randint(low, high, shape) + 128 * signed * torch.randint(2, shape)).byte().view(FP8)


def one_large(x):
    x.view(torch.uint8)[:, 0] = 0x7E
    return x


def with_nan(x):
    x.view(torch.uint8)[len(x) // 2, -1] = 0xFF
    return x


def crowded(rows, d):
    """Copies of one row that differ only in codes which integers round away."""
    x = codes(96, 127, 1, d).repeat(rows, 1)
    x[:, ::4] = codes(0, 8, *x[:, ::4].shape)
    return x


VALUES = {
    "quantised": lambda *shape: (torch.randn(shape) * 110).clamp(-448, 448).to(FP8),
    "any": lambda *shape: codes(0, 127, *shape),
    "tiny": lambda *shape: codes(0, 10, *shape),
    "largest": lambda *shape: codes(126, 127, *shape, signed=False),
    "all-rounded-down": lambda *shape: one_large(codes(7, 8, *shape, signed=False)),
    "all-rounded-up": lambda *shape: one_large(codes(8, 9, *shape, signed=False)),
    "zeros": lambda *shape: codes(0, 1, *shape),
    "nan": lambda *shape: with_nan(codes(0, 127, *shape)),
    "crowded": crowded,
}
ODD = torch.tensor([0.0, -0.0, 1.0, -1.0, 1e-45, -1e-38, 3e38, -3e38, math.inf, -math.inf, math.nan])
FACTORS = {
    "ones": torch.ones,
    "signed": torch.randn,
    "negative": lambda n: -torch.rand(n),
    "subnormal": lambda n: torch.randn(n) * 1e-41,
    "huge": lambda n: torch.randn(n) * 1e31,
    "any-size": lambda n: torch.randn(n) * 10.0 ** torch.randint(-30, 20, (n,)),
    "odd": lambda n: ODD[torch.randint(len(ODD), (n,))],
}


@CpuFunction
def bounds_and_scores(
    q: Rows, k: Rows, scales: Rows, weights: Array, out: Array, *, shape: ScoreSpec, packed: Pointer,
    addresses: Pointer, factors: Pointer, panel: Pointer,
):  # fmt: skip
    with when(thread()[0] == 0):
        keys, query = Keys(k, scales, None, FP8, shape.d, addresses, factors), Query(packed, shape, q.shape[0])
        query.pack(q, weights)
        keys.append(const(0, "i64"), const(0, "i64"), k.shape[0])
        query.bound(keys, 0, keys.round(0, panel), out.at(0).pointer, out.at(2).pointer)
        keys.decode(0, panel)
        query.score(keys, 0, panel, out.at(1).pointer)


def bounded(heads, d, crossed, arch):
    """A function from q, k, scales and weights to lows, scores and highs."""
    device, out = device_for("cpu", arch), torch.empty(3, PANEL)
    shape = ScoreSpec.of(heads, d, device.vector_unit, True, crossed)
    example = codes(0, 1, heads, d), codes(0, 1, PANEL, d), torch.ones(PANEL), torch.ones(heads), out
    launch = Launch(
        bounds_and_scores, device, example, work=0, shape=shape, packed=Scratch("f32", shape.query_size(heads)),
        addresses=Scratch("i64", PANEL), factors=Scratch("f32", PANEL), panel=Scratch("f32", PANEL * depth_of(d)),
    )  # fmt: skip
    return lambda *inputs: launch(*inputs, out) or out


@on_x86
@pytest.mark.parametrize("crossed", [False, True])
@pytest.mark.parametrize(("heads", "d", "arch"), [(64, 128, "host"), (1, 42, "avx2"), (70, 1000, "avx512")])
@pytest.mark.thorough
def test_the_bounds_hold_for_any_values(heads, d, arch, crossed):
    run = bounded(heads, d, crossed, arch)
    torch.manual_seed(0)
    for q, k, scales, weights in itertools.product(VALUES, VALUES, ("ones", "any-size", "odd"), FACTORS):
        inputs = VALUES[q](heads, d), VALUES[k](PANEL, d), FACTORS[scales](PANEL), FACTORS[weights](heads)
        lows, scores, highs = run(*inputs)
        is_right = ((lows <= scores) & (scores <= highs)) | (lows.isneginf() & highs.isposinf())
        assert is_right.all(), (q, k, scales, weights)


@on_x86
@pytest.mark.parametrize("size", [110, 1, 0.05])
def test_the_bounds_are_narrow_for_usual_values_of_any_size(size):
    torch.manual_seed(0)
    q, k = ((torch.randn(rows, 128) * size).clamp(-448, 448).to(FP8) for rows in (64, PANEL))
    lows, scores, highs = bounded(64, 128, True, "host")(q, k, torch.ones(PANEL), torch.randn(64))
    assert (highs - lows).max() < 0.2 * scores.std()


def tactics_for(function, inputs):
    outlines = []
    with running_on("cpu"), recording(lambda call: True, outlines.append):
        function(**inputs)
    return cpu_indexer.tactics(outlines[0].problem)


@settings(max_examples=60)
@given(
    q=st.sampled_from(list(VALUES)), k=st.sampled_from(list(VALUES)), scales=st.sampled_from(list(FACTORS)),
    weights=st.sampled_from(list(FACTORS)), topk=st.integers(1, 1500), is_cramped=st.booleans(),
)  # fmt: skip
def test_the_choice_is_that_of_the_logits(q, k, scales, weights, topk, is_cramped):
    torch.manual_seed(topk)
    t, n, heads = 3, 6000, 32
    inputs = {
        "q": torch.stack([VALUES[q](heads, 128) for _ in range(t)]), "k": VALUES[k](n, 128),
        "k_scale": FACTORS[scales](n), "weights": FACTORS[weights](t * heads).view(t, heads),
        "starts": torch.tensor([0, 1100, 5000]), "ends": torch.tensor([n, 4000, 5900]),
    }  # fmt: skip
    limit = least_scratch(topk, heads, 128) if is_cramped else SCRATCH_BYTES
    with running_on("cpu"):
        want = topk_indices(_dsa_prefill_logits(**inputs, columns=n, clean=True), topk)
        assert torch.equal(dsa_prefill_topk(**inputs, topk=topk, scratch_bytes=limit), want)


@pytest.mark.parametrize(
    "shape",
    [
        Prefill(t=150, n=1700, heads=32, exact=False, hostile=True),
        Decode(lengths=(1700, 0, 300), s_q=11, heads=32, page_size=7, exact=False, hostile=True),
    ],
    ids=["prefill", "decode"],
)
def test_every_tactic_gives_the_same_indices(shape):
    case = shape.choosing("", 100)
    inputs, results = case.inputs(Sampler("cpu")), []
    for tactic in tactics_for(case.function, inputs):
        with running_on("cpu", tactic):
            results.append(case.function(**inputs))
    assert len(results) > 4 and all(torch.equal(result, results[0]) for result in results)
    assert case.verify(inputs, results[0]) < 1e-5


@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16])
def test_many_spans_give_what_one_does(dtype):
    case = Decode(lengths=(90000, 50, 40000), s_q=2, heads=2, d=42, dtype=dtype, hostile=True).choosing("", 300)
    inputs = case.inputs(Sampler("cpu"))
    with running_on("cpu"):
        cramped = dsa_decode_topk(**inputs | {"scratch_bytes": least_scratch(300, 2, 42)})
        assert torch.equal(cramped, dsa_decode_topk(**inputs)) and case.verify(inputs, cramped) == 0


def test_an_infinite_score_is_chosen_beside_padded_heads():
    k, bounds = torch.tensor([[1.0], [math.inf], [2.0]]).expand(3, 24), (torch.tensor([0]), torch.tensor([3]))
    with running_on("cpu"):
        assert dsa_prefill_topk(torch.ones(1, 3, 24), k, None, torch.ones(1, 3), *bounds, topk=1).item() == 1


@pytest.mark.parametrize(
    "shape", [Prefill(t=4096, n=1 << 20), Decode(lengths=(1 << 20,)), Prefill(t=9, n=5000, heads=1)]
)
@pytest.mark.parametrize("topk", [1, 2048, 1 << 20])
@pytest.mark.parametrize("arch", ["host", "avx512"])
def test_scratch_is_bounded_on_any_number_of_threads(shape, topk, arch, monkeypatch):
    launches, least = [], least_scratch(min(topk, getattr(shape, "n", 1 << 20)), shape.heads, shape.d)
    monkeypatch.setattr(Launch, "__call__", lambda launch, *args: launches.append(launch))
    for limit in (least, least + (1 << 20), SCRATCH_BYTES):
        case = shape.choosing("", topk, limit)
        with override(backend="cpu", device=device_for("cpu", arch)):
            case.function(**case.inputs(Sampler("meta")))
        layout, threads = launches[-1].layout, launches[-1].most_threads
        assert layout.shared + threads * layout.private <= min(limit, max(cpu_indexer.USUAL_SCRATCH, least))
    assert threads >= 256


@settings(max_examples=30)
@given(data=st.data(), dtype=st.sampled_from([torch.int32, torch.int64]), page_size=st.sampled_from([1, 7, 64]))
def test_garbage_pages_and_bounds_give_what_pytorch_does(data, dtype, page_size):
    prefill = Prefill(t=4, n=70, heads=5).inputs(Sampler("cpu"))
    prefill |= {name: garbage(data.draw, dtype, 70, 4) for name in ("starts", "ends")}
    decode = Decode(lengths=(3 * page_size,) * 2, s_q=2, heads=5, page_size=page_size).inputs(Sampler("cpu"))
    decode |= {
        "block_table": garbage(data.draw, dtype, 7, 2, 5),
        "seq_lens": garbage(data.draw, dtype, 5 * page_size, 2),
    }
    results = []
    for backend in ("cpu", "torch"):
        with running_on(backend):
            logits = (
                _dsa_prefill_logits(**prefill, columns=33, shifted=True, clean=True),
                _dsa_decode_logits(**decode, columns=256, clean=True),
            )
            indices = dsa_prefill_topk(**prefill, topk=9), dsa_decode_topk(**decode, topk=9)
        results.append((*(x.nan_to_num(7.5) + 0.0 for x in logits), *indices))
    assert same_bits(*results)
