"""What only the CPU's kernels can get wrong: tile shapes, byte sums, the way round them, tactics, waves, addresses."""

import math
import re

import pytest
import torch

from support.backends import backend_fixture, device_for, running_on, same_bits
from topkern._core.checks import FP8
from topkern._core.memo import Memo
from topkern._core.operation import OPERATIONS
from topkern._core.processor import UNITS
from topkern._core.settings import override
from topkern._ops.quest.cases import PagedBatch
from topkern._ops.sketch import cases
from topkern._ops.sketch.api import new_sketch, sketch_topk, sketch_update
from topkern._ops.sketch.decode_api import _sketch_decode
from topkern._ops.sketch.gqa_api import sparse_gqa
from topkern._testing.case import Sampler

pytest.importorskip("llvmlite")

from topkern._ops.sketch import cpu_gqa, cpu_sketch_topk
from topkern._vector import Scratch, compiler

backend = backend_fixture("cpu")
every_unit = pytest.mark.parametrize("arch", ["avx2", "avx512", "neon"])

RAGGED = PagedBatch([1500, 0, 150, 700], h_kv=3, page_size=32)


def paging(k_cache):
    """One request that fills the cache."""
    return torch.arange(len(k_cache))[None], torch.tensor([k_cache.shape[:2].numel()])


def choose(q, k_cache, topk):
    sketch, kept = cases.sketch_of(k_cache), {"first_tokens": 0, "recent_tokens": 0}
    return sketch_topk(q, sketch, *paging(k_cache), page_size=k_cache.shape[1], topk=topk, **kept)


def scattered(x):
    return torch.stack([x, x], -1)[..., 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, FP8])
@pytest.mark.parametrize(("page_size", "d"), [(32, 64), (5, 70)])
def test_an_update_writes_the_bytes_of_the_pytorch_kernel(dtype, page_size, d):
    keys = Sampler("cpu").normal(3, page_size, 2, d)
    keys[0, 1, 0, :3], keys[1, :, 1, 5] = torch.tensor([math.inf, -math.inf, math.nan]), math.nan
    keys[1, 0, 0, -1], keys[1, 1, 0, -1] = 3e38, -3e38
    sketches = [new_sketch(keys).fill_(cases.STALE) for _ in range(2)]
    for name, sketch in zip(("cpu", "torch"), sketches, strict=True):
        with running_on(name):
            sketch_update(keys.to(dtype), sketch, torch.tensor([[1, 0, 2]]), torch.tensor([2 * page_size + 3]))
    assert torch.equal(*sketches)


@every_unit
@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_sums_of_the_largest_weights_do_not_wrap(arch, sign):
    d = 1100  # 16 bits hold the sums of 512 channels
    ones = torch.tensor([300, 1100, 0, 700, 1099, 520, 1, 1030])
    keys = (torch.arange(d) < ones[:, None]).float().view(1, 8, 1, d)
    with running_on("cpu", arch=arch):
        chosen = choose(torch.full((1, 1, d), sign), keys, 3)
    assert chosen.flatten().tolist() == ([1, 4, 7] if sign > 0 else [0, 2, 6])


@every_unit
def test_weights_that_fit_a_byte_rank_exactly(arch):
    """Each channel spans 1, so the weights are the queries. The group and the page fill no whole tiles."""
    sample = Sampler("cpu")
    keys, q = 2.0 * sample.integers(0, 2, 9, 21, 2, 40), sample.integers(-126, 127, 1, 10, 40).float()
    keys[:, 0], keys[:, 1], q[..., 3] = 0, 2, -127
    with running_on("torch"):
        want = choose(q, keys, 60)
    with running_on("cpu", arch=arch):
        # The step, 127 * (1 / 127), is exactly 1 in FP32.
        assert torch.equal(choose(q, keys, 60), want)


@every_unit
@pytest.mark.parametrize("trouble", ["inf", "-inf", "nan", "huge q", "huge levels", "no spans", "zero q"])
def test_extreme_values_rank_as_in_the_pytorch_kernel(arch, trouble):
    sample = Sampler("cpu")
    keys, q = sample.integers(-8, 9, 9, 21, 2, 40).float(), sample.integers(-3, 4, 1, 10, 40).float()
    match trouble:
        case "huge q":
            q *= 2.0**105
        case "huge levels":
            keys, q = keys * 2.0**124, q * 2.0**-15
        case "no spans":
            keys[:] = keys[:, :1].clone()
        case "zero q":
            q *= 0
        case _:
            q[0, ::3, 7] = float(trouble)  # some head of every tile
    with running_on("torch"):
        want = choose(q, keys, 120)
    with running_on("cpu", arch=arch):
        assert torch.equal(choose(q, keys, 120), want)


def test_scattered_tensors_and_gaps_between_pages_give_the_same_bits():
    inputs = cases.sketched_inputs(Sampler("cpu"), RAGGED)
    want = _sketch_decode(**inputs, topk=300)
    assert same_bits(_sketch_decode(**{name: scattered(x) for name, x in inputs.items()}, topk=300), want)
    for name in ("k_cache", "v_cache"):
        layer = torch.stack([torch.full_like(inputs[name], math.nan), inputs[name]], 1)[:, 1]
        assert same_bits(_sketch_decode(**inputs | {name: layer}, topk=300), want)


def test_padding_after_a_list_changes_no_bit():
    inputs = cases.gqa("", RAGGED, 300).inputs(Sampler("cpu"))
    wider = torch.nn.functional.pad(inputs["indices"], (0, 9000), value=-1)
    assert same_bits(sparse_gqa(**inputs | {"indices": wider}), sparse_gqa(**inputs))


def test_pages_beyond_four_gigabytes():
    inputs = cases.sketched_inputs(Sampler("cpu"), PagedBatch([64], page_size=32, padding=0, ragged=False))
    want = _sketch_decode(**inputs, topk=50)
    for name in ("k_cache", "v_cache", "sketch"):
        x = inputs[name]
        far = torch.empty_strided(x.shape, ((1 << 32) // x.itemsize + 64, *x.stride()[1:]), dtype=x.dtype).copy_(x)
        assert same_bits(_sketch_decode(**inputs | {name: far}, topk=50), want)


@every_unit
def test_every_tactic_is_right(arch):
    for kernel, case in ((cpu_sketch_topk, cases.topk("", RAGGED, topk=200)), (cpu_gqa, cases.gqa("", RAGGED, 900))):
        inputs = {"first_tokens": 16, "recent_tokens": 32} | case.inputs(Sampler("cpu"))
        _, problem = case.operation.check([inputs.get(name) for name in case.operation.arguments._fields])
        for tactic in kernel.tactics(problem):
            with running_on("cpu", tactic, arch):
                case.run(torch.device("cpu"))  # raises WrongResult past the case's limits


@pytest.mark.parametrize("wave_bytes", [1, 14_000, 32_000])
def test_waves_do_not_change_a_bit(monkeypatch, wave_bytes):
    inputs = cases.sketched_inputs(Sampler("cpu"), RAGGED)
    whole = _sketch_decode(**inputs, topk=300)
    for kernel in (cpu_sketch_topk, cpu_gqa):
        monkeypatch.setattr(kernel, "WAVE_BYTES", wave_bytes)
    monkeypatch.setattr(OPERATIONS["_sketch_decode"], "plans", Memo())
    assert same_bits(_sketch_decode(**inputs, topk=300), whole)


@pytest.mark.parametrize("topk", [2048, 2**19])
@pytest.mark.parametrize(
    ("kernel", "shared", "own"), [(cpu_sketch_topk, 16 << 20, 48 << 10), (cpu_gqa, 1 << 20, 9 << 10)]
)
def test_scratch_is_as_stated_for_many_requests_of_a_million_tokens(monkeypatch, topk, kernel, shared, own):
    pieces = []
    monkeypatch.setattr(kernel, "Launch", lambda *args, **bound: pieces.extend(bound.values()) or (lambda *_: None))
    monkeypatch.setattr(OPERATIONS["_sketch_decode"], "plans", Memo())
    layout = PagedBatch([2**20] * 500, 8, d=128, d_v=128, page_size=32, padding=0)
    _sketch_decode(**cases.sketched_inputs(Sampler("meta"), layout), topk=topk)
    scratch = [piece for piece in pieces if isinstance(piece, Scratch)]
    assert 0 < sum(piece.nbytes for piece in scratch if not piece.each_thread) <= shared
    assert sum(piece.nbytes for piece in scratch if piece.each_thread) <= own


@pytest.mark.parametrize(
    ("unit", "instruction"),
    [
        (UNITS["avx2"], r"vpmaddubsw.*%ymm"),
        (UNITS["avx2"]._replace(cpu="alderlake", features="+avx2,+fma,+f16c,+avxvnni"), r"vpdpbusd.*%ymm"),
        (UNITS["avx512"]._replace(cpu="skylake-avx512", features="+avx2,+fma,+f16c,+avx512bw"), r"vpmaddubsw.*%zmm"),
        (UNITS["avx512"], r"vpdpbusd.*%zmm"),
        (UNITS["neon"], r"sadalp\s+v\d+\.8h"),
        (UNITS["neon"]._replace(features="+neon,+dotprod"), r"sdot\s+v\d+\.4s"),
    ],
    ids=["avx2", "avx-vnni", "avx512", "avx512-vnni", "neon", "neon-dotprod"],
)
def test_each_unit_adds_bytes_with_its_best_instruction(monkeypatch, unit, instruction):
    wanted = []
    monkeypatch.setattr(compiler, "entry_of", lambda *key: wanted.append(key))
    monkeypatch.setattr(OPERATIONS["sketch_topk"], "plans", Memo())
    with override(device=device_for("cpu")._replace(vectors=unit)):
        sketch_topk(**cases.topk("", RAGGED, topk=200).inputs(Sampler("meta")))
    assert re.search(instruction, compiler.assembly(*wanted[0]))
