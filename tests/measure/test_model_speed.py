"""benchmarks/model_speed.py, on a tiny Granite."""

import importlib
import re

import pytest
import torch

pytest.importorskip("transformers")

from support.tiny_models import save_with_tokenizer

SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "num_local_experts": 4}
MULTIPLIERS = {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}


@pytest.fixture
def script(pytestconfig, monkeypatch):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "benchmarks")
    module = importlib.import_module("model_speed")
    monkeypatch.setattr(module, "settle", lambda: None)
    return module


@pytest.fixture
def llama(script):
    for name in ("llama_cpp", "gguf"):
        pytest.importorskip(name, reason=f"{name} is not installed; benchmarks/install_cpu_peers.sh installs it")
    return importlib.import_module("llama_granite")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    changes = SIZES | MULTIPLIERS | {"num_experts_per_tok": 2, "logits_scaling": 2.0}
    return str(save_with_tokenizer(tmp_path_factory.mktemp("granite"), "granitemoe", **changes))


def test_every_contender_continues_the_same_text(script, folder, capsys):
    assert script.main(["decode", "--models", folder, "--contexts", "20", "70", "--steps", "3"]) == 0
    out = capsys.readouterr().out
    rows = re.findall(r"(?m)^(topkern|transformers \w+|llama\.cpp)\W.* ([\d.]+)$", out[out.index("A step") :])
    assert [name for name, _ in rows].count("transformers BF16") == 4 and out.count("x transformers at its best") == 2
    assert all(float(kl) == 0 if "FP32" in name else float(kl) < 0.05 for name, kl in rows)


@pytest.mark.parametrize("flash", [True, False])
def test_llama_cpp_agrees_with_transformers_from_a_restored_cache_and_from_its_own(
    script, llama, folder, tmp_path, monkeypatch, flash
):
    with torch.inference_mode():
        model = script.load(folder, torch.float32)
        text = script.read_text(folder, model, 40, 1)
        want = script.Continuation(model, text.first(40))(text.tokens[40:41])
    llama.convert(model, tmp_path / "model.gguf")
    loaded = llama.load(tmp_path / "model.gguf")

    def error(prompt):
        got = llama.Context(loaded, flash, prompt, text.first(40), 1)(text.tokens[40:41])
        return (got - want).norm() / want.norm()

    assert error(text.tokens[:40].flip(0)) < 0.05  # the prompt is not read
    monkeypatch.setattr(llama, "FP16", 0)  # as if the layout had changed
    assert error(text.tokens[:40]) < 0.05 < error(text.tokens[:40].flip(0))


def test_parity_times_both_steps_at_each_context(script, folder, capsys):
    sizes = ["--contexts", "20", "70", "--steps", "3", "--chunk", "4"]
    script.main(["parity", "--models", folder, "--dtypes", "FP32", "BF16", *sizes])
    out = capsys.readouterr().out
    steps = ["prefill after 0", "prefill after 20", "prefill after 70", "decode after 20", "decode after 70"]
    assert re.findall(r"(?m)^(\w+ \w+ after \d+)", out) == [f"{d} {step}" for d in ("FP32", "BF16") for step in steps]
    assert "WRONG" not in out


def test_verdicts_are_against_the_best_peer_that_is_right(script, capsys):
    def timed(ms, logits=(0.0, 0.0)):
        return script.Timed([ms / 1e3], [torch.tensor(logits)])

    times = {script.OURS: timed(10), script.EXACT: timed(30), "transformers BF16": timed(26)}
    times |= {"llama.cpp on": timed(9), "llama.cpp off": timed(1, (9.0, 0.0))}
    assert list(script.report_decode(8192, times)) == [True] * 4 + [False, True, False]
    out = capsys.readouterr().out
    assert (
        "2.60x transformers at its best; least 2.5 met" in out and "0.90x llama.cpp at its best; least 1.0 MIS" in out
    )
    assert list(script.report_parity("", {"stock": timed(100), "patched": timed(102), "budget": timed(104)})) == [1, 0]
