"""DeepSeek-V4's three kinds of attention against transformers' own, in FP32."""

import collections
import copy
import functools
import math
import pickle
import warnings

import pytest
import torch
import transformers

import topkern
from support.backends import DEVICE
from support.tiny_checkpoints import V4, randomised
from support.tiny_models import assert_close, build, feed, forward, generated, new_cache, tokens
from topkern._cli.answer import cache_argument
from topkern.transformers import _attention, patch, report, unpatch

IDS = tokens(2, 60)
LEFT, HOLES = torch.ones_like(IDS), torch.ones_like(IDS)
LEFT[1, :19] = 0
HOLES[0, 5:10] = HOLES[1, :3] = HOLES[1, 20:29] = 0
STEPS = [23, 15, 1, 1, 1, 6, 1, 1]  # entries close within steps, and on lone tokens
RATES = {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}}
COUNTS_TOKENS = hasattr(transformers.masking_utils, "create_compression_mask")

after_5_17 = pytest.mark.skipif(not COUNTS_TOKENS, reason="transformers 5.17 cannot do this with V4's cache")


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    warnings.filterwarnings("error", "topkern")


def v4(**changes):
    return randomised(build("deepseek_v4", "eager", **V4 | RATES | changes))


@functools.cache
def pair():
    return v4(), patch(v4())


@pytest.fixture
def calls(monkeypatch):
    counts = collections.Counter()
    for name in ("sparse_mla_decode", "dsa_prefill_topk", "dsa_decode_topk"):

        def counted(*args, name=name, operation=getattr(topkern, name), **kwargs):  # noqa: B008
            counts[name] += 1
            return operation(*args, **kwargs)

        monkeypatch.setattr(topkern, name, counted)
    return counts


def entries_of(layer):
    return layer.compressed_states if COUNTS_TOKENS else layer.compressed_kv


def test_generation_equals_stock_and_runs_on_the_kernels(calls):
    assert_close(*(generated(model, IDS, attention_mask=LEFT) for model in pair()))
    assert calls == {"sparse_mla_decode": 12, "dsa_prefill_topk": 1, "dsa_decode_topk": 3}
    window = "sparse MLA over a window of 16 tokens"
    assert [text for name, text in report(pair()[1]).replaced.items() if name.endswith("self_attn")] == [
        window,
        f"{window} and the 4 entries that its indexer picks, one for each 4 tokens",
        f"{window} and all entries, one for each 8 tokens",
    ]


@pytest.mark.parametrize("growth", ["dynamic", pytest.param("static", marks=after_5_17)])
@pytest.mark.parametrize("mask", [None, LEFT, HOLES], ids=["unpadded", "left", "holes"])
@pytest.mark.parametrize("steps", [STEPS, [1, 1, 1, 1, 3, 1, 9, 1]], ids=["long", "shorter-than-an-entry"])
def test_steps_of_any_size(growth, mask, steps, calls):
    assert_close(*(feed(model, new_cache(model, growth, 50), IDS, steps, mask) for model in pair()))
    assert calls["sparse_mla_decode"] == 3 * len(steps)


@pytest.mark.parametrize("mask", [None, HOLES], ids=["unpadded", "holes"])
def test_every_position_without_a_cache(mask):
    assert_close(*(model(IDS, attention_mask=mask, use_cache=False).logits for model in pair()))


def test_the_real_widths_and_rates_with_yarn():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    model = v4(
        head_dim=512,
        qk_rope_head_dim=64,
        index_head_dim=128,
        sliding_window=128,
        compress_rates=None,
        rope_parameters=rope,
    )
    ids, steps = tokens(1, 258), [126, 1, 1, 1, 126, 1, 1]
    expected = feed(model, new_cache(model), ids, steps)
    assert_close(feed(patch(model), new_cache(model), ids, steps), expected)


@pytest.mark.parametrize(("ratio", "second"), [(4, 18.25), (128, 35)], ids=["overlapping", "plain"])
def test_pooling_weighs_each_channel_s_tokens_by_their_gates(ratio, second):
    """In groups of two: first halves are 1 to 4 and second halves 10 to 40, and only the 20 has a gate, ln 3."""
    model = v4(num_hidden_layers=1, compress_ratios=[ratio], compress_rates=dict.fromkeys(RATES["compress_rates"], 2))
    compressor, cache = model.model.layers[0].self_attn.compressor, new_cache(model)
    values, gates = torch.zeros(2, 1, 4, compressor.kv_proj.out_features, device=DEVICE)
    values[0, :, 0] = torch.arange(1, 5)
    values[0, :, -64], gates[0, 1, -64] = 10 * torch.arange(1, 5), math.log(3)
    compressor.position_bias.zero_()
    compressor.kv_norm = torch.nn.Identity()
    for projection, rows in ((compressor.kv_proj, values), (compressor.gate_proj, gates)):
        steps = iter(rows.split([3, 1], 1))
        projection.register_forward_hook(lambda *_, steps=steps: next(steps))
    feed(patch(model), cache, IDS[:1], [3, 1])
    assert entries_of(cache.layers[0])["compressor"][0, :, 0].tolist() == pytest.approx([17.5, second])
    assert "model.layers.0.self_attn" in report(model).replaced


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"num_beams": 2, "use_cache": False},
        pytest.param({"num_beams": 2, "cache_implementation": "static"}, marks=after_5_17),
    ],
    ids=str,
)
def test_beams(options):
    assert_close(*(generated(model, IDS[:, :30], 7, attention_mask=LEFT[:, :30], **options) for model in pair()))


@after_5_17
def test_rejected_drafts_are_cropped_across_an_entry():
    def run(model):
        (cache := new_cache(model)).activate_past_recording()
        feed(model, cache, IDS, [30, 5], HOLES)
        cache.crop(-4)
        return feed(model, cache, IDS.flip(1), [1, 1, 4], HOLES)

    assert_close(*map(run, pair()))


def test_a_step_moves_no_entry_until_the_cache_is_full(monkeypatch):
    monkeypatch.setattr(_attention, "LEAST_SPARE_TOKENS", 1)
    (stock, patched), ids, steps, addresses, logits = pair(), tokens(2, 264), [190, 58, 4, 4, 4, 4], [], []
    cache = new_cache(patched)
    for size in steps:
        logits.append(feed(patched, cache, ids, [size]))
        addresses.append(tuple(x.data_ptr() for x in entries_of(cache.layers[1]).values()))
    assert len(addresses[0]) == 2 and len(set(addresses[:4])) == 1 and addresses[5] == addresses[4] != addresses[3]
    assert_close(torch.cat(logits, 1), feed(stock, new_cache(stock), ids, steps))


def test_a_cache_can_be_copied_and_pass_between_stock_and_patched():
    def run(first, second):
        cache = new_cache(first)
        logits = [feed(first, cache, IDS, [30, 1], HOLES), feed(second, cache, IDS, [1, 4], HOLES)]
        twins = [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
        return torch.cat([*logits, *(feed(first, each, IDS, [3, 1], HOLES) for each in (cache, *twins))], 1)

    stock, patched = pair()
    expected = run(stock, stock)
    assert_close(run(patched, stock), expected)
    assert_close(run(stock, patched), expected)


@pytest.mark.parametrize("part", ["compressor", "compressor.indexer", "compressor.indexer.scorer"])
def test_a_hook_on_what_is_not_called_leaves_the_layer_to_transformers(part, calls):
    model, name = patch(v4()), "model.layers.1.self_attn"
    seen = []
    model.get_submodule(f"{name}.{part}").register_forward_hook(lambda *_: seen.append(1))
    assert_close(forward(model, None, IDS), forward(pair()[0], None, IDS))
    assert seen == [1] and calls == {"sparse_mla_decode": 2}
    assert report(model).skipped[name] == f"its {part.rpartition('.')[2]} has hooks"
    assert "sliding window" not in report(patch(model)).skipped[name]


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda mask: mask - 0.5 * torch.eye(20), "adds a bias"), (torch.zeros_like, "shows more than a window")],
    ids=["bias", "no-window"],
)
def test_an_unusual_mask_is_left_to_transformers(change, reason):
    distance = torch.arange(20)[:, None] - torch.arange(20)
    mask = change(torch.where((distance >= 0) & (distance < 16), 0, -1e30)).expand(2, 1, 20, 20).to(DEVICE)
    masks = {"sliding_attention": mask, "compression": torch.arange(21, device=DEVICE).expand(2, -1)}
    stock, patched = pair()
    with pytest.warns(UserWarning, match=f"since the attention mask {reason}"):
        assert_close(*(model(IDS[:, :20], attention_mask=masks).logits for model in (patched, stock)))


def test_a_mask_of_another_width_is_refused():
    masks = {"sliding_attention": torch.zeros(2, 1, 4, 3, device=DEVICE)}
    with pytest.raises(ValueError, match="the attention mask has 3 columns, but the cache gives 4 tokens"):
        pair()[1](IDS[:, :4], attention_mask=masks)


def test_attention_weights_and_gradients_come_from_transformers(calls):
    stock, patched = v4(), patch(v4())
    with pytest.warns(UserWarning, match="attention weights were asked for"):
        assert_close(*(model(IDS, output_attentions=True).attentions for model in (patched, stock)))
    with torch.enable_grad():
        for model in (stock, patched):
            model(IDS, labels=IDS).loss.backward()
    assert_close(*(model.model.layers[1].self_attn.compressor.position_bias.grad for model in (patched, stock)))
    assert not calls and torch.equal(unpatch(patched)(IDS).logits, stock(IDS).logits) and not calls


@after_5_17
@pytest.mark.thorough
def test_a_static_step_compiles_to_one_graph():
    stock, patched = pair()
    cache = new_cache(patched, "static", 50)
    feed(patched, cache, IDS, [30, 1])
    step = torch.compile(
        lambda ids: patched(ids, **cache_argument(patched, cache)).logits, fullgraph=True, backend="eager"
    )
    assert_close(step(IDS[:, 31:32]), feed(stock, new_cache(stock), IDS, [30, 1, 1])[:, 2:])
