"""Paged layers for static caches."""

import contextlib
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from topkern._core import unstable
from topkern.transformers._attention import check_static_room
from topkern.transformers._paged_layers import PagedLayer
from topkern.transformers._pages import Pages


class Loan:
    """A layer's keys and values, lent by column to code that may edit them in place.

    They are views of the pages where those are by column, and otherwise copies: a captured graph needs its rows packed.
    """

    def __init__(self, pages: Pages, width: int, length: int, copies: tuple[Tensor, Tensor] | None = None) -> None:
        """`copies` are tensors that were lent before these pages existed."""
        self.pages, self.length = pages, length
        self.are_views = copies is None and not pages.has_moved(length)
        with _writing_to(pages.keys):
            views = [rows[:, :width].transpose(1, 2) for rows in (pages.keys, pages.values)]
            self.keys, self.values = copies or [x.detach() for x in (views if self.are_views else pages.read(width))]

    def take_edits(self) -> None:
        """Bring the caller's in-place edits of `keys` and `values`, up to the length last shown, into the pages."""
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


class PagedStaticLayer(PagedLayer, StaticLayer):
    """Fixed addresses, its length on the device, and packed after every step: one-token steps can be captured."""

    max_cache_len: int
    loan: Loan | None = None
    _in_place = 0  # columns whose summaries outlast the last `update`

    def append(self, key: Tensor, value: Tensor, live: Tensor | None) -> Pages:
        live = self._first_columns(self.cumulative_length.to(key.device) + 1) if live is None else live
        return super().append(key, value, live)

    def takes_token(self, hidden: Tensor, live: Tensor | None) -> bool:
        if self.pages is None or (column := int(self.cumulative_length)) >= self.max_cache_len:
            return False
        live = self._first_columns(self.cumulative_length + 1) if live is None else live
        return self.pages.takes_live_token(hidden, column, live)

    def count(self, tokens: int) -> None:
        self.cumulative_length.add_(tokens)

    def most_columns(self) -> int:
        """A captured graph serves every length."""
        return self.max_cache_len

    def after_dense_step(self, live: Tensor | None, budget: int) -> None:
        """Told the last query's mask, once dense attention is done with what `update` returned."""
        assert self.pages is not None
        length = self.cumulative_length
        has_moved = self.pages.arrange(length, self._first_columns(length) if live is None else live)
        if self.max_cache_len > budget:
            self.pages.summarise(int(length) - self._in_place if self._in_place and not has_moved else None)

    def crop(self, tokens_to_remove: int) -> None:
        self.take_edits()
        super().crop(tokens_to_remove)
        if self.pages is not None:
            self.pages.truncate(self.cumulative_length)
        self.show_changes()

    def reset(self) -> None:
        if self.pages is None:
            super().reset()
        else:
            for tensor in (self.pages.keys, self.pages.values, self.cumulative_length):
                tensor.zero_()
            self.pages.truncate(0)
            self.show_changes()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.pages is None:
            super().reorder_cache(beam_idx)
        else:
            self.take_edits()
            self.loan = None  # transformers' own layer gets new tensors here
            self.pages.select(beam_idx, self.pages.capacity, in_place=len(beam_idx) == len(self.pages.lens))

    def take_edits(self) -> None:
        """Before a step: carry over what was written to `keys` and `values` in place."""
        if self.loan is not None:
            self.loan.take_edits()
            if torch.compiler.is_compiling() or not self.loan.is_still_held():
                self.loan = None

    def show_changes(self) -> None:
        """After a step: bring up to date the `keys` and `values` that someone still holds."""
        if self.loan is not None:
            self.loan.refresh(int(self.cumulative_length))

    def __getstate__(self) -> dict[str, Any]:
        self.take_edits()
        return {**vars(self), "loan": None}

    def _store(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        self.take_edits()
        pages = self._reserve(key, value)
        self._in_place = pages.columns_in_place(self.cumulative_length)
        keys, values = pages.unpack(self.max_cache_len, self.cumulative_length)
        columns = torch.arange(key.shape[2], device=keys.device) + self.cumulative_length
        keys.index_copy_(2, columns, key.to(keys.dtype))
        values.index_copy_(2, columns, value.to(values.dtype))
        self.count(key.shape[2])
        self.show_changes()
        return keys, values

    def _by_column(self, pages: Pages) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():
            return pages.read(self.max_cache_len)
        if self.loan is None:
            self.loan = Loan(pages, self.max_cache_len, int(self.cumulative_length))
        else:  # a captured graph may have run since
            self.loan.take_edits()
            self.show_changes()
        return self.loan.keys, self.loan.values

    def _drop_pages(self) -> None:
        super()._drop_pages()
        self.loan = None

    def _first_columns(self, count: Tensor) -> Tensor:
        """The mask of a batch without padding, [1, columns]."""
        return (torch.arange(self.max_cache_len, device=count.device) < count)[None]

    def _reserve(self, key: Tensor, value: Tensor) -> Pages:
        check_static_room(self, self.cumulative_length, key.shape[2], key)
        if (pages := self._writable_pages(key)) is not None:
            return pages
        held = self.max_cache_len if self.is_initialized else 0
        if not self.is_initialized:
            columns, self.max_cache_len = self.max_cache_len, 0  # so that it clears no memory that the pages replace
            self.lazy_initialization(key, value)
            self.max_cache_len = columns
        self._drop_pages()
        earlier = self._keys, self._values
        pages = self._move_to_new_pages(key, value, held, self.max_cache_len)
        for rows in (pages.keys, pages.values):
            rows[:, held:].zero_()  # dense attention reads every column
        if not torch.compiler.is_compiling():
            for tensor in filter(torch.is_tensor, vars(pages).values()):
                unstable.mark_static_address(tensor)
            if held:
                loan = Loan(pages, held, held, earlier)
                del earlier
                self.loan = loan if loan.is_still_held() else None
        return pages


class PagedRollingLayer(PagedStaticLayer, StaticSlidingWindowLayer):
    """A static sliding layer that may be due to roll: transformers 5.17 does not record whether its size is its window.

    It counts its tokens on the host, as transformers' does, and runs transformers' code once they overflow.
    """

    cumulative_length_int: int

    def count(self, tokens: int) -> None:
        super().count(tokens)
        self.cumulative_length_int += tokens

    def _needs_stock(self, key: Tensor, value: Tensor) -> bool:
        return self.cumulative_length_int + key.shape[2] > self.max_cache_len or super()._needs_stock(key, value)

    def reset(self) -> None:
        super().reset()
        self.cumulative_length_int = 0
