"""The host side of every Triton and Gluon MLA kernel: the grid, scratch, awkward strides and the second launch."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from topkern._core.checks import FP8, INT32_MAX
from topkern._core.launch import Launch, cdiv
from topkern._core.memory import allocator, strides, write_back
from topkern._core.plan import Run
from topkern._fp8 import for_kernel
from topkern._ops.mla.call import CacheLayout, Constants, MlaSpec
from topkern._ops.mla.problem import MlaArgs, MlaProblem, Operands
from topkern._ops.mla.results import combiner, ledger_size

T = TypeVar("T")


class Tiling(NamedTuple):
    """A kernel's tile sizes and occupancy, from which the host lays out its grid."""

    rows: int
    keys: int
    resident: int  # programs that fit on one processor
    least_share: int  # blocks, by default; a smaller share would spend more on its result than on its keys
    persistent: bool = False  # programs loop over whole tiles, instead of there being one for each
    warps: int = 4


class Splitting(NamedTuple):
    """The part of a tactic that every kernel has."""

    least_share: int  # 0: groups stay whole
    early: bool = True  # let the launch that joins the parts begin at once, and wait on the device


def count_workers(problem: MlaProblem, tiling: Tiling, least_share: int) -> int:
    """Workers for a balanced schedule, or 1 if there can be none."""
    blocks = problem.most_blocks(tiling.keys)
    cost = problem.groups * (blocks + 1)
    if problem.batch_invariant or cost > INT32_MAX // 4 or not 0 < least_share < blocks:
        return 1
    fitting = problem.device.processors * tiling.resident // cdiv(problem.rows, tiling.rows)
    return max(min(fitting, cdiv(cost, least_share)), 1)


def splittings(problem: MlaProblem, tiling: Tiling) -> list[Splitting]:
    """Ways to split groups, the likeliest winner first. Index lists have a known length, so waves can be counted."""
    whole, split = Splitting(0), Splitting(tiling.least_share)
    if count_workers(problem, tiling, split.least_share) == 1:
        return [whole]
    waves = problem.groups * cdiv(problem.rows, tiling.rows) / (problem.device.processors * tiling.resident)
    both = [split, whole] if problem.dense or waves < 0.75 * math.ceil(waves) else [whole, split]
    shares = (max(split.least_share // 2, 2), 2 * split.least_share) if waves < 1 else ()
    late = [split._replace(early=False)] if problem.device.dependent_launch and (problem.dense or waves < 1) else []
    return list(dict.fromkeys([*both, *map(Splitting, shares), *late]))


def in_order(ways: list[list[T]]) -> list[T]:
    """Order the tactics: each tiling's best splitting, in case one does not fit, then the others worth a trial."""
    return [way[i] for i in (0, 1) for way in ways if i < len(way)] + [tactic for way in ways[:1] for tactic in way[2:]]


def bind(kernel: Any, problem: MlaProblem, example: MlaArgs, tiling: Tiling, split: Splitting, **fixed: Any) -> Run:
    stage, unstage = _staging(problem, example.operands())
    io = stage(example.operands())
    workers = count_workers(problem, tiling, split.least_share)
    spec = _spec(problem, example, io, tiling, split if workers > 1 else Splitting(0))
    constants = _constants(problem, example, io)

    programs = (workers if spec.balanced else problem.groups) * spec.tiles
    if tiling.persistent and not spec.balanced:
        programs = min(programs, problem.device.processors * tiling.resident)
    attend = Launch(
        kernel, (programs,), groups=problem.groups, capacity=problem.capacity,
        pages=problem.pages * (1 if problem.dense else problem.page_size),
        table_stride=_table_stride(problem, io.table), SPEC=spec, num_warps=tiling.warps, **fixed,
    )  # fmt: skip
    combine = combiner(problem, spec, constants, workers) if spec.balanced else None
    floats = ledger_size(problem.groups) + 2 * workers * spec.part_size if spec.balanced else 0
    make_scratch = allocator((floats,), torch.float32, io.q.device)

    @functools.lru_cache(maxsize=128)  # layers that share a plan may differ in their scales
    def constants_at(softmax_scale: float) -> Constants:
        return constants._replace(logit_scale=softmax_scale * math.log2(math.e))

    def run(args: MlaArgs) -> None:
        given: Any = args.operands()
        io: Any = stage(given)
        scratch = make_scratch() if floats else None
        attend(io, scratch, constants_at(args.softmax_scale))
        if combine is not None:
            combine(io, scratch)
        for i in unstage:
            write_back(given[i], io[i])

    return run


def _layout(problem: MlaProblem, kv: Tensor, lengths: Tensor | None) -> CacheLayout:
    if kv.dim() == 2:
        return CacheLayout(1, strides(kv)[0], 0)
    page_size, (page_stride, row_stride, _), packing = kv.shape[1], strides(kv), problem.packing
    per_length = 1 if lengths is None or problem.dense else problem.groups // lengths.numel()
    slots_are_rows = len(kv) <= 1 or page_stride == page_size * row_stride
    if slots_are_rows and page_size > 1 and not problem.dense and not (packing and packing.split_by_page):
        page_size, page_stride, row_stride = 1, row_stride, 0
    if packing is None:
        return CacheLayout(page_size, page_stride, row_stride, groups_per_length=per_length)
    codes, scales, _ = packing.places(page_size, row_stride)
    return CacheLayout(page_size, page_stride, codes.stride, scales.start, scales.stride, per_length)


def _spec(problem: MlaProblem, args: MlaArgs, io: Operands, tiling: Tiling, split: Splitting) -> MlaSpec:
    main = _layout(problem, io.kv, io.lengths)
    extra = None if io.extra_kv is None else _layout(problem, io.extra_kv, io.extra_lengths)
    steps = [step * io.kv.itemsize for x in (main, extra) if x for step in (x.page_stride, x.row_stride)]
    alignment = math.gcd(16, *steps, *(kv.data_ptr() for kv in (io.kv, io.extra_kv) if kv is not None))
    return MlaSpec(
        rows=problem.rows, heads=problem.heads, d_qk=problem.d_qk, d_v=problem.d_v, dense=problem.dense,
        causal=problem.causal, main=main, tile_rows=tiling.rows, block_keys=tiling.keys, least_share=split.least_share,
        base2=args.base2, empty_is_inf=args.empty_is_inf, extra=extra, packing=problem.packing, alignment=alignment,
        early=split.early and problem.device.dependent_launch,
    )  # fmt: skip


def _constants(problem: MlaProblem, args: MlaArgs, io: Operands) -> Constants:
    (q_group, q_row, _), (out_group, out_row, _) = (_group_strides(problem, x) for x in (io.q, io.out))
    slots = None if io.extra_kv is None else io.extra_kv.shape[:2].numel()
    table_stride = None if io.extra_table is None else _table_stride(problem, io.extra_table)
    return Constants(
        logit_scale=args.softmax_scale * math.log2(math.e), q_group_stride=q_group, q_row_stride=q_row,
        out_group_stride=out_group, out_row_stride=out_row, kv_column_stride=io.kv.stride(-1),
        extra_capacity=problem.extra_capacity, extra_slots=slots, extra_table_stride=table_stride,
    )  # fmt: skip


def _table_stride(problem: MlaProblem, table: Tensor) -> int:
    return strides(table.view(problem.groups, table.shape[-1]))[0]


def _group_strides(problem: MlaProblem, x: Tensor) -> tuple[int, ...]:
    return strides(x.view(problem.groups, problem.rows, x.shape[-1]))


def _has_plain_rows(problem: MlaProblem, x: Tensor) -> bool:
    """Whether q or out is [groups, rows, width] to a kernel, with strides of which Triton can prove the alignment."""
    try:
        group, row, column = _group_strides(problem, x)
    except RuntimeError:
        return False
    return x.data_ptr() % 16 == 0 and (x.is_contiguous() or (column == 1 and group % 16 == row % 16 == 0))


def _is_plain(problem: MlaProblem, name: str, x: Tensor) -> bool:
    if name in ("q", "out"):
        return _has_plain_rows(problem, x)
    if name in ("kv", "extra_kv"):  # only a lone plain cache may have a stride between its columns
        return x.stride(-1) == 1 or not (problem.packing or problem.extra_capacity is not None)
    if name in ("table", "extra_table") and x.stride(-1) == 1:
        return x.dim() == 2 or 1 in x.shape[:2] or x.stride(0) == x.shape[1] * x.stride(1)
    return x.is_contiguous()


def _staging(problem: MlaProblem, example: Operands) -> tuple[Callable[[Operands], Operands], list[Any]]:
    """A function that copies the tensors that kernels cannot address, and which results must be copied back."""
    steps: list[tuple[int, Callable[[Any], Tensor]]] = []
    unstage = []
    mixed_tables = example.extra_table is not None and example.extra_table.dtype != example.table.dtype
    for i, (name, x) in enumerate(example._asdict().items()):
        if not isinstance(x, Tensor):
            continue
        plain = _is_plain(problem, name, x)
        if not plain and name in ("out", "lse", "max_logits"):
            steps.append((i, lambda x: x.new_empty(x.shape)))
            unstage.append(i)
        elif not plain:
            steps.append((i, lambda x: x.clone(memory_format=torch.contiguous_format)))
        if mixed_tables and name.endswith("table"):
            steps.append((i, Tensor.long))
        if problem.packing and name.endswith("kv") and x.dtype != torch.uint8:
            steps.append((i, lambda x: x.view(torch.uint8)))
        elif x.dtype == FP8 and not problem.device.reads_fp8:
            steps.append((i, lambda x: for_kernel(x, problem.device)))

    def stage(given: Operands) -> Operands:
        if not steps:
            return given
        values = list(given)
        for i, step in steps:
            values[i] = step(values[i])
        return Operands._make(values)

    return stage, unstage
