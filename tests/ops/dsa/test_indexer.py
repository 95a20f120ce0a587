"""The indexer on every back end. tests/ops/test_every_kernel.py has its seeded cases."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import DEVICE, backend_fixture, device_for, running_on, same_bits
from topkern import (
    UnsupportedError,
    dsa_cache_append,
    dsa_cache_gather,
    dsa_decode_topk,
    dsa_prefill_topk,
    explain,
    quantize_fp8,
)
from topkern._core.checks import FP8
from topkern._core.operation import intercepted
from topkern._core.settings import current, override
from topkern._measure.tensors import poison_results
from topkern._ops.cache.formats.views import field_views, typed
from topkern._ops.cache.index_format import index_format
from topkern._ops.dsa.api import _dsa_decode_logits, _dsa_prefill_logits
from topkern._ops.dsa.cases import Decode, Prefill
from topkern._ops.topk.cases import DISTRIBUTIONS
from topkern._ops.topk.reference import topk_indices
from topkern._testing.case import Sampler
from topkern._tuning.recording import recording

backend = backend_fixture("torch", "cpu", "triton", "gluon")


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


def changed_tactic(function, inputs, **changes):
    """The default tactic with some fields changed, where the kernel has them."""
    fields = explain(function, **inputs).tactic
    if not fields.keys() >= changes.keys() or not changes:
        return override()
    from topkern._ops.dsa.passes import Tactic

    return override(tactic=Tactic(**fields)._replace(**changes))


def unit(*shape):
    """Vectors whose product is 1, so that a key's score is its scale."""
    return torch.eye(1, 128)[0].to(FP8).expand(*shape, 128).contiguous()


def paged(scores, page_size=64):
    """A decode call whose requests have these scores, and each position's slot."""
    b, n = scores.shape
    table = Sampler(DEVICE).permutation(b * n // page_size).view(b, -1)
    cache = torch.empty(table.numel(), page_size, 132, dtype=torch.uint8)
    codes, scales, _ = field_views(index_format(128), cache)
    codes[:], scales[table.flatten()] = unit().view(torch.uint8), typed(scores.view(-1, page_size, 1), torch.uint8)
    inputs = {"q": unit(b, 1, 1), "index_cache": cache, "weights": torch.ones(b, 1, 1), "block_table": table}
    slots = (table[..., None] * page_size + torch.arange(page_size)).flatten(1)
    return inputs | {"seq_lens": torch.full((b,), n)}, slots


def crowded(n):
    return torch.cat([DISTRIBUTIONS[kind](Sampler(DEVICE), 1, n) for kind in ("crowded", "equal", "one-bit-steps")])


def test_a_prefill_is_exact_on_crowded_scores():
    scores, starts = crowded(500), torch.arange(3) * 500
    got = dsa_prefill_topk(unit(3, 1), unit(1500), scores.flatten(), torch.ones(3, 1), starts, starts + 500, topk=99)
    assert torch.equal(got - starts[:, None], topk_indices(scores, 99))
    assert got[1].tolist() == list(range(500, 599))


def test_a_decode_step_is_exact_on_crowded_scores():
    inputs, slots = paged(scores := crowded(448))
    got = dsa_decode_topk(**inputs, topk=99)
    assert torch.equal(got[:, 0], slots.gather(1, topk_indices(scores, 99).long()))


@on("torch", "cpu", "triton")
def test_long_rows_of_one_bit_steps_and_of_ties():
    """Too long for registers, so the top-k samples, and its positions become slots afterwards."""
    inputs, slots = paged(torch.stack([1 + torch.arange(36864) * 2.0**-23, torch.ones(36864)]), 256)
    inputs |= {"seq_lens": torch.tensor([20000, 5000]), "topk": 2100}
    quicker = {"keys": 2048} if current().device.interpreted else {}
    with changed_tactic(dsa_decode_topk, inputs, **quicker):
        got = dsa_decode_topk(**inputs)[:, 0]
    assert torch.equal(got[0], slots[0, 17900:20000]) and torch.equal(got[1], slots[1, :2100])


def test_equal_keys_tie_whatever_their_place():
    inputs = Prefill(t=1, n=200, exact=False).inputs(Sampler(DEVICE))
    inputs |= {"k": inputs["k"][:1].repeat(200, 1), "k_scale": torch.ones(200)}
    assert dsa_prefill_topk(**inputs, topk=150).tolist() == [list(range(150))]


def test_nan_is_never_chosen_and_padding_fills_the_rest():
    k, scales = unit(5), torch.tensor([math.nan, 2, 9, 1, -math.inf])
    k[2, 7] = math.nan
    got = dsa_prefill_topk(unit(1, 1), k, scales, torch.ones(1, 1), torch.tensor([0]), torch.tensor([5]), topk=7)
    assert got.tolist() == [[1, 3, -1, -1, -1, -1, -1]]


def test_from_append_to_slots_in_a_cache_of_nan():
    cache, keys = torch.full((3, 64, 132), 255, dtype=torch.uint8), torch.tensor([3.0, 1, 2, 4])[:, None].repeat(1, 128)
    with override(backend="torch"):
        dsa_cache_append(keys, cache, torch.arange(128, 132))
    table, lengths = torch.tensor([[2, 0]]), torch.tensor([4])
    got = dsa_decode_topk(unit(1, 2, 8), cache, torch.ones(1, 2, 8), table, lengths, topk=2)
    assert got.tolist() == [[[128, 130], [128, 131]]]  # the first query does not see the last token


@pytest.mark.parametrize(
    ("lengths", "seen"),
    [([65], [63, 64, 64]), ([2**40], [64, 64, 64]), ([1], [0, 0, 1]), ([[9, -1, 70]], [9, 0, 64])],
    ids=["one-draft-past-the-table", "all-past-it", "short", "own-lengths"],
)
def test_how_many_keys_each_query_sees(lengths, seen):
    inputs, _ = paged(torch.ones(1, 64))
    inputs |= {"q": unit(1, 3, 1), "weights": torch.ones(1, 3, 1), "seq_lens": torch.tensor(lengths)}
    assert (dsa_decode_topk(**inputs, topk=70) >= 0).sum(2).tolist() == [seen]


def test_a_prefill_takes_keys_from_the_quantiser_or_from_the_cache():
    keys, cache = torch.tensor([3.0, 9, 2, 7])[:, None].repeat(1, 128), torch.empty(2, 64, 132, dtype=torch.uint8)
    slots, rest = torch.tensor([70, 3, 64, 5]), (torch.ones(1, 1), torch.tensor([0]), torch.tensor([4]))
    with override(backend="torch"):
        dsa_cache_append(keys, cache, slots)
        sources = quantize_fp8(keys), dsa_cache_gather(cache, slots)
    assert [dsa_prefill_topk(unit(1, 1), *source, *rest, topk=2).tolist() for source in sources] == [[[1, 3]]] * 2


def test_empty_inputs():
    x, (y, _) = Prefill(t=1, n=9).inputs(Sampler(DEVICE)), paged(torch.ones(1, 64))
    no_rows = {name: x[name][:0] for name in ("q", "weights", "starts", "ends")}
    assert dsa_prefill_topk(**x | no_rows, topk=4).shape == (0, 4)
    assert dsa_prefill_topk(**x, topk=0).shape == (1, 0)
    with intercepted(poison_results):
        results = [
            dsa_prefill_topk(**x | {"k": x["k"][:0], "k_scale": x["k_scale"][:0]}, topk=4),
            dsa_prefill_topk(**x | {"starts": x["ends"]}, topk=4),
            dsa_decode_topk(**y | {"block_table": y["block_table"][:, :0]}, topk=4),
            dsa_decode_topk(**y | {"index_cache": y["index_cache"][:0]}, topk=4),
            dsa_decode_topk(**y | {"seq_lens": torch.tensor([-(2**40)])}, topk=4),
            dsa_decode_topk(**y | {"block_table": torch.tensor([[2**32]])}, topk=4),
        ]
    assert [result.flatten().tolist() for result in results] == [[-1] * 4] * 6


def spaced(x, axis):
    """The same values, with NaN or -1 between those along `axis`."""
    filler = torch.full((*x.shape, x.element_size()), 255, dtype=torch.uint8).view(x.dtype)[..., 0]
    return torch.stack([filler, x], axis + 1).select(axis + 1, 1)


def test_strides_are_honoured(backend):
    for shape, function in (
        (Prefill(t=5, n=100, heads=8), _dsa_prefill_logits),
        (Decode(lengths=(100, 70), s_q=2, heads=8), _dsa_decode_logits),
    ):
        inputs = shape.inputs(Sampler(DEVICE))
        want = function(**inputs, columns=100, clean=True)
        for last in (False, True):
            whole_rows = {"index_cache", "k"} if backend == "gluon" else {"index_cache"}
            strided = {
                name: spaced(x, x.dim() - 1 if last and name not in whole_rows else 0) for name, x in inputs.items()
            }
            assert same_bits(function(**strided, columns=100, clean=True), want)


@on("torch", "cpu", "triton")
@pytest.mark.parametrize("step", [0, 2], ids=["expanded", "strided"])
def test_starts_may_step_by_any_stride_beside_bf16_keys(step):
    """Then none of the kernel's scalar steps after those of the keys is 1, which Triton would make a constant."""
    inputs = Prefill(t=5, n=100, heads=8, dtype=torch.bfloat16).inputs(Sampler(DEVICE)) | {"topk": 9}
    starts = torch.full((10,), 3, dtype=torch.int32).as_strided((5,), (step,))
    want = dsa_prefill_topk(**inputs | {"starts": starts.contiguous()})
    assert (want >= 0).any() and same_bits(dsa_prefill_topk(**inputs | {"starts": starts}), want)


def test_a_row_has_the_same_bits_in_any_batch_and_a_nan_harms_no_other():
    inputs = Prefill(t=6, n=100, exact=False).inputs(Sampler(DEVICE))
    inputs["q"][2, 0, 0] = inputs["weights"][0, 0] = math.nan
    alone = inputs | {name: inputs[name][3:4] for name in ("q", "weights", "starts", "ends")}
    together = _dsa_prefill_logits(**inputs, columns=100, clean=True)
    assert same_bits(together[3:4], _dsa_prefill_logits(**alone, columns=100, clean=True))
    assert together.isnan().any(1).tolist() == [True, False, True, False, False, False]


@pytest.mark.parametrize("heads", [1, 12, 96, 200])
def test_any_head_count(heads):
    assert Prefill(t=3, n=64, heads=heads).scoring("", 64).run(DEVICE) == 0
    assert Decode(lengths=(64,), s_q=3, heads=heads).scoring("", 64).run(DEVICE) == 0


@pytest.mark.parametrize("page_size", [1, 48, 192])
def test_any_page_size(backend, page_size):
    case = Decode(lengths=(260,), heads=8, page_size=page_size, hostile=True).choosing("", 30)
    if backend == "gluon" and page_size % 64:
        with pytest.raises(UnsupportedError, match="takes pages of a multiple of 64 tokens"):
            case.run(DEVICE)
    else:
        assert case.run(DEVICE) == 0


@on("triton")
def test_more_heads_than_the_chip_holds():
    assert Prefill(t=2, n=70, heads=300).scoring("", 70).run(DEVICE) == 0


@on("triton", "gluon")
@pytest.mark.parametrize(
    ("shape", "rows"), [(Prefill(t=6, n=100), 4), (Decode(lengths=(100, 70), s_q=3), 2)], ids=["prefill", "decode"]
)
def test_passes_may_end_within_a_block(shape, rows, monkeypatch):
    monkeypatch.setattr("topkern._ops.dsa.passes.pass_rows", lambda *args: rows)
    assert replace(shape, heads=4).choosing("", 9).run(DEVICE) == 0


@on("triton", "gluon")
@pytest.mark.parametrize(
    "shape", [Prefill(t=1, n=400, heads=4), Decode(lengths=(400,), heads=4)], ids=["prefill", "decode"]
)
def test_one_program_takes_more_tiles_than_its_ring_holds(backend, shape, monkeypatch):
    monkeypatch.setattr("topkern._ops.dsa.passes.MOST_PROGRAMS", 1)
    case = replace(shape, hostile=isinstance(shape, Decode)).scoring("", 400)
    for stages in (2, 4):
        with (
            override(device=device_for(backend)._replace(processors=1)),
            changed_tactic(case.function, case.inputs(Sampler("meta")), stages=stages),
        ):
            assert case.run(DEVICE) == 0


@pytest.mark.parametrize(("backend", "arch"), [("triton", "sm80"), ("gluon", "sm90")], indirect=["backend"])
def test_every_tactic_for_scoring(backend, arch):
    case, outlines = Prefill(t=2, n=70).scoring("", 70), []
    with running_on(backend, arch=arch):
        with recording(lambda call: True, outlines.append):
            case.run(DEVICE)
        for tactic in outlines[0].kernels[0].tactics(outlines[0].problem)[1:]:
            with override(tactic=tactic):
                assert case.run(DEVICE) == 0


@on("triton")
def test_the_sampled_top_k_in_a_prefill():
    case = Prefill(t=2, n=1500, heads=4, hostile=True).choosing("", 40)
    with changed_tactic(dsa_prefill_topk, case.inputs(Sampler("meta")), resident=False, rank_tile=16384):
        assert case.run(DEVICE) == 0


@on("torch")
@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("k_scale", lambda x: None, ValueError, "k_scale is required because k is FP8"),
        ("k", lambda x: x.bfloat16(), TypeError, "k must be float8_e4m3fn like q"),
        ("k", lambda x: x[:, :64], ValueError, r"k must have shape \[n, d\] with d = 128 as in q"),
        ("weights", lambda x: x[:, 1:], ValueError, "weights must have shape"),
        ("k_scale", lambda x: x[:, None].expand(-1, 2), ValueError, r"k_scale must have shape \[n, 1\]"),
        ("ends", lambda x: x.float(), TypeError, "ends must be int32 or int64"),
        ("topk", lambda x: -1, ValueError, "topk must be at least 0"),
        ("scratch_bytes", lambda x: 1000, ValueError, "scratch_bytes must be at least"),
        ("index_cache", lambda x: x[..., :128], ValueError, r"index_cache must have shape \[pages, page_size, 132\]"),
        ("index_cache", lambda x: x.float(), TypeError, "index_cache must be uint8"),
        ("seq_lens", lambda x: x.expand(1, 2), ValueError, r"seq_lens must have shape \[b, s_q\]"),
        ("block_table", lambda x: x[0], ValueError, "block_table must have shape"),
    ],
)
def test_a_bad_argument_is_named(name, change, error, message):
    is_paged = name in ("index_cache", "seq_lens", "block_table")
    case = (Decode(lengths=(9,)) if is_paged else Prefill(t=2, n=9)).choosing("", 4)
    inputs = case.inputs(Sampler(DEVICE))
    with pytest.raises(error, match=message):
        case.function(**inputs | {name: change(inputs[name])})


@on("torch")
def test_debugging_names_values_out_of_range(monkeypatch):
    monkeypatch.setenv("TOPKERN_DEBUG", "1")
    with pytest.raises(ValueError, match=r"ends\[1\] must be between 0 and 9, got 10"):
        dsa_prefill_topk(**Prefill(t=2, n=9).inputs(Sampler(DEVICE)) | {"ends": torch.tensor([3, 10])}, topk=4)
    with pytest.raises(ValueError, match=r"block_table\[0, 0\] must be -1 or below 1, got 7"):
        dsa_decode_topk(**paged(torch.ones(1, 64))[0] | {"block_table": torch.tensor([[7]])}, topk=4)


@settings(max_examples=10)
@given(data=st.data(), topk=st.integers(1, 80), seed=st.integers(0, 99))
def test_random_calls_choose_exactly_the_best_keys(backend, data, topk, seed):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    is_gluon = backend == "gluon"
    common = {
        "heads": pick(1, 7, 32, 64), "hostile": pick(True, False), "index_dtype": pick(torch.int32, torch.int64),
        "d": 128 if is_gluon else pick(128, 42), "dtype": FP8 if is_gluon else pick(FP8, torch.bfloat16, torch.float32),
    }  # fmt: skip
    n, others = data.draw(st.integers(5, 300)), data.draw(st.lists(st.integers(0, 300), max_size=2))
    page_size = pick(64, 128) if is_gluon else pick(64, 1, 7)
    for shape in (
        Prefill(t=pick(1, 2, 5), n=n, **common),
        Decode(lengths=(*others, n), s_q=pick(1, 2, 3), page_size=page_size, **common),
    ):
        assert shape.choosing("", topk).run(DEVICE, seed=seed) == 0
