"""MLA and DSA models against transformers' own, in FP32."""

import collections
import copy
import functools
import pickle
import warnings

import pytest
import torch
import transformers

import topkern
from support.backends import running_on
from support.tiny_models import LATENT, assert_close, build, feed, forward, generated, new_cache, tokens
from topkern._cli.answer import cache_argument
from topkern.transformers import _attention, _latent, patch, report, unpatch

IDS = tokens(2, 40)
LEFT, HOLES = torch.ones_like(IDS), torch.ones_like(IDS)
LEFT[1, :23] = 0  # leaves fewer tokens than index_topk at first
HOLES[0, 5:9] = HOLES[1, :3] = HOLES[1, 20:29] = 0
STEPS = [20, 10, 1, 1, 3, 1]
OPERATIONS = ("mla_decode", "sparse_mla_prefill", "sparse_mla_decode", "dsa_prefill_topk", "dsa_decode_topk")
TAKES_ANY_MASK = not hasattr(transformers.masking_utils, "create_compression_mask")

one_of_each = pytest.mark.parametrize("kind", ["deepseek_v3", "glm_moe_dsa"])


@pytest.fixture(autouse=True)
def no_unexpected_fallback():
    warnings.filterwarnings("error", "topkern")


@functools.cache
def pair(kind, implementation="sdpa"):
    return build(kind, implementation), patch(build(kind, implementation))


@pytest.fixture
def calls(monkeypatch):
    counts = collections.Counter()
    for name in OPERATIONS:

        def counted(*args, name=name, operation=getattr(topkern, name), **kwargs):  # noqa: B008
            counts[name] += 1
            return operation(*args, **kwargs)

        monkeypatch.setattr(topkern, name, counted)
    return counts


def test_every_served_class_is_tested():
    assert {type(pair(kind)[0].model.layers[0].self_attn).__name__ for kind in LATENT} == _latent.SERVED_CLASSES


@pytest.mark.parametrize("kind", LATENT)
def test_generation_equals_stock_and_runs_on_the_kernels(kind, calls):
    stock, patched = pair(kind)
    assert_close(generated(patched, IDS, attention_mask=LEFT), generated(stock, IDS, attention_mask=LEFT))
    layers, sparse = len(stock.model.layers), "index_topk" in LATENT[kind]
    expected = dict(zip(OPERATIONS[1:], (layers, 3 * layers, 2, 6), strict=True)) if sparse else {"mla_decode": 6}
    assert calls == expected and not report(patched).skipped


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32"])
def test_the_real_widths_with_yarn(kind):
    rope = {"rope_type": "yarn", "factor": 4.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 256}
    model = build(kind, kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64, index_head_dim=128, rope_parameters=rope)
    expected, cache = feed(model, new_cache(model), IDS, [30, 1]), new_cache(model)
    assert_close(feed(patch(model), cache, IDS, [30, 1]), expected)
    assert cache.layers[0].keys.stride(2) == cache.layers[0].values.stride(2) == 576
    assert "576 cached values" in str(report(model))


@one_of_each
@pytest.mark.parametrize(("implementation", "growth"), [("sdpa", "dynamic"), ("eager", "static"), ("sdpa", "static")])
@pytest.mark.parametrize("mask", [None, HOLES], ids=["unpadded", "holes"])
def test_steps_of_any_size(kind, implementation, growth, mask):
    expected, actual = (feed(m, new_cache(m, growth, 50), IDS, STEPS, mask) for m in pair(kind, implementation))
    assert_close(actual, expected)


@one_of_each
def test_a_prompt_shorter_than_index_topk(kind):
    assert_close(*(feed(m, new_cache(m), IDS, [1, 1, 8, 1, 1, 1]) for m in pair(kind)))


@one_of_each
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}], ids=str)
def test_beams(kind, options):
    assert_close(*(generated(m, IDS, attention_mask=LEFT, num_beams=2, **options) for m in pair(kind)))


@one_of_each
def test_a_step_moves_nothing_until_the_cache_is_full(kind, monkeypatch):
    monkeypatch.setattr(_attention, "LEAST_SPARE_TOKENS", 1)
    (stock, patched), ids, addresses, logits = pair(kind), tokens(2, 70), [], []
    cache = new_cache(patched)
    for size in [50, 12, 1, 1, 1, 1]:
        logits.append(feed(patched, cache, ids, [size]))
        layer = cache.layers[0]
        held = [x for x in (*vars(layer).values(), *getattr(layer, "compressed_states", {}).values()) if is_rows(x)]
        addresses.append(frozenset(x.untyped_storage().data_ptr() for x in held))
    assert len(addresses[0]) == 1 + (kind == "glm_moe_dsa")
    assert len(set(addresses[:4])) == 1 and addresses[4] == addresses[5] != addresses[3]
    assert_close(torch.cat(logits, 1), feed(stock, new_cache(stock), ids, [50, 12, 1, 1, 1, 1]))


def is_rows(x):
    return torch.is_tensor(x) and x.dim() > 2


@one_of_each
def test_the_cache_can_be_edited_and_copied(kind):
    def run(model):
        cache = new_cache(model)
        with torch.inference_mode():
            logits = [feed(model, cache, IDS, [30, 1], HOLES)]
        logits.append(feed(model, cache, IDS, [1], HOLES))
        twins = [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
        cache.crop(-2)
        logits += [feed(model, each, IDS.flip(1), [1, 1], HOLES) for each in (cache, *twins)]
        cache.batch_select_indices(torch.tensor([1, 0]))
        return torch.cat([*logits, feed(model, cache, IDS, [1], HOLES.flip(0))], 1)

    assert_close(*map(run, pair(kind)))


@one_of_each
def test_a_static_cache_can_be_reset_and_refuses_too_much(kind):
    stock, patched = pair(kind)
    cache = new_cache(patched, "static", 32)
    feed(patched, cache, IDS.flip(1), [30, 1])
    cache.reset()
    assert_close(feed(patched, cache, IDS, [30, 1, 1]), feed(stock, new_cache(stock), IDS, [30, 1, 1]))
    with pytest.raises(ValueError, match="holds 32 tokens, got 33"):
        feed(patched, cache, IDS, [1])


@one_of_each
def test_a_cache_that_a_stock_model_filled(kind):
    warnings.filterwarnings("ignore", ".*already holds expanded keys")  # DSA in transformers 5.17
    stock, patched = pair(kind)
    cache = new_cache(stock)
    feed(stock, cache, IDS, [30], LEFT)
    assert_close(feed(patched, copy.deepcopy(cache), IDS, [1, 2], LEFT), feed(stock, cache, IDS, [1, 2], LEFT))


@one_of_each
def test_a_custom_cache_is_left_to_transformers(kind, calls):
    class Custom(transformers.DynamicCache):
        def update(self, *args, **kwargs):
            return super().update(*args, **kwargs)

    stock, patched = pair(kind)
    with pytest.warns(UserWarning, match="of a custom class"):
        actual = feed(patched, Custom(config=stock.config), IDS, [30, 1], LEFT)
    assert_close(actual, feed(stock, new_cache(stock), IDS, [30, 1], LEFT))
    assert not calls


@pytest.mark.skipif(TAKES_ANY_MASK, reason="this transformers masks packed sequences like any others")
def test_packed_sequences_are_left_to_transformers():
    stock, patched = pair("deepseek_v32")
    bounds = torch.tensor([0, 25, 40], dtype=torch.int32, device=IDS.device)
    positions = torch.cat([torch.arange(25), torch.arange(15)])[None].to(IDS.device)
    packing = {"position_ids": positions, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "use_cache": False}
    with pytest.warns(UserWarning, match="packed into one row"):
        assert_close(patched(IDS[:1], **packing).logits, stock(IDS[:1], **packing).logits)


@one_of_each
def test_attention_weights_are_transformers_own(kind):
    stock, patched = pair(kind, "eager")
    with pytest.warns(UserWarning, match="weights were asked for"):
        actual = patched(IDS, output_attentions=True).attentions
    assert_close(actual, stock(IDS, output_attentions=True).attentions)


@one_of_each
@pytest.mark.parametrize("shape", ["window", "scattered", "bias"])
def test_custom_masks(kind, shape):
    if kind == "glm_moe_dsa" and not TAKES_ANY_MASK:
        pytest.skip("this transformers gives a DSA model no 4-D mask")
    if shape == "bias":
        warnings.filterwarnings("ignore", ".*adds a bias")
    seen = torch.ones(31, 31, dtype=torch.bool, device=IDS.device).tril()
    if shape == "window":
        seen = seen.triu(-19)
    seen[20:, 3:6] &= shape != "scattered"
    mask = torch.where(seen, torch.arange(31.0, device=IDS.device) / -9 * (shape == "bias"), -1e30).expand(2, 1, -1, -1)

    def run(model):
        cache = new_cache(model)
        first = forward(model, cache, IDS[:, :30], mask[:, :, :30, :30])
        return (
            first if shape == "bias" and IDS.is_cuda else (first, forward(model, cache, IDS[:, 30:31], mask[:, :, 30:]))
        )

    assert_close(*map(run, pair(kind, "eager")))


@one_of_each
@pytest.mark.parametrize("cached", [0, 20])
def test_gradients_are_transformers_own(kind, cached):
    def run(model):
        cache, rest = new_cache(model), IDS[:, cached:].contiguous()
        if cached:
            feed(model, cache, IDS, [cached])
        with torch.enable_grad():
            model(rest, labels=rest, **cache_argument(model, cache)).loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}, cache.layers[0].keys.shape[1]

    (expected, cached_heads), (actual, _) = run(build(kind)), run(patch(build(kind)))
    if cached and cached_heads > 1:  # 5.17 caches a DSA model's expanded keys, which cuts them off from kv_b_proj
        expected = {name: gradient for name, gradient in expected.items() if "kv_b_proj" not in name}
    assert_close({name: actual[name] for name in expected}, expected)


@one_of_each
def test_unpatch_restores_every_bit_and_spares_a_copy(kind):
    stock, patched = pair(kind)
    twin = pickle.loads(pickle.dumps(patched))
    expected = generated(patched, IDS, 2)
    assert torch.equal(generated(twin, IDS, 2), expected)
    assert torch.equal(generated(unpatch(twin), IDS, 2), generated(stock, IDS, 2))
    assert all(vars(a).keys() == vars(b).keys() for a, b in zip(twin.modules(), stock.modules(), strict=True)
               if hasattr(a, "layer_idx") or hasattr(a, "has_gate"))  # fmt: skip
    assert torch.equal(generated(patched, IDS, 2), expected)


def test_a_layer_that_cannot_be_absorbed_still_shares_indices():
    stock, model = pair("glm_moe_dsa")[0], build("glm_moe_dsa")
    attention = model.model.layers[1].self_attn
    attention.kv_b_proj = torch.nn.Sequential(attention.kv_b_proj)
    assert "kv_b_proj is a Sequential" in report(patch(model)).skipped["model.layers.1.self_attn"]
    assert_close(generated(model, IDS, attention_mask=LEFT), generated(stock, IDS, attention_mask=LEFT))


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_stays_near_float32(kind, autocast):
    model = build(kind, num_hidden_layers=1, index_topk=64)  # no choice that rounding could flip
    expected = feed(model, new_cache(model), IDS, [30, 1, 1])
    patch(model if autocast else model.bfloat16())
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        actual = feed(model, new_cache(model), IDS, [30, 1, 1])
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("kind", ["deepseek_v3", "deepseek_v32"])
def test_triton_kernels_take_the_cache(kind):
    model, ids, mask = build(kind, num_hidden_layers=1, index_topk=4), IDS[:, 17:], LEFT[:, 20:]
    expected = feed(model, new_cache(model), ids, [8, 1], mask)
    with running_on("triton"):
        assert_close(feed(patch(model), new_cache(model, "static", 16), ids, [8, 1], mask), expected)


@pytest.mark.parametrize(
    ("kind", "compiler"),
    [("deepseek_v3", "eager"), *(pytest.param(kind, "aot_eager", marks=pytest.mark.slow) for kind in LATENT)],
)
@pytest.mark.thorough
def test_static_decode_steps_compile_to_one_graph(kind, compiler):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    actual = generated(
        patch(build(kind)), IDS, attention_mask=LEFT, cache_implementation="static", compile_config=config
    )
    assert_close(actual, generated(pair(kind)[0], IDS, attention_mask=LEFT))
    assert len(graphs) == 1 and "mla_decode" in graphs[0] and "topkern.fused_moe" in graphs[0]
