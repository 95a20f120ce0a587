"""A query's best keys so far, from scores that are exact or that lie between bounds."""

from collections.abc import Callable

from topkern._ops.dsa.cpu_keys import PANEL
from topkern._ops.topk.cpu_select import find_cut, list_best, places_where, score_of, scores_at
from topkern._vector.control import Var, loop, repeat, stack
from topkern._vector.maths import where
from topkern._vector.values import Pointer, Value

Rescore = Callable[[Pointer, Value, Pointer], None]
"""A function that writes the exact scores of up to a panel of positions, given with their count."""


class Ranking:
    """The keys that were kept, and after them the scores of a span. All are in the order of their positions."""

    def __init__(self, memory: Pointer, room: Value, is_bounded: bool) -> None:
        self.header, self.positions = memory.view("i64"), (memory + 16).view("i32")
        self.lows = memory + (16 + room)
        self.highs = self.lows + room if is_bounded else self.lows
        self.is_bounded = is_bounded

    @staticmethod
    def size(room: int, is_bounded: bool) -> int:
        return 16 + room * (2 + is_bounded)

    @property
    def kept(self) -> Value:
        return self.header[0]

    def clear(self) -> None:
        self.header[0] = 0

    def keep_best(self, k: Value, first: Value, count: Value, rescore: Rescore) -> None:
        """Keep the best among the keys kept so far and `count` more, whose positions start at `first`."""
        kept, total = self.kept, self.kept + count

        def position_of(place: Value) -> Value:
            return where(place < kept, self.positions[place], (first + place - kept).to("i32"))

        if self.is_bounded:
            total = self._drop_hopeless(k, total, position_of)
            self._settle_doubtful(k, total, rescore)
            kept = total
        # Entries move only to places that the listing has passed.
        self.header[0] = list_best(scores_at(self.lows, total), k, lambda i, at: self._move(i, at, position_of(at)))

    def _move(self, target: Value, place: Value, position: Value) -> None:
        self.positions[target], self.lows[target], self.highs[target] = position, self.lows[place], self.highs[place]

    def _drop_hopeless(self, k: Value, total: Value, position_of: Callable[[Value], Value]) -> Value:
        """Drop the keys whose upper bound is below the k-th lower bound. Returns how many are left."""
        least, count = score_of(find_cut(scores_at(self.lows, total), k).key), Var(0)
        for place in places_where(scores_at(self.highs, total), lambda high: high >= least):
            self._move(count.value, place, position_of(place))
            count.value += 1
        return count.value

    def _settle_doubtful(self, k: Value, total: Value, rescore: Rescore) -> None:
        """Score the keys in doubt exactly. One whose lower bound passes the k-th upper bound is surely chosen."""
        most, place = score_of(find_cut(scores_at(self.highs, total), k).key), Var(0)
        places, positions, scores = stack("i64", PANEL), stack("i32", PANEL), stack("f32", PANEL)
        for _ in repeat(lambda: place.value < total):
            count = Var(0)
            for _ in repeat(lambda: (place.value < total) & (count.value < PANEL)):
                low, high = self.lows[place.value], self.highs[place.value]
                places[count.value], positions[count.value] = place.value, self.positions[place.value]
                count.value += ((low <= most) & (low < high)).to("i64")
                place.value += 1
            rescore(positions, count.value, scores)
            for i in loop(count.value):
                self.lows[places[i]] = self.highs[places[i]] = scores[i]
