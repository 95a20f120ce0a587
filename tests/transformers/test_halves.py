"""16-bit linear layers and norms on a CPU."""

import copy
import pickle

import pytest
import torch
from torch.autograd import forward_ad

import topkern
from support.backends import ON_GPU, needs_vectors, same_bits
from support.tiny_models import QWEN_MOE, build, tokens
from topkern._testing.case import relative_error
from topkern.transformers import _halves, patch, report, unpatch

pytestmark = [needs_vectors, pytest.mark.skipif(ON_GPU, reason="the tiny models are on the GPU")]


@pytest.fixture
def calls(monkeypatch):
    """The products that ran on our kernel."""
    seen, linear = [], topkern.fp8_linear
    monkeypatch.setattr(
        topkern, "fp8_linear", lambda x, *args, **options: seen.append(x) or linear(x, *args, **options)
    )
    return seen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_logits_are_as_near_to_fp32_s_as_stock_s_and_unpatch_restores_them(kind, dtype, calls):
    model, ids = build(kind).to(dtype), tokens(2, 2)
    exact, stock = copy.deepcopy(model).float()(ids).logits.double(), model(ids).logits
    replaced = report(patch(model)).replaced
    assert replaced["lm_head"].startswith("linear") and replaced["model.norm"].startswith("RMS norm")
    assert relative_error(model(ids).logits, exact) < 1.2 * relative_error(stock, exact) and len(calls) == 15
    assert same_bits(pickle.loads(pickle.dumps(model))(ids).logits, model(ids).logits)
    assert same_bits(unpatch(model)(ids).logits, stock)


def test_fp32_layers_and_norms_of_another_formula_are_left():
    assert not report(patch(build())).replaced
    assert not [name for name in report(patch(build("gemma3_text").bfloat16())).replaced if "norm" in name]


def test_gradients_autocast_a_cast_and_a_forced_gpu_back_end_get_stock_s_bits():
    stock, ids = build().bfloat16(), tokens(1, 3)
    model = patch(copy.deepcopy(stock))
    with torch.enable_grad():
        for each in (stock, model):
            each(ids, labels=ids).loss.backward()
    assert all(same_bits(a.grad, b.grad) for a, b in zip(stock.parameters(), model.parameters(), strict=True))
    for block in (torch.autocast("cpu", torch.float16), topkern.use_backend("gluon")):
        with block:
            assert same_bits(model(ids).logits, stock(ids).logits)
    assert same_bits(model.float()(ids).logits, stock.float()(ids).logits)


def tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.flip(0)))).tangent


USES = {
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "jvp": lambda layer, x: torch.func.jvp(layer, (x,), (x.flip(0),))[1],
    "functionalize": lambda layer, x: torch.func.functionalize(layer)(x),
    "dual": tangent,
    "trace": lambda layer, x: torch.jit.trace(layer, x.flip(0), check_trace=False)(x),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("use", USES)
def test_pytorch_s_transforms_get_stock_s_bits(use):
    stock, x = build().bfloat16(), torch.randn(2, 3, 64, dtype=torch.bfloat16)
    model = patch(copy.deepcopy(stock))
    for name in ("lm_head", "model.norm"):
        assert same_bits(*(USES[use](each.get_submodule(name), x) for each in (model, stock)))


@pytest.mark.filterwarnings("ignore:.*nested tensors.*")
def test_nested_and_sparse_inputs_get_stock_s_bits():
    stock, x = build().bfloat16(), torch.randn(3, 64, dtype=torch.bfloat16)
    model, nested = patch(copy.deepcopy(stock)), torch.nested.nested_tensor([x, x[:2]])
    assert same_bits(model.lm_head(nested).unbind(), stock.lm_head(nested).unbind())
    assert same_bits(model.lm_head(x.to_sparse()), stock.lm_head(x.to_sparse()))


def test_hooks_a_replaced_forward_and_updated_weights_all_count():
    model, x = build().bfloat16(), torch.ones(1, 64, dtype=torch.bfloat16)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.forward = lambda x: x * 3
    patch(model)
    assert "forward" in report(model).skipped["model.layers.0.mlp.up_proj"] and (mlp.up_proj(x) == 3).all()
    mlp.down_proj.register_forward_hook(lambda module, args, out: out + 1)
    mlp.down_proj.weight.fill_(0.5)
    assert (mlp.down_proj(x) == 33).all()


def test_a_cpu_that_multiplies_halves_keeps_many_tokens_for_pytorch(monkeypatch, calls):
    monkeypatch.setattr(_halves, "host_unit", lambda unit=_halves.host_unit(): unit._replace(features="+amx-bf16"))  # noqa: B008
    stock, many = build("qwen3_moe", **QWEN_MOE).bfloat16(), torch.randn(1, 9, 64, dtype=torch.bfloat16)
    model = patch(copy.deepcopy(stock))
    assert same_bits(model.model.layers[0].mlp(many), stock.model.layers[0].mlp(many))
    assert same_bits(model.lm_head(many), stock.lm_head(many)) and not calls
    model.lm_head(many[:, :4])
    assert len(calls) == 1


def test_another_cpu_keeps_one_token_of_a_small_matrix_for_pytorch(monkeypatch, calls):
    monkeypatch.setattr(_halves, "host_unit", lambda unit=_halves.host_unit(): unit._replace(features=""))  # noqa: B008
    monkeypatch.setattr(_halves, "SMALL_MATRIX", 260 * 64)  # the size of lm_head
    model = patch(build().half())
    model(tokens(1, 1))
    assert len(calls) == 1
    model(tokens(1, 2))
    assert len(calls) == 1 + 15


@pytest.mark.parametrize("name", ["lm_head", "model.norm"])
def test_a_misspelt_back_end_raises_and_a_gpu_s_leaves_the_layer_to_pytorch(monkeypatch, name):
    model, x = build().half(), torch.ones(2, 64, dtype=torch.float16)
    stock, layer = model.get_submodule(name)(x), patch(model).get_submodule(name)
    monkeypatch.setenv("TOPKERN_BACKEND", "gluon")
    assert same_bits(layer(x), stock)
    monkeypatch.setenv("TOPKERN_BACKEND", "cpus")
    with pytest.raises(ValueError, match="TOPKERN_BACKEND"):
        layer(x)
