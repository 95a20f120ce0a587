"""benchmarks/decode_speed.py, tiny."""

import re
import runpy

import pytest
import torch

import topkern
from topkern.transformers import _pages, patch

TINY = {"layers": 2, "hidden": 64, "intermediate": 64, "heads": 4, "kv-heads": 2, "vocabulary": 64, "context": 300}
SIZES = [f"--{name}={size}" for name, size in TINY.items()] + ["--steps=2"]


@pytest.fixture(scope="module")
def script(pytestconfig):
    return runpy.run_path(str(pytestconfig.rootpath / "benchmarks" / "decode_speed.py"))


def test_every_step_reads_the_same_full_cache(script, capsys, monkeypatch):
    seen, attend = set(), _pages.Pages.attend

    def recording(pages, q, columns, budget, *options):
        if pages.lens.is_cpu:  # a capture allows no read
            seen.add((budget, *pages.lens.tolist()))
        return attend(pages, q, columns, budget, *options)

    monkeypatch.setattr(_pages.Pages, "attend", recording)
    assert script["main"]([*SIZES, "--budget", "64", "--batch", "2"]) == 0
    assert torch.cuda.is_available() or seen == {(64, 300, 300), (300, 300, 300)}
    out = capsys.readouterr().out
    rates = {name: float(rate) for name, rate in re.findall(r"(?m)^(Quest|dense, \w+) +[\d.]+ +([\d.]+)$", out)}
    ratio = rates["Quest"] / max(rates["dense, quest_decode"], rates["dense, PyTorch"])
    assert float(re.search(r"Quest is ([\d.]+) times", out)[1]) == pytest.approx(ratio, rel=0.05, abs=0.01)


def test_a_wrong_kernel_gets_no_figures(script, capsys, monkeypatch):
    monkeypatch.setattr(topkern, "quest_decode", lambda q, *args, **options: (q, None))
    assert script["main"](SIZES) == 1
    assert "tokens a second" not in capsys.readouterr().out


def test_the_default_model_is_llama_3_8b_and_its_step_reads_no_value(script):
    # Meta tensors have no values, so a read, which a CUDA graph cannot capture, raises.
    cpu, meta = torch.device("cpu"), torch.device("meta")
    options = script["parse"](SIZES, cpu, torch.bfloat16)
    model = patch(script["build"](options, meta, torch.bfloat16), quest_budget=64)
    cache, ids = script["nearly_full_cache"](model, 1, 300), torch.zeros(1, 1, dtype=torch.long, device=meta)
    assert script["measure"](model, cache, ids, 1, False).logits.shape == (1, 1, 64)
    vars(options).update({name.replace("-", "_"): size for name, size in script["SIZES"].items()})
    assert script["build"](options, meta, torch.bfloat16).num_parameters() == 8_030_261_248


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 0", "--steps must be at least 1"),
        ("--heads 3", "a multiple"),
        ("--batch 1000000000", "these sizes need"),
    ],
)
def test_bad_sizes_are_refused(script, capsys, options, message):
    with pytest.raises(SystemExit):
        script["main"]([*SIZES, *options.split()])
    assert message in capsys.readouterr().err
