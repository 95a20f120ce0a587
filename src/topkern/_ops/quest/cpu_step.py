"""`_quest_step` on a CPU, in one launch: threads take each request's KV heads in turn, and then run `cpu_decode`.

Scratch is `cpu_decode`'s, and the rotated queries.
"""

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest import cpu_decode
from topkern._ops.quest.cpu_attend import Sizes
from topkern._ops.quest.cpu_tiles import by_head
from topkern._ops.quest.cpu_update import Request, summarise
from topkern._ops.quest.step_api import SPREAD, StepArgs, StepProblem
from topkern._ops.rotary.cpu_rotary import angles_of, rotate
from topkern._vector import Array, Float, Indices, Int, Kernel, Launch, Pointer, Rows, Scratch, claim, const
from topkern._vector.control import loop, when
from topkern._vector.floats import STORAGE
from topkern._vector.maths import clamp, minimum


@Kernel
def quest_step(
    q: Rows, k: Rows, v: Rows, cos: Rows | None, sin: Rows | None, k_cache: Rows, v_cache: Rows, summaries: Rows,
    block_table: Indices, seq_lens: Array, scale: Float, out: Rows, *, rotated: Pointer, keep: Int, first_pages: Int,
    recent_pages: Int, wave: Int, block: Int, most_splits: Int, splits: Int, chunk: Int, listed: Int, scores: Pointer,
    weights: Pointer, lists: Pointer, states: Pointer, workspace: Pointer, sizes: Sizes,
) -> None:  # fmt: skip
    (b, width), (pool, page_size, h_kv, d), group = block_table.shape, k_cache.shape, sizes.heads.group
    queries = Rows(rotated, q.dtype, [b, h_kv * group, d], [h_kv * group * d, d, 1])
    for item in claim(b * h_kv):
        i, head = item // h_kv, item % h_kv
        angles = angles_of(cos, sin, i, 0)
        for h in loop(head * group, (head + 1) * group):
            rotate(by_head(q, d).at(i, 0, h), angles, queries.at(i, h))

        request = Request(block_table, seq_lens, i, page_size, pool)
        has_room, position = request.length < width * page_size, minimum(request.length // page_size, width - 1)
        with when(width > 0):
            page, exists = request.page(position)
            at = page, request.length % page_size, head
            with when(exists & has_room):
                rotate(by_head(k, d).at(i, 0, head), angles, k_cache.at(*at))
                rotate(by_head(v, sizes.d_v).at(i, 0, head), None, v_cache.at(*at))
            with when(exists):
                summarise(k_cache, summaries, page, head, request.filled(position) + has_room.to("i64"))

    for i in claim(b):
        seq_lens[i] = clamp(seq_lens[i], 0, width * page_size - 1) + 1

    cpu_decode.quest_decode.body(
        queries, k_cache, v_cache, summaries, block_table, seq_lens, const(SPREAD, "f32"), scale, None,
        by_head(Rows(out.pointer, out.dtype, out.shape[::2], out.strides[::2]), sizes.d_v), None, keep=keep,
        first_pages=first_pages, recent_pages=recent_pages, wave=wave, block=block, most_splits=most_splits,
        splits=splits, chunk=chunk, listed=listed, scores=scores, weights=weights, lists=lists, states=states,
        workspace=workspace, sizes=sizes,
    )  # fmt: skip


def why_not(problem: StepProblem) -> str | None:
    return None


def tactics(problem: StepProblem) -> list[NoTactic]:
    return [NoTactic()]


def prepare(problem: StepProblem, tactic: NoTactic, example: StepArgs) -> Run:
    rotated, scale = Scratch(STORAGE[problem.dtype], problem.b * example.q.shape[2]), problem.scale
    bound = cpu_decode.binding(problem, cpu_decode.tactics(problem)[0])
    launch = Launch(quest_step, problem.device, (*example[:10], scale, example.out), rotated=rotated, **bound)
    return lambda args: launch(*args[:10], scale, args.out)
