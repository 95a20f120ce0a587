"""Whatever wraps, replaces, edits or differentiates a layer has the effect that it has on a stock model."""

import contextlib
import copy
import functools
import sys

import accelerate
import pytest
import torch
import transformers
from transformers.integrations import moe

from support.backends import DEVICE
from support.tiny_checkpoints import V4, make_fp8
from support.tiny_models import assert_close, build, cache_argument, feed, new_cache, tokens
from topkern.transformers import load, patch, report, unpatch

pytestmark = pytest.mark.filterwarnings("ignore:topkern leaves latent attention")

IDS = tokens(2, 16)
ATTENTION, EXPERTS = "model.layers.1.self_attn", "model.layers.1.mlp.experts"
KV_B = f"{ATTENTION}.kv_b_proj"


def steps(model):
    return feed(model, new_cache(model), IDS, [14, 1, 1])


def halved(result):
    return (result[0] / 2, *result[1:]) if isinstance(result, tuple) else result / 2


def hook(module):
    module.register_forward_hook(lambda module, args, result: halved(result))


def pre_hook(module):
    module.register_forward_pre_hook(lambda module, args: halved(args))


def wrap_forward(module):
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda *args, **kwargs: halved(inner(*args, **kwargs)))


def replace_forward(module):
    module.forward = lambda *args, **kwargs: halved(type(module).forward(module, *args, **kwargs))


class Halving(torch.nn.Module):
    def forward(self, weight):
        return weight / 2


def parametrise(module):
    torch.nn.utils.parametrize.register_parametrization(module, next(module.named_parameters())[0], Halving())


def replace_activation(module):
    module.act_fn = torch.nn.GELU()


def subclass_indexer(module):
    module.indexer.__class__ = type("OtherIndexer", (type(module.indexer),), {})


def replace_expansion(module):
    module.expand_kv = lambda *latents: halved(type(module).expand_kv(module, *latents))


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    ("kind", "name", "change"),
    [
        *(("deepseek_v3", KV_B, change) for change in (hook, pre_hook, wrap_forward, parametrise)),
        *(("deepseek_v3", EXPERTS, change) for change in (wrap_forward, parametrise, replace_activation)),
        *(("deepseek_v3", ATTENTION, change) for change in (replace_forward, replace_expansion)),
        *(("deepseek_v3", f"{EXPERTS}.act_fn", change) for change in (hook, wrap_forward)),
        ("deepseek_v32", KV_B, hook),
        ("deepseek_v32", ATTENTION, wrap_forward),
        ("deepseek_v32", ATTENTION, subclass_indexer),
        *(("llama", ATTENTION, change) for change in (wrap_forward, replace_forward)),
    ],
)
def test_a_change_counts_before_or_after_the_patch(kind, name, change, before):
    stock, model, budget = build(kind), build(kind), 64 if kind == "llama" else None
    change(stock.get_submodule(name))
    if before:
        change(model.get_submodule(name))
    patch(model, quest_budget=budget)
    if not before:
        change(model.get_submodule(name))
    assert_close(steps(model), steps(stock))
    assert_close(steps(unpatch(model)), steps(stock))


@pytest.mark.parametrize("name", [KV_B, EXPERTS])
def test_a_class_that_other_code_changes(name, monkeypatch):
    stock, model = build("deepseek_v3"), patch(build("deepseek_v3"))
    own = (kind := type(model.get_submodule(name))).forward
    monkeypatch.setattr(kind, "forward", functools.wraps(own)(lambda *args: own(*args) * 1.1))
    assert_close(steps(model), steps(stock))


def test_a_hook_on_every_module():
    def shift(module, args, result):
        return result + 0.1 if type(module) is torch.nn.Linear else None

    stock, model = build("deepseek_v3"), patch(build("deepseek_v3"))
    with torch.nn.modules.module.register_module_forward_hook(shift):
        assert_close(steps(model), steps(stock))


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    ("kind", "implementation"),
    [("llama", "sdpa"), ("deepseek_v3", "sdpa"), ("deepseek_v3", "eager"), ("deepseek_v4", "eager")],
)
def test_an_attention_function_of_the_user_s(kind, implementation, before, monkeypatch):
    stock, model = (build(kind, implementation, **(V4 if kind == "deepseek_v4" else {})) for _ in range(2))
    budget = 64 if kind == "llama" else None
    patch(model, quest_budget=budget)
    if implementation == "eager":
        home, name = vars(sys.modules[type(model).__module__]), "eager_attention_forward"
    else:
        home, name = transformers.AttentionInterface._global_mapping, implementation
    monkeypatch.setitem(home, name, lambda *args, own=home[name], **kwargs: halved(own(*args, **kwargs)))
    if before:
        with pytest.warns(match="replaced nothing") if budget else contextlib.nullcontext():
            patch(model, quest_budget=budget)
    assert_close(steps(model), steps(stock))
    assert "is not transformers' own" in report(model).skipped[ATTENTION]


def test_an_experts_function_of_the_user_s():
    moe.ExpertsInterface.register("halved", lambda *args: halved(moe.batched_mm_experts_forward(*args)))
    stock, model = build("deepseek_v3"), patch(build("deepseek_v3"))
    for each in (stock, model):
        each.config._experts_implementation = "halved"
    assert_close(steps(model), steps(stock))
    assert "halved" in report(model).skipped[EXPERTS] and EXPERTS in report(patch(model)).skipped


@pytest.mark.parametrize("kind", ["llama", "deepseek_v32"])
def test_hooks_on_attention_get_the_real_cache(kind):
    model, seen = patch(build(kind), quest_budget=64 if kind == "llama" else None), []
    attention, cache = model.get_submodule(ATTENTION), new_cache(model)
    (name,) = cache_argument(model, cache)
    attention.register_forward_pre_hook(lambda module, args, kwargs: seen.append(kwargs[name]), with_kwargs=True)
    attention.register_forward_hook(lambda module, args, kwargs, out: seen.append(kwargs[name]), with_kwargs=True)
    feed(model, cache, IDS, [14, 1])
    assert seen == [cache] * 4


def test_the_report_follows_a_hook():
    model = patch(build("deepseek_v3"))
    with model.get_submodule(KV_B).register_forward_hook(lambda *_: None):
        assert report(model).skipped[ATTENTION] == "kv_b_proj has hooks"
    assert ATTENTION in report(model).replaced


def test_a_projection_with_no_weight_is_skipped():
    model = build("deepseek_v3")
    del model.get_submodule(KV_B).weight
    assert "packed" in report(patch(model)).skipped[ATTENTION]


def test_offloading_after_the_patch():
    assert_close(steps(accelerate.cpu_offload(patch(build("deepseek_v3")), DEVICE)), steps(build("deepseek_v3")))


def test_hooks_that_only_move_inputs_leave_a_layer_served():
    model = build("deepseek_v3")
    accelerate.hooks.attach_align_device_hook(model, execution_device=DEVICE)
    assert_close(steps(patch(model)), steps(build("deepseek_v3")))
    assert not report(model).skipped


@pytest.fixture
def fp8_pair(tmp_path):
    build("deepseek_v3").save_pretrained(tmp_path)
    return make_fp8(tmp_path), load(tmp_path).to(DEVICE)


def test_absorbed_fp8_weights_follow_every_update(fp8_pair):
    stock, model = fp8_pair
    ours, scales = model.get_submodule(KV_B), f"{KV_B}.weight_scale_inv"
    updates = [
        (2, lambda: ours.weight_scale_inv.data.mul_(2)),
        (-1, lambda: ours.weight.data.view(torch.uint8).bitwise_xor_(128)),
        (0.25, lambda: model.load_state_dict({scales: ours.weight_scale_inv / 4}, strict=False)),
    ]
    steps(model)
    for factor, update in updates:
        update()
        stock.get_submodule(KV_B).weight.mul_(factor)
        assert_close(steps(model), steps(stock))


def test_an_adapter_around_an_fp8_projection(fp8_pair):
    for model in fp8_pair:
        model.set_submodule(KV_B, torch.nn.Sequential(model.get_submodule(KV_B), torch.nn.PReLU(device=DEVICE)))
        model.load_state_dict({f"{KV_B}.1.weight": torch.tensor([0.6])}, strict=False)
    assert_close(*map(steps, fp8_pair))


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("source", ["weights", "earlier steps", "cache", "hook"])
def test_gradients_of_one_token_steps(kind, source):
    def gradient(model):
        model.requires_grad_(source in ("weights", "earlier steps"))
        cache, leaf = new_cache(model), model.model.embed_tokens.weight
        with torch.set_grad_enabled(source == "earlier steps"):
            feed(model, cache, IDS, [13, 1])
        if source == "cache":
            leaf = cache.layers[0].keys = cache.layers[0].keys.clone().requires_grad_()
        if source == "hook":
            leaf = torch.ones((), device=DEVICE, requires_grad=True)
            query = next(model.get_submodule(ATTENTION).children())
            query.register_forward_hook(lambda module, args, result: result + leaf)
        with torch.enable_grad():
            loss = feed(model, cache, IDS, [1]).square().mean()
        return torch.autograd.grad(loss, leaf), feed(model, cache, IDS, [1])

    assert_close(gradient(patch(build(kind), quest_budget=64 if kind == "llama" else None)), gradient(build(kind)))


@pytest.mark.parametrize(("cache", "window"), [("static", None), ("static", 100), ("dynamic", 100)])
def test_a_gradient_step_between_others_in_each_kind_of_cache(cache, window):
    def run(model):
        feed(model, held := new_cache(model, cache, 20), IDS, [13, 1])
        with torch.enable_grad():
            loss = model(IDS[:, 14:15], **cache_argument(model, held)).logits.square().mean()
        return torch.autograd.grad(loss, model.model.embed_tokens.weight), feed(model, held, IDS, [1])

    stock = build("mistral", sliding_window=window)
    assert_close(run(patch(copy.deepcopy(stock), quest_budget=64)), run(stock))
