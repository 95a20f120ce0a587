"""A kernel's working memory. Each Python thread keeps one buffer for all its calls, so that none pays page faults."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.launch import cdiv
from topkern._vector.values import Kind, bits

LINE = 64  # bytes; pieces start on one, so threads share none
MOST_KEPT = 64 << 20  # a larger buffer is freed after its call

_kept = threading.local()


class Scratch(NamedTuple):
    """Asks for `count` elements, which start with any values."""

    kind: Kind
    count: int  # type: ignore[assignment]
    each_thread: bool = False  # otherwise the threads share one piece

    @property
    def nbytes(self) -> int:
        return cdiv(self.count * bits(self.kind), 8 * LINE) * LINE


class ScratchLayout:
    """The shared pieces, then each thread's own."""

    def __init__(self, pieces: Sequence[Scratch]) -> None:
        self.shared = sum(piece.nbytes for piece in pieces if not piece.each_thread)
        self.private = sum(piece.nbytes for piece in pieces if piece.each_thread)
        self.places: list[tuple[int, int]] = []  # of each piece: its offset, and the step from thread to thread
        ends = {False: 0, True: self.shared}
        for piece in pieces:
            self.places.append((ends[piece.each_thread], self.private * piece.each_thread))
            ends[piece.each_thread] += piece.nbytes

    def reserve(self, threads: int) -> tuple[Tensor, int]:
        """Memory that the caller must hold during the call, and its address."""
        nbytes = self.shared + threads * self.private
        if nbytes <= getattr(_kept, "nbytes", -1):
            return _kept.memory
        buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        if nbytes <= MOST_KEPT:
            _kept.memory, _kept.nbytes = (buffer, buffer.data_ptr()), nbytes
        return buffer, buffer.data_ptr()
