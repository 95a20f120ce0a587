"""The scores of one page's tokens for one KV head, from its sketch. Device functions for CPU kernels.

A logit is `q . low` plus the weights `q * (high - low)` of the token's set bits. For each tile of query heads:

1. Find `q . low` and the weights' magnitudes, with the largest of them.
2. Round the weights to signed bytes, in steps of that largest over 127.
3. Add them up. Lanes are tokens, and a shift and a mask turn a word into four channels' flags.

A page with a huge, infinite or NaN term is instead scored in FP32, channel by channel.
"""

import functools
import math
import operator
from typing import NamedTuple

import torch

from topkern._ops.quest.cpu_tiles import Heads, fold_each
from topkern._ops.sketch.layout import BIT_OF, WORD, SketchLayout
from topkern._vector.arrays import Array, vectors
from topkern._vector.byte_sums import MOST_STEPS, ByteSums
from topkern._vector.control import Var, branch, loop, settle
from topkern._vector.floats import from_storage
from topkern._vector.maths import absolute, any_lane, fma, intrinsic, maximum, minimum, padded, where, with_sign_of
from topkern._vector.scratch import LINE, Scratch
from topkern._vector.values import Index, Pointer, Value, const, unit

HIGHEST = torch.finfo(torch.float32).max
HUGE, TINY = 2.0**100, 2.0**-120  # no sum of terms below the first overflows, nor does 127 over the second
STEPS = WORD // 4

# A word's channels are held in four parts, one for each of its bytes, with a lane for each shift. In this order of
# the shifts, sorting the levels into parts moves nothing across 128 bits.
SHIFTS = 0, 1, 4, 5, 2, 3, 6, 7
PARTS = [[BIT_OF.index(8 * byte + shift) for shift in SHIFTS] for byte in range(4)]
_PACKED = 2 * WORD + STEPS  # floats for a word of a query: its parts, their magnitudes, and their signs as bytes


class SketchSpec(NamedTuple):
    """The scoring's compile-time constants."""

    group: int
    d: int
    page_size: int

    @property
    def heads(self) -> Heads:
        return Heads(self.group, self.d)

    @property
    def layout(self) -> SketchLayout:
        return SketchLayout(self.page_size, self.d)

    def workspace(self, h_kv: int) -> Scratch:
        tile, queries = self.heads.tile, h_kv * self.heads.padded
        return Scratch("f32", self.layout.words * (tile * (WORD + STEPS) + queries * _PACKED), each_thread=True)


class _Scores(NamedTuple):
    """A page's scores: the running maximum over heads, or over tiles of heads."""

    at: Pointer
    is_new: Value  # they hold nothing yet

    def raise_to(self, token: Index, logits: Value, count: int) -> None:
        """Take the maximum with these scores, passing over NaN."""
        before = where(self.is_new, -math.inf, (self.at + token).load(count))
        (self.at + token).store(maximum(logits.shuffle(range(count)), before))


class Scorer:
    def __init__(self, spec: SketchSpec, workspace: Pointer) -> None:
        self.heads, self.layout = spec.heads, spec.layout
        self.tile, self.words = self.heads.tile, self.layout.words
        self.magnitudes = workspace  # [words, tile, WORD]
        self.weights = (self.magnitudes + self.words * self.tile * WORD).view("i32")  # [words, tile, STEPS]
        self.queries = (self.weights + self.words * self.tile * STEPS).view("f32")  # [tiles, words, tile, _PACKED]

    def pack(self, q: Array, head: Value) -> None:
        """Pack one KV head's queries, before it is scored. `q` is [h_q, d]."""
        for g in loop(self.heads.padded):
            query = q.at(head * self.heads.group + minimum(g, self.heads.group - 1))
            for start, count in vectors(self.heads.d, WORD):
                x = query.read(start, count, WORD)
                packed = self._query(self._tile(head, g // self.tile), start // WORD, g % self.tile)
                packed.store(parts := x.shuffle(c for part in PARTS for c in part))
                (packed + WORD).store(absolute(parts))
                signs = where(x.shuffle(c for four in zip(*PARTS, strict=True) for c in four) < 0.0, -1, 1)
                (packed + 2 * WORD).view("i8").store(signs.to("i8"))

    def clear(self, scores: Pointer) -> None:
        for start, count in vectors(self.layout.page_size):
            (scores + start).store(const(-math.inf, "f32", _known(count, unit().lanes)))

    def score(self, q: Array, head: Value, sketch: Array, soon: Pointer, scores: Pointer) -> None:
        """Write the scores of a row of the sketch, and prefetch the row at `soon`."""
        for tile in loop(self.heads.tiles):
            queries = self._tile(head, tile)
            bases, largest = self._weigh(queries, sketch)
            is_huge = any_lane(~((absolute(bases) < HUGE) & (absolute(largest) < HUGE)))
            for in_fp32 in branch(is_huge, likely=False):
                if in_fp32:
                    for g in loop(tile * self.tile, minimum((tile + 1) * self.tile, self.heads.group)):
                        self._score_exactly(q.at(head * self.heads.group + g), sketch, _Scores(scores, g == 0))
                else:
                    largest = maximum(largest, TINY)
                    self._round(queries, 127.0 / largest)
                    self._add_up(sketch, soon, bases, largest * (1 / 127), _Scores(scores, tile == 0))

    def _tile(self, head: Value, tile: Value) -> Pointer:
        return self.queries + (head * self.heads.tiles + tile) * (self.words * self.tile * _PACKED)

    def _query(self, queries: Pointer, word: Index, h: Index) -> Pointer:
        return queries + word * (self.tile * _PACKED) + h * _PACKED

    def _magnitudes(self, word: Value, h: int, part: int) -> Pointer:
        return self.magnitudes + word * (self.tile * WORD) + (h * WORD + part * STEPS)

    def _weights(self, word: Value, h: int) -> Pointer:
        return self.weights + word * (self.tile * STEPS) + h * STEPS

    def _levels_at(self, side: int, channel: Value) -> Value:
        return 2 * (channel + side * self.layout.channels)

    def _bits_at(self, word: Value, token: Index) -> Value:
        return 4 * (word * self.layout.page_size + token) + self.layout.bits_at

    def _bits(self, sketch: Array, word: Value, token: Index, count: int, lanes: int) -> Value:
        stored = sketch.read_stored(self._bits_at(word, token), lanes=4 * count)
        return padded(stored.view("i32").splat(count), lanes)

    def _weigh(self, queries: Pointer, sketch: Array) -> tuple[Value, Value]:
        """`q . low` and the largest magnitude of a weight, with a lane for each head."""
        larger = functools.partial(intrinsic, "umax")  # of the bits, so that NaN is the largest
        bases, peaks = ([Var(const(0, kind, STEPS)) for _ in range(self.tile)] for kind in ("f32", "i32"))
        for word in loop(self.words):
            levels = [sketch.read_stored(self._levels_at(side, word * WORD), lanes=2 * WORD) for side in range(2)]
            for part, channels in enumerate(PARTS):
                low, high = (_widen(level.view("i32"), channels) for level in levels)
                span = absolute(high - low)
                for h, (base, peak) in enumerate(zip(bases, peaks, strict=True)):
                    query = self._query(queries, word, h) + part * STEPS
                    base.value = fma(query.load(STEPS), low, base.value)
                    self._magnitudes(word, h, part).store(magnitude := (query + WORD).load(STEPS) * span)
                    peak.value = larger(peak.value, magnitude.view("i32"))
                settle(*bases, *peaks)
        return fold_each([x.value for x in bases]), fold_each([x.value for x in peaks], larger).view("f32")

    def _round(self, queries: Pointer, factors: Value) -> None:
        # Beside 2 ** 23 a float's low byte is the nearest whole number. Its high byte, 0x4B, survives the first
        # part's shift of 0, so the last part takes it away.
        offsets = 2.0**23, 2.0**23, 2.0**23, 2.0**23 + 0x100 - 0x4B
        for word in loop(self.words):
            for h in range(self.tile):
                parts = [
                    fma(self._magnitudes(word, h, part).load(STEPS), factors.lane(h), offset).view("i32") << 8 * part
                    for part, offset in enumerate(offsets)
                ]
                signs = (self._query(queries, word, h) + 2 * WORD).view("i8").load(WORD)
                weights = with_sign_of(functools.reduce(operator.add, parts).view("i8"), signs)
                self._weights(word, h).store(weights.view("i32"))

    def _add_up(self, sketch: Array, soon: Pointer, bases: Value, steps: Value, scores: _Scores) -> None:
        lanes = unit().lanes
        for first, count in vectors(self.layout.page_size, tokens := 2 * lanes):
            size = _known(count, tokens)
            pieces = [(first + at, min(size - at, lanes)) for at in range(0, size, lanes)]
            for (token, filled), sums in zip(pieces, self._sums(sketch, soon, pieces), strict=True):
                logits = (fma(total, steps.lane(h), bases.lane(h)) for h, total in enumerate(sums))
                scores.raise_to(token, functools.reduce(maximum, logits), filled)

    def _sums(self, sketch: Array, soon: Pointer, pieces: list[tuple[Index, int]]) -> list[list[Value]]:
        """The sums of the set bits' weights, as f32: a vector for each piece (first token, count) and each head."""
        lanes, most = unit().lanes, MOST_STEPS // STEPS
        totals = [[Var(const(0, "i32", lanes)) for _ in range(self.tile)] for _ in pieces]
        for first in loop(0, self.words, most):
            sums = [[ByteSums() for _ in range(self.tile)] for _ in pieces]
            for word in loop(first, minimum(first + most, self.words)):
                for offset in range(0, 4 * lanes * len(pieces), LINE):
                    (soon + self._bits_at(word, pieces[0][0]) + offset).prefetch()
                for side in range(2):
                    (soon + self._levels_at(side, word * WORD)).prefetch()
                self._add_word(word, [self._bits(sketch, word, *piece, lanes) for piece in pieces], sums)
            for row, parts in zip(totals, sums, strict=True):
                for total, part in zip(row, parts, strict=True):
                    total.value += part.totals()
        return [[total.value.to("f32") for total in row] for row in totals]

    def _add_word(self, word: Value, bits: list[Value], sums: list[list[ByteSums]]) -> None:
        for shift in range(STEPS):
            flags = [x.shift_in_zeros(shift) & 0x01010101 for x in bits]
            for h in range(self.tile):
                weights = self._weights(word, h)[SHIFTS.index(shift)].splat(unit().lanes)
                for row, x in zip(sums, flags, strict=True):
                    row[h].add(x, weights)
                settle(*(row[h] for row in sums))

    def _score_exactly(self, query: Array, sketch: Array, scores: _Scores) -> None:
        lanes = unit().lanes
        for token, count in vectors(self.layout.page_size):
            logits, filled = Var(const(0, "f32", lanes)), _known(count, lanes)
            for c in loop(self.heads.d):
                stored = (sketch.read_stored(self._levels_at(side, c), lanes=2).view("i16") for side in range(2))
                low, high = (from_storage(level, torch.bfloat16) for level in stored)
                bits = self._bits(sketch, c // WORD, token, filled, lanes) >> const(BIT_OF, "i32").lane(c % WORD)
                logits.value = fma(where((bits & 1) != 0, high, low), query[c], logits.value)
            scores.raise_to(token, minimum(HIGHEST, logits.value), filled)


def _known(count: Index | None, whole: int) -> int:
    """A count that `vectors` gives for a constant size."""
    return count if isinstance(count, int) else whole


def _widen(pairs: Value, channels: list[int]) -> Value:
    """These channels, all even or all odd, of BF16 pairs."""
    words = pairs.shuffle(c // 2 for c in channels)
    return (words & 0xFFFF0000 if channels[0] % 2 else words << 16).view("f32")
