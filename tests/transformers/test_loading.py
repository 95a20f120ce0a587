"""`load` against stock twins that hold hand-decoded values, in FP32."""

import contextlib
import copy
import functools
import json
import re
import runpy
import sys

import pytest
import safetensors.torch
import torch
import transformers
from torch.nn.utils import prune

import topkern
from support import tiny_checkpoints as checkpoints
from support.backends import DEVICE, ON_GPU
from support.processes import printed_by
from support.tiny_checkpoints import FP8, FP8_CONFIG, compressed_tensors, fp8, packed, quantise, rewrite
from support.tiny_models import LATENT, QWEN_MOE, SIZES, assert_close, build, feed, generated, new_cache, tokens
from topkern.transformers import load, patch, report, unpatch

IDS = tokens(2, 12)
EXPERTS, O_PROJ = "model.layers.0.mlp.experts", "model.layers.0.self_attn.o_proj"
# The last blocks along the hidden size are short.
QWEN = {**QWEN_MOE, "hidden_size": 160, "moe_intermediate_size": 128, "initializer_range": 0.05, "num_hidden_layers": 1}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FORMATS = {
    "fp8": (fp8, FP8_CONFIG),
    **{kind: (functools.partial(packed, kind=kind), compressed_tensors(kind)) for kind in ("mxfp4", "nvfp4", "int4")},
    "modelopt": (functools.partial(packed, kind="nvfp4", modelopt=True), MODELOPT),
}


@pytest.fixture(autouse=True)
def backend(request):
    """The back end does not matter to most of these, and PyTorch's compiles nothing."""
    with contextlib.nullcontext() if "released" in request.node.name else topkern.use_backend("torch"):
        yield


def saved(folder, encoder=fp8, declared=FP8_CONFIG, **changes):
    """The twin of the checkpoint that it writes."""
    build("qwen3_moe", **QWEN | changes).save_pretrained(folder)
    return quantise(folder, encoder, declared)


def loaded(folder, **options):
    return load(folder, **{"dtype": torch.float32, **options}).to(DEVICE)


def assert_same(model, twin):
    assert_close(generated(model, IDS, 2), generated(twin, IDS, 2))


def weight_bytes(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_stays_packed_when_patched_unpatched_copied_and_saved(tmp_path, name):
    twin, model = saved(tmp_path, *FORMATS[name]), loaded(tmp_path)
    storage = {"fp8": "float8_e4m3fn", "modelopt": "NVFP4"}.get(name, name.upper())
    assert report(model).replaced[EXPERTS] == f"fused MoE, {storage}" and not report(model).decoded
    assert weight_bytes(model) <= (tmp_path / "model.safetensors").stat().st_size
    assert_same(model, twin)
    assert_same(copy.deepcopy(model), twin)
    torch.save(model, tmp_path / "whole.pt")
    assert_same(torch.load(tmp_path / "whole.pt", weights_only=False), twin)
    assert_same(unpatch(model), twin)
    model.save_pretrained(tmp_path / "again")
    assert_same(loaded(tmp_path / "again"), twin)


@pytest.mark.parametrize("save", [checkpoints.save_gpt_oss, checkpoints.save_v4])
def test_released_layouts_through_prefill_chunks_and_decoding(tmp_path, save):
    twin, model, ids = save(tmp_path), loaded(tmp_path), tokens(2, 134)
    assert "MXFP4" in report(model).replaced[EXPERTS] and not report(model).decoded
    assert weight_bytes(model) <= (tmp_path / "model.safetensors").stat().st_size
    (mask := torch.ones_like(ids))[1, :3] = 0
    for padding, sizes in ((None, [134]), (None, [61, 65, 1, 1, 1]), (mask, [61, 65, 1, 1, 2, 1, 1])):
        # V4 pools every 4 and every 128 tokens, and the padded row gets there three steps later.
        expected = feed(twin, new_cache(twin), ids, sizes, padding)
        assert_close(feed(model, new_cache(model), ids, sizes, padding), expected)
    model.save_pretrained(tmp_path / "again")
    assert_same(unpatch(loaded(tmp_path / "again")), twin)


@pytest.mark.parametrize("save", [checkpoints.save_gpt_oss, checkpoints.save_v4])
def test_bfloat16_stays_near_float32(tmp_path, save):
    twin, model = save(tmp_path), loaded(tmp_path, dtype=torch.bfloat16)
    actual, expected = (feed(each, new_cache(each), IDS, [9, 1, 1, 1]) for each in (model, twin))
    errors = (actual - expected).norm(dim=2) / expected.norm(dim=2)
    assert actual.dtype == torch.bfloat16 and errors.median() < 0.03  # rounding may send a token to another expert


def test_a_model_that_comes_with_a_vision_tower(tmp_path):
    def with_released_names(tensors):  # transformers saves the decoder's layers under the tower's name for them
        for key in [key for key in tensors if key.startswith("language_model")]:
            tensors[key.replace(".blocks.", ".layers.")] = tensors.pop(key)

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {**SIZES, **LATENT["deepseek_v3"], "model_type": "deepseek_v3"}
    config = transformers.AutoConfig.for_model("kimi_k25", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    rewrite(tmp_path, with_released_names)
    twin = quantise(tmp_path, FORMATS["int4"][0], None)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["quantization_config"] = compressed_tensors("int4")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(model := loaded(tmp_path), twin)
    assert "INT4" in str(report(model)) and "absorbed MLA" in str(report(model))


def test_minimax_m2_whose_skip_list_names_every_gate(tmp_path):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128, "num_hidden_layers": 1}
    checkpoints.randomised(build("minimax_m2", **sizes)).save_pretrained(tmp_path)
    twin = checkpoints.make_fp8(tmp_path, modules_to_not_convert=["gate", "e_score_correction_bias", "lm_head"])
    assert_same(model := loaded(tmp_path), twin)
    assert "float8_e4m3fn" in report(model).replaced[EXPERTS]


def test_kimi_k2_needs_no_remote_code(tmp_path):
    build("deepseek_v3").save_pretrained(tmp_path)
    twin, file = checkpoints.make_fp8(tmp_path), tmp_path / "config.json"
    file.write_text(file.read_text().replace('"deepseek_v3"', '"kimi_k2"'))
    assert_same(loaded(tmp_path), twin)


@pytest.mark.parametrize(
    "declared",
    [
        {**FP8_CONFIG, "scale_fmt": "ue8m0"},
        {**FP8_CONFIG, "modules_to_not_convert": ["model.layers.0.self_attn.q", "experts"]},
        {**FP8_CONFIG, "weight_block_size": [64, 64], "expert_dtype": "fp4", "activation_scheme": "static"},
        compressed_tensors("int4"),
        None,
    ],
)
def test_the_tensors_decide_whatever_the_config_says(tmp_path, declared):
    twin = saved(tmp_path, lambda key, weight: None if "o_proj" in key else fp8(key, weight), declared)
    assert_same(model := loaded(tmp_path), twin)
    assert model.get_submodule(EXPERTS).down_proj.dtype == FP8 and type(model.get_submodule(O_PROJ)) is torch.nn.Linear


@pytest.mark.parametrize("rounded", [checkpoints.exponents, torch.Tensor.float])
def test_a_config_without_a_dtype_gets_that_of_the_floats(tmp_path, rounded):
    def keep_scales_only_in_fp32(tensors):
        tensors |= {key: x.bfloat16() for key, x in tensors.items() if x.itemsize == 4 and "scale" not in key}
        tensors["a.scale"] = torch.ones(1)  # a draft layer's, which comes first

    saved(tmp_path, functools.partial(fp8, rounded=rounded))
    rewrite(tmp_path, keep_scales_only_in_fp32)
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps({key: value for key, value in config.items() if key != "dtype"}))
    assert load(tmp_path).lm_head.weight.dtype == torch.bfloat16
    assert load(tmp_path, dtype=torch.float16).lm_head.weight.dtype == torch.float16


def per_tensor(key, weight):
    if (encoded := fp8(key, weight, "weight_scale", block=weight.shape)) is not None:
        return {name: x.squeeze() for name, x in encoded[0].items()}, encoded[1]
    return None


@pytest.mark.parametrize(
    ("encoder", "declared", "changes"),
    [
        (per_tensor, {"quant_method": "fp8", "weight_block_size": None}, {}),
        (functools.partial(fp8, rounded=torch.Tensor.bfloat16), FP8_CONFIG, {}),
        (functools.partial(packed, kind="int4", group=128), compressed_tensors("int4", 128), {"hidden_size": 256}),
    ],
)
def test_coarser_and_shorter_scales_stay_packed(tmp_path, encoder, declared, changes):
    twin = saved(tmp_path, encoder, declared, **changes)
    assert_same(model := loaded(tmp_path), twin)
    assert not report(model).decoded


@pytest.mark.parametrize(
    ("encoder", "changes", "module", "reason"),
    [
        (fp8, {"moe_intermediate_size": 32}, EXPERTS, "from FP8 to floats, since its FP8 experts are 32 wide"),
        (fp8, {"hidden_act": "gelu"}, EXPERTS, "lacks its activation"),
        (functools.partial(fp8, block=(32, 32)), {}, O_PROJ, "blocks of 32 x 32"),
        (functools.partial(fp8, block=(1, 32), rounded=checkpoints.exponents), {}, EXPERTS, "blocks of 1 x 32"),
        (lambda key, weight: None if ".2.up" in key else fp8(key, weight), {"num_experts": 11}, EXPERTS, "differ"),
        (functools.partial(packed, kind="nvfp4", pattern="proj"), {}, O_PROJ, "from NVFP4 to floats"),
        (functools.partial(packed, kind="nvfp4"), {"moe_intermediate_size": 48}, EXPERTS, "no multiples of 32"),
        (functools.partial(packed, kind="int4", pattern="down_proj"), {}, EXPERTS, "differ in format"),
    ],
)
def test_what_no_kernel_reads_is_decoded_and_reported(tmp_path, encoder, changes, module, reason):
    twin = saved(tmp_path, encoder, **changes)
    assert_same(model := loaded(tmp_path), twin)
    assert reason in report(model).decoded[module] and re.search(f"decoded .*{reason}", str(report(model)))


def test_a_weight_that_other_code_reads_is_decoded(tmp_path):
    build("deepseek_v32").save_pretrained(tmp_path)
    twin = quantise(tmp_path, functools.partial(fp8, floats=()), FP8_CONFIG)
    assert_same(model := loaded(tmp_path), twin)
    assert "other code reads" in report(model).decoded["model.layers.0.self_attn.indexer.weights_proj"]


class Reading(transformers.Qwen3MoeForCausalLM):
    def first_output_weight(self):
        return self.model.layers[0].self_attn.o_proj.weight.float()


def test_a_weight_that_an_outer_module_reads_is_decoded(tmp_path, monkeypatch):
    twin = saved(tmp_path)
    monkeypatch.setitem(transformers.MODEL_FOR_CAUSAL_LM_MAPPING._extra_content, transformers.Qwen3MoeConfig, Reading)
    assert_close(loaded(tmp_path).first_output_weight(), twin.get_submodule(O_PROJ).weight)


def test_decoding_everything_can_be_asked_for(tmp_path):
    twin = checkpoints.save_gpt_oss(tmp_path)
    model = loaded(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)


def test_another_quantisation_is_refused(tmp_path):
    saved(tmp_path)
    with pytest.raises(ValueError, match="quantised already, so it cannot take a EetqConfig"):
        load(tmp_path, quantization_config=transformers.EetqConfig())


@pytest.mark.parametrize("option", ["tp_plan", "distributed_config"])
def test_sharding_quantised_weights_is_refused(tmp_path, option):
    saved(tmp_path)
    with pytest.raises(ValueError, match=f"cannot shard quantised weights as {option} asks"):
        load(tmp_path, **{option: "auto"})


@pytest.mark.parametrize("pattern", ["o_proj", "experts"])
@pytest.mark.parametrize("declared", [{"quant_method": "unheard of"}, None])
def test_scales_that_transformers_would_drop_are_refused(tmp_path, declared, pattern):
    saved(tmp_path, lambda key, weight: fp8(key, weight) if pattern in key else None, declared)
    if declared is None:
        torch.save(safetensors.torch.load_file(file := tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
        file.unlink()
    with pytest.raises(ValueError, match=f"scales that would go unused, such as .*{pattern}"):
        load(tmp_path)


def test_four_bit_integers_in_bytes_are_not_taken_for_mxfp4(tmp_path):
    def w4a8(key, weight):
        codes, scales, values = checkpoints.four_bits(weight.shape, "int4", 128)
        return {key: codes.view(torch.int8), f"{key}_scale_inv": scales}, values

    saved(tmp_path, lambda key, weight: w4a8(key, weight) if ".experts." in key else None, hidden_size=128)
    with pytest.raises(ValueError, match="a four-bit format that topkern does not know"):
        load(tmp_path)


def with_adapter(twin, base, **options):
    """Saves it in a folder of its own, "adapter"."""
    peft = pytest.importorskip("peft", reason="adapters need PEFT")
    adapted = peft.get_peft_model(twin, peft.LoraConfig(r=4, init_lora_weights=False, **options))
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.save_pretrained(base / "adapter")
    return adapted.eval()


def test_an_adapter_s_folder_loads_its_base_by_the_tensors(tmp_path):
    twin = with_adapter(saved(tmp_path, fp8, {**FP8_CONFIG, "scale_fmt": "ue8m0"}), tmp_path, target_modules=["o_proj"])
    assert_same(model := loaded(tmp_path / "adapter"), twin.get_base_model())
    assert model.get_submodule(O_PROJ).base_layer.weight.dtype == FP8
    rewrite(tmp_path, dropping("model.norm"))
    with pytest.raises(ValueError, match=r"missing weights: model\.norm"):
        load(tmp_path / "adapter")


def test_a_model_that_shares_its_folder_with_an_adapter_is_checked_too(tmp_path):
    twin = with_adapter(saved(tmp_path), tmp_path, target_modules=["o_proj"])
    twin.save_pretrained(tmp_path)
    assert_same(loaded(tmp_path), twin.get_base_model())
    rewrite(tmp_path, dropping("model.norm"))
    with pytest.raises(ValueError, match=r"missing weights: model\.norm"):
        load(tmp_path)


def test_an_adapter_that_reads_packed_weights_gets_their_values(tmp_path):
    twin = with_adapter(saved(tmp_path), tmp_path, target_modules=["o_proj"], use_dora=True)
    model = type(twin).from_pretrained(loaded(tmp_path), tmp_path / "adapter")
    assert_same(model.get_base_model(), twin.get_base_model())
    assert loaded(tmp_path).half().get_submodule(O_PROJ).dequantize().dtype == torch.float16


@pytest.mark.parametrize("parameter", [f"{EXPERTS}.down_proj", f"{O_PROJ}.weight"])
def test_a_parametrisation_of_codes_is_refused(tmp_path, parameter):
    saved(tmp_path)
    model, (owner, _, name) = loaded(tmp_path), parameter.rpartition(".")
    torch.nn.utils.parametrize.register_parametrization(model.get_submodule(owner), name, torch.nn.Identity())
    for prepare in (patch, unpatch):
        with pytest.raises(TypeError, match="cannot take a parametrisation"):
            prepare(model)(IDS)


def test_a_bias_that_is_no_longer_a_parameter_counts(tmp_path):
    twin, model = checkpoints.save_gpt_oss(tmp_path), loaded(tmp_path)
    floats = patch(copy.deepcopy(twin))
    for each in (twin, model, floats):
        prune.l1_unstructured(each.get_submodule(EXPERTS), "down_proj_bias", 0.1)
    assert_same(model, twin)
    assert_same(floats, twin)


def test_transformers_reads_a_saved_fp8_model(tmp_path):
    twin = saved(tmp_path, hidden_size=128)
    load(tmp_path).save_pretrained(tmp_path / "again")
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True), "dtype": torch.float32}
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again", **options).to(DEVICE), twin)


@pytest.mark.thorough
def test_a_packed_model_compiles_to_one_graph(tmp_path):
    build("deepseek_v3", moe_intermediate_size=128, first_k_dense_replace=0, num_hidden_layers=1).save_pretrained(
        tmp_path
    )
    twin, config = (
        checkpoints.make_fp8(tmp_path),
        transformers.CompileConfig(fullgraph=True, backend="eager", mode=None),
    )
    config._compile_all_devices = True
    actual = generated(loaded(tmp_path), IDS, 2, cache_implementation="static", compile_config=config)
    assert_close(actual, generated(twin, IDS, 2))


def dropping(pattern):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if re.search(pattern, key)]


def adding(key, *shape):
    return lambda tensors: tensors.update({key: torch.ones(shape)})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("fp8", dropping("o_proj.weight_scale"), "quantised weights .*o_proj.weight, but not their scales"),
        ("fp8", dropping("o_proj.weight$"), "o_proj.weight_scale_inv, but not the weights"),
        ("fp8", dropping("o_proj"), "missing weights: .*o_proj.weight"),
        ("fp8", dropping("model.norm"), "missing weights: model.norm.weight"),
        ("fp8", dropping("experts.2.up_proj"), "expert 2 are missing"),
        ("fp8", dropping("experts.*down_proj"), "missing weights: .*down_proj"),
        ("fp8", adding("lm_head.weight_scale_inv", 3, 2), "scales a 2-D float32 tensor"),
        ("fp8", adding("model.nothing.weight_scale_inv", 1, 1), "scales no weights"),
        ("fp8", adding(f"{O_PROJ}.weight_scale_inv", 1, 1), "does not tile its FP8 weights"),
        ("fp8", adding(f"{O_PROJ}.weight_scale", 2, 1), "only one can apply"),
        ("int4", adding(f"{EXPERTS}.1.up_proj.weight_zero_point", 16, 5), "with zero points"),
        ("int4", adding(f"{EXPERTS}.1.up_proj.weight_g_idx", 160), "with reordered groups"),
        ("modelopt", adding(f"{EXPERTS}.1.up_proj.pre_quant_scale", 160), "for its inputs' channels"),
        ("nvfp4", dropping("experts.1.up_proj.weight_global_scale"), "but not their factor"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, name, damage, message):
    saved(tmp_path, *FORMATS[name])
    rewrite(tmp_path, damage)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_shapes_that_the_config_does_not_have_are_refused(tmp_path):
    saved(tmp_path, *FORMATS["mxfp4"])
    with pytest.raises(ValueError, match=r"holds \[160, 128\] MXFP4 weights, and the model takes \[160, 64\]"):
        load(tmp_path, moe_intermediate_size=64)
    with pytest.raises(ValueError, match=r"the shape \[260, 160\]|of the wrong shape"):
        load(tmp_path, vocab_size=100)


def test_a_float_checkpoint_must_be_whole_too(tmp_path):
    build(tie_word_embeddings=True).save_pretrained(tmp_path)
    assert load(tmp_path).lm_head.weight is not None
    rewrite(tmp_path, dropping("layers.1.mlp"))
    with pytest.raises(ValueError, match=r"missing weights: model.layers.1.mlp.down_proj.weight, "):
        load(tmp_path)


@pytest.mark.parametrize("lost", ["experts.1.up_proj", "experts.3"])
def test_a_float_checkpoint_must_have_every_expert(tmp_path, lost):
    build("qwen3_moe", **QWEN).save_pretrained(tmp_path)
    rewrite(tmp_path, dropping(lost))
    with pytest.raises(ValueError, match="missing weights"):
        load(tmp_path)


def test_shards_draft_layers_and_a_config_that_names_no_method(tmp_path):
    saved(tmp_path, *FORMATS["modelopt"], num_hidden_layers=2)
    load(tmp_path).save_pretrained(folder := tmp_path / "shards", max_shard_size="100KB")
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    model = loaded(folder, num_hidden_layers=1)
    assert len(model.model.layers) == 1 and "NVFP4" in report(model).replaced[EXPERTS]
    assert_same(model, loaded(tmp_path, num_hidden_layers=1))


@pytest.mark.skipif(ON_GPU, reason="transformers quantises on a GPU")
def test_quantising_while_loading_is_refused_as_in_transformers(tmp_path):
    build().save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="needed for FP8 quantization"):
        load(tmp_path, quantization_config=transformers.FineGrainedFP8Config())


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "int4"])
def test_a_cast_spares_the_codes_and_scales(tmp_path, name):
    twin, model = saved(tmp_path, *FORMATS[name], num_experts_per_tok=4), loaded(tmp_path)
    before, expected = copy.deepcopy(model.get_submodule(EXPERTS).state_dict()), twin(IDS).logits
    assert (model.half().to(torch.bfloat16)(IDS).logits - expected).norm() < 0.06 * expected.norm()
    torch.testing.assert_close(model.get_submodule(EXPERTS).state_dict(), before, atol=0, rtol=0)
    with pytest.raises(TypeError, match=r"is quantised and takes \w+, got float32"):
        model.load_state_dict(twin.state_dict(), strict=False)


@pytest.mark.parametrize("save", [saved, checkpoints.save_gpt_oss, checkpoints.save_v4])
def test_gradients_pass_through_packed_layers(tmp_path, save):
    twin, model = save(tmp_path), loaded(tmp_path)
    with torch.enable_grad():
        for each in (twin, model):
            each(IDS, labels=IDS).loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    assert_close(gradients, {name: twin.get_parameter(name).grad for name in gradients})


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_packed_layers_can_be_offloaded(tmp_path, name):
    twin = saved(tmp_path, *FORMATS[name])
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"), str(DEVICE))
    model = load(tmp_path, device_map={**places, "model.layers": "disk"}, offload_folder=tmp_path / "disk")
    assert model.get_submodule(EXPERTS).down_proj.is_meta
    assert_same(model, twin)


@pytest.mark.skipif(sys.platform != "linux", reason="the script reads /proc")
@pytest.mark.thorough
def test_peak_memory_stays_near_the_checkpoint_s_size(tmp_path, pytestconfig):
    script = str(pytestconfig.rootpath / "benchmarks" / "load_memory.py")
    runpy.run_path(script)["write_checkpoint"](tmp_path, "mxfp4", layers=6, experts=32, width=1024)
    size, peak, *_, decoded = map(float, printed_by(script, tmp_path).split()[-5:])
    (tmp_path / "model.safetensors").unlink()
    assert size <= peak <= size * (1.2 + 1 / 6) and not decoded
