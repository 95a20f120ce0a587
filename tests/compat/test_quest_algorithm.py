"""SGLang's `QuestAlgorithm`."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from support.backends import DEVICE, backend_fixture, needs_gpu, same_bits
from support.sglang_pools import Batch, pages_of, quest_over, summarise
from support.vectors import each_vector, load_vector
from topkern import autotune
from topkern._core.settings import override
from topkern._testing.case import Sampler, largest_gap
from topkern._testing.targets import TARGETS
from topkern.compat.sglang import QuestAlgorithm

backend = backend_fixture("torch", "triton")
on_pytorch = pytest.mark.parametrize("backend", ["torch"], indirect=True)
PAGE, D = 4, 8


def pools(requests, width, kind=QuestAlgorithm, **options):
    """Request r owns the physical pages from `1 + r * width` on. Keys fall with the page: q = 1 likes the first."""
    slots = torch.arange((1 + requests * width) * PAGE)
    k_buffer = (-(slots // PAGE)).float()[:, None, None].expand(-1, 1, D).clone()
    return quest_over(kind, k_buffer, slots[PAGE:].view(requests, -1).int(), PAGE, **options)


def choose(quest, lengths, sign=1, mode="extend", **options):
    reqs, lengths = torch.arange(len(lengths)), torch.tensor(lengths, dtype=torch.int64)
    summarise(quest, reqs, lengths, mode)
    return pages_of(quest, torch.full((len(reqs), 2, D), float(sign)), reqs, lengths, **options)


@each_vector("quest_*")
def test_sglang_s_recorded_summaries_scores_and_pages(name):
    t, facts = load_vector(name)
    quest, reqs = quest_over(QuestAlgorithm, t["k_buffer"], t["req_to_token"], **facts["args"]), t["req_pool_indices"]
    summarise(quest, reqs, t["seq_lens"], "extend")
    assert all(same_bits(getattr(quest, key)[0], t[key]) for key in ("page_k_min", "page_k_max", "page_valid"))

    scores = quest._retrieve_page_scores(0, t["phys_pages"], reqs, t["queries"])
    assert largest_gap(scores, t["scores"]) <= 1e-6 * t["scores"].nan_to_num(neginf=0).abs().max()

    want = [row[:n] for row, n in zip(t["selected_indices"].tolist(), t["valid_lengths"].tolist(), strict=True)]
    for i, pages in enumerate((-(-t["seq_lens"] // quest.page_size)).tolist()):
        if t["sparse_mask"][i] and pages <= quest.num_recent_pages:  # SGLang gives these no page
            assert want[i] == []
            want[i] = list(range(pages))
    assert pages_of(quest, t["queries"], reqs, t["seq_lens"], t["sparse_mask"]) == want


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(0, 12 * PAGE), min_size=1, max_size=3),
    ratio=st.sampled_from([0, 0.1, 0.3, 0.7, 1, 1.5]),
    recent=st.sampled_from([0, 1, 4, 20]),
    seed=st.integers(0, 99),
)
def test_each_request_keeps_its_own_share_whatever_the_scores(lengths, ratio, recent, seed):
    values = torch.tensor([-torch.inf, -1, 0, 1, torch.inf])
    scores = values[Sampler(DEVICE, seed).integers(0, 5, len(lengths), 12)]

    class GivenScores(QuestAlgorithm):
        def _retrieve_page_scores(self, layer_id, phys_pages, req_pool_indices, queries):
            return scores

    want = []
    for row, length in zip(scores.tolist(), lengths, strict=True):
        pages = -(-length // PAGE)
        history = max(pages - recent, 0)
        best = sorted(range(history), key=lambda page, row=row: -row[page])[: max(int(history * ratio), 1)]
        want.append(sorted(best) + list(range(history, pages)))
    quest, before = pools(len(lengths), 12, GivenScores, sparsity_ratio=ratio, num_recent_pages=recent), scores.clone()
    assert choose(quest, lengths, mode="neither") == want
    assert same_bits(scores, before)


@on_pytorch
def test_the_share_is_computed_in_python_s_floats():
    assert choose(pools(1, 100), [94 * PAGE]) == [[*range(62), 90, 91, 92, 93]]


def test_only_recent_pages_are_all_kept_and_a_masked_request_gets_none():
    mask = torch.tensor([True, True, True, False])
    assert choose(pools(4, 6), [10, 1, 0, 24], mask=mask) == [[0, 1, 2], [0], [], []]


def test_a_prompt_shorter_than_a_page_gets_summaries_as_it_grows():
    quest = pools(1, 6, sparsity_ratio=0.3, num_recent_pages=1)
    assert choose(quest, [PAGE - 1]) == [[0]]
    assert choose(quest, [5 * PAGE + 1], sign=-1, mode="decode") == [[4, 5]]
    assert quest.page_valid[0].tolist() == [False] + [True] * 5 + [False]


def test_states_advance_at_the_last_layer_and_only_for_whole_prompts():
    quest, reqs = pools(3, 3, layers=2), torch.tensor([2, 0])
    quest.states.prompt_lens[:] = torch.tensor([12, 0, 5])

    def step(lengths, mode, layer):
        summarise(quest, reqs, torch.tensor(lengths), mode, layer)
        states = quest.states.repr_constructed.tolist(), quest.states.last_constructed_page.tolist()
        return *states, quest.page_valid[layer].nonzero().flatten().tolist()

    assert step([5, 8], "extend", 0) == ([False] * 3, [0, 0, 0], [7])
    assert step([5, 8], "extend", 1) == ([False, False, True], [0, 0, 1], [7])
    assert step([8, 8], "decode", 0) == ([False, False, True], [0, 0, 1], [7, 8])
    assert step([8, 8], "decode", 1) == ([False, False, True], [0, 0, 2], [7, 8])


@on_pytorch
def test_every_hook_is_called_once_for_the_batch():
    calls = []

    class Reversed(QuestAlgorithm):
        def _initialize_representation_pools(self, *args):
            calls.append(args)
            super()._initialize_representation_pools(*args)

        def _compute_page_representations(self, layer_id, reqs, seq_lens, start_page, end_page, k_buffer):
            calls.append((start_page, end_page.tolist()))
            super()._compute_page_representations(layer_id, reqs, seq_lens, start_page, end_page, k_buffer)

        def _retrieve_page_scores(self, layer_id, phys_pages, req_pool_indices, queries):
            calls.append(phys_pages.tolist())
            return -super()._retrieve_page_scores(layer_id, phys_pages, req_pool_indices, queries)

    assert choose(pools(2, 4, Reversed, sparsity_ratio=0.4, num_recent_pages=1), [16, 9]) == [[2, 3], [1, 2]]
    assert calls == [(0, 1, 9), (0, [4, 2]), [[1, 2, 3, 4], [5, 6, 7, 0]]]


@on_pytorch
def test_the_result_is_no_wider_than_the_page_table():
    quest, lengths = pools(1, 100), torch.tensor([6 * PAGE])
    metadata = SimpleNamespace(page_table=torch.zeros(1, 6))
    call = torch.ones(1, D), 0, torch.tensor([0]), torch.tensor([True])
    assert quest.retrieve_topk(*call, forward_batch=Batch(lengths), attn_metadata=metadata)[0].shape == (1, 5)
    assert quest.retrieve_topk(*call, forward_batch=Batch(lengths), attn_metadata=None)[0].shape == (1, 71)


def test_an_empty_batch():
    assert choose(pools(1, 6), []) == []


@on_pytorch
def test_errors():
    quest, reqs = pools(1, 6), torch.tensor([0])
    two_heads = quest_over(QuestAlgorithm, torch.zeros(8, 2, D), torch.arange(8)[None], PAGE)
    for algorithm, shape, message in (
        (quest, (1, 20), "^Quest query hidden size 20 not divisible by head_dim 8.*the likely cause is"),
        (quest, (1, 1, 1, D), "^Unsupported query shape for Quest"),
        (quest, (1, 2, 5), r"^Unsupported query shape for Quest.*\[b, heads, 8\]"),
        (quest, (2, D), r"req_pool_indices must have shape \[b\] with b = 2 as in queries"),
        (two_heads, (1, 3, D), "^Query heads 3 not divisible by KV heads 2"),
    ):
        with pytest.raises(ValueError, match=message):
            pages_of(algorithm, torch.zeros(shape), reqs, torch.tensor([24]))
    with pytest.raises(ValueError, match=r"^forward_batch with seq_lens is required"):
        quest.retrieve_topk(torch.zeros(1, D), 0, reqs, reqs.bool())
    with pytest.raises(ValueError, match=r"layer_id must be one of \[0\]"):
        summarise(quest, reqs, reqs, "extend", layer=3)
    with pytest.raises(ValueError, match="num_recent_pages must be at least 0"):
        pools(1, 6, num_recent_pages=-1)
    with pytest.raises(ValueError, match="sparsity_ratio must be a finite number"):
        pools(1, 6, sparsity_ratio="0.5")
    with pytest.raises(RuntimeError, match="initialize_representation_pool"):
        pages_of(QuestAlgorithm(quest.config, DEVICE), torch.zeros(1, D), reqs, reqs)


def decode_step(quest, queries, reqs, lengths, mask):
    summarise(quest, reqs, lengths, "decode")
    return quest.retrieve_topk(queries, 0, reqs, mask, forward_batch=Batch(lengths))


def step_inputs(b, length):
    return torch.ones(b, 2 * D), torch.arange(b), torch.full((b,), length), torch.ones(b, dtype=torch.bool)


@on_pytorch
def test_no_value_is_read_and_the_work_does_not_follow_the_batch():
    class Count(TorchDispatchMode):
        operators = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.operators += 1
            return operator(*args, **kwargs or {})

    counts = []
    for b in (2, 33):
        with torch.device("meta"), override(device=TARGETS["sm90"]):  # reading a meta tensor raises
            quest, inputs = pools(b, 6), step_inputs(b, 24)
            summarise(quest, *inputs[1:3], "extend")
            assert decode_step(quest, *inputs)[0].is_meta
            with Count() as count:
                decode_step(quest, *inputs)
        counts.append(count.operators)
    assert counts[0] == counts[1]


@on_pytorch
def test_a_full_graph_holds_a_decode_step():
    torch.compiler.reset()
    quest = pools(1, 8)
    quest.states.repr_constructed.fill_(True)
    pages, lengths = torch.compile(decode_step, fullgraph=True, backend="aot_eager")(quest, *step_inputs(1, 29))
    assert (pages.tolist(), lengths.tolist()) == ([[0, 1, 4, 5, 6, 7]], [6])
    assert quest.page_valid[0].sum() == 7


@needs_gpu
def test_a_captured_graph_follows_new_lengths():
    quest, inputs = pools(1, 8), step_inputs(1, 5)
    summarise(quest, *inputs[1:3], "extend")
    decode_step(quest, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pages, lengths = decode_step(quest, *inputs)
    inputs[0].neg_()
    inputs[2].fill_(29)
    graph.replay()
    assert (pages.tolist(), lengths.tolist()) == ([[2, 3, 4, 5, 6, 7]], [6])


@on_pytorch
def test_the_tuner_passes_over_the_private_operations(tmp_path):
    quest = pools(1, 6)
    with autotune(tmp_path / "tuning.json"):
        summarise(quest, torch.tensor([0]), torch.tensor([8]), "extend")
        scores = quest._retrieve_page_scores(0, torch.tensor([[1, 2, 3]]), None, torch.ones(1, D))
    assert scores.tolist() == [[-D, -2 * D, -torch.inf]]
