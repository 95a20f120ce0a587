"""The arithmetic of the CPU's MLA kernel: a tile of query rows against blocks of decoded keys."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from topkern._core.checks import FP32_MAX
from topkern._core.launch import cdiv
from topkern._ops.mla.cpu_keys import RUN, Decoding, KeyList, Storage, decode, prefetch
from topkern._ops.mla.cpu_values import BUNCH, COLUMN_UNIT, QUAD, KeyBlock, Ring, by_row, round_up
from topkern._vector.arrays import Array, vectors
from topkern._vector.control import Var, branch, loop, when
from topkern._vector.maths import exp, maximum, minimum, sum_groups, where
from topkern._vector.tiles import add_products, empty_sums
from topkern._vector.values import Index, Kind, Pointer, Value, const, unit

TERMS = 4  # of one logit lie side by side in a vector, so four rows fill a register tile and keys need no transposing
GAP = 16  # between rows of sums, which would otherwise fall into the same sets of the cache
HEADROOM = 8.0  # how far a logit may pass the reference before the sums are rescaled
ROW_UNIT = 16  # tiles are padded to this, which suits every vector unit


def _tile_vectors() -> int:
    """Vectors of rows in a register tile of logits, which holds a sum for each of them and each key of a bunch."""
    return unit().registers // 8


def _scored_rows() -> int:
    return _tile_vectors() * unit().lanes // TERMS


class Partial(NamedTuple):
    """A softmax over some of the keys, for a tile of rows."""

    top: Pointer  # [row]: the largest logit
    reference: Pointer  # [row]: at most HEADROOM below it
    total: Pointer  # [row]: the sum of exp(logit - reference)
    sums: Pointer  # [row][pitch]: the values, weighed alike
    pitch: Value

    @staticmethod
    def size(rows: int, d_v: int) -> int:
        return rows * (3 + GAP + cdiv(d_v, COLUMN_UNIT) * COLUMN_UNIT)

    @staticmethod
    def at(memory: Pointer, buffer: Index, rows: Value, d_v: Value) -> "Partial":
        pitch = round_up(d_v, COLUMN_UNIT) + GAP
        start = memory + buffer * rows * (3 + pitch)
        return Partial(start, start + rows, start + 2 * rows, start + 3 * rows, pitch)

    def clear(self, rows: Value) -> None:
        rows = round_up(rows, QUAD)
        for row in loop(rows):
            self.top[row], self.reference[row], self.total[row] = -math.inf, -FP32_MAX, 0.0
        for i in loop(0, rows * self.pitch, RUN):
            (self.sums + i).store(const(0, "f32", RUN))

    def copy_to(self, other: "Partial", rows: Value) -> None:
        for row in loop(rows):
            other.top[row], other.reference[row], other.total[row] = self.top[row], self.reference[row], self.total[row]
        for i in loop(0, rows * self.pitch, RUN):
            (other.sums + i).store((self.sums + i).load(RUN))

    def raise_reference(self, row: Value) -> None:
        top, old = self.top[row], self.reference[row]
        with when(top > old + HEADROOM, likely=False):
            self.reference[row] = top
            with when(self.total[row] != 0.0):
                shrink = exp(old - top)
                self.total[row] *= shrink
                for i in loop(row * self.pitch, (row + 1) * self.pitch, RUN):
                    (self.sums + i).store((self.sums + i).load(RUN) * shrink)


class QueryTile(NamedTuple):
    """One thread's working set."""

    storage: Storage
    rows: Value
    d_v: Value
    lead: Value  # how many keys ahead to prefetch
    queries: Pointer  # [rows of a register tile][step][row][term], of the keys' type
    ring: Ring
    logits: Pointer  # [quad][key][row of the quad], and then the weights in their place
    strip: Pointer | None  # for values as integers
    scale: Value  # of the logits

    @property
    def depth(self) -> int:
        return cdiv(self.storage.width, RUN) * RUN

    @property
    def _query_scale(self) -> Value:
        """BF16 can take only the scale's power of two."""
        return (self.scale.view("i32") & 0x7F800000).view("f32") if self.storage.in_pairs else self.scale

    def pack_queries(self, query: Callable[[Value], Array]) -> None:
        """Copy the queries into register-tile order. Copies of the last row pad its tile."""
        together, terms = _scored_rows(), TERMS * (1 + self.storage.in_pairs)
        for row in loop(round_up(self.rows, together)):
            source = query(minimum(row, self.rows - 1))
            target = self.queries + (row // together * together * self.depth + row % together * terms)
            for start, count in vectors(self.storage.width, RUN):
                for i, step in enumerate((source.read(start, count, RUN) * self._query_scale).split(terms)):
                    (target + (start + i * terms) * together).store(step)

    def attend(self, found: KeyList, partial: Partial, hidden: Callable[[Value], Value] | None) -> None:
        """Folds in the listed keys, at least one. `hidden(position)` counts the leading rows that do not see a key."""
        for key in loop(self.lead):
            prefetch(found[key], self.storage)
        place = Var(0)  # of the next bunch in the ring
        self._decode_alone(found, 0, BUNCH, self.ring.memory)
        for first in loop(0, found.count.value, self.ring.block):
            count, first_place = minimum(found.count.value - first, self.ring.block), place.value
            for key in loop(0, count, BUNCH):
                bunch = self.ring.memory + place.value
                place.value = self.ring.after(place.value)
                self._score_bunch(bunch, key, found, first + key + BUNCH, self.ring.memory + place.value)
            for key in loop(count, round_up(count, 2 * BUNCH)):
                self._hide(key, round_up(self.rows, QUAD))
            block = KeyBlock(self.ring, first_place, count, self.logits, self.rows, self.d_v)
            if hidden is not None:
                with when(hidden(found[first + count - 1].position) > 0):
                    for key in loop(count):
                        self._hide(key, minimum(hidden(found[first + key].position), self.rows))
                    block.make_finite()
            for row in loop(0, self.rows, QUAD):
                self._exponentiate(row, count, partial)
            for in_integers in branch(self.strip is not None and block.suits_integers()):
                if in_integers and self.strip is not None:
                    block.add_integers(partial.sums, partial.pitch, self.strip)
                else:
                    block.add_floats(partial.sums, partial.pitch)

    def _logits_of(self, row: Value) -> Pointer:
        """The logits of the four rows from this one on."""
        return self.logits + row * self.ring.block

    def _hide(self, key: Value, rows: Value) -> None:
        for row in loop(rows):
            self._logits_of(row // QUAD * QUAD)[key * QUAD + row % QUAD] = -math.inf

    def _job(self, found: KeyList, first: Index, i: Value, bunch: Pointer) -> Decoding:
        return Decoding(found[i + first], bunch + i * self.storage.pitch, found[i + first + self.lead])

    def _decode_alone(self, found: KeyList, first: Index, count: Index, bunch: Pointer) -> None:
        """Decode the last `count` keys of the bunch that starts at `first`, with no scoring to hide the work in."""
        for i in loop(BUNCH - count, BUNCH):
            for _ in decode([self._job(found, first, i, bunch)], self.storage):
                pass

    def _score_bunch(self, bunch: Pointer, key: Value, found: KeyList, following: Value, target: Pointer) -> None:
        """Score a bunch against all rows. The first register tiles also decode the next bunch, a few keys each."""
        each, left = min(_scored_rows() // 2, BUNCH), Var(BUNCH)
        for row in loop(0, self.rows, _scored_rows()):
            for decodes in branch(left.value > 0):
                jobs = [self._job(found, following, BUNCH + i - left.value, target) for i in range(each * decodes)]
                self._score(bunch, key, row, decode(jobs, self.storage) if decodes else loop(0, self.depth, RUN))
            left.value -= each
        self._decode_alone(found, following, left.value, target)

    def _score(self, bunch: Pointer, key: Value, row: Value, runs: Iterator[Index]) -> None:
        lanes, width, pitch = unit().lanes, _tile_vectors(), self.storage.pitch
        sums, in_word = empty_sums(BUNCH, width), 1 + self.storage.in_pairs
        kind: Kind = "i32" if self.storage.in_pairs else "f32"
        for start in runs:
            keys, queries = bunch + start, self.queries + (row * self.depth + start * _scored_rows())
            steps = RUN // TERMS // in_word
            add_products(
                sums, steps, lambda i, step: (keys + i * pitch).view(kind) + step * TERMS,
                lambda v, step: queries.view(kind) + (step * width + v) * lanes, group=TERMS, unroll=steps,
            )  # fmt: skip
        for i, of_key in enumerate(sums):
            (logits,) = sum_groups([total.value for total in of_key], TERMS)
            if self.storage.in_pairs:
                logits *= where(self._query_scale == 0.0, 0.0, self.scale / self._query_scale)
            for j, quad in enumerate(logits.split(QUAD)):
                (self._logits_of(row + j * QUAD) + (key + i) * QUAD).store(quad)

    def _exponentiate(self, row: Value, count: Value, partial: Partial) -> None:
        """Turns a quad's logits into weights."""
        logits, size = self._logits_of(row), round_up(count, 2 * BUNCH) * QUAD
        top, total = Var(const(-math.inf, "f32", RUN)), Var(const(0, "f32", RUN))
        for i in loop(0, size, RUN):
            top.value = maximum((logits + i).load(RUN), top.value)
        (partial.top + row).store(maximum(by_row(top.value, maximum), (partial.top + row).load(QUAD)))
        for one in loop(row, row + QUAD):
            partial.raise_reference(one)
        reference = (partial.reference + row).load(QUAD).shuffle(i % QUAD for i in range(RUN))
        for i in loop(0, size, RUN):
            (logits + i).store(weights := exp((logits + i).load(RUN) - reference))
            total.value += weights
        (partial.total + row).store((partial.total + row).load(QUAD) + by_row(total.value, operator.add))
