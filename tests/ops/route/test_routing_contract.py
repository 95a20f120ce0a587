"""What `moe_route` and `quantize_fp8` promise beyond their values: tracing, no syncs, few kernels, tuning."""

import json

import pytest
import torch

from support.allocations import allocations
from support.backends import DEVICE, running_on
from topkern import autotune, explain, moe_route, quantize_fp8
from topkern._core.settings import override
from topkern._ops.quantize import cases as quantize_cases
from topkern._ops.route import cases as route_cases
from topkern._testing.case import Sampler, WrongResult
from topkern._testing.targets import TARGETS
from topkern._tuning import store, trials
from topkern._tuning.keys import tuning_of
from topkern._tuning.recording import recording

CASES = route_cases.checks() + quantize_cases.checks()
for_each = pytest.mark.parametrize("function", [moe_route, quantize_fp8], ids=lambda function: function.__name__)
for_each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def arguments(function, tokens, device=DEVICE):
    sample = Sampler(device)
    if function is quantize_fp8:
        return {"x": sample.normal(tokens, 256, dtype=torch.bfloat16)}
    return {"logits": sample.normal(tokens, 256), "bias": sample.normal(256), **route_cases.DEEPSEEK_V3}


@for_each
def test_pytorch_scratch_does_not_follow_the_tokens(function):
    largest = []
    for tokens in (5000, 12288):
        inputs = arguments(function, tokens, "meta")
        with override(backend="torch", device=TARGETS["sm90"]._replace(arch="cpu")), allocations() as seen:
            results = function(**inputs)
        largest.append(max(set(seen.sizes) - {x.nbytes for x in results}))
    assert largest[0] == largest[1] <= 8 << 20


@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
@for_each_case
def test_every_tactic_passes_the_tuner_s_trial(case, backend):
    outlines = []
    with running_on(backend), recording(lambda call: True, outlines.append):
        case.function(**case.inputs(Sampler(DEVICE)))
    (outline,) = outlines
    made = trials.case_for(outline._replace(device=DEVICE), ragged=False)
    for choice in trials.candidates(outline)[1 if backend == "triton" else 0 :]:  # the default has its own tests
        if case.name == "route-softmax" and getattr(choice.tactic, "rows", None) == 1:
            continue  # 35 programs are slow in the interpreter, and the other cases have this tactic
        inputs = made.inputs(Sampler(DEVICE))
        with running_on(backend):
            assert made.verify(inputs, trials.Trial(choice, outline, made, inputs, poisoned=True)()) < 4e-3


@pytest.mark.filterwarnings("error:topkern")
def test_autotune_stores_a_choice_for_each_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("TOPKERN_CACHE_DIR", str(tmp_path))
    x, routed = Sampler(DEVICE).normal(3, 256), arguments(moe_route, 3)
    try:
        with override(backend="torch"):
            with autotune(tmp_path / "tuned.json", batch_sizes=[2]):
                quantize_fp8(x, block=None)
                moe_route(**routed)
            assert "tuned" in explain(quantize_fp8, x[:2], block=None).source
            assert "tuned" in explain(moe_route, **arguments(moe_route, 4)).source
            assert "tuned" not in explain(quantize_fp8, x).source
        assert len(json.loads((tmp_path / "tuned.json").read_text())["entries"]) == 4
    finally:
        store.forget()


def test_tuning_on_weights_makes_up_only_a_part_of_them():
    outlines, weights = [], torch.zeros((), device="cpu").expand(20, 128, 256)
    with override(backend="torch"), recording(lambda call: True, outlines.append):
        quantize_fp8(weights, block=(128, 128))
    (outline,) = outlines
    assert tuning_of("quantize_fp8").case(outline, False).inputs(Sampler("meta"))["x"].shape == (16, 128, 256)


def test_the_judge_forgives_only_what_fp32_cannot_order():
    def judge(second_bias, ids):
        inputs = {"logits": torch.zeros(1, 3), "bias": torch.tensor([0, second_bias, -1]), "top_k": 2}
        return route_cases.verify(inputs, (torch.full((1, 2), 0.5), torch.tensor([ids])))

    assert judge(1e-9, [0, 1]) == judge(1e-9, [1, 0]) == 0
    for second_bias, ids in ((1e-4, [0, 1]), (0, [1, 0]), (1e-9, [1, 1]), (1e-9, [1, -1])):
        with pytest.raises(WrongResult, match="topk_ids differs"):
            judge(second_bias, ids)
