"""Paged layers for static caches."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    StaticLayer,
    StaticSlidingWindowLayer,
)

from topkern._core import unstable
from topkern.transformers._cache import check_static_room
from topkern.transformers._loan import Loan
from topkern.transformers._paged_layers import PagedLayer
from topkern.transformers._pages import Pages


class PagedStaticLayer(PagedLayer, StaticLayer):
    """Fixed addresses, its length on the device, and packed after every step: one-token steps can be captured."""

    max_cache_len: int
    loan: Loan | None = None
    _in_place = 0  # columns whose summaries outlast the last `update`

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._is_differentiated(key_states, value_states):
            return self.become_stock().update(key_states, value_states, *args, **kwargs)
        self.take_edits()
        pages = self._reserve(key_states, value_states)
        self._in_place = pages.columns_in_place(self.cumulative_length)
        keys, values = pages.unpack(self.max_cache_len, self.cumulative_length)
        columns = torch.arange(key_states.shape[2], device=keys.device) + self.cumulative_length
        keys.index_copy_(2, columns, key_states.detach().to(keys.dtype))
        values.index_copy_(2, columns, value_states.detach().to(values.dtype))
        self.cumulative_length.add_(key_states.shape[2])
        self.show_changes()
        return keys, values

    def append(self, key: Tensor, value: Tensor, live: Tensor | None) -> Pages:
        pages = self._reserve(key, value)
        if live is None:
            live = self._first_columns(self.cumulative_length + 1)
        if pages.append(key, value, self.cumulative_length, live):
            self.cumulative_length.add_(1)
        else:
            self.update(key.detach(), value.detach())
            pages.arrange(self.cumulative_length, live)
        return pages

    def takes_token(self, hidden: Tensor, live: Tensor | None) -> bool:
        if self.pages is None or (column := int(self.cumulative_length)) >= self.max_cache_len:
            return False
        live = self._first_columns(self.cumulative_length + 1) if live is None else live
        return self.pages.takes_live_token(hidden, column, live)

    def count_token(self) -> None:
        self.cumulative_length.add_(1)

    def most_columns(self) -> int:
        return self.max_cache_len

    def after_dense_step(self, live: Tensor | None, budget: int) -> None:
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
        if self.loan is not None:
            self.loan.take_edits()
            if torch.compiler.is_compiling() or not self.loan.is_still_held():
                self.loan = None

    def show_changes(self) -> None:
        if self.loan is not None:
            self.loan.refresh(int(self.cumulative_length))

    def __getstate__(self) -> dict[str, Any]:
        self.take_edits()
        return {**vars(self), "loan": None}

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
            for tensor in pages.tensors():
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

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        overflows = self.cumulative_length_int + key_states.shape[2] > self.max_cache_len
        if overflows or self._is_differentiated(key_states, value_states):
            return self.become_stock().update(key_states, value_states, *args, **kwargs)
        self.cumulative_length_int += key_states.shape[2]
        return super().update(key_states, value_states, *args, **kwargs)

    def append(self, key: Tensor, value: Tensor, live: Tensor | None) -> Pages:
        length, pages = self.cumulative_length_int, super().append(key, value, live)
        self.cumulative_length_int = length + 1
        return pages

    def count_token(self) -> None:
        super().count_token()
        self.cumulative_length_int += 1

    def reset(self) -> None:
        super().reset()
        self.cumulative_length_int = 0
