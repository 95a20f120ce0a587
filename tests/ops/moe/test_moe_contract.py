"""What the MoE operations promise beyond their values: errors, dispatch, tactics, tracing and bounded scratch."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from support.allocations import allocations
from support.backends import DEVICE, device_for, needs_triton, running_on, same_bits
from support.processes import printed_by
from topkern import UnsupportedError, batch_invariant, explain, fp8_linear, fused_moe
from topkern._core.checks import FP8
from topkern._core.dispatch import Kernel
from topkern._core.memo import Memo
from topkern._core.settings import override
from topkern._ops.moe import api, cases, product, torch_moe
from topkern._ops.moe.cases import BF16, MODELS, Layer, Linear
from topkern._ops.moe.problem import CHUNK_TOKENS
from topkern._testing.case import Sampler
from topkern._testing.targets import TARGETS

SMALL, LINEAR = Layer(tokens=3, experts=2, hidden=128, inter=128, top_k=2), Linear((3,), 128, 256, bias=True)


def meta(shape, **changes):
    return replace(shape, **changes).inputs(Sampler("meta"))


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("x", lambda x: x[0], ValueError),
        ("x", lambda x: x.int(), TypeError),
        ("w13", lambda w: w[:, :128], ValueError),
        ("w13", lambda w: w[..., :64], ValueError),
        ("w2", lambda w: w.to(BF16), TypeError),
        ("w2", lambda w: w[:1], ValueError),
        ("w13_scale", lambda scale: None, ValueError),
        ("w13_scale", lambda scale: scale.mT, ValueError),
        ("w2_scale", lambda scale: scale.double(), TypeError),
        ("topk_ids", lambda ids: ids.float(), TypeError),
        ("topk_ids", lambda ids: ids[:, :1], ValueError),
        ("topk_weights", lambda weights: weights[:2], ValueError),
        ("expert_offset", lambda _: -1, ValueError),
        ("swiglu_limit", lambda _: 0.0, ValueError),
        ("swiglu_limit", lambda _: float("nan"), ValueError),
        ("out", lambda out: out[:2], ValueError),
        ("out", lambda out: out.float(), TypeError),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(name, change, error):
    inputs = SMALL.inputs(Sampler(DEVICE)) | {"out": (out := torch.ones(3, 128, dtype=BF16, device=DEVICE))}
    with pytest.raises(error, match=name):
        fused_moe(**inputs | {name: change(inputs.get(name))})
    assert (out == 1).all()


def test_an_fp8_x_needs_its_scale():
    with pytest.raises(ValueError, match="x_scale"):
        fused_moe(**meta(SMALL, x_dtype=FP8) | {"x_scale": None})


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("x", lambda x: x.int(), TypeError),
        ("w", lambda w: w.to(BF16), TypeError),
        ("w", lambda w: w[:, :128], ValueError),
        ("w_scale", lambda scale: None, ValueError),
        ("w_scale", lambda scale: scale.T, ValueError),
        ("bias", lambda bias: bias[1:], ValueError),
    ],
)
def test_a_wrong_argument_of_fp8_linear_is_named(name, change, error):
    inputs = meta(LINEAR)
    with pytest.raises(error, match=name):
        fp8_linear(**inputs | {name: change(inputs[name])})


def chosen(tokens, arch="sm90", layer=MODELS["MA"], **settings):
    with override(device=TARGETS[arch], **settings):
        return explain(fused_moe, **meta(layer, tokens=tokens))


@needs_triton
def test_dispatch_follows_the_token_count():
    counts = 1, 4, 5, 128, 129, 81920
    for arch in TARGETS:
        kernels = [chosen(tokens, arch, backend="triton").kernel for tokens in counts]
        assert kernels == ["triton_gemv"] * 2 + ["triton_few"] * 2 + ["triton_grouped"] * 2
    assert [chosen(tokens).kernel for tokens in counts] == ["triton_gemv"] * 2 + ["gluon_grouped"] * 4
    assert chosen(1024, "sm120").kernel == "triton_grouped"


@needs_triton
def test_the_few_token_kernel_leaves_busy_experts_to_the_grouped_one():
    mixtral = Layer(0, experts=8, hidden=4096, inter=14336, top_k=2)
    assert [chosen(tokens, "sm80", mixtral).kernel for tokens in (48, 49)] == ["triton_few", "triton_grouped"]
    two_of_many = replace(MODELS["MB"], experts=2)  # 16 tokens need one pass over an expert, however they choose
    assert [chosen(tokens, "sm80", two_of_many).kernel for tokens in (16, 17)] == ["triton_few", "triton_grouped"]


@needs_triton
@pytest.mark.parametrize("backend", ["triton", "gluon"])
def test_batch_invariant_calls_share_their_kernel_and_their_sums(backend):
    with batch_invariant():
        choices = [chosen(tokens, backend=backend) for tokens in (1, 16, 600, 9000)]
    assert {choice.kernel for choice in choices} == {f"{backend}_grouped"}
    assert len({str(choice.tactic | {"pairs": None}) for choice in choices}) == 1  # `pairs` orders loads alone


@needs_triton
def test_the_hopper_kernel_says_what_it_cannot_take():
    inputs = meta(SMALL)
    interleaved = inputs["w13"].transpose(0, 1).contiguous().transpose(0, 1)
    refused = {
        "FP8 weights": meta(SMALL, w_dtype=BF16),
        "multiples of 16": meta(SMALL, inter=72),
        "contiguous": inputs | {"w2": inputs["w2"].mT},
        "whole number of rows": inputs | {"w13": interleaved},
    }
    for reason, call in refused.items():
        with override(device=TARGETS["sm90"], backend="gluon"), pytest.raises(UnsupportedError, match=reason):
            fused_moe(**call)


_LONG = replace(SMALL, tokens=2, top_k=1, hidden=1024, swiglu_limit=1.5)


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ("triton_gemv", replace(SMALL, tokens=1, top_k=1, hidden=16, inter=16, shuffled=True)),
        ("triton_few", replace(_LONG, experts=1, inter=64, per_expert=("beta",))),
        ("triton_grouped", replace(SMALL, tokens=5, top_k=8, hostile=True)),
        ("gluon_grouped", replace(_LONG, experts=1, hidden=640)),
        ("cpu_moe", replace(SMALL, tokens=5, hostile=True)),
        ("cpu_linear", LINEAR),
        ("torch_moe", SMALL),
        ("triton_linear", Linear((1,), 8, 1032, bias=True)),
        ("triton_linear", Linear((70,), 72, 128, bias=True)),
        ("torch_linear", LINEAR),
    ],
)
def test_every_tactic(kernel, shape):
    case, module = shape.named(""), Kernel("topkern._ops.moe", kernel)
    inputs = case.inputs(Sampler("meta"))
    problem = case.operation.check([inputs.get(field.name, _default(case, field)) for field in case.operation.fields])[
        1
    ]
    with running_on(kernel):
        # A real card's tactics: the interpreter is offered taller tiles.
        tactics = module.tactics(replace(problem, device=device_for(module.backend)._replace(interpreted=False)))
    assert len(set(tactics)) == len(tactics) > 1
    for tactic in tactics:
        with running_on(kernel, tactic):
            assert case.run(DEVICE) > 0


def _default(case, field):
    return case.operation.arguments._field_defaults.get(field.name)


@pytest.mark.ptx
def test_the_hopper_kernel_s_bits_do_not_depend_on_the_schedule():
    inputs = replace(SMALL, experts=3, hidden=640, inter=256).inputs(Sampler(DEVICE))
    with running_on("gluon"):
        want = fused_moe(**inputs)
        # One program takes every tile, so its ring turns from tile to tile.
        with override(device=device_for("gluon")._replace(processors=1)):
            assert same_bits(fused_moe(**inputs), want)


@pytest.fixture
def scratch(monkeypatch):
    monkeypatch.setattr("topkern._core.launch.Launch.__call__", lambda *args: None)

    def peak(function, inputs, columns):
        out = inputs["x"].new_empty(len(inputs["x"]), columns)
        with allocations() as watch:
            function(**inputs, out=out)
        return watch.peak

    return peak


@needs_triton
@pytest.mark.parametrize(("backend", "arch"), [("gluon", "sm90"), ("triton", "sm90"), ("triton", "sm80")])
def test_gpu_scratch_is_as_stated_and_stops_growing(scratch, backend, arch):
    layer = MODELS["MA"]
    with override(backend=backend, device=TARGETS[arch]):
        peaks = [scratch(fused_moe, meta(layer, tokens=n * CHUNK_TOKENS), layer.hidden) for n in (1, 10)]
    stated = 2 * CHUNK_TOKENS * layer.top_k * (layer.hidden + layer.inter) + 1.1 * CHUNK_TOKENS * layer.hidden + 2**21
    assert 0.9 * stated < peaks[0] == peaks[1] <= stated  # far less than a copy of the weights on top


@needs_triton
def test_fp8_linear_s_gpu_scratch_is_as_stated_and_stops_growing(scratch):
    with override(backend="triton", device=TARGETS["sm90"]):
        peaks = [scratch(fp8_linear, meta(Linear((n * CHUNK_TOKENS,), 4096, 2048)), 4096) for n in (1, 10)]
    assert 0 < peaks[0] == peaks[1] <= 1.1 * CHUNK_TOKENS * 2048


def test_pytorch_scratch_is_as_stated_and_ten_chunks_are_right(scratch):
    layer = Layer(CHUNK_TOKENS, experts=2, hidden=32, inter=16, top_k=2)
    long = replace(layer, tokens=10 * CHUNK_TOKENS)
    with override(backend="torch"):
        assert long.named("").run("cpu") > 0  # first, as the process builds its FP8 table once
        peaks = [scratch(fused_moe, x.inputs(Sampler("cpu")), layer.hidden) for x in (layer, long)]
        linear = [scratch(fp8_linear, Linear((x.tokens,), 16, 32).inputs(Sampler("cpu")), 16) for x in (layer, long)]
    assert 0 < peaks[0] == peaks[1] <= CHUNK_TOKENS * (16 * (layer.hidden + layer.inter) + 64 * layer.top_k)
    assert 0 < linear[0] == linear[1] <= 4 * CHUNK_TOKENS * (16 + 32) + 2**14  # and a decoded panel


def test_the_cpu_kernel_decodes_only_the_experts_that_are_touched(monkeypatch):
    decoded, widen = [], product.widen
    monkeypatch.setattr(product, "widen", lambda x: decoded.append(x) or widen(x))
    inputs = replace(SMALL, experts=16).inputs(Sampler("cpu")) | {"topk_ids": torch.tensor([[3, 9], [9, -1], [3, 16]])}
    with override(backend="torch"):
        fused_moe(**inputs)
    touched = [inputs[name][expert].data_ptr() for expert in (3, 9) for name in ("w13", "w2")]
    assert [x.data_ptr() for x in decoded if x.dtype == FP8] == touched


@pytest.mark.parametrize("way", ["_each_pair", "_every_expert"])
def test_pytorch_kernels_are_right_without_reading_values(way, monkeypatch):
    ran, real = [], getattr(torch_moe, way)
    monkeypatch.setattr(torch_moe, way, lambda *args: ran.append(real(*args)))
    monkeypatch.setattr(api.FUSED_MOE, "plans", Memo())
    layer = replace(SMALL, experts=8 if way == "_each_pair" else 4, hostile=True, per_expert=("alpha", "limit"))
    inputs = layer.inputs(Sampler(DEVICE))
    inputs["topk_ids"][inputs["topk_ids"] == 2] = -1
    inputs["w2_scale"][0] = torch.nan
    with override(backend="torch", device=TARGETS["sm90"]):
        assert layer.verify(inputs, cases.fused_moe(**inputs)) < 6e-3 and ran


def offline(job):
    return json.loads(printed_by(Path(__file__).with_name("compile_offline.py"), job))


@needs_triton
@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_other_shapes_and_options_compile_and_fit(target):
    records = offline(target)
    assert records and not [r for r in records if r["shared_bytes"] > TARGETS[target].shared_bytes or r["warnings"]]
    assert not [r for r in records if r["float_atomics"]]
    if target != "gfx942":  # the weights of the matrix-vector kernels stay in registers
        vector = [r for r in records if r["function"].startswith("_vector")]
        assert vector and all(r["shared_bytes"] <= 1024 for r in vector)


@needs_triton
@pytest.mark.thorough
def test_matrix_vector_operands_of_any_widths_stay_in_registers():
    records = offline("widths")
    assert len(records) == 18 and not [r for r in records if r["shared_bytes"] > 1024]
