"""Which layers `patch` serves, what they compute, and undoing it."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from support.backends import running_on
from support.tiny_models import (
    BUDGET,
    assert_close,
    build,
    cache_argument,
    feed,
    generated,
    new_cache,
    tokens,
    with_plain_quest,
)
from topkern import new_sketch
from topkern.transformers import _short, patch, report, unpatch
from topkern.transformers._selection import ByTokens

EXPERTS = {"num_experts_per_tok": 2}
QWEN_EXPERTS = {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 32}
MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {
    **{"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
}
GEMMA4 = {**MIXED, "global_head_dim": 32, "vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8}
SERVED = {
    "llama": {"num_attention_heads": 6, "hidden_size": 96},  # SmolLM2's groups of three
    "smollm3": {},
    "mistral": {"sliding_window": None},
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "phi3": {"num_key_value_heads": 4},
    "gemma3_text": {**MIXED, "query_pre_attn_scalar": 16},
    "qwen2": {**MIXED, "use_sliding_window": True},
    "qwen2_moe": {**QWEN_EXPERTS, "shared_expert_intermediate_size": 32},
    "qwen3": {"num_key_value_heads": 1},
    "qwen3_moe": QWEN_EXPERTS,
    "granite": {"attention_multiplier": 0.4},
    "granitemoe": {**EXPERTS, "num_local_experts": 4, "attention_multiplier": 0.1},
    "granitemoeshared": {**EXPERTS, "num_local_experts": 4, "attention_multiplier": 0.1},
    "ministral": MIXED,
    "olmo2": {},
    "exaone4": MIXED,  # its full layers hold the window too
    "glm4_moe": {**EXPERTS, "n_routed_experts": 4, "moe_intermediate_size": 32},
    "minimax_m2": {**EXPERTS, "num_local_experts": 4},
    "gpt_oss": {**MIXED, **EXPERTS, "num_local_experts": 4, "implementation": "eager"},
    "qwen3_5_text": HYBRID,
    "qwen3_next": {**HYBRID, **QWEN_EXPERTS, "shared_expert_intermediate_size": 32},
    "gemma4_text": {**GEMMA4, "layer_types": ["full_attention"] * 2},  # the last of a type hands its keys on
}
SKIPPED = {
    "mistral": ({"sliding_window": 24}, {"sliding window"}),
    "gemma2": (MIXED, {"sliding window", "soft-capping"}),
    "falcon_h1": ({"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 16}, {"recurrent"}),
    "diffllama": ({}, {"DiffLlamaAttention does"}),
    "doge": ({}, {"DogeAttention does more with its cached keys and values"}),
    "minicpm3": ({"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}, {"MLA", "not one of the latent"}),
    "gpt2": ({}, {"GPT2Attention does not use its cache for just one update"}),
}
IDS = tokens(2, 130)


def test_every_class_with_a_short_forward_is_tested():
    modules = (module for kind, changes in SERVED.items() for module in build(kind, **changes).modules())
    assert {type(module).__name__ for module in modules} >= _short.CLASSES


@pytest.mark.parametrize(
    ("kind", "selection"), [*((kind, "tokens") for kind in SERVED), ("llama", "pages"), ("gpt_oss", "pages")]
)
def test_served_models_decode_sparsely(kind, selection):
    model = build(kind, **SERVED[kind])
    dense, expected = generated(model, IDS), generated(with_plain_quest(model, selection), IDS)
    assert patch(model, quest_budget=BUDGET, selection=selection) is model
    sparse = generated(model, IDS)
    assert_close(sparse, expected)
    assert (sparse - dense).abs().max() > 1e-2
    assert sum("attn" in name for name in report(model).skipped) == bool(SERVED[kind].get("sliding_window"))
    assert_close(generated(patch(model, quest_budget=10**9, selection=selection), IDS), dense)


def test_layers_that_share_their_keys_stay_as_they_are():
    changes = {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
    model = build("gemma4_text", **GEMMA4 | changes)
    expected = generated(model, IDS)
    with pytest.warns(UserWarning, match="does more with its cached keys .* reads another layer's keys"):
        assert torch.equal(generated(patch(model, quest_budget=BUDGET), IDS), expected)


def test_attention_that_hides_a_term_in_its_eager_function_is_skipped(monkeypatch):
    module = sys.modules[type(model := build()).__module__]
    eager = module.eager_attention_forward
    monkeypatch.setattr(module, "eager_attention_forward", lambda m, q, *args, **k: eager(m, q.tanh(), *args, **k))
    with pytest.warns(UserWarning, match="LlamaAttention has an eager function that is not plain"):
        patch(model, quest_budget=BUDGET)


@pytest.mark.parametrize("cache", ["dynamic", "static", "unsized"])
def test_a_layer_is_sparse_until_its_window_is_full(cache):
    model, sizes = build("mistral", sliding_window=110), [100, 1, 1, 5] + [1] * 5 * (cache != "static")
    plain = with_plain_quest(model)
    expected, dense = feed(plain, new_cache(plain), IDS, sizes), feed(model, new_cache(model), IDS, sizes)
    held = transformers.DynamicCache() if cache == "unsized" else new_cache(model, cache, 109)
    assert_close(feed(patch(model, quest_budget=BUDGET), held, IDS, sizes), expected)
    assert (expected - dense)[:, 1].abs().max() > 1e-2 and "until its window of 110 is full" in str(report(model))
    assert cache != "dynamic" or held.layers[0].keys.shape[2] == 109


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("changes", [{"sliding_window": None}, {"sliding_window": 500}])
def test_a_window_that_only_the_cache_knows_is_kept(cache, changes):
    model, other, sizes = build("mistral", **changes), build("mistral", sliding_window=24), [21, 1, 1, 1, 1, 1]
    (mask := torch.ones_like(IDS))[1, :3] = 0
    expected = feed(model, new_cache(other, cache), IDS, sizes, mask)
    assert_close(feed(patch(model, quest_budget=BUDGET), new_cache(other, cache), IDS, sizes, mask), expected)


def test_a_window_that_only_the_layer_types_name_is_reported():
    model = build("smollm3", **MIXED)
    expected = generated(model, IDS)
    assert_close(generated(patch(model, quest_budget=200), IDS), expected)
    assert "sliding window" in report(model).skipped["model.layers.0.self_attn"]


def test_a_windowed_cache_is_cropped_copied_and_reset():
    stock, sizes = build("mistral", sliding_window=110), [100, 1, 1, 6, 1, 1, 4, 1]
    model, expected = patch(copy.deepcopy(stock), quest_budget=109), feed(stock, new_cache(stock), IDS, sizes)
    (cache := new_cache(stock)).activate_past_recording()
    for rejected in (3, 14):  # short of the window, then beyond it
        feed(model, cache, IDS, [100, 1])
        feed(model, cache, IDS.flip(1), [rejected])
        cache.crop(-rejected)
        twin = copy.deepcopy(cache)
        for step in range(2, len(sizes)):
            assert_close(feed(model, twin, IDS, [sizes[step]])[:, 0], expected[:, step])
            twin.crop(0)  # under 5.17, a stock model too needs a recording cache cropped after each step
        cache.reset()


def test_beams_go_on_across_the_budget_and_the_window():
    model, mask = build("mistral", sliding_window=68), torch.ones_like(IDS[:, :62])
    mask[1, :2] = 0
    options = {"attention_mask": mask, "num_beams": 2}
    expected = generated(with_plain_quest(model), IDS[:, :62], 9, **options)
    assert_close(generated(patch(model, quest_budget=BUDGET), IDS[:, :62], 9, **options), expected)


def test_a_forward_that_is_no_def_is_skipped(monkeypatch):
    forward = (kind := type((model := build()).model.layers[0].self_attn)).forward
    monkeypatch.setattr(kind, "forward", lambda *args, **kwargs: forward(*args, **kwargs))
    assert "source of LlamaAttention cannot be read" in str(report(patch(model)))


def test_a_windowed_cache_goes_on_in_a_stock_model():
    stock, sizes = build("mistral", sliding_window=110), [100, 1, 20, 1]
    feed(patch(copy.deepcopy(stock), quest_budget=105), cache := new_cache(stock), IDS, sizes[:2])
    assert_close(feed(stock, cache, IDS, sizes[2:]), feed(stock, new_cache(stock), IDS, sizes)[:, 2:])


def test_a_cache_follows_a_change_of_selection():
    model = build()
    expected = feed(plain := with_plain_quest(model, "pages"), new_cache(plain), IDS, [100, 1, 1])
    feed(patch(model, quest_budget=BUDGET), cache := new_cache(model), IDS, [100])
    assert_close(feed(patch(model, quest_budget=BUDGET, selection="pages"), cache, IDS, [1, 1]), expected[:, 1:])


def test_a_negative_scale_keeps_the_tokens_that_matter():
    model = build(implementation="eager")  # SDPA takes the scale's root
    expected = generated(patch(model, quest_budget=BUDGET), IDS)
    for layer in model.model.layers:
        layer.self_attn.scaling *= -1
        layer.self_attn.q_proj.weight.data.neg_()
    assert_close(generated(model, IDS), expected)


@pytest.mark.parametrize(("selection", "error"), [("token", ValueError), (None, TypeError), (["pages"], TypeError)])
def test_an_unknown_selection_is_refused(selection, error):
    with pytest.raises(error, match="selection must be 'tokens' or 'pages', got"):
        patch(build(), quest_budget=BUDGET, selection=selection)


@pytest.mark.parametrize("d", [64, 80, 96, 128, 256])
def test_the_sketch_adds_at_most_a_sixteenth_to_heads_of_real_sizes(d):
    keys = torch.empty(1, ByTokens().page_size(d), 1, d, dtype=torch.bfloat16)
    assert new_sketch(keys).nbytes <= 2 * keys.nbytes / 16


@pytest.mark.parametrize("kind", SKIPPED)
def test_other_models_stay_as_they_are(kind):
    changes, reasons = SKIPPED[kind]
    model = build(kind, "eager", **changes)
    expected = generated(model, IDS)
    with pytest.warns(UserWarning, match="replaced nothing"):
        patch(model, quest_budget=BUDGET)
    assert torch.equal(generated(model, IDS), expected)
    assert not report(model).replaced and sum("attn" in name for name in report(model).skipped) == 2
    assert all(reason in str(report(model)) for reason in reasons)


def test_an_encoder_is_skipped():
    config = transformers.BertConfig(hidden_size=16, num_attention_heads=2, num_hidden_layers=1, vocab_size=16)
    with pytest.warns(UserWarning, match="not causal"):
        model = patch(transformers.BertModel(config), quest_budget=BUDGET)
    assert list(report(model).skipped) == ["encoder.layer.0.attention.self"]


def test_a_model_that_takes_no_cache_is_skipped():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.TimesFm2_5Model(transformers.TimesFm2_5Config(**sizes, head_dim=16, num_hidden_layers=1))
    with pytest.warns(UserWarning, match="its model takes no cache"):
        assert not report(patch(model, quest_budget=BUDGET)).replaced


def test_a_cache_that_is_passed_by_position_is_served():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.DiaDecoderConfig(**sizes, head_dim=16, num_hidden_layers=1, cross_hidden_size=16)
    torch.manual_seed(0)
    model = transformers.models.dia.modeling_dia.DiaDecoder(config).to(IDS.device).eval()
    codes, encoded = IDS[..., None].expand(-1, -1, config.num_channels), torch.randn(2, 3, 16, device=IDS.device)

    def last_state(model):
        cache = transformers.EncoderDecoderCache(transformers.DynamicCache(), transformers.DynamicCache())
        steps = (codes[:, :100], codes[:, 100:101])
        return [model(step, encoder_hidden_states=encoded, **cache_argument(model, cache))[0] for step in steps][1]

    dense = last_state(model)
    assert (last_state(patch(model, quest_budget=BUDGET)) - dense).abs().max() > 1e-3
    assert list(report(model).replaced) == ["layers.0.self_attention"]
    assert_close(last_state(patch(model, quest_budget=128)), dense)


def test_no_budget_leaves_attention_dense():
    model = build()
    expected = generated(model, IDS)
    assert torch.equal(generated(patch(patch(model, quest_budget=BUDGET)), IDS), expected)
    assert set(report(model).skipped.values()) == {"quest_budget is None"}


def test_report_folds_layers():
    types = ["full_attention"] * 3 + ["sliding_attention", "full_attention"]
    model = build("qwen2", num_hidden_layers=5, use_sliding_window=True, sliding_window=24, layer_types=types)
    assert str(report(model)) == "topkern has patched nothing in this model"
    assert str(report(patch(model, quest_budget=np.int64(128)))).splitlines() == [
        "topkern replaced 4 and skipped 1 modules",
        "  replaced  model.layers.{0-2,4}.self_attn  sparse decoding, 128 tokens chosen by the keys' sketch",
        "  skipped   model.layers.3.self_attn        a sliding window already limits it to 24 tokens",
    ]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_last_patch_counts_and_one_unpatch_restores_every_bit(implementation):
    model = build(implementation=implementation)
    attention = model.model.layers[0].self_attn
    before, names, expected = generated(model, IDS), set(vars(attention)), generated(with_plain_quest(model), IDS)
    patch(patch(model, quest_budget=112), quest_budget=BUDGET)
    assert_close(generated(model, IDS), expected)
    assert unpatch(unpatch(model)) is model
    assert torch.equal(generated(model, IDS), before)
    assert set(vars(attention)) == names and attention.config is model.config and not attention._forward_pre_hooks
    assert not report(model).replaced


def test_a_model_that_shares_the_config_is_untouched():
    model = build()
    other = type(model)(model.config).to(model.device).eval()
    before, config = generated(other, IDS), model.config.to_dict()
    patch(model, quest_budget=BUDGET)
    assert other.config is model.config and model.config.to_dict() == config
    assert torch.equal(generated(other, IDS), before)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_on_its_own(clone):
    model = build()
    dense = generated(model, IDS)
    sparse, twin = generated(patch(model, quest_budget=BUDGET), IDS), clone(model)
    assert torch.equal(generated(twin, IDS), sparse)
    assert torch.equal(generated(unpatch(twin), IDS), dense)
    assert torch.equal(generated(model, IDS), sparse)


def test_a_saved_model_is_stock(tmp_path):
    model = build()
    dense = generated(model, IDS)
    patch(model, quest_budget=BUDGET).save_pretrained(tmp_path)
    assert_close(generated(type(model).from_pretrained(tmp_path).to(model.device), IDS), dense)


def test_an_attention_function_sees_its_own_name_in_the_config():
    seen = []

    def recording(module, *args, **kwargs):
        seen.append(module.config._attn_implementation)
        return transformers.AttentionInterface()["sdpa"](module, *args, **kwargs)

    transformers.AttentionInterface.register("recording", recording)
    model = patch(build(), quest_budget=BUDGET)
    model.set_attn_implementation("recording")
    feed(model, new_cache(model), IDS, [100, 1])
    assert seen == ["recording"] * 4


def test_without_a_cache_attention_is_dense():
    model = build()
    expected = generated(model, IDS, use_cache=False)
    assert torch.equal(generated(patch(model, quest_budget=BUDGET), IDS, use_cache=False), expected)


@pytest.mark.parametrize("training", [False, True])
def test_a_prefill_keeps_its_gradients(training):
    stock, patched = build().train(training), patch(build(), quest_budget=BUDGET).train(training)
    with torch.enable_grad():
        for model in (stock, patched):
            model(IDS, labels=IDS).loss.backward()
    for expected, actual in zip(stock.parameters(), patched.parameters(), strict=True):
        assert_close(actual.grad, expected.grad)


def test_a_frozen_model_decodes_sparsely_whatever_the_gradient_mode():
    model = build().requires_grad_(False)
    plain = with_plain_quest(model)
    expected, cache = feed(plain, new_cache(plain), IDS, [100, 1, 1, 1]), new_cache(model)
    patch(model, quest_budget=BUDGET)
    with torch.inference_mode():
        first = feed(model, cache, IDS, [100, 1])
    with torch.enable_grad():
        second = feed(model, cache, IDS, [1])
    assert_close(torch.cat([first, second, feed(model, copy.deepcopy(cache), IDS, [1])], 1), expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_stays_near_float32(autocast):
    model = build()
    expected = feed(model, new_cache(model), IDS, [100, 1, 1])
    patch(model if autocast else model.bfloat16(), quest_budget=128)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        actual = feed(model, new_cache(model), IDS, [100, 1, 1])
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_triton_kernels_take_the_cache():
    model = build(num_hidden_layers=1)
    plain, mask = with_plain_quest(model), torch.ones_like(IDS)
    mask[1, :7] = 0
    with running_on("triton"):
        actual = feed(patch(model, quest_budget=BUDGET), new_cache(model, "static", 112), IDS, [100, 1], mask)
        assert_close(actual, feed(plain, new_cache(plain), IDS, [100, 1], mask))


@pytest.mark.parametrize(
    ("budget", "error"), [(0, ValueError), (-1, ValueError), (32, ValueError), (0.125, TypeError), (True, TypeError)]
)
def test_a_bad_budget_is_refused_and_changes_nothing(budget, error):
    model = patch(build(), quest_budget=BUDGET)
    before = report(model)
    with pytest.raises(error, match="quest_budget must be"):
        patch(model, quest_budget=budget)
    assert report(model) == before


@pytest.mark.parametrize("function", [patch, unpatch, report])
@pytest.mark.parametrize("model", ["llama", None, torch.nn.Linear(1, 1)])
def test_what_is_not_a_model_is_refused(function, model):
    with pytest.raises(TypeError, match="model must be a transformers PreTrainedModel"):
        function(model)


@pytest.mark.thorough
def test_topkern_and_its_command_import_without_transformers():
    script = "import sys; sys.modules['transformers'] = None; import topkern._cli.generate, topkern.transformers"
    last_line = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError") and "topkern[transformers]" in last_line
