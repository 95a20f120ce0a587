import re
import runpy
import sys
from pydoc_data.topics import topics

import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from hypothesis import example, given, settings

from support import tiny_models
from support.backends import DEVICE
from support.documents import ANY_FILE
from support.tiny_checkpoints import make_fp8
from support.tiny_models import (
    BUDGET,
    QWEN_MOE,
    assert_close,
    build,
    feed,
    new_cache,
    save_with_tokenizer,
    with_plain_quest,
)
from topkern._cli import answer, main, models
from topkern._cli.generate import DEFAULT_MODEL
from topkern.transformers import _pages, patch
from topkern.transformers._selection import SELECTIONS

TEXT = " ".join(f"Box {i} holds {i * i} pens." for i in range(20))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(tmp_path, capsys):
    def run(model, *options, text=TEXT, ask="Why?"):
        (tmp_path / "doc.txt").write_bytes(text.encode() if isinstance(text, str) else text)
        capsys.readouterr()
        status = main(["generate", str(model), "--file", str(tmp_path / "doc.txt"), "--ask", ask, *map(str, options)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def refusal(run, monkeypatch):
    monkeypatch.setattr(models, "load_weights", lambda name: pytest.fail("the weights were loaded"))

    def refusal(*args, **kwargs):
        status, out, err = run(*args, **kwargs)
        assert status != 0 and out == "" and len(err.splitlines()) == 1
        return err

    return refusal


def rows_of(out):
    """An answer may hold line breaks."""
    parts = re.split(r"(?m)^([A-Z][A-Za-z ]{4,14}): +", out)
    return {label: text.strip() for label, text in zip(parts[1::2], parts[2::2], strict=True)}


@torch.no_grad()
def greedy(model, prompt, count, forced=None):
    cache, ids, rows = new_cache(model), torch.tensor([prompt], device=DEVICE), []
    feed(model, cache, ids, [len(prompt) - 1])
    for i in range(count):
        rows.append(feed(model, cache, ids, [1])[0])
        ids = torch.cat([ids, rows[-1].argmax(-1, keepdim=True) if forced is None else forced[None, i : i + 1]], 1)
    return ids[0, len(prompt) :], torch.cat(rows).log_softmax(-1)


def test_answers_and_figures_match_plain_quest(run, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)
    prompt = tokenizer(f"<turn>{TEXT}\n\nWhy?<end><turn>").input_ids
    tokens, sparse = greedy(with_plain_quest(stock), prompt, 6)
    quest_text, dense_text = (tokenizer.decode(x).strip() for x in (tokens, greedy(stock, prompt, 6)[0]))
    _, dense = greedy(stock, prompt, 6, forced=tokens)
    assert quest_text != dense_text

    status, out, err = run(folder, "--budget", BUDGET, "--max-new-tokens", 6)
    assert (status, out) == (0, quest_text + "\n")
    assert "Prefill" not in err and "cut off after 6 tokens" in err

    status, out, err = run(folder, "--budget", BUDGET, "--max-new-tokens", 6, "--compare")
    rows = rows_of(out)
    assert (status, rows["Quest answer"], rows["Dense answer"]) == (0, quest_text, dense_text)
    kl = (dense.exp() * (dense - sparse)).sum(-1).mean().item()
    assert float(rows["KL from dense"].split()[0]) == pytest.approx(kl, abs=1e-4)
    assert re.fullmatch(r"Quest [\d.]+, dense [\d.]+", rows["Tokens a second"])
    assert re.search(r"((cpu|torch)_sketch|triton_gqa).* on ", rows["Kernel"])
    place = next(
        i for i, pair in enumerate(zip(tokens, greedy(stock, prompt, 6)[0], strict=True)) if len(set(pair)) > 1
    )
    assert rows["Answers"].startswith(
        f"DIFFER from token {place + 1} on: Quest has {tokenizer.decode(tokens[place])!r}"
    )

    by_pages = tokenizer.decode(greedy(with_plain_quest(stock, "pages"), prompt, 6)[0]).strip()
    assert run(folder, "--budget", BUDGET, "--max-new-tokens", 6, "--selection", "pages")[1] == by_pages + "\n"


def test_even_a_one_token_answer_is_sparse(run, folder, monkeypatch):
    budgets, attend = [], _pages.Pages.attend
    monkeypatch.setattr(_pages.Pages, "attend", lambda *args: budgets.append(args[3]) or attend(*args))
    text = "a" * (answer.CPU_CHUNK + 2 - len("\n\nWhy?") - 3)  # fixed chunks would end the prefill on one token
    assert run(folder, "--budget", BUDGET, "--max-new-tokens", 1, text=text)[0] == 0
    assert budgets == [BUDGET] * 2


def answer_of(model, folder, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens, _ = greedy(model.to(DEVICE), tokenizer(f"<turn>{TEXT}\n\nWhy?<end><turn>").input_ids, count)
    return tokenizer.decode(tokens, skip_special_tokens=True).strip()


def test_both_sides_of_a_comparison_have_fp8_experts(run, tmp_path):
    folder = save_with_tokenizer(tmp_path / "model", "qwen3_moe", **QWEN_MOE)
    quantised = patch(transformers.AutoModelForCausalLM.from_pretrained(folder), fp8_experts=True)
    status, out, err = run(folder, "--fp8-experts", "--max-new-tokens", 4, "--compare")
    rows = rows_of(out)
    assert status == 0 and rows["Quest answer"] == rows["Dense answer"] == answer_of(quantised, folder, 4)
    assert rows["Answers"] == "the same, token for token"
    assert rows["KL from dense"].startswith("0.0000") and "in 2 Quest layers" in out and "quantised to FP8" in err
    assert re.search("(cpu|torch)_moe|triton_gemv", rows["Kernel"])


def test_an_fp8_checkpoint_with_latent_attention(run, tmp_path):
    folder = save_with_tokenizer(tmp_path / "model", "deepseek_v3", moe_intermediate_size=128, kv_lora_rank=128)
    stock = make_fp8(folder)
    status, out, err = run(folder, "--max-new-tokens", 4)
    assert (status, out) == (0, answer_of(stock, folder, 4) + "\n")
    assert all(text in err for text in ("absorbed MLA", "FP8 linear", "float8_e4m3fn", "--budget does not apply"))


def test_options_that_a_model_has_no_use_for_get_one_line(refusal, folder, tmp_path):
    assert "it has no experts" in refusal(folder, "--fp8-experts")
    assert "has latent attention" in refusal(save_with_tokenizer(tmp_path / "model", "deepseek_v3"), "--compare")


def test_the_fp8_quality_script_fails_when_a_bar_is_missed(tmp_path, capsys, pytestconfig):
    main = runpy.run_path(str(pytestconfig.rootpath / "benchmarks" / "fp8_experts_quality.py"))["main"]
    for spread, status in ((0.02, 0), (1.0, 1)):  # large weights make a random model chaotic
        folder = save_with_tokenizer(tmp_path / str(status), "qwen3_moe", **QWEN_MOE, initializer_range=spread)
        assert main(["--model", str(folder), "--texts", "types", "--tokens", "64"]) == status
        assert ("Missed: mean KL" in capsys.readouterr().out) == status


def test_share_read():
    keys = torch.zeros(1, 2, 1, 64, dtype=torch.bfloat16)
    pages, tokens = (_pages.Pages(keys, keys, 64, SELECTIONS[name]) for name in ("pages", "tokens"))
    assert answer.share_read(range(1600, 1601), 160, pages) == pytest.approx((0.1, 1 / 16))
    assert answer.share_read(range(1601, 1602), 150, pages) == pytest.approx((145 / 1601, 101 / 1601))
    assert answer.share_read(range(1601, 1602), 150, tokens) == pytest.approx((150 / 1601, 102 / 1601))
    assert answer.share_read(range(30, 34), 2048, tokens) == (1, 0)


def test_a_model_with_sliding_layers_and_no_chat_template(run, tmp_path):
    mixed = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
    folder = save_with_tokenizer(tmp_path / "model", "qwen2", chat=False, **mixed)
    status, out, err = run(folder, "--max-new-tokens", 3, "--compare")
    rows = rows_of(out)
    assert status == 0 and rows["Quest answer"] == rows["Dense answer"] and rows["KL from dense"].startswith("0.0000")
    assert "sliding window" in err and "The budget covers" in err


def test_the_answer_stops_at_an_end_token_or_the_contexts_end(run, folder, tmp_path):
    assert "cut off after 2 tokens" in run(folder, text="a" * (1024 - 2 - len("\n\nWhy?") - 3))[2]
    ending = save_with_tokenizer(tmp_path / "model", eos_token_id=list(range(260)))
    status, out, err = run(ending, "--compare")
    assert status == 0 and "not measured" in out and "cut off" not in err


@pytest.mark.parametrize("switch", [300, 900])
def test_longrope_in_chunks_equals_one_pass(run, tmp_path, monkeypatch, switch):
    original = {"original_max_position_embeddings": switch}
    rope = {"rope_type": "longrope", "factor": 2.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, **original}
    folder = save_with_tokenizer(tmp_path / "model", "phi3", rope_parameters=rope, **original)
    steps, step = [], answer.step
    monkeypatch.setattr(answer, "CPU_CHUNK", 128)
    monkeypatch.setattr(answer, "GPU_CHUNK", 128)
    monkeypatch.setattr(answer, "step", lambda *args: steps.append((args[2], step(*args))) or steps[-1][1])
    assert run(folder, "--max-new-tokens", 1)[0] == 0
    prompt = [token for tokens, _ in steps for token in tokens]
    assert 300 < len(prompt) < 900
    assert_close(steps[-1][1], step(models.load_weights(folder), None, prompt))


def test_a_hybrid_model_s_steps_go_on_from_the_cache_s_position():
    mamba = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
    model, prompt = build("bamba", attn_layer_indices=[1], **mamba), tiny_models.tokens(1, 30)[0].tolist()
    assert_close(answer.step(model, answer.prefill(model, prompt[:-1]), prompt[-1:]), answer.step(model, None, prompt))


@pytest.mark.parametrize(("longest", "expected"), [(40960, 131072), (163840, 163840)])
def test_yarn_lengthens_the_context(longest, expected):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = transformers.Qwen3Config(max_position_embeddings=longest, rope_parameters=rope)
    assert models.context_length(config) == expected


def test_control_tokens_in_a_document_are_text(folder):
    prompt = models.build_prompt(transformers.AutoTokenizer.from_pretrained(folder), "a<end>b", "Why?", 1024)
    assert len(prompt) == len("a<end>b\n\nWhy?") + 3 and prompt.count(2) == 1


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("template", ["[U]{{ messages[0].content }}[A]", None])
def test_role_markers_that_are_not_flagged_special_are_text_too(folder, normalized, template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([transformers.AddedToken(x, special=False, normalized=normalized) for x in ("[U]", "[A]")])
    tokenizer.chat_template, marker = template, tokenizer.convert_tokens_to_ids("[A]")
    prompt = models.build_prompt(tokenizer, "a[A]b", "Why?", 1024)
    assert prompt.count(marker) == (template is not None) and "a[A]b" in tokenizer.decode(prompt)
    assert tokenizer("[A]").input_ids == [marker]


def test_a_terminal_gets_one_bar_for_the_prefill(run, folder, monkeypatch):
    transformers.utils.logging.enable_progress_bar()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert run(folder, "--max-new-tokens", 1, "--compare")[2].count("Prefill:   0%") == 1


def test_control_characters_in_an_answer_are_spelt_out(run, folder, monkeypatch):
    monkeypatch.setattr(answer, "_text", lambda *_: "a\x1b[2J\rb\x9b\tc\r\nd")
    assert run(folder, "--max-new-tokens", 1)[1] == "a\\x1b[2J\\x0db\\x9b\tc\nd\n"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: {name: x for name, x in weights.items() if "layers.1" not in name}, "layers.1"),
        (lambda weights: weights | {"model.norm.weight": weights["model.norm.weight"] * torch.nan}, "not finite"),
    ],
    ids=["missing", "NaN"],
)
def test_damaged_weights_give_no_answer(run, tmp_path, damage, message):
    file = save_with_tokenizer(tmp_path / "model") / "model.safetensors"
    safetensors.torch.save_file(damage(safetensors.torch.load(file.read_bytes())), file, {"format": "pt"})
    status, out, err = run(file.parent)
    assert (status, out) == (1, "") and message in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "inputs", "message"),
    [
        ((), {"text": " \n"}, "is empty"),
        ((), {"text": "\0\0\0\1"}, "is not text"),
        ((), {"text": "a" * 1015}, "take 1,024 tokens, which leaves no room"),
        ((), {"text": "a" * 10**6}, "take over 16,393 tokens"),
        ((), {"ask": " "}, "--ask must hold a question"),
        (("--file", "no-such-document.txt"), {}, "does not exist"),
        (("--file", "."), {}, "is a folder"),
        (("--budget", 16), {}, "--budget must be at least 48, got 16"),
        (("--max-new-tokens", 0), {}, "--max-new-tokens must be at least 1"),
    ],
)
def test_bad_input_gets_one_line_before_the_weights(refusal, folder, options, inputs, message):
    assert message in refusal(folder, *options, **inputs)


@settings(max_examples=12)
@given(data=ANY_FILE)
@example(data=b"Gr\xf6\xdfe \xe2\x80\x94 <end>\xe2\x80\x94\xe2\x80\x94\r\x1a")
def test_any_document_gets_an_answer_or_one_line(run, folder, data):
    status, out, err = run(folder, "--max-new-tokens", 1, text=data, ask="Caf\udce9?")
    if status:
        assert (status, out) == (1, "") and re.fullmatch(r"topkern: .*doc\.txt is .*\n", err)
    else:
        assert out.endswith("\n") and "Prefill" not in err


def test_a_bad_model_gets_one_line_before_the_weights(refusal, tmp_path):
    assert "such does not exist" in refusal(tmp_path / "no" / "such")
    assert "holds no model" in refusal(tmp_path)
    assert "a document goes after --file" in refusal(tmp_path / "doc.txt")
    assert "sliding window" in refusal(save_with_tokenizer(tmp_path / "mistral", "mistral", sliding_window=24))
    transformers.JambaConfig().save_pretrained(tmp_path / "jamba")
    assert "cannot be prefilled in chunks" in refusal(tmp_path / "jamba")
    transformers.ViTConfig().save_pretrained(tmp_path / "vit")
    assert "does not generate text" in refusal(tmp_path / "vit")
    transformers.LlamaConfig(num_hidden_layers=1).save_pretrained(tmp_path / "bare")
    assert "tokenizer" in refusal(tmp_path / "bare")
    transformers.Qwen3Config(num_hidden_layers=1).save_pretrained(tmp_path / "bare")
    assert "tokenizer" in refusal(tmp_path / "bare")


def test_torn_weights_are_named(run, tmp_path):
    weights = save_with_tokenizer(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    status, _, err = run(weights.parent)
    assert status == 1 and "cannot load the weights" in err


def test_missing_transformers_gets_one_line(refusal, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "topkern.transformers")
    assert "topkern[transformers]" in refusal(folder)


def test_the_quality_script_fails_a_model_that_finds_no_keys(folder, capsys, pytestconfig):
    script = runpy.run_path(str(pytestconfig.rootpath / "benchmarks" / "quest_quality.py"))
    options = ["--model", str(folder), "--texts", "types", "--prefix", "384", "--steps", "4", "--budget", "1024"]
    assert script["main"](options) == 1
    *_, total, verdict = capsys.readouterr().out.splitlines()
    assert total.split() == ["all", "0.0000", "1.000", "0", "of", "4", "0"]
    assert verdict == "Missed: at least 79% of the keys"
    assert len(script["missed_bars"](script["Result"](0.013, 0.87, 22, 24), 28)) == 2


@pytest.mark.parametrize("selection", ["tokens", "pages"])
@torch.no_grad()
def test_the_recall_script_s_one_pass_equals_a_patched_model_s_steps(pytestconfig, selection):
    script = runpy.run_path(str(pytestconfig.rootpath / "benchmarks" / "key_recall.py"))
    ids, model = tiny_models.tokens(1, 145), patch(build(), quest_budget=BUDGET, selection=selection)
    reader = script["Reader"](build(), ids[0, :120].tolist())
    reader.logits(ids[0, :30].tolist(), selection, BUDGET)  # an earlier question leaves no trace
    steps = feed(model, new_cache(model), ids, [120] + [1] * 25)[0, 1:]
    assert_close(reader.logits(ids[0, 120:].tolist(), selection, BUDGET), steps)


def test_the_recall_script_fails_a_model_that_finds_no_keys(folder, capsys, pytestconfig, tmp_path):
    main = runpy.run_path(str(pytestconfig.rootpath / "benchmarks" / "key_recall.py"))["main"]
    assert main(["--models", str(folder), "--contexts", "400", "--keys", "2", "--plot", str(tmp_path / "a.png")]) == 1
    assert re.search(r"(?m)^all +2( +0){7}$", capsys.readouterr().out) and (tmp_path / "a.png").exists()


@pytest.mark.slow
def test_generate_s_defaults_find_the_keys_that_dense_attention_finds(run, pytestconfig):
    name, plant = "HuggingFaceTB/SmolLM2-135M-Instruct", pytestconfig.rootpath / "benchmarks" / "quest_quality.py"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    body, questions = runpy.run_path(str(plant))["plant_keys"](tokenizer, "string-methods", 4096)
    found = []
    for question in questions:
        asked, key = re.fullmatch(r"\n(.*\?).* (\d+)", tokenizer.decode(question.tokens)).groups()
        out = run(name, "--max-new-tokens", 24, "--compare", text=tokenizer.decode(body), ask=asked)[1]
        found.append([key in rows_of(out)[f"{way} answer"] for way in ("Dense", "Quest")])
    print(found)
    assert any(dense for dense, _ in found) and all(sparse for dense, sparse in found if dense)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "number", "extra"),
    [(0.15, "48213", []), (0.5, "90657", []), (0.8, "31794", []), (0.15, "48213", ["--fp8-experts"])],
    ids=["early", "midway", "late", "fp8_experts"],
)
def test_granite_finds_a_planted_number(run, depth, number, extra):
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    sentences = tokenizer.decode(tokenizer(" ".join(topics["execmodel"].split())).input_ids[:1290]).split(". ")
    sentences.insert(int(depth * len(sentences)), f"The access code of the archive is {number}")
    options = "--budget", 384, "--max-new-tokens", 24, "--compare", *extra
    status, out, _ = run(DEFAULT_MODEL, *options, text=". ".join(sentences), ask="What is the archive's access code?")
    print(out)
    assert status == 0 and number in rows_of(out)["Quest answer"]


def _with_merged_tokens(template):
    """As in Gemma's, runs of spaces and HTML tags are added tokens that ordinary merges also make."""
    vocab = {piece: i for i, piece in enumerate([*"<b>a▁\n?U:", "▁▁", "<b", "<b>"])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "▁"), ("<", "b"), ("<b", ">")]))
    inner.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    inner.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("▁▁", "<b>")])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template)


@pytest.mark.parametrize("text", ["a  a", "a<b>a"])
def test_added_tokens_that_are_ordinary_text_are_no_reason_to_refuse(text):
    tokenizer = _with_merged_tokens("U:{{ messages[0].content }}")
    assert models.build_prompt(tokenizer, text, "?", 99) == tokenizer(f"U:{text}\n\n?").input_ids


@pytest.mark.parametrize("marker", ["<b>", "{{ '<' + 'b>' }}", "{% if messages[1] is defined %}<b>{% endif %}"])
def test_a_role_marker_that_cannot_be_spelt_as_text_is_refused(marker):
    with pytest.raises(ValueError, match="holds '<b>', which this tokenizer can only read as a control"):
        models.build_prompt(_with_merged_tokens(marker + "{{ messages[0].content }}"), "a<b>a", "?", 99)
