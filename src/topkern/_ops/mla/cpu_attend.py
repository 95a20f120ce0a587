"""MLA on a CPU's vector unit.

A *tile* is some rows of one group. Its keys are cut into *parts* by their number alone, so a row's bits depend on
neither the threads, nor the batch, nor the table's width. Tiles go in *waves*, of as many parts as there are buffers:

1. Threads claim parts. Each lists its keys, and block by block decodes them, scores them, and sums their weighed
   values, while it prefetches the keys that follow. The sums then move to the part's buffer; summed there, the
   core's prefetcher would take lines from the thread that has the next buffer.
2. Threads claim rows, and join each one's parts in order.

Scratch is at most `BUFFERS_BYTES` of buffers (or `MOST_PARTS` of them, if that is more), and for each thread a tile of
queries, its sums and a block of keys: at most 1.2 MiB by default, at a width of 576. Neither grows with the call.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from topkern._core.checks import FP8, FP32_MAX
from topkern._core.launch import cdiv
from topkern._core.plan import Run
from topkern._ops.mla.cpu_keys import KEY_WORDS, RUN, KeyList, KeySource, Storage
from topkern._ops.mla.cpu_softmax import ROW_UNIT, Partial, QueryTile
from topkern._ops.mla.cpu_values import BUNCH, COLUMN_UNIT, Ring
from topkern._ops.mla.problem import MlaArgs, MlaProblem
from topkern._vector.arrays import Array, Indices, Rows, vectors
from topkern._vector.control import Var, branch, loop, repeat, stack, when
from topkern._vector.kernel import CpuFunction
from topkern._vector.launch import Launch
from topkern._vector.maths import clamp, exp, fma, log, maximum, minimum, where
from topkern._vector.scratch import Scratch
from topkern._vector.threads import claim, thread
from topkern._vector.values import Float, Index, Int, Pointer, Value, const

MOST_PARTS = 64  # of a tile
LISTED = 1056  # keys that are located at once
BUFFERS_BYTES, MOST_BUFFERS = 32 << 20, 1024
BUFFERS_A_THREAD = 16  # in a wave: enough to keep threads busy, and few enough to stay in the cache
JOINED_ROWS = 4  # in one claim
# The core's own prefetcher runs so many keys past the ring, and would take lines from the next thread. So the queries
# follow it, after padding if they are fewer.
OVERSHOOT = 20 * BUNCH


class Tactic(NamedTuple):
    rows: int  # the most in a tile; a multiple of ROW_UNIT
    block: int  # keys; a multiple of two bunches
    lead: int  # keys between the one that is prefetched and the one that is decoded
    part: int  # about the least keys in a part: half as many for short lists, and twice as many for long ones
    integers: bool  # weigh the values in 16-bit integers
    pairs: bool  # score in BF16, whose products are exact


def tactics(problem: MlaProblem) -> list[Tactic]:
    vector_unit, is_wide = problem.device.vector_unit, problem.rows >= 32
    may_round = vector_unit.is_x86 and problem.out_dtype == torch.bfloat16 and problem.d_v % RUN == 0
    # Few heads do not repay the rounding. Without VNNI, AVX-512 has no unit to spare for the additions.
    integers = may_round and problem.heads >= 32 and (vector_unit.lanes == 8 or vector_unit.has("avx512vnni"))
    may_pair = vector_unit.lanes == 16 and vector_unit.has("avx512bf16")
    may_pair &= {problem.q_dtype, problem.kv_dtype} <= {torch.bfloat16, FP8}
    default = Tactic(
        rows=128, block=96 if is_wide else 48, lead=6, part=512 if is_wide else 256, integers=integers,
        pairs=may_pair and vector_unit.is_zen,
    )  # fmt: skip
    changes: list[dict[str, Any]] = [{"block": default.block // 2}, {"block": default.block * 2}, {"lead": 18}]
    changes += [{"part": default.part // 4}, {"part": default.part * 2}]
    changes += [{"rows": rows} for rows in (64, 32) if problem.rows > rows]
    changes += [{"integers": not integers}] * may_round + [{"pairs": not default.pairs}] * may_pair
    return [default, *(default._replace(**change) for change in changes)]


def _count_parts(keys: Value, part_keys: Value) -> Value:
    """How many parts a tile's keys are cut into: a power of two, which most numbers of threads share evenly."""
    parts = Var(1)

    def may_double() -> Value:
        least = clamp(parts.value, 2, 8) * part_keys // 4
        return (parts.value < MOST_PARTS) & (keys >= 2 * parts.value * least)

    for _ in repeat(may_double):
        parts.value *= 2
    return parts.value


def _narrowed(rows: Value, parts: Value) -> Value:
    """The rows of a tile, halved until each thread has a part. A row's bits do not depend on them."""
    halves = Var(1)
    for _ in repeat(lambda: (parts * halves.value < thread()[1]) & (rows % (2 * halves.value * ROW_UNIT) == 0)):
        halves.value *= 2
    return rows // halves.value


class Wave:
    """The tiles whose parts hold the buffers now. Each thread keeps its own copy, in `ledger`."""

    def __init__(self, ledger: Pointer) -> None:
        self.owners = ledger  # each buffer's tile
        self.firsts = ledger + MOST_BUFFERS  # each tile's first buffer
        self.start, self.tiles, self.buffers = Var(0), Var(0), Var(0)

    def advance(self, tiles: Value, most_buffers: Value, parts_of: Callable[[Value], Value]) -> Value:
        """Takes the next tiles that fit, and says whether there were any."""
        self.start.value += self.tiles.value
        self.tiles.value = self.buffers.value = self.firsts[0] = 0
        is_full = Var(const(0, "i1"))
        for _ in repeat(lambda: ~is_full.value & (self.start.value + self.tiles.value < tiles)):
            end = self.buffers.value + parts_of(self.start.value + self.tiles.value)
            is_full.value = end > most_buffers
            with when(~is_full.value):
                for buffer in loop(self.buffers.value, end):
                    self.owners[buffer] = self.tiles.value
                self.tiles.value += 1
                self.buffers.value = self.firsts[self.tiles.value] = end
        return self.tiles.value > 0

    def entry(self, i: Value) -> tuple[Value, Value, Value]:
        """The wave's i-th tile, its first buffer and its number of parts."""
        return self.start.value + i, self.firsts[i], self.firsts[i + 1] - self.firsts[i]


class Results(NamedTuple):
    out: Array
    lse: Array
    max_logits: Array | None
    sink: Array | None
    value_scale: Value
    base2: Value
    empty_is_inf: Value

    def join(self, index: tuple[Value, ...], row: Value, parts: Value, partial: Callable[[Value], Partial]) -> None:
        """Writes the results at `index`, from a row of each part."""
        top, total, factors = Var(-math.inf), Var(0.0), stack("f32", MOST_PARTS)
        for part in loop(parts):
            top.value = maximum(partial(part).top[row], top.value)
        reference = maximum(top.value, -FP32_MAX)
        for part in loop(parts):
            factors[part] = exp(partial(part).reference[row] - reference)
            total.value = fma(factors[part], partial(part).total[row], total.value)
        is_empty, log_unit = total.value == 0.0, where(self.base2 != 0, math.log2(math.e), 1.0)
        lse = (reference + log(total.value)) * log_unit
        self.lse[index] = where(is_empty & (self.empty_is_inf != 0), math.inf, lse)
        if self.max_logits is not None:  # `maximum` passes over a NaN
            self.max_logits[index] = where((lse != lse) & (top.value < math.inf), math.nan, top.value * log_unit)
        with_sink = total.value if self.sink is None else total.value + exp(self.sink[index[-1]] - reference)
        factor, out, lanes = self.value_scale / with_sink, self.out.at(*index), 32
        for start, count in vectors(out.shape[0], lanes):
            value = Var(const(0, "f32", lanes))
            for part in loop(parts):
                sums = partial(part).sums + (row * partial(part).pitch + start)
                value.value = fma(sums.load(lanes), factors[part], value.value)
            out.write(start, where(is_empty, 0.0, value.value * factor), count)


@CpuFunction
def attend(
    q: Rows, kv: Array, table: Indices, lengths: Indices | None, sink: Array | None, q_scale: Float, kv_scale: Float,
    out: Rows, lse: Array, max_logits: Array | None, extra_kv: Array | None, extra_table: Indices | None,
    extra_lengths: Indices | None, softmax_scale: Float, *, storage: Storage, is_paged: bool, causal: Int, base2: Int,
    empty_is_inf: Int, most_rows: Int, block: Int, lead: Int, part_keys: Int, buffer_count: Int, buffers: Pointer,
    ledger: Pointer, running: Pointer, ring: Pointer, queries: Pointer, logits: Pointer,
    strip: Pointer | None, listed: Pointer,
) -> None:  # fmt: skip
    *leading, heads, _ = q.shape
    s_q = leading[1] if len(leading) == 2 else const(1, "i64")
    group_rows, groups = (s_q * heads, leading[0]) if is_paged else (heads, leading[0] * s_q)

    def index_of(group: Index, row: Index) -> tuple[Value, ...]:
        """The index in q of one row of a group."""
        flat = group_rows * group + row
        return *(flat // heads // s_q, flat // heads % s_q)[: len(leading)], flat % heads

    def keys_of(group: Index, row: Index) -> tuple[list[KeySource], Value]:
        """A group's key sources, and how many keys the run of `most_rows` rows around this row sees."""
        index = index_of(group, 0)[: len(table.shape) - 1]
        sources = [KeySource.of(kv, table, lengths, index, is_paged)]
        if extra_kv is not None and extra_table is not None:
            sources.append(KeySource.of(extra_kv, extra_table, extra_lengths, index, is_paged))
        last_query = (minimum((row // most_rows + 1) * most_rows, group_rows) - 1) // heads
        unseen = causal * maximum(s_q - 1 - last_query - sources[0].drafts, 0)
        return sources, maximum(sum((source.length for source in sources), -unseen), 0)

    def parts_of(group: Index, row: Index) -> Value:
        return _count_parts(keys_of(group, row)[1], part_keys)

    tile_rows = _narrowed(most_rows, groups * ((group_rows + most_rows - 1) // most_rows) * parts_of(0, 0))
    tiles_a_group = (group_rows + tile_rows - 1) // tile_rows

    def place_of(tile: Value) -> tuple[Value, Value]:
        """A tile's group and its first row."""
        return tile // tiles_a_group, tile % tiles_a_group * tile_rows

    def partial_at(buffer: Value) -> Partial:
        return Partial.at(buffers, buffer, tile_rows, out.shape[-1])

    def work_for(way: Storage, rows: Value) -> QueryTile:
        keys = Ring(way.decoded(ring), block, way.pitch)
        return QueryTile(way, rows, out.shape[-1], lead, way.decoded(queries), keys, logits, strip, logit_scale)

    def attend_to_part(tile: Value, part: Value, parts: Value, buffer: Partial) -> None:
        group, first_row = place_of(tile)
        (sources, count), found = keys_of(group, first_row), KeyList(listed)
        rows = minimum(group_rows - first_row, tile_rows)
        partial = Partial.at(running, 0, tile_rows, out.shape[-1])
        partial.clear(rows)

        def hidden(position: Value) -> Value:
            return causal * (s_q - sources[0].length - sources[0].drafts + position) * heads - first_row

        end = count * (part + 1) // parts
        for start in loop(count * part // parts, end, LISTED):
            found.count.value, stop = 0, minimum(start + LISTED, end)
            for source in sources:
                source.locate(start, stop, storage, found)
                start, stop = start - source.length, stop - source.length
            with when(found.count.value > 0):
                for in_pairs in branch(storage.in_pairs and found.fits_bf16(storage)):
                    work = work_for(storage._replace(in_pairs=in_pairs), rows)
                    with when(packed.value != 2 * tile + in_pairs):
                        work.pack_queries(lambda row: q.at(*index_of(group, first_row + row)))
                        packed.value = 2 * tile + in_pairs
                    work.attend(found, partial, hidden if is_paged else None)
        partial.copy_to(buffer, rows)

    def join_rows(tile: Value, first: Value, buffer: Value, parts: Value) -> None:
        group, first_row = place_of(tile)
        for row in loop(first, minimum(group_rows - first_row, first + JOINED_ROWS)):
            results.join(index_of(group, first_row + row), row, parts, lambda part: partial_at(buffer + part))

    value_scale, packed, wave = kv_scale * storage.step, Var(-1), Wave(ledger)
    logit_scale = softmax_scale * q_scale * value_scale
    results = Results(out, lse, max_logits, sink, value_scale, base2, empty_is_inf)
    most_buffers = minimum(maximum(BUFFERS_A_THREAD * thread()[1], MOST_PARTS), buffer_count * (most_rows // tile_rows))
    most_buffers, pieces = minimum(most_buffers, MOST_BUFFERS), tile_rows // JOINED_ROWS
    for _ in repeat(lambda: wave.advance(groups * tiles_a_group, most_buffers, lambda tile: parts_of(*place_of(tile)))):
        for buffer in claim(wave.buffers.value):
            tile, first_buffer, parts = wave.entry(wave.owners[buffer])
            attend_to_part(tile, buffer - first_buffer, parts, partial_at(buffer))
        for piece in claim(wave.tiles.value * pieces):
            tile, first_buffer, parts = wave.entry(piece // pieces)
            join_rows(tile, piece % pieces * JOINED_ROWS, first_buffer, parts)


def _arguments(args: MlaArgs) -> tuple[object, ...]:
    io = args.operands()
    q_scale, kv_scale = (1.0 if scale is None else scale for scale in (io.q_scale, io.kv_scale))
    return (
        io.q, io.kv, io.table, io.lengths, io.sink, q_scale, kv_scale, io.out, io.lse, io.max_logits, io.extra_kv,
        io.extra_table, io.extra_lengths, args.softmax_scale,
    )  # fmt: skip


def prepare(problem: MlaProblem, tactic: Tactic, example: MlaArgs) -> Run:
    io = example.operands()
    is_dense = all(cache.stride(-1) == 1 for cache in (io.kv, io.extra_kv) if cache is not None)
    storage = Storage(problem.kv_dtype, problem.d_qk, problem.packing, is_dense, in_pairs=False)
    tile_rows = cdiv(cdiv(problem.rows, cdiv(problem.rows, tactic.rows)), ROW_UNIT) * ROW_UNIT
    buffer_size, most_keys = Partial.size(tile_rows, problem.d_v), problem.most_blocks(1)
    most_parts = problem.groups * cdiv(problem.rows, tile_rows) * min(2 * most_keys // tactic.part + 1, MOST_PARTS)
    buffer_count = min(most_parts, max(BUFFERS_BYTES // (4 * buffer_size), MOST_PARTS), MOST_BUFFERS)
    launch = Launch(
        attend, problem.device, _arguments(example), work=problem.groups * problem.rows * most_keys * problem.d_qk,
        storage=storage._replace(in_pairs=tactic.pairs), is_paged=problem.dense, causal=problem.causal,
        base2=example.base2, empty_is_inf=example.empty_is_inf, most_rows=tile_rows, block=tactic.block,
        lead=tactic.lead, part_keys=tactic.part, buffer_count=buffer_count,
        buffers=Scratch("f32", buffer_count * buffer_size),
        ledger=Scratch("i64", 2 * MOST_BUFFERS + 1, each_thread=True),
        running=Scratch("f32", buffer_size, each_thread=True),
        listed=Scratch("i64", LISTED * KEY_WORDS, each_thread=True),
        queries=Scratch("f32", tile_rows * storage.pitch, each_thread=True),
        logits=Scratch("f32", tactic.block * tile_rows, each_thread=True),
        strip=Scratch("i32", tactic.block // 2 * COLUMN_UNIT, each_thread=True) if tactic.integers else None,
        ring=Scratch("f32", (tactic.block + BUNCH + max(OVERSHOOT - tile_rows, 0)) * storage.pitch, each_thread=True),
    )  # fmt: skip
    return lambda args: launch(*_arguments(args))
