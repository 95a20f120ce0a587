"""What only the CPU's kernels can get wrong: stray addresses, tactics, waves, and the attention body's other uses."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.backends import backend_fixture, device_for, running_on, same_bits
from topkern import quest_decode, quest_select, quest_update, use_backend
from topkern._core.checks import FP8
from topkern._core.operation import OPERATIONS
from topkern._ops.quest import cases
from topkern._ops.quest.append_api import _append_token
from topkern._ops.quest.cases import PagedBatch, for_select, for_update, paged_inputs
from topkern._testing.case import Sampler, verify_attention

pytest.importorskip("llvmlite")

from topkern._ops.quest import cpu_decode, cpu_select
from topkern._ops.quest.cpu_attend import Attention, AttentionSpec
from topkern._ops.quest.cpu_tiles import Heads
from topkern._vector import Array, CpuFunction, Float, Indices, Launch, Pointer, Rows, Scratch, claim, const, loop, when

backend = backend_fixture("cpu")

WIDTH = 12
EXTREMES = [-(2**63), -(2**32), -(2**31), -1, 2**31 - 1, 2**31, 2**32, 2**63 - 1]
extreme = st.sampled_from(EXTREMES)


def ragged(**options):
    return paged_inputs(Sampler("cpu"), PagedBatch([3000, 0, 150, 1100, 700])) | {"budget": 600} | options


@given(
    wild=st.dictionaries(st.integers(0, 2 * WIDTH - 1), extreme | st.just(2 * WIDTH)),
    lengths=st.lists(extreme | st.integers(-1, 16 * WIDTH + 1), min_size=2, max_size=2),
    new=extreme | st.integers(0, 40),
    budget=st.sampled_from([48, 100, 2**30]),
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
)
@pytest.mark.thorough
def test_garbage_pages_and_lengths_are_skipped_or_clamped(wild, lengths, new, budget, index_dtype):
    def indices(values):
        return torch.tensor(values).clamp(torch.iinfo(index_dtype).min, torch.iinfo(index_dtype).max).to(index_dtype)

    def fresh():
        inputs = paged_inputs(Sampler("cpu"), PagedBatch([16 * WIDTH] * 2, padding=0, ragged=False))
        table = [wild.get(i, page) for i, page in enumerate(inputs["block_table"].flatten().tolist())]
        return inputs | {"block_table": indices(table).view(2, WIDTH), "seq_lens": indices(lengths), "budget": budget}

    inputs = fresh()
    assert cases.verify_decode(inputs, quest_decode(**inputs)) < 4e-3
    select = for_select(inputs) | {"budget": min(budget, 400)}
    assert cases.verify_select(select, quest_select(**select)) == 0
    update = for_update(inputs) | {"new_lens": indices([new, 1])}
    assert cases.verify_update(update, quest_update(**update)) == 0

    outs, steps = [], [fresh(), fresh()]
    for name, step in zip(("cpu", "torch"), steps, strict=True):
        q = step.pop("q").view(2, 1, -1)
        del step["summaries"], step["budget"]
        with use_backend(name):
            outs.append(_append_token(q, q[..., :128], q[..., 128:256], None, None, **step))
    assert all(same_bits(*(step[name] for step in steps)) for name in ("k_cache", "v_cache", "seq_lens"))
    assert same_bits(*outs)


@pytest.mark.parametrize(("width", "pool"), [(0, 4), (4, 0)])
def test_a_token_with_nowhere_to_go_is_dropped(width, pool):
    x, cache, lengths = torch.ones(1, 1, 8), torch.zeros(pool, 2, 1, 8), torch.tensor([1])
    table = torch.zeros(1, width, dtype=torch.int32)
    assert torch.equal(_append_token(x, x, x, None, None, cache, cache.clone(), table, lengths), x) and not cache.any()
    assert lengths.item() == min(2, 2 * width)


@pytest.mark.parametrize("arch", ["avx2", "avx512", "neon"])
def test_every_tactic_is_right(arch):
    for function, kernel, inputs, verify in (
        (quest_decode, cpu_decode, ragged(), cases.verify_decode),
        (quest_decode, cpu_decode, ragged(budget=4096), cases.verify_decode),
        (quest_select, cpu_select, for_select(ragged()), cases.verify_select),
    ):
        operation = OPERATIONS[function.__name__]
        defaults = {"first_pages": 1, "recent_pages": 2, "spread": 0.5}
        _, problem = operation.check([(defaults | inputs).get(name) for name in operation.arguments._fields])
        for tactic in kernel.tactics(problem):
            with running_on("cpu", tactic, arch):
                assert verify(inputs, function(**inputs)) < 4e-3


@pytest.mark.parametrize("wave_bytes", [1, 60_000])
def test_waves_do_not_change_a_bit(monkeypatch, wave_bytes):
    inputs = ragged()
    whole = (*quest_decode(**inputs), quest_select(**for_select(inputs)))
    monkeypatch.setattr(cpu_select, "WAVE_BYTES", wave_bytes)
    for name in ("quest_decode", "quest_select"):
        monkeypatch.setattr(OPERATIONS[name], "plans", {})
    assert same_bits((*quest_decode(**inputs), quest_select(**for_select(inputs))), whole)


@pytest.mark.parametrize("budget", [2048, 2**20])
def test_scratch_is_as_stated_for_many_requests_of_a_million_tokens(monkeypatch, budget):
    pieces = []
    monkeypatch.setattr(cpu_decode, "Launch", lambda *args, **bound: pieces.extend(bound.values()) or (lambda *_: None))
    inputs = paged_inputs(Sampler("meta"), PagedBatch([2**20] * 500, 8, d=128, d_v=128, padding=0))
    quest_decode(**inputs, budget=budget)
    scratch = [piece for piece in pieces if isinstance(piece, Scratch)]
    assert 0 < sum(piece.nbytes for piece in scratch if not piece.each_thread) <= 8 << 20
    assert sum(piece.nbytes for piece in scratch if piece.each_thread) <= 48 << 10


@CpuFunction
def attend_to_slots(
    q: Rows, k_cache: Rows, v_cache: Rows, slots: Indices, scale: Float, descale: Float, out: Rows, lse: Array, *,
    state: Pointer, workspace: Pointer, sizes: AttentionSpec,
):  # fmt: skip
    def tokens(start, stop):
        for i in loop(start, stop):
            with when((slot := slots[i]) >= 0):
                yield slot // 4, slot % 4, slot % 4 + 1

    attention = Attention(k_cache, v_cache, sizes, workspace, const(16, "i64"))
    for head in claim(1):
        attention.split(q, scale, head, tokens, const(0, "i64"), slots.shape[0], state)
        for g in loop(q.shape[0]):
            lse[g] = attention.merge(state, const(1, "i64"), g, out.at(g), None, descale)


def test_the_attention_body_takes_single_tokens_of_an_fp8_cache():
    sample, sizes = Sampler("cpu"), AttentionSpec(Heads(5, 40), 24)
    q, k, v = sample.normal(5, 40), sample.normal(50, 4, 1, 40, dtype=FP8), sample.normal(50, 4, 1, 24, dtype=FP8)
    slots = sample.permutation(200)[:90]
    slots[10:50] = -1  # more than a chunk
    args = q, k, v, slots, 0.2, 3.0, torch.empty(5, 24), torch.empty(5)
    bound = {"state": Scratch("f32", sizes.state), "workspace": sizes.workspace, "sizes": sizes}
    Launch(attend_to_slots, device_for("cpu"), args, work=0, **bound)(*args)
    keys, values = (x.double().view(200, -1)[slots[slots >= 0]] for x in (k, v))
    logits = 0.2 * q.double() @ keys.T
    assert verify_attention(args[-2:], (3 * logits.softmax(1) @ values, logits.logsumexp(1)), torch.float32) < 2e-6
