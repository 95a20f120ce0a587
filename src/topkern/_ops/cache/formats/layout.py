"""What describes a packed format. Every reader and writer works from these facts alone."""

from dataclasses import dataclass
from typing import NamedTuple

# Rounding to nearest would take FP16's largest values to 65,536, which is infinite to a reader in FP16. So a writer
# first lowers them to the largest number below that which a code times a power of two, or a BF16, can be.
FP16_MAX, FP16_MAX_AS_CODE, FP16_MAX_AS_TAIL = 65504.0, 61440.0, 65280.0


class ByteRun(NamedTuple):
    """Where one part of a token lies: `start + offset * stride` bytes into its page."""

    start: int
    stride: int


class Places(NamedTuple):
    codes: ByteRun
    scales: ByteRun
    tail: ByteRun


@dataclass(frozen=True, kw_only=True)
class Format:
    """A row is `codes` e4m3 values, with a scale for each `group` of them, and then `tail` BF16 values.

    A value is its code times its scale. A token's data is its codes, its scales and its tail, in that order; but in a
    format that is split by page, the scales of all tokens follow the data of all tokens.
    """

    name: str
    codes: int
    group: int
    tail: int
    exponent_scales: bool  # a scale is one byte b that means 2 ** (b - 127). Otherwise it is FP32
    scale_bytes: int  # of a token, padding included
    split_by_page: bool

    def __post_init__(self) -> None:
        if self.codes % self.group or self.scale_bytes < self.field_bytes[1]:
            raise ValueError(f"{self.name}'s group must divide its codes, and scale_bytes hold a scale for each group")

    @property
    def width(self) -> int:
        return self.codes + self.tail

    @property
    def groups(self) -> int:
        return self.codes // self.group

    @property
    def field_bytes(self) -> tuple[int, int, int]:
        """Of a token's codes, its scales less their padding, and its tail."""
        return self.codes, self.groups * (1 if self.exponent_scales else 4), 2 * self.tail

    @property
    def token_bytes(self) -> int:
        return self.codes + self.scale_bytes + 2 * self.tail

    def places(self, page_size: int, token_stride: int) -> Places:
        """`token_stride` is the cache's second stride, which is only nominal in a format that is split by page."""
        if not self.split_by_page:
            return Places(*(ByteRun(start, token_stride) for start in (0, self.codes, self.codes + self.scale_bytes)))
        data = self.codes + 2 * self.tail
        return Places(ByteRun(0, data), ByteRun(page_size * data, self.scale_bytes), ByteRun(self.codes, data))
