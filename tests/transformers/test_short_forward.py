"""The shorter forward that Quest layers take on a CPU, against the modules' own."""

import pickle

import pytest
import torch
from transformers.models.llama import modeling_llama

from support.backends import ON_GPU, needs_vectors
from support.tiny_models import BUDGET, assert_close, build, feed, new_cache, tokens
from topkern.transformers import _pages, _short, patch

pytestmark = [needs_vectors, pytest.mark.skipif(ON_GPU, reason="the models are on the GPU")]

IDS, SIZES = tokens(2, 130), [100, 1, 1, 5, 1, 1]
FORMS = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": {"layer_types": ["full_attention"] * 2},
    "phi3": {"num_key_value_heads": 4, "partial_rotary_factor": 0.5},
    "smollm3": {"no_rope_layers": [1, 0]},
}


def run(model, kind="dynamic", mask=None):
    """The logits, what the first layer's submodules were called with, and that layer's keys."""
    calls, cache = [], new_cache(model, kind)
    for name, part in model.model.layers[0].self_attn.named_children():
        part.register_forward_pre_hook(lambda _, args, name=name: calls.append((name, args[0].shape)))
    return feed(model, cache, IDS, SIZES, mask), sorted(calls), cache.layers[0].keys


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", FORMS)
def test_it_has_the_bits_and_calls_the_hooks_of_the_own_forward(form, dtype, monkeypatch):
    short = run(patch(build(form, **FORMS[form]).to(dtype), quest_budget=BUDGET))
    monkeypatch.setattr(_short, "serves", lambda *args: False)
    own = run(patch(build(form, **FORMS[form]).to(dtype), quest_budget=BUDGET))
    assert torch.equal(short[0], own[0]) and short[1] == own[1] and torch.equal(short[2], own[2])


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
def test_each_one_token_step_is_two_operations(kind, padded):
    model, mask = patch(build(), quest_budget=BUDGET), torch.ones_like(IDS)
    mask[1, :7] = not padded
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(model, kind, mask)
    names = [event.name for event in profile.events()]
    assert names.count("topkern::_append_token") == names.count("topkern::_sketch_decode") == 2 * SIZES.count(1)


def test_a_rotary_function_from_elsewhere_is_called(monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, -k))
    assert_close(run(patch(build(), quest_budget=10**6))[0], run(build())[0])


def test_a_pickled_cache_goes_on_where_it_was():
    model = patch(build(), quest_budget=BUDGET)
    feed(model, cache := new_cache(model), IDS, [100, 1, 1])
    twin = pickle.loads(pickle.dumps(cache))
    assert torch.equal(feed(model, twin, IDS, [1, 5, 1]), feed(model, cache, IDS, [1, 5, 1]))


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_what_new_pages_hold_never_matters(kind, monkeypatch):
    def beams(model):
        mask = (IDS % 7 > 0) | (torch.arange(130) == 0)
        first = feed(model, cache := new_cache(model, kind), IDS, SIZES, mask)
        cache.reorder_cache(rows := torch.tensor([1, 1, 0]))
        return torch.cat([first[rows], feed(model, cache, IDS[rows], [1, 3, 1], mask[rows])], 1)

    model, empty = patch(build(), quest_budget=BUDGET), _pages._empty
    expected = beams(model)
    monkeypatch.setattr(_pages, "_empty", lambda *args: empty(*args).view(torch.uint8).fill_(255).view(args[1]))
    assert torch.equal(beams(model), expected)
