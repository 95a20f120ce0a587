"""Experts and FP8 linear layers against transformers' own, in FP32."""

import copy
import gc
import weakref

import accelerate
import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import FP8Linear, replace_with_fp8_linear

import topkern
from support.backends import DEVICE, running_on
from support.tiny_checkpoints import GPT_OSS, V4, make_fp8, quantise_plainly, randomised
from support.tiny_models import QWEN_MOE, assert_close, build, generated, tokens
from topkern.transformers import load, patch, report, unpatch

IDS = tokens(2, 20)
NAME = "model.layers.1.mlp.experts"
# Ragged blocks along the hidden size and in DeepSeek's latent projection.
FP8_SIZES = {"hidden_size": 160, "moe_intermediate_size": 128, "initializer_range": 0.05}


def qwen(**changes):
    return build("qwen3_moe", **{**QWEN_MOE, **changes})


def fp8_pair(folder, kind="qwen3_moe", **settings):
    (qwen(**FP8_SIZES) if kind == "qwen3_moe" else build(kind, **FP8_SIZES, kv_lora_rank=128)).save_pretrained(folder)
    stock = make_fp8(folder, **settings)
    return stock, load(folder, dtype=torch.float32).to(DEVICE)


def with_rounded_experts(model):
    model = copy.deepcopy(model)
    for name, weights in model.named_parameters():
        if ".experts." in name:
            weights.copy_(torch.stack([quantise_plainly(weight.float())[2] for weight in weights]))
    return model


@pytest.fixture
def fused(monkeypatch):
    calls, fused_moe = [], topkern.fused_moe
    monkeypatch.setattr(topkern, "fused_moe", lambda *a, **k: calls.append(k["w13"].dtype) or fused_moe(*a, **k))
    return calls


@pytest.mark.parametrize(
    ("kind", "changes", "layers", "options"),
    [
        ("qwen3_moe", QWEN_MOE, 2, ""),
        ("deepseek_v3", {}, 1, ""),
        ("deepseek_v4", {**V4, "implementation": "eager"}, 3, ", clamped at 1"),
        ("gpt_oss", GPT_OSS, 2, ", swiglu_oai, clamped at 7"),
    ],
)
def test_float_experts_equal_stock(kind, changes, layers, options, fused):
    model = randomised(build(kind, **changes))
    expected = generated(model, IDS)
    assert_close(generated(patch(model), IDS), expected)
    assert report(model).replaced[NAME] == f"fused MoE, float32{options}" and len(fused) == 4 * layers
    assert torch.equal(generated(unpatch(model), IDS), expected) and len(fused) == 4 * layers


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_experts_and_the_id_that_skips(dtype, fused):
    model = qwen().to(dtype)
    experts, stock = patch(model).get_submodule(NAME), qwen().to(dtype).float().get_submodule(NAME)
    x, shares = torch.randn(3, 64).to(DEVICE, dtype), torch.rand(3, 2).to(DEVICE, dtype)
    ids = torch.tensor([[0, 1], [3, 4], [4, 2]], device=DEVICE)
    expected = stock(x.float(), ids % 4, shares.float() * (ids < 4))
    actual = experts(x, ids, shares)
    assert fused == [actual.dtype] == [dtype] and (actual - expected).norm() < 0.01 * expected.norm()


def clamped_before(self, gate_up):
    gate, up = gate_up.chunk(2, -1)
    return self.act_fn(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit)


def clamped_after(self, gate_up):
    gate, up = gate_up.chunk(2, -1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


@pytest.mark.parametrize(("gate", "served"), [(clamped_before, True), (clamped_after, False)])
def test_a_clamp_is_kept(gate, served):
    model = qwen()
    model.set_experts_implementation("batched_mm")  # which calls _apply_gate
    unclamped, experts = generated(model, IDS, 1), model.get_submodule(NAME)
    experts.limit, experts._apply_gate = 0.5, gate.__get__(experts)
    expected = generated(model, IDS, 1)
    assert_close(generated(patch(model), IDS, 1), expected)
    assert (expected - unclamped).abs().max() > 1e-2
    assert report(model).replaced.get(NAME) == ("fused MoE, float32, clamped at 0.5" if served else None)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("has_gate", False, "no gate"),
        ("has_bias", True, "biases"),
        ("is_transposed", True, "not [experts, 2 * inter, hidden]"),
        ("is_concatenated", False, "lacks its activation"),
        ("has_post_expert_norm", True, "a norm follows"),
        ("act_fn", torch.nn.GELU(), "lacks its activation"),
        ("gain", torch.nn.Parameter(torch.ones(4)), "no place for gain"),
        ("down_proj", torch.nn.Parameter(torch.ones(4, 64, 32).double()), "float64"),
    ],
)
def test_no_option_is_dropped(name, value, reason):
    model = qwen()
    setattr(model.get_submodule(NAME), name, value)
    assert reason in report(patch(model, fp8_experts=True)).skipped[NAME]
    assert "forward" not in vars(model.get_submodule(NAME)) and model.get_submodule(NAME).gate_up_proj is not None


def test_float_experts_keep_their_gradients():
    stock, patched = qwen(), patch(qwen())
    with torch.enable_grad():
        for model in (stock, patched):
            model(IDS, labels=IDS).loss.backward()
    assert_close([x.grad for x in patched.parameters()], [x.grad for x in stock.parameters()])


def test_offloaded_weights(fused):
    model = build("deepseek_v3")
    expected = generated(model, IDS, 2)
    accelerate.cpu_offload(model, DEVICE)
    assert_close(generated(patch(model), IDS, 2), expected)
    assert len(fused) == 2 and "offloaded" in report(model).skipped["model.layers.0.self_attn"]
    with pytest.warns(UserWarning, match="quantised nothing.*not in memory"):
        patch(model, fp8_experts=True)
    assert torch.equal(generated(unpatch(model), IDS, 2), expected)


@pytest.mark.parametrize(
    ("kind", "scale_fmt"), [("qwen3_moe", "float"), ("deepseek_v3", "ue8m0"), ("deepseek_v32", "float")]
)
def test_an_fp8_checkpoint_equals_its_decoded_weights(tmp_path, kind, scale_fmt, fused):
    stock, model = fp8_pair(tmp_path, kind, scale_fmt=scale_fmt)
    assert_close(generated(model, IDS), generated(stock, IDS))
    assert set(fused) == {torch.float8_e4m3fn}
    assert report(model).replaced["model.layers.0.self_attn.o_proj"] == "FP8 linear"
    assert set(report(model).skipped.values()) <= {"quest_budget is None"}


@pytest.mark.parametrize("storage", ["float", "quantised", "checkpoint"])
def test_triton_kernels_take_a_16_bit_models_layers(tmp_path, storage):
    stock = qwen(**FP8_SIZES)
    if storage == "checkpoint":
        stock.save_pretrained(tmp_path)
        stock, model = make_fp8(tmp_path), load(tmp_path, dtype=torch.bfloat16).to(DEVICE)
    else:
        model = patch(copy.deepcopy(stock).bfloat16(), fp8_experts=storage == "quantised")
        stock = with_rounded_experts(stock.bfloat16().float()) if storage == "quantised" else stock
    x, shares = torch.randn(2, 160).to(DEVICE, torch.bfloat16), torch.rand(2, 2).to(DEVICE, torch.bfloat16)
    ids, linear = torch.tensor([[0, 1], [3, 1]], device=DEVICE), "model.layers.1.self_attn.q_proj"
    with running_on("triton"):
        actual = model.get_submodule(NAME)(x, ids, shares), model.get_submodule(linear)(x[None])
    expected = stock.get_submodule(NAME)(x.float(), ids, shares.float()), stock.get_submodule(linear)(x[None].float())
    # The kernels may round activations to FP8, which costs a few percent, and an expert does so twice.
    limit = 0.01 if storage == "float" else 0.06
    assert all(a.dtype == x.dtype and (a - e).norm() < limit * e.norm() for a, e in zip(actual, expected, strict=True))


def with_transformers_fp8_modules(folder):
    """As `from_pretrained` gives them on a GPU."""
    stock, loaded = fp8_pair(folder)
    config = transformers.FineGrainedFP8Config()
    model = replace_with_fp8_linear(qwen(**FP8_SIZES), ["lm_head"], config, pre_quantized=True)
    model.load_state_dict(loaded.state_dict(), assign=True)
    assert type(model.model.layers[0].self_attn.o_proj) is FP8Linear
    return stock, model.eval()


def test_transformers_own_fp8_modules_are_served_until_they_are_cast(tmp_path):
    stock, model = with_transformers_fp8_modules(tmp_path)
    assert_close(generated(patch(model), IDS, 2), generated(stock, IDS, 2))
    with pytest.raises(TypeError, match="FP8 weights were cast to bfloat16 without their scales"):
        model.to(torch.bfloat16)(IDS)


def test_fp8_options_that_are_not_served(tmp_path):
    _, model = with_transformers_fp8_modules(tmp_path)
    linear = "model.layers.0.self_attn.o_proj"
    changes = [("block_size", (1, 32), "128 x 128"), ("activation_scheme", "static", "static scales")]
    for name, value, reason in changes:
        twin = copy.deepcopy(model)
        for module in (NAME, linear):
            setattr(twin.get_submodule(module), name, value)
        assert all(reason in report(patch(twin)).skipped[module] for module in (NAME, linear))
    experts = model.get_submodule(NAME)
    experts.swiglu_alpha, experts.limit, experts.swiglu_limit = 1.5, 7.0, 7.0
    assert "lacks its activation" in report(patch(model)).skipped[NAME]


def test_soft_caps_are_served():
    def capped(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        return 0.4 * (gate / 0.4).tanh() * gate.sigmoid() * 2.5 * (up / 2.5).tanh()

    (model := qwen()).set_experts_implementation("batched_mm")
    experts = model.get_submodule(NAME)
    experts.gate_softcap, experts.up_softcap, experts._apply_gate = 0.4, 2.5, capped.__get__(experts)
    expected = generated(model, IDS, 1)
    assert_close(generated(patch(model), IDS, 1), expected)
    assert report(model).replaced[NAME] == "fused MoE, float32, situ"


def test_transposed_experts_are_read_along_their_inputs_and_saved_as_they_were(tmp_path):
    model = randomised(build("gpt_oss", **GPT_OSS))
    state, weight = copy.deepcopy(model.state_dict()), model.get_submodule(NAME).down_proj
    patch(model).save_pretrained(tmp_path)
    assert weight.mT.is_contiguous()
    assert_close(type(model).from_pretrained(tmp_path).to(DEVICE).state_dict(), state)
    assert unpatch(model).get_submodule(NAME).down_proj is weight and weight.is_contiguous()


def test_quantising_keeps_transposed_experts_and_their_biases():
    model = randomised(build("gpt_oss", **GPT_OSS))
    rounded = copy.deepcopy(model)
    for name, weights in rounded.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            weights.copy_(torch.stack([quantise_plainly(weight)[2] for weight in weights]))
    assert_close(generated(patch(model, fp8_experts=True), IDS, 2), generated(rounded, IDS, 2))
    with pytest.warns(UserWarning, match="keep their FP8 rounding"):
        assert_close(unpatch(model).state_dict(), rounded.state_dict())


def test_quantising_rounds_the_experts_and_frees_the_originals(fused):
    model = qwen(hidden_size=160, moe_intermediate_size=96)
    rounded, original = with_rounded_experts(model), weakref.ref(model.get_submodule(NAME).gate_up_proj)
    expected = generated(rounded, IDS)
    assert (expected - generated(model, IDS)).abs().max() > 1e-3
    assert_close(generated(patch(model, fp8_experts=True), IDS), expected)
    gc.collect()
    assert original() is None and set(fused) == {torch.float8_e4m3fn}
    assert report(model).replaced[NAME] == "fused MoE, quantised to FP8 from float32"

    assert_close(generated(copy.deepcopy(model).double().float(), IDS), expected)
    with pytest.warns(UserWarning, match="stay in FP8"):
        assert_close(generated(patch(model), IDS), expected)
    with pytest.warns(UserWarning, match="keep their FP8 rounding"):
        unpatch(model)
    assert list(model.state_dict()) == list(rounded.state_dict()) and not list(model.get_submodule(NAME).buffers())
    assert_close(model.state_dict(), rounded.state_dict())


def test_quantised_experts_lose_nothing_silently(tmp_path):
    model = qwen().bfloat16()
    model.save_pretrained(tmp_path)
    state = copy.deepcopy(model.state_dict())
    patch(model, fp8_experts=True)
    for attempt in (lambda: model.save_pretrained(tmp_path), lambda: model.load_state_dict(state)):
        with pytest.raises(RuntimeError, match="unpatch the model first"):
            attempt()
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).state_dict(), state)
    with torch.enable_grad(), pytest.raises(RuntimeError, match="cannot be trained"):
        model.train()(IDS)
    with pytest.warns(UserWarning, match="keep their FP8 rounding"):
        assert unpatch(model).get_submodule(NAME).down_proj.dtype == torch.bfloat16


def test_fp8_experts_without_experts_or_of_the_wrong_type():
    with pytest.warns(UserWarning, match="quantised nothing in this model: it has no experts"):
        patch(build(), fp8_experts=True)
    with pytest.raises(TypeError, match="fp8_experts must be a bool, got str"):
        patch(qwen(), fp8_experts="no")


def test_load_takes_the_options_of_patch_and_checks_them_first(tmp_path):
    for arguments, error in (({"quest_budget": 1}, ValueError), ({"fp8_experts": 1}, TypeError)):
        with pytest.raises(error, match=f"{next(iter(arguments))} must be"):
            load(tmp_path, **arguments)
    with pytest.raises(TypeError, match="name must be"):
        load(model := qwen())
    model.save_pretrained(tmp_path)
    replaced = report(load(tmp_path, quest_budget=64, fp8_experts=True, dtype=torch.bfloat16)).replaced
    assert replaced[NAME].endswith("FP8 from bfloat16") and "64 tokens" in replaced["model.layers.1.self_attn"]
