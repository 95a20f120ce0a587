"""`fused_moe` with MXFP4, NVFP4 and INT4 weights, on every kernel that takes them."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import DEVICE, IN_EXECUTOR, running_on, same_bits
from topkern import batch_invariant, fused_moe
from topkern._core.checks import FP8
from topkern._core.settings import current, override
from topkern._ops.moe import cases, reference
from topkern._ops.moe.cases import BF16, FP16, FP32, Layer
from topkern._ops.moe.formats import E8M0, PACKED
from topkern._ops.moe.problem import MoeArgs
from topkern._testing.case import Sampler, worst_row_error
from topkern._testing.targets import TARGETS

SMALL = Layer(tokens=3, experts=2, hidden=160, inter=64, top_k=2, packed="mxfp4")

# Triton compiles for seconds for each of these, so by default they are only interpreted.
slow_to_compile = pytest.mark.slow if IN_EXECUTOR else lambda test: test
each_format = pytest.mark.parametrize("name", PACKED)


@pytest.fixture(params=["triton_few", "triton_grouped", "cpu_moe", "torch_moe"], autouse=True)
def kernel(request):
    with running_on(request.param), torch.device(DEVICE):
        yield request.param


def only(*names):
    return pytest.mark.parametrize("kernel", names, indirect=True)


def made(**changes):
    return replace(SMALL, **changes).inputs(Sampler(DEVICE))


def read_back(name, codes, scale, factor=1.0, dtype=BF16, size=1.0):
    """`size` times the first 8 columns of w2, whose 32 rows begin with `codes`. Token j activates channel j alone."""
    stored = PACKED[name]
    zero, one = (0x88, 9) if name == "int4" else (0, 2)
    w13, w2 = (torch.full((1, rows, 16), zero, dtype=torch.uint8) for rows in (64, 32))
    for j in range(8):
        w13[0, 32 + j, j // 2] = zero & 0xF0 | one if j % 2 == 0 else zero & 0x0F | one << 4
    w2[0, :, :4] = torch.tensor(codes)
    scales = [torch.full((1, len(w[0]), 32 // stored.block_columns), x) for w, x in ((w13, 1.0), (w2, scale))]
    w13_scale, w2_scale = (x.to(stored.scale_dtypes[-1]) for x in scales)
    return fused_moe(
        (torch.eye(8, 32) * (size / 32)).to(dtype), w13, w2, torch.ones(8, 1), torch.zeros(8, 1, dtype=torch.int32),
        w13_scale=w13_scale, w2_scale=w2_scale, w13_bias=torch.tensor([[32.0] * 32 + [0] * 32]), weight_format=name,
        w2_factor=torch.tensor([factor]) if stored.has_factor else None,
    ).T.float()  # fmt: skip


@pytest.mark.parametrize(
    ("name", "scale", "want"),
    [
        ("mxfp4", 2.0 ** (125 - 127), [0.125, 0.25, 1.5, -1.5, -0.25, 0.75, 0, 0]),
        ("nvfp4", 1.5, [0.1875, 0.375, 2.25, -2.25, -0.375, 1.125, 0, 0]),
        ("int4", 0.5, [-3.5, -3, -0.5, 3.5, 1, -1.5, 0, -4]),
    ],
)
def test_worked_examples(name, scale, want):
    assert read_back(name, [0x21, 0xF7, 0x5A, 0x08], scale, factor=0.25).tolist() == [want] * 32


@each_format
def test_every_code_in_every_column(name):
    nibbles = (torch.arange(32)[:, None] + 3 * torch.arange(8)) % 16
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    want = nibbles - 8.0 if name == "int4" else torch.cat([sizes, -sizes])[nibbles]
    assert torch.equal(read_back(name, (nibbles[:, ::2] | nibbles[:, 1::2] << 4).tolist(), 1.0), want)


def test_scale_byte_0_is_the_least_power_and_255_is_nan():
    assert (read_back("mxfp4", [0x66] * 4, 2.0**-127, size=2.0**100) == 2.0**-25).all()
    assert read_back("mxfp4", [0, 0x22, 0, 0], torch.nan).isnan().all()


@each_format
@pytest.mark.parametrize("tokens", [1, 9])
@slow_to_compile
def test_a_nan_scale_harms_only_its_row_and_unused_experts_nothing(name, tokens):
    inputs = made(packed=name, tokens=tokens, has_bias=True)
    inputs["topk_ids"][inputs["topk_ids"] == 0] = -1
    want = reference.fused_moe(**inputs)
    for x in (x for key, x in inputs.items() if key.startswith(("w13", "w2"))):
        x.view(len(x), -1).view(torch.uint8)[0] = 255
    inputs["w2_scale"].view(torch.uint8)[1, 0] = 255
    got = fused_moe(**inputs)
    assert got[:, 0].isnan().all() and cases.judge(got[:, 1:], want[:, 1:], cases.LIMITS[BF16]) > 0


@pytest.mark.parametrize("size", [2.0**-30, 2.0**30])
@slow_to_compile
def test_scales_beyond_the_range_of_an_fp16_x(size):
    inputs = made(x_dtype=FP16)
    inputs["w2_scale"] = (inputs["w2_scale"].view(E8M0).float() * size).to(E8M0)
    inputs["topk_weights"] /= size
    assert cases.judge(fused_moe(**inputs), reference.fused_moe(**inputs), cases.LIMITS[FP16]) > 0


@only("triton_few")
def test_a_down_product_of_several_steps_waits_for_its_sums():
    assert replace(SMALL, inter=160).named("").run(DEVICE) > 0


@slow_to_compile
def test_every_tactic(kernel):
    case = replace(SMALL, hidden=512, inter=160, packed="nvfp4", has_bias=True, interleaved=True).named("")
    module = next(listed for listed in case.operation.kernels if listed.name == kernel).module
    _, problem = case.operation.check(MoeArgs(**case.inputs(Sampler("meta"))))
    for tactic in module.tactics(replace(problem, device=current().device)):
        with running_on(kernel, tactic):
            assert case.run(DEVICE) > 0


@slow_to_compile
@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_int4_takes_scales_of_any_float(dtype):
    inputs = made(packed="int4")
    inputs |= {name: inputs[name].to(dtype) * 1.37 for name in ("w13_scale", "w2_scale")}
    assert SMALL.verify(inputs, fused_moe(**inputs)) > 0


@only("cpu_moe")
def test_one_graph_serves_every_option():
    torch.compiler.reset()
    compiled = torch.compile(fused_moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((7, "default"), (9, "fail_on_recompile")):
        inputs = made(tokens=tokens, packed="nvfp4", has_bias=True, interleaved=True, activation="situ")
        with torch.compiler.set_stance(stance):
            assert same_bits(compiled(**inputs, gate_cap=2.0), fused_moe(**inputs, gate_cap=2.0))


@only("cpu_moe")
@each_format
@pytest.mark.parametrize("tokens", [1, 3, 9])
@pytest.mark.parametrize("outlier", [30, 1e3, 1e6])
def test_an_outlier_that_meets_no_weight_hides_nothing(name, tokens, outlier):
    inputs = made(packed=name, tokens=tokens)
    inputs["w13"][..., 2], inputs["x"][::2, 5] = 0x88, outlier
    assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 4e-3


@only("cpu_moe")
def test_negative_scales_hide_no_outlier():
    inputs = made(packed="nvfp4", tokens=1, hidden=256)
    inputs["w13_scale"].view(torch.uint8).bitwise_or_(128)
    inputs["w13"][..., 2], inputs["x"][:, 5] = 0x88, 1e6
    assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 4e-3


@only("cpu_moe")
@pytest.mark.parametrize("group", range(16))
def test_an_outlier_is_judged_by_its_own_groups_scale(group):
    inputs = made(tokens=1, hidden=512)
    inputs["w13_scale"][..., torch.arange(16) != group] -= 30
    inputs["w13"][..., 16 * group + 2], inputs["x"][:, 32 * group + 5] = 0x88, 1e4
    assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 4e-3


@only("cpu_moe")
@pytest.mark.parametrize("unit", ["host", "zen512"])
def test_an_outlier_is_judged_by_the_largest_scale_of_any_row(unit):
    for row in [*range(96, 100), 111, 127]:
        inputs = made(tokens=1, hidden=512)
        inputs["w13_scale"][..., 4:8] -= 40
        inputs["w13_scale"][:, row, 5] += 44
        inputs["w13"][..., 82], inputs["x"][:, 165] = 0x88, 1e6
        with running_on("cpu_moe", arch=unit):
            assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 4e-3


@only("cpu_moe")
@pytest.mark.parametrize("size", [2.0**-100, 2.0**-70, 2.0**70])
def test_an_outlier_counts_where_squares_leave_the_range_of_fp32(size):
    inputs = made(packed="int4", tokens=1, hidden=256)
    inputs["w13"][..., 2], inputs["x"][:, 5], inputs["w13"][:, :64] = 0x88, 1e6, 0x88
    inputs["x"] *= size
    inputs["w13_scale"], inputs["w2_scale"] = inputs["w13_scale"].float(), inputs["w2_scale"].float() / size
    inputs["w13_bias"] = torch.tensor([[4.0] * 64 + [0.0] * 64] * 2)  # opens the gates
    assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 4e-3


@only("cpu_moe")
@each_format
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("options", [{"swiglu_limit": 10.0}, {"activation": "situ"}, {}], ids=["limit", "caps", "shut"])
def test_rows_that_the_activation_flattens_hide_nothing(name, tokens, options):
    """An outlier meets no weight in a quarter of the rows, and makes the others huge."""
    inputs = made(packed=name, tokens=tokens) | options
    sign = 1 if options else -1  # of the outlier's products
    inputs["w13"][..., 2], inputs["x"][:, 4] = (0x8F if name == "int4" else 0x07), sign * 1e6
    inputs["w13"][:, ::4, 2] = 0x88
    assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 4e-3


@only("cpu_moe")
@pytest.mark.parametrize("tokens", [1, 9])
def test_huge_ups_hide_nothing_in_the_gates_between_them(tokens):
    inputs = made(tokens=tokens, interleaved=True)
    inputs["w13"][:, ::2, 2], inputs["w13"][:, 1::2, 2], inputs["x"][:, 4] = 0, 0x07, 1e6
    assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 4e-3


@only("cpu_moe")
@each_format
@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_do_not_overflow(name, tokens, sign):
    inputs = made(packed=name, tokens=tokens, experts=1, top_k=1)
    largest, least = (0xFF, 0x00) if name == "int4" else (0x77, 0xFF)
    inputs["w13"][:, ::2], inputs["w13"][:, 1::2], inputs["x"][:] = largest, least, sign / 16
    assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 4e-3


@only("cpu_moe")
@pytest.mark.parametrize("unit", ["host", "avx512", "zen", "zen512", "neon"])
@pytest.mark.parametrize("x_dtype", [BF16, FP32])
@each_format
def test_every_size_of_tile(name, x_dtype, unit):
    with running_on("cpu_moe", arch=unit):
        for tokens in range(1, 14):
            layer = replace(SMALL, tokens=tokens, experts=1, top_k=1, inter=96, packed=name, x_dtype=x_dtype)
            assert layer.named("").run("cpu") < (2.2e-3 if x_dtype == BF16 else 2e-6)


@only("cpu_moe")
@pytest.mark.parametrize("unit", ["host", "avx2", "zen512"])
@pytest.mark.parametrize("outlier", [1, 1e6])
@each_format
def test_long_streams_with_a_short_last_span(name, outlier, unit):
    inputs = made(packed=name, tokens=2, hidden=1120, inter=544)
    inputs["w13"][..., 500], inputs["x"][0, 1000] = 0x88, outlier
    with running_on("cpu_moe", arch=unit):
        assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 2.2e-3


@only("cpu_moe")
@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("size", [2.0**100, 2.0**112, 2.0**120])
def test_the_least_scale_counts_beside_ordinary_ones(tokens, size):
    inputs = made(tokens=tokens, hidden=256)
    inputs["w13_scale"][..., :4], inputs["x"][:, :128] = 0, inputs["x"][:, :128] * size
    assert worst_row_error(fused_moe(**inputs), reference.fused_moe(**inputs)) < 4e-3


@only("cpu_moe")
@pytest.mark.parametrize("unit", ["host", "avx2", "zen512"])
@pytest.mark.parametrize("hidden", [160, 16416])
@each_format
def test_what_lies_between_rows_changes_no_bit(name, hidden, unit):
    def spaced(x):
        wide = torch.full((*x.shape[:-1], x.shape[-1] * x.itemsize + 20), 255, dtype=torch.uint8)
        return wide.view(x.dtype)[..., : x.shape[-1]].copy_(x)

    inputs = made(packed=name, tokens=1, hidden=hidden, inter=32)
    with running_on("cpu_moe", arch=unit):
        got = fused_moe(**inputs | {key: spaced(inputs[key]) for key in ("w13", "w2", "w13_scale", "w2_scale")})
        assert same_bits(got, fused_moe(**inputs)) and worst_row_error(got, reference.fused_moe(**inputs)) < 4e-3


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter
@slow_to_compile
def test_a_bad_token_harms_only_itself(bad):
    inputs = made()
    want = fused_moe(**inputs)
    inputs["x"][0, 5] = bad
    got = fused_moe(**inputs)
    assert not got[0].isfinite().any() and same_bits(got[1:], want[1:])


@slow_to_compile
def test_strided_arguments_give_the_same_bits():
    def scattered(x):
        stored = x.view(torch.uint8) if x.itemsize == 1 else x
        return torch.stack([stored, stored * 0], -1)[..., 0].view(x.dtype)

    inputs = made(packed="nvfp4", has_bias=True)
    strided = {name: scattered(x) for name, x in inputs.items() if name.startswith(("w13", "w2"))}
    assert same_bits(fused_moe(**inputs | strided), fused_moe(**inputs))


@slow_to_compile
def test_experts_beyond_32_bits():
    inputs, memory = made(), torch.empty(2**31 + 2**20, dtype=torch.uint8)  # on a CPU, only what is touched is real
    far = {
        name: memory[i << 16 :].as_strided(inputs[name].shape, (2**31, *inputs[name].stride()[1:])).copy_(inputs[name])
        for i, name in enumerate(("w13", "w2", "w13_scale", "w2_scale"))
    }
    assert same_bits(fused_moe(**inputs | far), fused_moe(**inputs))


@only("triton_grouped", "cpu_moe", "torch_moe")
@slow_to_compile
def test_batch_invariant_bits_do_not_depend_on_the_token_count():
    inputs = made(tokens=20, activation="situ")
    with batch_invariant():
        last = {name: inputs[name][-1:] for name in ("x", "topk_weights", "topk_ids")}
        assert same_bits(fused_moe(**inputs | last), fused_moe(**inputs)[-1:])


@only("torch_moe")
@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("weight_format", lambda _: "fp4", ValueError, "one of 'mxfp4', 'nvfp4', 'int4'"),
        ("weight_format", lambda _: None, TypeError, "one of 'mxfp4', 'nvfp4', 'int4'"),
        ("weight_format", lambda _: "nvfp4", TypeError, "w13_scale must be float8_e4m3fn"),
        ("w13", lambda w: w.repeat(1, 1, 2), ValueError, "w13 must have a byte for every two"),
        ("w13", lambda w: w.bfloat16(), TypeError, "w13 must be uint8"),
        ("w2", lambda w: w.repeat(1, 1, 2), ValueError, "w2 packs 128 columns"),
        ("w2_scale", lambda _: None, ValueError, "w2_scale is required"),
        ("w2_scale", lambda scale: scale[..., :1], ValueError, r"w2_scale must have shape \[2, 160, 2\]"),
        ("w2_factor", lambda _: torch.ones(2), ValueError, "w2_factor must be None"),
        ("w13_bias", lambda _: torch.ones(2, 64), ValueError, "w13_bias must have shape"),
        ("activation", lambda _: "gelu", ValueError, "one of 'swiglu', 'swiglu_oai', 'situ'"),
        ("gate_cap", lambda _: 4.0, ValueError, "'situ' only"),
        ("up_cap", lambda _: 0.0, ValueError, "up_cap must be positive"),
    ],
)
def test_a_wrong_argument_is_named(name, change, error, message):
    inputs = made()
    with pytest.raises(error, match=message):
        fused_moe(**inputs | {name: change(inputs.get(name))})


@only("torch_moe")
@each_format
@pytest.mark.parametrize("experts", [2, 8], ids=["every-expert", "each-pair"])
def test_pytorch_without_reading_the_ids(name, experts):
    with override(device=TARGETS["sm90"]):
        assert replace(SMALL, packed=name, experts=experts, has_bias=True, hostile=True).named("").run(DEVICE) > 0


@only("torch_moe")
def test_sizes_must_be_multiples_of_32():
    with pytest.raises(ValueError, match="multiples of 32"):
        fused_moe(**made(packed="nvfp4", inter=48))


@slow_to_compile
@each_format
@settings(max_examples=5)
@given(data=st.data(), seed=st.integers(0, 99))
def test_random_layers_match_the_reference(name, data, seed):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    layer = Layer(
        pick(1, 2, 7), pick(2, 3), 32 * pick(3, 4, 9), 32 * pick(1, 2, 5), top_k=pick(1, 2), packed=name,
        x_dtype=pick(BF16, FP16, FP32, FP8), hostile=pick(True, False), swiglu_limit=pick(None, 1.5),
        has_bias=pick(True, False), interleaved=pick(True, False), activation=pick("swiglu", "swiglu_oai", "situ"),
    )  # fmt: skip
    assert layer.named("").run(DEVICE, seed=seed) < cases.LIMITS[BF16][0]
