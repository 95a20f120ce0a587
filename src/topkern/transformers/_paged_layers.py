"""Cache layers that keep their tokens in `Pages`, and behave as transformers' own to everyone else."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from topkern.transformers._attention import room_for
from topkern.transformers._pages import Pages
from topkern.transformers._replacement import is_differentiated
from topkern.transformers._selection import Selector

_PAGED_STATE = ("selection", "stock_kind", "pages", "_keys", "_values", "lent", "loan", "_in_place")


class PagedLayer(CacheLayerMixin):
    """What the dynamic and the static layer share.

    Assigning to `keys` or `values` drops the pages, and the next step builds them again from what was assigned. That
    keeps every inherited method right, and any code that edits a cache; the overrides only save copies.
    """

    selection: Selector
    stock_kind: type
    pages: Pages | None = None
    _keys: Any = None
    _values: Any = None
    cumulative_length: Any  # columns in the pages. This and the rest are a subclass's
    count: Callable[[int], None]
    most_columns: Callable[[], int]  # that a step must allow for
    _store: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    _reserve: Callable[[Tensor, Tensor], Pages]
    _by_column: Callable[[Pages], tuple[Tensor, Tensor]]

    @property
    def keys(self) -> Tensor:
        return self._keys if self.pages is None else self._by_column(self.pages)[0]

    @keys.setter
    def keys(self, keys: Tensor) -> None:
        self._drop_pages()
        self._keys = keys

    @property
    def values(self) -> Tensor:
        return self._values if self.pages is None else self._by_column(self.pages)[1]

    @values.setter
    def values(self, values: Tensor) -> None:
        self._drop_pages()
        self._values = values

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._needs_stock(key_states, value_states):
            return self.become_stock().update(key_states, value_states, *args, **kwargs)
        return self._store(key_states.detach(), value_states.detach())

    def append(self, key: Tensor, value: Tensor, live: Tensor | None) -> Pages:
        """Add one token under the mask `live`, [b, columns], and return the pages, ready for Quest."""
        pages = self._reserve(key, value)
        if pages.append(key, value, self.cumulative_length, live):
            self.count(1)
        else:
            self._store(key.detach(), value.detach())
            pages.arrange(self.cumulative_length, live)
        return pages

    def become_stock(self) -> Any:
        """Turn into transformers' own layer, through which gradients pass, until a step that needs none."""
        self._drop_pages()
        tensors = [x.clone() if x is not None and x.is_inference() else x for x in (self._keys, self._values)]
        state = {name: x for name, x in vars(self).items() if name not in _PAGED_STATE}
        layer: Any = self
        if layer.is_sliding and "max_cache_len" in state:
            state["cumulative_length_int"] = int(layer.get_seq_length())
        layer.__class__, layer.__dict__ = self.stock_kind, state
        layer.keys, layer.values = tensors
        return layer

    def _needs_stock(self, key: Tensor, value: Tensor) -> bool:
        """Whether only transformers' own layer can take these tokens."""
        return is_differentiated(key, value, self._keys, self._values)

    def _drop_pages(self) -> None:
        if self.pages is not None:
            self._keys, self._values = self._by_column(self.pages)
            self.pages = None

    def _writable_pages(self, key: Tensor) -> Pages | None:
        if self.pages is not None and not torch.compiler.is_compiling():
            self.pages.check_fits(key)
            if self.pages.keys.is_inference() and not torch.is_inference_mode_enabled():
                self._drop_pages()
        return self.pages

    def _move_to_new_pages(self, key: Tensor, value: Tensor, held: int, capacity: int) -> Pages:
        self._drop_pages()
        pages = Pages(key, value, capacity, self.selection)
        if held:
            pages.check_fits(self._keys)
            for rows, old in zip(pages.read(held), (self._keys, self._values), strict=True):
                rows.copy_(old.detach())
        self.pages, self._keys, self._values = pages, None, None
        return pages


class PagedDynamicLayer(PagedLayer, DynamicLayer):
    """Grows geometrically. Rows are packed at the first one-token step after a longer one."""

    cumulative_length = 0
    lent = False  # someone may hold views of the pages, so the cached columns must stay as they are

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.pages is None else self.cumulative_length

    def append(self, key: Tensor, value: Tensor, live: Tensor | None) -> Pages:
        if self.lent and live is not None:
            self._drop_pages()
        return super().append(key, value, live)

    def takes_token(self, hidden: Tensor, live: Tensor | None) -> bool:
        """Whether `Pages.rotate_and_append` can add a token now. `count` must follow it."""
        if self.pages is None and self.get_seq_length() and self._keys.dtype == hidden.dtype:
            self._reserve(self._keys[:, :, :1], self._values[:, :, :1])
        if self.pages is None or (self.lent and live is not None):
            return False
        return self.pages.takes_live_token(hidden, self.cumulative_length, live)

    def count(self, tokens: int) -> None:
        self.cumulative_length += tokens

    def most_columns(self) -> int:
        return self.cumulative_length

    def crop(self, tokens_to_remove: int) -> None:
        if self.pages is None or self.lent or tokens_to_remove > 0:  # versions differ on what a positive count means
            super().crop(tokens_to_remove)
        else:
            self.cumulative_length = max(self.cumulative_length + int(tokens_to_remove), 0)
            self.pages.truncate(self.cumulative_length)

    def reset(self) -> None:
        self.pages = self._keys = self._values = None
        self.is_initialized, self.cumulative_length = False, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.pages is None:
            super().reorder_cache(beam_idx)
        else:
            self.pages.select(beam_idx, self.cumulative_length, in_place=False)

    def _store(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        pages, start = self._reserve(key, value), self.cumulative_length
        self.count(key.shape[2])
        keys, values = pages.unpack(self.cumulative_length, start)
        keys[:, :, start:], values[:, :, start:] = key, value
        return keys, values

    def _by_column(self, pages: Pages) -> tuple[Tensor, Tensor]:
        self.lent = True
        with torch.inference_mode(pages.keys.is_inference()):
            return pages.unpack(self.cumulative_length, self.cumulative_length)

    def _reserve(self, key: Tensor, value: Tensor) -> Pages:
        pages, self.cumulative_length = self._writable_pages(key), self.get_seq_length()
        needed = self.cumulative_length + key.shape[2]
        if pages is not None and needed <= pages.capacity:
            return pages
        pages = self._move_to_new_pages(key, value, self.cumulative_length, room_for(needed))
        self.dtype, self.device, self.is_initialized = key.dtype, key.device, True
        self.lent = False
        return pages


class PagedWindowLayer(PagedDynamicLayer, DynamicSlidingWindowLayer):
    """Has pages until its window is full. From then on it runs transformers' code."""

    def _needs_stock(self, key: Tensor, value: Tensor) -> bool:
        return self.cumulative_length + key.shape[2] >= self.sliding_window or super()._needs_stock(key, value)
