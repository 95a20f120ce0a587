"""`_append_token` on a CPU: threads take each request's KV heads in turn, and then raise the lengths. No scratch."""

from topkern._core.dispatch import NoTactic
from topkern._core.plan import Run
from topkern._ops.quest.append_api import AppendTokenArgs, AppendTokenProblem
from topkern._ops.quest.cpu_tiles import by_head
from topkern._ops.quest.cpu_update import Request
from topkern._ops.rotary.cpu_rotary import angles_of, rotate
from topkern._vector import Array, CpuFunction, Indices, Int, Launch, Rows, claim
from topkern._vector.control import loop, when
from topkern._vector.maths import clamp


@CpuFunction
def append_token(
    q: Rows, k: Rows, v: Rows, cos: Rows | None, sin: Rows | None, k_cache: Rows, v_cache: Rows, block_table: Indices,
    seq_lens: Array, rotated: Rows, *, group: Int,
) -> None:  # fmt: skip
    (b, width), (pool, page_size, h_kv, d), d_v = block_table.shape, k_cache.shape, v_cache.shape[3]
    for item in claim(b * h_kv):
        i, head = item // h_kv, item % h_kv
        angles = angles_of(cos, sin, i, 0)
        for h in loop(head * group, (head + 1) * group):
            rotate(by_head(q, d).at(i, 0, h), angles, rotated.at(i, h))

        request = Request(block_table, seq_lens, i, page_size, pool)
        with when(request.length < width * page_size):
            page, exists = request.page(request.length // page_size)
            at = page, request.length % page_size, head
            with when(exists):
                rotate(by_head(k, d).at(i, 0, head), angles, k_cache.at(*at))
                rotate(by_head(v, d_v).at(i, 0, head), None, v_cache.at(*at))

    for i in claim(b):
        seq_lens[i] = clamp(seq_lens[i], 0, width * page_size - 1) + 1


def prepare(problem: AppendTokenProblem, tactic: NoTactic, example: AppendTokenArgs) -> Run:
    launch = Launch(append_token, problem.device, example, work=3 * example.q.numel(), group=problem.group)
    return lambda args: launch(*args)
