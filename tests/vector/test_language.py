"""The vector language, in each shape of vector unit."""

import math

import pytest
import torch

from support.backends import device_for, needs_vectors, same_bits
from support.guard_pages import guarded_launches
from topkern._core.checks import FP8
from topkern._core.processor import host_unit
from topkern._vector import (
    Array,
    CpuFunction,
    Float,
    Floats,
    Indices,
    Int,
    Launch,
    Pointer,
    Rows,
    Scratch,
    Var,
    branch,
    claim,
    const,
    exp,
    fold,
    log,
    loop,
    maximum,
    repeat,
    share,
    sum_groups,
    unit,
    vectors,
    when,
)  # fmt: skip
from topkern._vector.floats import Halves
from topkern._vector.maths import add_bf16_pairs, dot_pairs, look_up_nibbles, low_bytes_times, narrowed
from topkern._vector.tiles import add_products, empty_sums

pytestmark = needs_vectors


@pytest.fixture(params=["host", "avx2", "avx512", "neon"])
def run(request):
    def run(kernel, *args, **bound):
        with guarded_launches():
            Launch(kernel, device_for("cpu", request.param), args, work=0, **bound)(*args)
        return args[-1]

    return run


FUNCTIONS = {"copy": lambda x: x, "exp": exp, "log": log}


@CpuFunction
def apply(x: Rows, factor: Float | None, out: Rows, *, function: str):
    for i in claim(x.shape[0]):
        for start, count in vectors(x.shape[1]):
            y = FUNCTIONS[function](x.at(i).read(start, count))
            out.at(i).write(start, y if factor is None else y * factor, count)


def assert_same(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert same_bits(got.nan_to_num(0, math.inf, -math.inf), want.nan_to_num(0, math.inf, -math.inf))


@pytest.mark.parametrize("dtype", [FP8, torch.float16, torch.bfloat16])
def test_every_code_is_read_as_pytorch_reads_it(run, dtype):
    codes = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype == FP8 else torch.uint16).view(dtype)[None]
    assert_same(run(apply, codes, None, torch.empty(codes.shape), function="copy"), codes.float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_floats_round_as_in_pytorch(run, dtype):
    high = torch.arange(65536, dtype=torch.int32) << 16
    x = torch.stack([high + low for low in (0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF)]).view(torch.float32)
    assert_same(run(apply, x, None, torch.empty(x.shape, dtype=dtype), function="copy"), x.to(dtype))


def test_e4m3_rounds_as_in_pytorch_and_saturates(run):
    high = torch.arange(65536, dtype=torch.int32) << 16
    x = torch.stack([high, high + 1, high - 1]).view(torch.float32)
    assert_same(
        run(apply, x, None, torch.empty(x.shape, dtype=FP8), function="copy").float(),
        x.clamp(-448, 448).to(FP8).float(),
    )


@CpuFunction
def through_floats(x: Floats, bias: Floats, out: Floats, *, rows: Int, width: Int, row: Pointer):
    for i in claim(rows):
        x.at(i).copy_to(row, width)
        row[0] += bias.get(i, default=100.0)
        out.at(i).copy_from(row, width)


@pytest.mark.parametrize("dtype", Floats.DTYPES)
@pytest.mark.parametrize("out_dtype", Floats.DTYPES[:3])
def test_one_code_moves_floats_of_any_dtype_and_stride(run, dtype, out_dtype):
    values, bound = torch.randint(-8, 8, (3, 37)).float(), {"rows": 3, "width": 37, "row": Scratch("f32", 37, True)}
    if dtype == torch.float8_e8m0fnu:
        values = 2 ** (values % 4)
    for x, bias in ((values.to(dtype), None), (values.T.contiguous().to(dtype).T, torch.ones(3).to(dtype))):
        out = run(through_floats, x, bias, torch.empty_like(x, dtype=out_dtype), **bound)
        assert torch.equal(out.float(), values + torch.eye(37)[0] * (100 if bias is None else 1))


@pytest.mark.parametrize("width", [0, 1, 7, 16, 37])
@pytest.mark.parametrize("step", [1, 3])
def test_rows_of_any_length_and_stride_touch_nothing_else(run, width, step):
    x, pool = torch.randn(5, width * step)[:, ::step], torch.full((5, 2, width * step), 7.0)
    want = pool.clone()
    want[:, 1, ::step] = x * 0.5
    for factor in (0.5, torch.tensor([0.5], dtype=torch.float64)):
        run(apply, x, factor, pool[:, 1, ::step], function="copy")
        assert torch.equal(pool, want)


def test_exp_and_log(run):
    for name, x in (("exp", torch.linspace(-87, 88, 20001)), ("log", torch.logspace(-37, 38, 20001))):
        got = run(apply, x[None], None, torch.empty(1, len(x)), function=name)[0]
        torch.testing.assert_close(got.double(), getattr(x.double(), name)(), rtol=3e-7, atol=0)
    edges = torch.tensor([[0.0, -math.inf, math.inf, math.nan, -200.0, 200.0]])
    assert_same(run(apply, edges, None, torch.empty(1, 6), function="exp"), edges.exp())
    edges = torch.tensor([[0.0, 1.0, math.inf, math.nan]])
    assert_same(run(apply, edges, None, torch.empty(1, 4), function="log"), edges.log())


@CpuFunction
def collatz(numbers: Indices, steps: Array, *, seen: Pointer):
    for i in loop(*share(numbers.shape[0])):
        n, seen[0] = Var(numbers[i]), 0
        for _ in repeat(lambda n=n: n.value > 1):
            for is_odd in branch((n.value & 1) == 1):
                n.value = n.value * 3 + 1 if is_odd else n.value // 2
            seen[0] += 1
        steps[i] = seen[0]


@pytest.mark.parametrize(("dtype", "large"), [(torch.int32, 30), (torch.int64, 40)])
def test_loops_branches_and_both_widths_of_indices(run, dtype, large):
    numbers = torch.tensor([-5, 0, 27, 0, 2**large, 0], dtype=dtype)[::2]
    steps = run(collatz, numbers, torch.empty(3, dtype=torch.int32), seen=Scratch("i64", 1, each_thread=True))
    assert steps.tolist() == [0, 111, large]


@CpuFunction
def count_claims(counts: Array, *, rounds: Int):
    for size in loop(rounds):
        for i in claim(size):
            counts[i] += 1


def test_each_item_is_claimed_once_in_each_round(run):
    assert run(count_claims, torch.zeros(9, dtype=torch.int64), rounds=10).tolist() == list(range(9, 0, -1))


@CpuFunction
def across_lanes(x: Rows, words: Rows, out: Rows):
    for _ in claim(1):
        first, second, third = (x.read(i, lanes=16) for i in (0, 16, 32))
        out.at(0)[0], out.at(0)[1] = fold(first), fold(first, maximum)
        out.at(1).write(0, *sum_groups([first, second, third], 4))
        pairs = words.read_stored(0, lanes=32)
        out.at(2).write(0, dot_pairs(pairs, pairs).to("f32"))
        out.at(3).write(0, low_bytes_times(pairs.split(4)[0], 128).to("f32"))


def test_work_across_lanes(run):
    x, words = torch.arange(48.0) - 3, torch.arange(-16, 16, dtype=torch.int16) * 101
    out = run(across_lanes, x, words, torch.zeros(4, 16))
    assert out[0, :2].tolist() == [x[:16].sum(), 12]
    assert torch.equal(out[1, :12], x.view(12, 4).sum(1))
    assert torch.equal(out[2], words.float().square().view(16, 2).sum(1))
    assert torch.equal(out[3, :4], words[:4].to(torch.int8) * 128.0)


@CpuFunction
def zeros_of_both_signs(out: Rows):
    out[0], out[1] = const(0.0, "f32"), const(-0.0, "f32")


def test_constants_keep_the_sign_of_zero(run):
    assert run(zeros_of_both_signs, torch.ones(2)).signbit().tolist() == [False, True]


@CpuFunction
def square_nibbles(x: Rows, out: Rows):
    out.write_stored(0, look_up_nibbles([i * i for i in range(16)], x.read_stored(0, lanes=4 * unit().lanes)))


def test_a_nibble_is_looked_up_whatever_the_high_bits(run):
    x = (torch.arange(64) * 37 + 11).to(torch.uint8)
    out = run(square_nibbles, x, torch.zeros(64, dtype=torch.uint8))
    assert torch.equal(out[:16], (x[:16] % 16).square())


@CpuFunction
def through_halves(x: Rows, stored: Rows, out: Rows):
    halves = Halves(stored.pointer.node, "i16") + 16
    halves.store(x.read(0, lanes=16))
    out.write(0, halves.load(16))


def test_halves_hold_floats_as_bf16(run):
    x, stored = torch.randn(16).bfloat16(), torch.zeros(32, dtype=torch.bfloat16)
    assert torch.equal(run(through_halves, x.float(), stored, torch.zeros(16)), x.float())
    assert torch.equal(stored[16:], x) and not stored[:16].any()


@CpuFunction
def pairs_and_words(pairs: Rows, words: Rows, sums: Rows, narrow: Rows):
    a, b = (pairs.at(i).read_stored(0, lanes=32) for i in (0, 1))
    sums.write(0, add_bf16_pairs(sums.read(0), a, b))
    narrow.write_stored(0, narrowed(*(words.at(i).read_stored(0) for i in (0, 1))))


def test_instructions_of_avx512():
    if not host_unit().has("avx512bf16"):
        pytest.skip("needs a processor with AVX512-BF16")
    pairs, words = torch.arange(-32.0, 32).view(2, 32), torch.arange(-16, 16, dtype=torch.int32).view(2, 16) * 2500
    args = pairs.bfloat16(), words, torch.ones(16), torch.zeros(32, dtype=torch.int16)
    Launch(pairs_and_words, device_for("cpu"), args, work=0)(*args)
    assert torch.equal(args[2], 1 + pairs.prod(0).view(16, 2).sum(1))
    assert torch.equal(args[3], words.view(2, 4, 4).transpose(0, 1).flatten().clamp(-32768, 32767).short())


@CpuFunction
def multiply(a: Rows, b: Rows, out: Rows):
    lanes = unit().lanes
    for column in claim(b.shape[1] // lanes):
        sums = empty_sums(3, 1)
        add_products(
            sums,
            a.shape[1],
            lambda r, s: a.at(r, s).pointer,
            lambda _, s, at=column * lanes: b.at(s, at).pointer,
            unroll=2,
        )
        for r, (total,) in enumerate(sums):
            out.at(r).write(column * lanes, total.value)


def test_a_register_tile(run):
    a, b = torch.randint(-9, 9, (3, 10)).float(), torch.randint(-9, 9, (10, 32)).float()
    assert torch.equal(run(multiply, a, b, torch.empty(3, 32)), a @ b)


MISTAKES = {
    "not known while tracing": lambda x: 1 if x[0] > 0 else 0,
    "cannot combine f32 and i64": lambda x: x[0] + x.shape[0],
    "cannot store i64 as f32": lambda x: x.pointer.store(x.shape[0]),
    "vectors of 4 and 8 lanes": lambda x: const(0, "f32", 4) + const(0, "f32", 8),
    "0.5 is no i64": lambda x: x.shape[0] * 0.5,
}


@CpuFunction
def mistaken(x: Array, *, mistake: str):
    with when(x.shape[0] > 0):
        MISTAKES[mistake](x)


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_while_tracing(mistake):
    with pytest.raises(TypeError, match=mistake):
        Launch(mistaken, device_for("cpu"), [torch.zeros(1)], work=0, mistake=mistake)
