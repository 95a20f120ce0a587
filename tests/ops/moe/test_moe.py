"""`fused_moe` on every kernel: the edges that a random case does not reach."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.backends import DEVICE, IN_EXECUTOR, ON_GPU, running_on, same_bits
from support.vectors import each_vector, load_vector
from topkern import batch_invariant, explain, fused_moe
from topkern._core.checks import FP8
from topkern._core.memo import Memo
from topkern._core.settings import current
from topkern._ops.moe import api, cases, operands, reference
from topkern._ops.moe.cases import BF16, FP16, FP32, Layer
from topkern._ops.moe.formats import E8M0
from topkern._testing.case import Sampler, relative_error

KERNELS = [kernel.name for kernel in api.FUSED_MOE.kernels]
SMALL = Layer(tokens=3, experts=3, hidden=128, inter=128, top_k=2)


@pytest.fixture(params=KERNELS, autouse=True)
def kernel(request):
    with running_on(request.param), torch.device(DEVICE):
        yield request.param


def only(*names):
    return pytest.mark.parametrize("kernel", names, indirect=True)


# Triton compiles for seconds for each of these, so by default they are only interpreted.
slow_to_compile = pytest.mark.slow if IN_EXECUTOR else lambda test: test
any_token_count = only("gluon_grouped", "triton_grouped", "cpu_moe", "torch_moe")
any_dtype = only("triton_gemv", "triton_few", "triton_grouped", "cpu_moe", "torch_moe")


def made(layer=SMALL, **changes):
    return replace(layer, **changes).inputs(Sampler(DEVICE))


def quantises(kernel):
    return kernel not in ("triton_gemv", "cpu_moe", "torch_moe") and current().device.reads_fp8


def plain(gate, up, dtype=BF16, hidden=128):
    """One token, whose channel 0 gives that gate and up. Every channel of the result is the activation."""
    x, w13, w2 = torch.zeros(1, hidden), torch.zeros(1, 256, hidden), torch.zeros(1, hidden, 128)
    x[0, 0] = w13[0, 0, 0] = w13[0, 128, 0] = w2[0, :, 0] = 1
    return {
        "x": x.to(dtype), "w13": w13.to(FP8), "w2": w2.to(FP8), "topk_weights": torch.ones(1, 1),
        "topk_ids": torch.zeros(1, 1, dtype=torch.int32), "w2_scale": torch.ones(1, hidden // 128, 1),
        "w13_scale": torch.tensor([gate, up], dtype=FP32)[None, :, None].repeat(1, 1, hidden // 128),
    }  # fmt: skip


def poison(x):
    x.view(torch.uint8).fill_(0xFF)


def inside_nan(x, axis):
    """The same values, as every other entry along `axis` of a padded tensor of NaN or -1."""
    shape = [size + 16 for size in x.shape] if x.dim() == 2 else [*x.shape[:-1], x.shape[-1] + 16]
    shape[axis] *= 2
    poison(pool := x.new_empty(shape))
    index = [slice(size) for size in x.shape]
    index[axis] = slice(1, 2 * x.shape[axis] + 1, 2)
    return pool[tuple(index)].copy_(x)


def test_unused_experts_and_routing_weights_never_matter():
    inputs = made(hidden=192, inter=96) | {"topk_ids": torch.tensor([[1, -1], [3, 1], [-1, -1]])}
    want = fused_moe(**inputs)
    for name in ("w13", "w2", "w13_scale", "w2_scale"):
        poison(inputs[name][0]), poison(inputs[name][2])
    inputs["topk_weights"][inputs["topk_ids"] != 1] = torch.nan
    inputs["x"][2] = torch.nan
    assert want[:2].all() and same_bits(fused_moe(**inputs), want)


def test_scratch_that_is_not_written_is_not_read(monkeypatch):
    def poisoned(shape, dtype, device):
        return lambda: torch.full((*shape[:-1], shape[-1] * dtype.itemsize), 0xFF, dtype=torch.uint8).view(dtype)

    for module in ("sorting", "triton_gemv", "triton_few", "triton_grouped", "gluon_grouped"):
        monkeypatch.setattr(f"topkern._ops.moe.{module}.allocator", poisoned)
    monkeypatch.setattr(api.FUSED_MOE, "plans", Memo())
    assert replace(SMALL, hidden=192, inter=96, hostile=True).named("").run(DEVICE) > 0


@pytest.mark.parametrize(
    ("ids", "dtype", "offset"), [([-1, 99], torch.int32, 0), ([-(2**31), 1], torch.int32, 2), ([2**32, 3], None, 0)]
)
def test_ids_out_of_range_give_zeros_in_all_of_out(ids, dtype, offset):
    out = torch.full((3, 128), torch.nan, dtype=BF16)
    inputs = made() | {"topk_ids": torch.tensor([ids] * 3, dtype=dtype)}
    assert fused_moe(**inputs, expert_offset=offset, out=out) is out and not out.any()


@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "hidden", "inter"])
def test_an_empty_dimension_launches_nothing(empty, monkeypatch):
    monkeypatch.setattr("topkern._core.launch.Launch.__call__", lambda *args: pytest.fail("launched"))
    layer = replace(SMALL, routed=3, **{empty: 0})
    out = torch.full((layer.tokens, layer.hidden), torch.nan, dtype=BF16)
    assert fused_moe(**made(layer), out=out) is out and not out.any()


@pytest.mark.parametrize("x_dtype", [BF16, FP8])
def test_strided_arguments_give_the_same_bits(x_dtype):
    inputs = made(tokens=2, experts=2, hidden=256 if x_dtype == FP8 else 128, x_dtype=x_dtype)
    want = fused_moe(**inputs)
    strided = {name: inside_nan(x, 0) for name, x in inputs.items()}
    assert same_bits(fused_moe(**strided, out=inside_nan(want * 0, 0)), want)
    scattered = {name: x if name in ("w13", "w2") else inside_nan(x, -1) for name, x in inputs.items()}
    assert same_bits(fused_moe(**scattered, out=inside_nan(want * 0, 1)), want)


@any_dtype
def test_transposed_weights():
    inputs = made(w_dtype=BF16, inter=64)
    transposed = {name: inputs[name].mT.contiguous().mT for name in ("w13", "w2")}
    assert relative_error(fused_moe(**inputs | transposed), reference.fused_moe(**inputs)) < 6e-3


@pytest.fixture(scope="module")
def memory():
    return torch.empty(2**32 + 2**20, dtype=torch.uint8, device=DEVICE)  # on a CPU, only what is touched is real


@pytest.mark.parametrize(
    ("x_dtype", "experts", "strides"), [(BF16, 3, (2**30, 128, 1)), (FP8, 1, (0, 2**24 + 2**20, 1))]
)
def test_offsets_beyond_32_bits(memory, x_dtype, experts, strides):
    def far(x, start, strides=(2**30, 1)):
        return memory[start:].view(x.dtype).as_strided(x.shape, strides).copy_(x)

    inputs = made(x_dtype=x_dtype, experts=experts, inter=64, top_k=1)
    inputs["topk_ids"][:] = experts - 1
    want = fused_moe(**inputs)
    inputs |= {"x": far(inputs["x"], 2**16), "w13": far(inputs["w13"], 2**17, strides)}
    assert same_bits(fused_moe(**inputs | {"w2": far(inputs["w2"], 2**18, strides)}, out=far(want * 0, 2**15)), want)


def test_the_same_call_gives_the_same_bits():
    inputs = made(hostile=True)
    assert same_bits(fused_moe(**inputs), fused_moe(**inputs))


@any_token_count
def test_batch_invariant_bits_do_not_depend_on_the_token_count():
    inputs = made(tokens=36, experts=2, hidden=256, top_k=8, hostile=True)  # full tiles against a short one
    with batch_invariant():
        together = fused_moe(**inputs)
        for rows in (slice(0, 1), slice(31, 36)):
            part = inputs | {name: inputs[name][rows] for name in ("x", "topk_weights", "topk_ids")}
            assert together[rows].any() and same_bits(fused_moe(**part), together[rows])


@pytest.mark.parametrize("w_dtype", [FP16, FP8])
@pytest.mark.parametrize(("x_size", "w2_size"), [(200, 1e-2), (20, 1e3), (1e-3, 1e3)], ids=["act", "y", "small"])
@slow_to_compile
def test_only_the_result_needs_to_fit_fp16(kernel, w_dtype, x_size, w2_size):
    if kernel == "gluon_grouped" and w_dtype != FP8:
        pytest.skip("takes FP8 weights only")
    inputs, name = made(x_dtype=FP16, w_dtype=w_dtype), "w2_scale" if w_dtype == FP8 else "w2"
    inputs |= {"x": inputs["x"] * x_size, name: inputs[name] * w2_size}
    inputs["topk_weights"] /= 50 if x_size > 1 else 1
    limits = cases.LIMITS[FP8 if w_dtype == FP8 and quantises(kernel) else FP16]
    assert cases.judge(fused_moe(**inputs), reference.fused_moe(**inputs), limits) > 0


def test_tiny_activations_keep_their_digits():
    inputs = made()
    inputs["x"] *= 1e-9
    assert SMALL.verify(inputs, fused_moe(**inputs)) > 0


def test_an_infinite_activation_does_not_become_a_number():
    assert not fused_moe(**plain(1e30, 1e30)).isfinite().any()


@pytest.mark.parametrize("dtype", [BF16, FP16, E8M0])
@slow_to_compile
def test_narrow_scales_give_the_same_bits(dtype):
    inputs = made(hidden=256, x_dtype=FP8, scale_dtype=dtype)
    wide = {name: x.float() for name, x in inputs.items() if name.endswith("_scale")}
    assert same_bits(fused_moe(**inputs), fused_moe(**inputs | wide))


@pytest.mark.parametrize(
    ("options", "wants"),
    [
        ({"swiglu_limit": 10}, (1.46212, -99.9955)),
        ({"swiglu_limit": 7, "activation": "swiglu_oai"}, (2.53739, -41.9997)),
        ({"activation": "situ"}, (1.42935, -82.9527)),
        ({"activation": "situ", "gate_cap": 1000, "up_cap": 1}, (0.704760, -11.9994)),
    ],
)
@slow_to_compile
def test_worked_examples_of_the_activations(kernel, options, wants):
    dtype, limit = (BF16, 4e-3) if kernel == "gluon_grouped" else (FP32, 1e-5)
    for (gate, up), want in zip([(1, 2), (12, -30)], wants, strict=True):
        assert ((fused_moe(**plain(gate, up, dtype), **options).float() / want - 1).abs() < limit).all()


@any_dtype
@pytest.mark.parametrize("inter", [0, 40])
@slow_to_compile
def test_biases_and_interleaving_beside_floats(inter):
    layer = replace(SMALL, inter=inter, x_dtype=FP32, w_dtype=BF16, has_bias=True, interleaved=True, hostile=True)
    assert layer.named("").run(DEVICE) > 0


def test_zeros_stay_zeros():
    inputs = made()
    assert not fused_moe(**inputs | {"x": inputs["x"] * 0}).any()


def test_any_block_scale_is_read():
    inputs = plain(32, 1 / 32, hidden=512) | {"w2_scale": torch.tensor([0.3, 1, 2, 5]).view(1, 4, 1)}
    assert same_bits(fused_moe(**inputs)[0], inputs["w2_scale"].flatten().repeat_interleave(128).to(BF16))


def test_activations_round_to_nearest_and_large_ones_do_not_saturate(kernel):
    inputs = plain(32 / 448 / 1024, 1 / 1024)
    inputs["x"][0, :2] = torch.tensor([448, 1.953125]) * 1024
    inputs["w13"][0, 128, :2] = torch.tensor([0, 1]).to(FP8)
    assert (fused_moe(**inputs) == 32 * (2 if quantises(kernel) else 1.953125)).all()


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # from the interpreter
@pytest.mark.parametrize(("bad", "limit"), [(torch.nan, 2.0), (torch.inf, None)])
def test_a_bad_token_harms_only_itself(bad, limit):
    inputs = made(tokens=4, experts=2, swiglu_limit=limit)
    want = fused_moe(**inputs)
    inputs["x"][1, 5] = bad
    got = fused_moe(**inputs)
    assert same_bits(got[[0, 2, 3]], want[[0, 2, 3]]) and not got[1].isfinite().any()


@pytest.mark.parametrize(
    ("gate", "up", "limit", "want"), [(20, -20, 10, -99.995), (20, -20, None, -400), (-4, 20, 2, -0.14389)]
)
def test_the_limit(gate, up, limit, want):
    got = fused_moe(**plain(gate, up, FP16), swiglu_limit=limit)
    assert ((got / want - 1).abs() < (1e-3 if gate > 0 else 2**-8)).all()  # some kernels pass results on in BF16


@pytest.mark.parametrize("gate", [-6, -9, -12, -30])
def test_a_nearly_shut_gate_keeps_its_digits(gate):
    """A sigmoid that is made from tanh cancels here."""
    up = 2.0 ** round(-gate / math.log(2))
    got = fused_moe(**plain(gate, up))
    assert ((got.double() / (gate * up / (1 + math.exp(-gate))) - 1).abs() < 2**-8).all()


@any_dtype
@pytest.mark.parametrize("w_dtype", [FP8, BF16])
def test_the_limit_in_fp32(w_dtype):
    inputs = plain(20, -20, FP32)
    if w_dtype != FP8:
        inputs["w13"] = (inputs["w13"].float() * inputs["w13_scale"].repeat_interleave(128, 1)).to(w_dtype)
        inputs["w2"] = inputs["w2"].to(w_dtype)
    assert ((fused_moe(**inputs, swiglu_limit=10) + 99.99546).abs() < 1e-3).all()


def test_each_private_option_is_applied_by_expert():
    inputs = plain(20, -20)
    inputs |= {name: inputs[name].repeat(2, 1, 1) for name in ("w13", "w2", "w13_scale", "w2_scale")}
    inputs["topk_ids"] += 1
    alpha, beta, limit = torch.tensor([[9.0, 9, 9], [0, 3, 10]]).T
    got = cases.fused_moe(**inputs, alpha=alpha, beta=beta, limit=limit, up_first=True)
    assert (got == -20 * 0.5 * (10 + 3)).all()


@any_dtype
def test_a_scale_beside_16_bit_values_is_ignored():
    inputs = made(tokens=1, w_dtype=BF16, inter=64)
    scales = dict.fromkeys(("x_scale", "w13_scale", "w2_scale"), torch.tensor([torch.nan]))
    want = fused_moe(**inputs)
    assert same_bits(fused_moe(**inputs, **scales), want) and same_bits(cases.fused_moe(**inputs, **scales), want)


def test_out_may_be_x():
    inputs = made()
    want = fused_moe(**inputs)
    assert same_bits(fused_moe(**inputs, out=inputs["x"]), want)


@only("triton_gemv")
@pytest.mark.parametrize(("x_dtype", "w_dtype"), [(FP16, FP8), (FP32, BF16), (BF16, FP32)])
def test_vectors_meet_weights_of_another_width_column_by_column(x_dtype, w_dtype):
    assert replace(SMALL, hidden=264, inter=136, x_dtype=x_dtype, w_dtype=w_dtype).named("").run(DEVICE) > 0


@only("triton_few")
def test_a_down_product_of_one_step_waits_for_its_activations():
    """With one turn of the inner loop, Triton would pipeline the outer one."""
    assert Layer(tokens=20, experts=8, hidden=1408, inter=128, top_k=2).named("").run(DEVICE) > 0


@only("gluon_grouped", "triton_grouped")
def test_more_pairs_than_one_program_sorts():
    layer = replace(SMALL, tokens=17, top_k=64, routed=64, experts=5, inter=64)
    assert layer.named("").run(DEVICE) > 0


@only("gluon_grouped", "triton_grouped")
def test_chunks_give_the_same_bits(monkeypatch):
    inputs = made(tokens=19, experts=2, hidden=256, x_dtype=FP8, up_first=True)
    with batch_invariant():
        want = cases.fused_moe(**inputs)
        monkeypatch.setattr(operands, "CHUNK_TOKENS", 16)
        monkeypatch.setattr(api.FUSED_MOE, "plans", Memo())
        assert same_bits(cases.fused_moe(**inputs), want)


@each_vector("moe_sglang_*")
def test_sglang_s_recorded_results(name, kernel, monkeypatch):
    monkeypatch.setattr("topkern._ops.moe.triton_few.MOST_LOAD", 32)  # so that it passes over an expert twice
    tensors, facts = load_vector(name)
    rows = slice(4 if kernel == "triton_gemv" else 33 if kernel == "triton_few" else None)
    routing = tensors["topk_weights"] * (facts["args"]["routed_scaling_factor"] or 1)
    got = fused_moe(
        tensors["hidden_states"][rows], tensors["w1"], tensors["w2"], routing[rows], tensors["topk_ids"][rows],
        w13_scale=tensors["w1_scale"], w2_scale=tensors["w2_scale"],
    )  # fmt: skip
    for output in facts["outputs"]:
        assert relative_error(got, tensors[output][rows].double()) < 6e-2


@pytest.mark.skipif(ON_GPU, reason="poses as another GPU")
@only("triton_gemv", "triton_few", "triton_grouped")
def test_without_fp8_hardware_no_activation_is_quantised(kernel):
    inputs = made(hidden=256)
    with running_on(kernel, arch="sm80"):
        assert explain(fused_moe, **inputs).kernel == kernel
        cases.judge(fused_moe(**inputs), reference.fused_moe(**inputs), cases.LIMITS[BF16])


@settings(max_examples=8)
@given(data=st.data(), seed=st.integers(0, 99))
def test_random_layers_match_the_reference(kernel, data, seed):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    dtypes, sizes = [(BF16, FP8), (FP16, FP8), (FP8, FP8)], [(128, 128), (256, 128)]
    if kernel != "gluon_grouped":
        dtypes += [(BF16, BF16), (FP32, FP8)]
        sizes += [(200, 144), (136, 72) if kernel == "triton_gemv" else (131, 67)]  # it takes multiples of 8
    (x_dtype, w_dtype), (hidden, inter) = pick(*dtypes), pick(*sizes)
    tokens = data.draw(st.integers(1, 3 if kernel in ("triton_gemv", "triton_few") else 12))
    layer = Layer(
        tokens, pick(2, 3, 5), hidden, inter, top_k=pick(1, 2, 3), x_dtype=x_dtype, w_dtype=w_dtype,
        hostile=pick(True, False), swiglu_limit=pick(None, 1.5),
    )  # fmt: skip
    assert layer.named("").run(DEVICE, seed=seed) < cases.LIMITS[FP8][0]
