"""Four-bit weights as the CPU's products decode them. A byte shuffle looks each nibble up as a small integer."""

from typing import NamedTuple

from topkern._ops.moe.cpu_weights import Matrix
from topkern._vector import Value
from topkern._vector.maths import look_up_nibbles

_E2M1 = 0, 1, 2, 3, 4, 6, 8, 12


class Nibbles(NamedTuple):
    """Each method decodes a vector of 32-bit words, which hold 8 columns each."""

    integers: tuple[int, ...]  # by nibble
    step: float  # what the integer 1 stands for

    def as_bytes(self, words: Value, lift: int = 0) -> list[Value]:
        """The even columns, and the odd ones."""
        table = [x + lift for x in self.integers]
        return [look_up_nibbles(table, x.view("i8")).view("i32") for x in (words, words.shift_in_zeros(4))]

    def pairs(self, words: Value) -> list[Value]:
        """Columns j and j + 4, times 256."""
        both = [x.view("i16") for x in self.as_bytes(words)]
        return [x << 8 for x in both] + [x & 0xFF00 for x in both]

    def floats(self, words: Value) -> list[Value]:
        both = self.as_bytes(words)
        return [(x << shift >> 24).to("f32") for shift in (24, 16, 8, 0) for x in both]


NIBBLES = {"e2m1": Nibbles((*_E2M1, *(-x for x in _E2M1)), 0.5), "int4": Nibbles(tuple(range(-8, 8)), 1.0)}


def decoder_of(w: Matrix) -> Nibbles:
    return NIBBLES[str(w.stored.nibble)]
