import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.backends import DEVICE
from topkern._testing.case import relative_error

example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "v32_layer.py")))


@pytest.fixture(scope="module")
def layer():
    torch.manual_seed(0)
    return example.Layer(pages=2, topk=4, device=DEVICE)


def plain_attention(layer, x):
    """The layer in FP32 on unquantised rows, with the selection as a mask."""
    tokens = layer.project(x, torch.arange(len(x), device=DEVICE))
    k, k_scale = example.topkern.quantize_fp8(tokens.index_k, pow2_scales=True)
    scores = torch.einsum("th,thn->tn", tokens.index_weights, (tokens.index_q.float() @ (k.float() * k_scale).T).relu())
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    best = scores.masked_fill(future, -torch.inf).topk(layer.topk).indices
    hidden = torch.ones_like(future).scatter(1, best, False) | future
    logits = (tokens.q.float() @ tokens.kv.float().T * example.SOFTMAX_SCALE).masked_fill(hidden[:, None], -torch.inf)
    return layer.finish((logits.softmax(-1) @ tokens.kv[:, :512].float()).to(layer.dtype))


def test_prefill_and_decode_equal_plain_attention(layer):
    x = torch.randn(2, 9, example.HIDDEN, dtype=layer.dtype, device=DEVICE)
    got = example.serve(layer, x, prompt=7)
    want = torch.stack([plain_attention(layer, request) for request in x]).double()
    # The cache's e4m3 has a relative error of 2.7%; one wrong token of four would give 70%.
    assert max(relative_error(got[:, position], want[:, position]) for position in range(9)) < 0.05


def test_the_command_runs(layer, monkeypatch, capsys):
    monkeypatch.setitem(example.main.__globals__, "Layer", lambda *sizes: layer)  # the weights take seconds to draw
    example.main(["--prompt", "2", "--steps", "1"])
    assert "output [2, 3, 7168]" in capsys.readouterr().out
