"""The host's side of the Triton and Gluon kernels: as many rows as fit the scratch are scored, then ranked."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from topkern._core.launch import Launch, cdiv, dependent, next_power_of_2
from topkern._core.memory import allocator
from topkern._core.plan import Run
from topkern._ops.dsa.problem import IndexerArgs, IndexerProblem, Operands
from topkern._ops.dsa.ranking import rank
from topkern._ops.dsa.tiles import IndexerSpec, Strides
from topkern._ops.topk import triton_topk
from topkern._ops.topk.api import TopkProblem

USUAL_PAGES = (1, 16, 32, 64, 128, 256)  # these are constants; a cache of one page a request has a size that grows
FEWEST_PROGRAMS, MOST_PROGRAMS = 4, 32  # for each processor, where the number of blocks leaves a choice
L2_MIB = 32

ScorerInputs = Callable[[Operands], tuple[Any, ...]]  # a kernel's arguments before `out`


class Tactic(NamedTuple):
    queries: int  # of a block
    heads: int  # of each query in one product
    keys: int  # of a tile
    chunk: int  # tiles for a program
    stages: int
    held: bool = True  # all parts of q stay on the chip; otherwise each is read again for each tile
    resident: bool = False  # this and the next two: as in `topk.triton_topk.Tactic`
    rank_tile: int = 8192
    rank_registers: int = 80
    pass_mib: int = 0  # if set, a pass holds so few scores that the top-k finds them in L2


def block_shape(problem: IndexerProblem, most_columns: int, part_columns: int, least_columns: int) -> tuple[int, int]:
    """A tactic's `queries` and `heads`. They set the order of the sums, so they do not depend on the batch."""
    heads = next_power_of_2(problem.heads)
    queries = min(next_power_of_2(problem.s_q) if problem.paged else 4, 4, max(most_columns // heads, 1))
    return queries, max(min(queries * heads, part_columns), least_columns) // queries


def _ranking(problem: IndexerProblem, rows: int) -> TopkProblem:
    return TopkProblem(rows=rows, n=problem.row_width, k=problem.topk or 0, device=problem.device)


def _rank_sizes(problem: IndexerProblem, tactic: Tactic) -> tuple[dict[str, Any], int]:
    how = triton_topk.Tactic(tactic.resident, tactic.rank_tile, tactic.rank_registers)
    return triton_topk.sizes_of(_ranking(problem, 1), how)


def row_bytes(problem: IndexerProblem, tactic: Tactic) -> int:
    """The scratch of one query."""
    return 4 * (problem.row_width + _rank_sizes(problem, tactic)[1])


def pass_rows(problem: IndexerProblem, tactic: Tactic) -> int:
    """The rows of one pass. Passes are of about one size, and hold whole blocks if they can."""
    room = problem.scratch_bytes // max(row_bytes(problem, tactic), 1)
    if tactic.pass_mib:
        room = min(room, max((tactic.pass_mib << 20) // max(4 * problem.row_width, 1), tactic.queries))
    if problem.topk is None or room >= problem.rows:
        return problem.rows
    unit = tactic.queries if room >= tactic.queries else 1
    return cdiv(problem.rows, cdiv(problem.rows, room // unit * unit) * unit) * unit


def with_rankings(problem: IndexerProblem, scorings: Sequence[Tactic]) -> list[Tactic]:
    """Every scoring tactic with the top-k's default tactic, then the first with each of the top-k's others."""
    if problem.topk is None:
        return list(dict.fromkeys(scorings))
    rows = min(problem.rows, problem.scratch_bytes // max(4 * problem.row_width, 1))
    ways = [*triton_topk.tactics(_ranking(problem, rows)), triton_topk.Tactic(False, tile=16384, registers=128)]
    rankings: list[dict[str, Any]] = [
        {"resident": way.resident, "rank_tile": way.tile, "rank_registers": way.registers} for way in ways
    ]
    rankings = [x for x in rankings if row_bytes(problem, scorings[0]._replace(**x)) <= problem.scratch_bytes]
    if not rankings:
        return []
    tactics = [x._replace(**rankings[0]) for x in scorings] + [scorings[0]._replace(**x) for x in rankings[1:]]
    if 4 * problem.row_width * rows > L2_MIB << 20:
        tactics.append(tactics[0]._replace(pass_mib=L2_MIB))
    return list(dict.fromkeys(tactics))


def why_not_scratch(problem: IndexerProblem) -> str | None:
    if not with_rankings(problem, [Tactic(queries=1, heads=1, keys=1, chunk=1, stages=1)]):
        return f"the scores of one query over {problem.n} keys do not fit scratch_bytes={problem.scratch_bytes}"
    return None


def _strides(problem: IndexerProblem, x: Operands) -> Strides:
    request = [] if problem.paged else [0]  # a prefill has one request, and no dimension for it
    q_request, q_query, q_head, q_column = *request, *x.q.stride()
    weights_request, weights_query, weights_head = *request, *x.weights.stride()
    page, token, column = (x.keys.stride(0), problem.d, 1) if problem.packed else (*request, *x.keys.stride())
    ends_request, ends_query = (x.ends.stride(0), 0) if problem.causal else (*request, *x.ends.stride())
    starts, scales, table = (0 if y is None else y.stride(-1) for y in (x.starts, x.scales, x.table))
    return Strides(
        q_request=q_request, q_query=q_query, q_head=q_head, q_column=q_column, weights_request=weights_request,
        weights_query=weights_query, weights_head=weights_head, keys_page=page, keys_token=token, keys_column=column,
        ends_request=ends_request, ends_query=ends_query, starts=starts, scales=scales, table=table,
        causal=int(problem.causal), shifted=int(problem.shifted),
    )  # fmt: skip


def _grid(problem: IndexerProblem, tactic: Tactic, first_row: int, end_row: int) -> tuple[tuple[int, int], int, int]:
    """The grid of (blocks, shares), the first block, and the tiles in a share. Lengths are unknown here."""
    per_request = cdiv(problem.s_q, tactic.queries)
    first, last = (
        row // problem.s_q * per_request + row % problem.s_q // tactic.queries for row in (first_row, end_row - 1)
    )
    blocks, processors = last + 1 - first, problem.device.processors
    tiles = cdiv(problem.n if problem.topk is not None else min(problem.n, problem.columns), tactic.keys)
    chunk = min(tactic.chunk, max(blocks * tiles // (FEWEST_PROGRAMS * processors), 2))
    return (blocks, min(cdiv(tiles, chunk), cdiv(MOST_PROGRAMS * processors, blocks))), first, chunk


def prepare_passes(
    problem: IndexerProblem, tactic: Tactic, example: IndexerArgs, kernel: Any, inputs: ScorerInputs, **options: Any
) -> Run:
    """`kernel` scores keys. After its `inputs` and `out` it takes `options`, and those of `SIZES` that it names."""
    if not problem.has_keys:
        return lambda args: args.operands().out.fill_(-torch.inf if problem.topk is None else -1)
    x, step = example.operands(), pass_rows(problem, tactic)
    shared = {
        "s_q": problem.s_q, "n": problem.n, "pages": problem.pages, "page_size": problem.page_size,
        "table_stride": 0 if x.table is None else x.table.stride(0), "strides": _strides(problem, x),
    }  # fmt: skip
    aligned = problem.packed and all(at % 4 == 0 for at in (x.keys.data_ptr(), x.keys.stride(0), problem.d))
    page_size = problem.page_size if problem.page_size in USUAL_PAGES else 0
    spec = IndexerSpec(problem.heads, problem.d, tactic.queries, tactic.heads, tactic.keys, page_size, aligned)
    fixed = shared | {"row_width": problem.row_width, "SPEC": spec}
    fixed["columns"] = problem.columns if problem.topk is None else problem.n

    def scorer(first_row: int) -> Launch:
        end_row = min(first_row + step, problem.rows)
        grid, first_block, chunk = _grid(problem, tactic, first_row, end_row)
        given = fixed | {"first_block": first_block, "first_row": first_row, "end_row": end_row, "chunk": chunk}
        return Launch(kernel, grid, **{name: given[name] for name in kernel.arg_names if name in given}, **options)

    def write_logits(score: Launch, args: IndexerArgs) -> None:
        x = args.operands()
        score(*inputs(x), x.out.fill_(-torch.inf) if problem.clean else x.out)

    if problem.topk is None:
        return functools.partial(write_logits, scorer(0))

    sizes, words = _rank_sizes(problem, tactic)
    device = problem.device
    sizes |= {"k": problem.topk, "DEPENDENT": device.dependent_launch, **shared, **dependent(device)}
    sizes["WORDS_IN_PAGES"] = tactic.resident and problem.paged and problem.page_size % 32 == 0
    passes = [
        (scorer(first), Launch(rank, (min(step, problem.rows - first),), first_row=first, **sizes))
        for first in range(0, problem.rows, step)
    ]
    new_scores = allocator((step, problem.row_width), torch.float32, x.q.device)
    new_scratch = allocator((step, words), torch.int32, x.q.device)

    def run(args: IndexerArgs) -> None:
        x = args.operands()
        given, scores, scratch = inputs(x), new_scores(), new_scratch() if words else None
        for score, choose in passes:  # `score` is no dependent launch, so it waits for the ranking before it
            score(*given, scores)
            choose(scores, x.starts, x.ends, x.table, x.out, scratch)

    return run
