"""A static layer's keys and values, lent by column to code that may edit them in place."""

import contextlib
import weakref

import torch
from torch import Tensor

from topkern.transformers._pages import Pages


class Loan:
    """Views of the pages where those are by column. Otherwise copies, since a captured graph needs its rows packed."""

    def __init__(self, pages: Pages, width: int, length: int, copies: tuple[Tensor, Tensor] | None = None) -> None:
        """`copies` are tensors that were lent before these pages existed."""
        self.pages, self.length = pages, length
        self.are_views = copies is None and not pages.has_moved(length)
        with _writing_to(pages.keys):
            views = [rows[:, :width].transpose(1, 2) for rows in (pages.keys, pages.values)]
            self.keys, self.values = copies or [x.detach() for x in (views if self.are_views else pages.read(width))]

    def take_edits(self) -> None:
        """Those of the columns that held tokens when they were last shown."""
        self.pages.summarised = False
        if not self.are_views:
            with _writing_to(self.pages.keys), torch.no_grad():
                self.pages.write(self.keys[:, :, : self.length], self.values[:, :, : self.length])

    def refresh(self, length: int) -> None:
        self.length = length
        if self.are_views and not self.pages.has_moved(length):
            return
        with _writing_to(self.keys), torch.no_grad():
            for lent, held in zip((self.keys, self.values), self.pages.read(self.keys.shape[2]), strict=True):
                if self.are_views:
                    lent.data = held
                else:
                    lent.copy_(held)
        self.are_views = False

    def is_still_held(self) -> bool:
        """Whether anyone else can reach either tensor, or a view of it. Until nobody can, steps are slower.

        It lets go of each for an alias, and takes it back if it has outlived that.
        """
        is_held = False
        for name in ("keys", "values"):
            lent = weakref.ref(getattr(self, name))
            setattr(self, name, getattr(self, name).detach())
            if lent() is not None:
                setattr(self, name, lent())
                is_held = True
        return is_held


def _writing_to(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """A tensor that was made in inference mode can be written only there."""
    return contextlib.nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(tensor.is_inference())
