"""The paged cache under masks, beams and edits, against plain Quest over transformers' own cache."""

import copy
import random

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import topkern
from support.backends import ON_GPU, needs_gpu
from support.tiny_models import (
    BUDGET,
    assert_close,
    build,
    cache_argument,
    feed,
    forward,
    generated,
    new_cache,
    tokens,
    with_plain_quest,
)
from topkern.transformers import _quest, patch, unpatch

pytestmark = pytest.mark.filterwarnings("error:topkern decodes densely")
either_cache = pytest.mark.parametrize("kind", ["dynamic", "static"])
needs_cpu = pytest.mark.skipif(ON_GPU, reason="on a GPU this is a device-side assertion, which would end the process")

IDS = tokens(3, 160)
HIDDEN = {
    "left": [(1, 0, 7), (2, 0, 37)],
    "right": [(1, 95, 110), (2, 70, 110)],
    "holes": [(0, 20, 41), (1, 0, 3), (1, 50, 51), (2, 109, 112), (0, 113, 114)],
}


def mask_of(name):
    mask = torch.ones_like(IDS)
    for row, start, end in HIDDEN.get(name, ()):
        mask[row, start:end] = 0
    return None if name is None else mask


@pytest.fixture(autouse=True)
def pages_from_the_first_step(monkeypatch):
    """As for long prompts."""
    monkeypatch.setattr(_quest, "SHORT_PROMPT", 0)


@pytest.fixture(scope="module")
def stock():
    return build()


@pytest.fixture(scope="module")
def plain(stock):
    return with_plain_quest(stock)


@pytest.fixture(scope="module")
def model():
    return patch(build(), quest_budget=BUDGET)


@either_cache
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("hidden", [None, *HIDDEN])
def test_turns_under_a_mask(plain, kind, implementation, hidden):
    model, sizes = patch(build(implementation=implementation), quest_budget=BUDGET), [60, 50, 1, 1, 1, 1, 20, 1, 1]
    expected = feed(plain, new_cache(plain), IDS, sizes, mask_of(hidden))
    assert_close(feed(model, new_cache(model, kind), IDS, sizes, mask_of(hidden)), expected)


@pytest.mark.parametrize("implementation", [None, "static"])
def test_a_padded_request_equals_itself_alone(model, implementation):
    ids, mask = IDS[:, :140], mask_of("left")[:, :140]
    batch = generated(model, ids, 18, attention_mask=mask, cache_implementation=implementation)
    for row in range(3):
        assert_close(batch[row], generated(model, ids[row][mask[row] == 1][None], 18)[0])


@pytest.mark.parametrize("implementation", [None, "static"])
def test_beams(model, plain, implementation):
    options = {"attention_mask": mask_of("left")[1:, :126], "num_beams": 3}
    actual = generated(model, IDS[1:, :126], 6, cache_implementation=implementation, **options)
    assert_close(actual, generated(plain, IDS[1:, :126], 6, **options))


@pytest.mark.skipif(ON_GPU, reason="on a GPU, telling that no token moves would take a sync")
def test_a_static_cache_summarises_only_what_a_turn_adds(model, monkeypatch):
    cache, counts, update = new_cache(model, "static"), [], topkern.sketch_update
    feed(model, cache, IDS, [70, 1])
    monkeypatch.setattr(topkern, "sketch_update", lambda *a, **k: counts.append(k["new_lens"]) or update(*a, **k))
    feed(model, cache, IDS, [20])
    assert set(counts) == {20}
    (keys, _, sketch, table, lens), _ = cache.layers[0].pages.views()
    update(keys, anew := sketch.clone(), table, lens)
    assert torch.equal(sketch, anew)


@either_cache
@pytest.mark.parametrize("selection", ["tokens", "pages"])
def test_nothing_is_summarised_while_the_budget_covers_the_cache(stock, kind, selection):
    model, sizes = patch(build(), quest_budget=BUDGET, selection=selection), [60, 1, 2, 1]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_close(feed(model, new_cache(model, kind, BUDGET), IDS, sizes), feed(stock, new_cache(stock), IDS, sizes))
    assert not [event.name for event in profile.events() if "sketch" in event.name or "quest_update" in event.name]


@either_cache
@pytest.mark.parametrize("selection", ["tokens", "pages"])
def test_steps_go_on_across_the_budget(stock, kind, selection):
    model, plain = patch(build(), quest_budget=BUDGET, selection=selection), with_plain_quest(stock, selection)
    sizes, mask = [60, *[1] * 8, 30, 1, 1], mask_of("left")
    assert_close(feed(model, new_cache(model, kind), IDS, sizes, mask), feed(plain, new_cache(plain), IDS, sizes, mask))


def test_assisted_decoding(model, plain):
    ids = IDS[:1, :30].repeat(1, 4)
    assert_close(*(generated(each, ids, 8, prompt_lookup_num_tokens=3) for each in (model, plain)))


@pytest.mark.parametrize("empty", [transformers.DynamicCache, lambda: new_cache(build(), "static")])
def test_generate_continues_a_given_cache(model, plain, empty):
    def two_turns(model, cache):
        first = model.generate(IDS[:, :100], max_new_tokens=3, **cache_argument(model, cache))
        return generated(model, torch.cat([first, IDS[:, 100:120]], 1), **cache_argument(model, cache))

    assert_close(two_turns(model, empty()), two_turns(plain, transformers.DynamicCache()))


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_edits(model, plain, seed):
    rng, ours, theirs = random.Random(seed), new_cache(model), new_cache(plain)
    mask, padded = torch.ones_like(IDS[:, :0]), seed % 3 > 0
    for step in range(30):
        edit = "long" if mask.shape[1] < 90 else rng.choice(["none"] * 4 + ["long", "crop", "rows", "copy", "read"])
        if edit == "crop":
            count = rng.choice([1, 15, 16, 40])
            ours.crop(-count), theirs.crop(-count)
            mask = mask[:, :-count]
        elif edit == "rows":
            rows = torch.tensor(rng.choices(range(len(mask)), k=rng.randint(1, 3)), device=mask.device)
            method = rng.choice(["reorder_cache", "batch_select_indices"])
            getattr(ours, method)(rows), getattr(theirs, method)(rows)
            mask = mask[rows]
        elif edit == "copy":
            ours = copy.deepcopy(ours)
        elif edit == "read":
            assert_close(ours.layers[1].values, theirs.layers[1].values)
        ids = tokens(len(mask), rng.randint(2, 100) if edit == "long" else 1, step)
        mask = torch.cat([mask, (ids % 5 > 0) | (not padded)], 1)
        mask[:, 0] = 1
        assert_close(forward(model, ours, ids, mask), forward(plain, theirs, ids, mask))
    assert ours.get_seq_length() == mask.shape[1]


def test_repeating_requests(model, plain):
    logits = []
    for each in (model, plain):
        feed(each, cache := new_cache(each), IDS, [100, 1], mask_of("left"))
        cache.batch_repeat_interleave(2)
        logits.append(feed(each, cache, IDS.repeat_interleave(2, 0), [1, 1], mask_of("left").repeat_interleave(2, 0)))
    assert_close(*logits)


@either_cache
def test_reset_and_crop_leave_no_trace(model, kind):
    expected = feed(model, new_cache(model, kind), IDS, [100, 1, 1], mask_of("left"))
    cache = new_cache(model, kind)
    feed(model, cache, tokens(3, 160, seed=1), [140, 1], mask_of("holes"))
    cache.reset()
    assert_close(feed(model, cache, IDS, [100, 1, 1], mask_of("left")), expected)
    if kind == "dynamic" or hasattr(transformers.StaticLayer, "crop"):
        feed(model, cache, IDS, [30, 1], mask_of("left"))
        cache.crop(-33)
        assert_close(feed(model, cache, IDS, [1, 1], mask_of("left")), expected[:, 1:])


@either_cache
def test_a_cache_passes_between_patched_and_stock_models(model, plain, stock, kind):
    def relay(sparse, cache):
        turns = ((stock, [100]), (sparse, [1, 1]), (stock, [1, 5]), (sparse, [1]))
        return torch.cat([feed(each, cache, IDS, sizes, mask_of("left")) for each, sizes in turns], 1)

    assert_close(relay(model, new_cache(model, kind)), relay(plain, new_cache(plain)))


def test_keys_that_were_read_stay_and_keys_that_were_edited_count(model, plain):
    logits, mask = [], mask_of("left")
    for each in (model, plain):
        feed(each, cache := new_cache(each), IDS, [100], mask)
        held, was = cache.layers[0].keys, cache.layers[0].keys.clone()
        feed(each, cache, IDS, [1], mask)
        assert torch.equal(held, was)
        cache.layers[0].keys[:, :, 40:56] *= 4
        cache.layers[1].keys = -cache.layers[1].keys
        logits.append(feed(each, cache, IDS, [1, 1], mask))
    assert_close(*logits)


@needs_cpu
@either_cache
def test_the_mask_may_change_between_steps(model, plain, kind):
    ours, theirs = new_cache(model, kind), new_cache(plain)
    for size, hidden in ((120, "left"), (1, "left"), (1, "holes"), (1, None), (1, "right"), (1, "right")):
        assert_close(feed(model, ours, IDS, [size], mask_of(hidden)), feed(plain, theirs, IDS, [size], mask_of(hidden)))


@pytest.mark.parametrize("heads", [pytest.param(1, marks=needs_cpu), 4])
def test_a_biased_mask_decodes_densely(model, stock, heads):
    bias, ours, theirs = torch.rand(3, heads, 1, 101, device=IDS.device), new_cache(model), new_cache(stock)
    feed(model, ours, IDS, [100]), feed(stock, theirs, IDS, [100])
    with pytest.warns(UserWarning, match="decodes densely, since the attention mask"):
        assert_close(forward(model, ours, IDS[:, 100:101], bias), forward(stock, theirs, IDS[:, 100:101], bias))


def test_a_custom_cache_decodes_densely(model, stock):
    class Doubling(transformers.DynamicLayer):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, 2 * values)

    ours, theirs = (transformers.Cache(layer_class_to_replicate=Doubling) for _ in range(2))
    with pytest.warns(UserWarning, match="custom class"):
        assert torch.equal(feed(model, ours, IDS, [100, 1]), feed(stock, theirs, IDS, [100, 1]))


@either_cache
def test_another_batch_size_is_refused(model, kind):
    feed(model, cache := new_cache(model, kind), IDS, [100])
    with pytest.raises(ValueError, match=r"cache holds .* \[3, 2, 16\], got \[1, 2, 16\]"):
        feed(model, cache, IDS[:1], [1])
    assert cache.get_seq_length() == 100


@pytest.mark.parametrize("hidden", [None, "left"])
def test_a_short_prompt_leaves_the_pages_to_the_next_step(model, plain, hidden, monkeypatch):
    monkeypatch.setattr(_quest, "SHORT_PROMPT", 100)
    ours, theirs = new_cache(model), new_cache(plain)
    for size in (100, 1, 1):
        assert_close(feed(model, ours, IDS, [size], mask_of(hidden)), feed(plain, theirs, IDS, [size], mask_of(hidden)))
        assert hasattr(ours.layers[0], "pages") == (size == 1)


def test_one_token_prompts(model, stock):
    assert_close(generated(model, IDS[:, :1]), generated(stock, IDS[:, :1]))


@pytest.mark.parametrize("padded", [False, True])
def test_growing_keeps_the_tokens(model, plain, padded):
    ids, sizes = tokens(2, 280), [10, 260, 1, 1, 1, 1]
    mask = (ids % 7 > 0) | (torch.arange(280, device=ids.device) == 0) if padded else None
    actual = feed(model, cache := new_cache(model), ids, sizes, mask)
    assert cache.layers[0].pages.capacity > 272
    assert_close(actual, feed(plain, new_cache(plain), ids, sizes, mask))


def test_storage_moves_rarely_also_after_unpatching():
    model = patch(build(num_hidden_layers=1), quest_budget=BUDGET)
    feed(model, cache := new_cache(model), IDS[:1], [100, 1])
    address = cache.layers[0].keys.data_ptr()
    feed(model, cache, IDS[:1], [1] * 20), feed(unpatch(model), cache, IDS[:1], [1] * 3)
    assert cache.layers[0].keys.data_ptr() == address

    layer, capacities = cache.layers[0], set()
    chunk = layer.keys[:, :, :100].clone()
    for _ in range(200):
        layer.update(chunk, chunk)
        capacities.add(layer.pages.capacity)
    assert len(capacities) < 20 and max(capacities) < 1.3 * layer.get_seq_length()


class Largest(TorchDispatchMode):
    """Notes the most elements that any operation but a view produced."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view and "index_put" not in str(function):
            self.elements = max(self.elements, result.numel())
        return result


@either_cache
@pytest.mark.parametrize("padded", [False, True])
def test_a_decode_step_neither_copies_the_cache_nor_reads_the_device(kind, padded):
    # Meta tensors have no values, so any read raises. The masks are made here, as transformers' own maker may read.
    model = patch(build().to("meta"), quest_budget=BUDGET)
    cache, ids = new_cache(model, kind, 1024), tokens(3, 1000).to("meta")
    for size in (990, 1, 1):
        columns, _ = cache.get_mask_sizes(size, 0)
        mask = ids.new_ones(3, 1, size, columns, dtype=torch.bool) if padded or kind == "static" else None
        with Largest() as largest:
            forward(model, cache, ids[:, :size], mask)
    assert largest.elements <= 3 * 1024


@pytest.mark.skipif(ON_GPU, reason="on a GPU the length cannot be read without a sync")
@pytest.mark.parametrize("more", [1, 3])
def test_a_full_static_cache_says_so(model, more):
    cache = new_cache(model, "static", 80)
    forward(model, cache, IDS[:, :80], None)
    with pytest.raises(ValueError, match=f"the static cache holds 80 tokens, got {80 + more}"):
        forward(model, cache, IDS[:, :more], None)


def lent(cache):
    return [(layer.keys[:, 1], layer.values) for layer in cache.layers]


def edit(tensors):
    for keys, values in tensors:
        keys[:, 40:60].mul_(-3)
        values[:, :, 90:101].neg_()


def after_edits(plain, mask, sizes):
    feed(plain, cache := new_cache(plain), IDS, [100, 1], mask)
    edit(lent(cache))
    return feed(plain, cache, IDS, sizes, mask)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("steps_before_taking", [0, 1, 2])
def test_a_static_cache_takes_edits_in_place(model, plain, padding, steps_before_taking):
    cache, mask = new_cache(model, "static"), mask_of(padding)
    cache.early_initialization(len(IDS), 2, 16, torch.float32, IDS.device)
    for step, size in enumerate([100, 1, None]):
        if step == steps_before_taking:
            held = lent(cache)
        if size:
            feed(model, cache, IDS, [size], mask)
    edit(held)
    del held
    expected, twin = after_edits(plain, mask, [1, 1, 2]), copy.deepcopy(cache) if steps_before_taking == 1 else cache
    assert_close(feed(model, twin, IDS, [1, 1, 2], mask), expected)
    assert twin.layers[0].loan is None  # which would slow every later step


@pytest.mark.thorough
def test_static_decode_steps_compile_to_one_graph(model):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    options = {"attention_mask": mask_of("left")[:, :126], "cache_implementation": "static"}
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    actual = generated(copy.deepcopy(model), IDS[:, :126], 6, compile_config=config, **options)
    assert_close(actual, generated(model, IDS[:, :126], 6, disable_compile=True, **options))
    assert len(graphs) == 1 and ("sketch_topk" if ON_GPU else "_sketch_decode") in str(graphs[0].graph)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.thorough
def test_a_compiled_step_takes_edits_in_place(model, plain, padding):
    cache, mask = new_cache(model, "static"), mask_of(padding)
    feed(model, cache, IDS, [100, 1], mask)
    edit(lent(cache))
    step, columns = torch.compile(model, fullgraph=True, backend="eager"), mask.new_zeros(len(IDS), 1, 1, 200).bool()
    columns[:, 0, 0, :102] = mask[:, :102]
    inputs = {"attention_mask": columns, "position_ids": mask[:, :101].sum(1, True), **cache_argument(model, cache)}
    assert_close(step(IDS[:, 101:102], **inputs).logits, after_edits(plain, mask, [1]))


@needs_gpu
def test_a_captured_decode_step_replays(model):
    expected, cache = feed(model, new_cache(model), IDS, [100] + [1] * 20), new_cache(model, "static")
    feed(model, cache, IDS, [100, 1])
    token, graph = IDS[:, :1].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = forward(model, cache, token)
    for step in range(2, 21):
        token.copy_(IDS[:, 99 + step, None])
        graph.replay()
        assert_close(logits, expected[:, step])
