"""Cache layers that keep their tokens in `Pages`, and behave as transformers' own to everyone else."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticLayer,
    StaticSlidingWindowLayer,
)

from topkern.transformers._pages import Pages
from topkern.transformers._selection import Selection

GROWTH = 1.25  # doubling would waste up to half of what is often most of a GPU's memory
LEAST_SPARE_TOKENS = 256


def room_for(tokens: int) -> int:
    """The capacity that a full dynamic cache grows to."""
    return max(int(tokens * GROWTH), tokens + LEAST_SPARE_TOKENS)


def check_static_room(layer: Any, start: Any, tokens: int, new: Tensor) -> None:
    """Only where the length can be read without a sync."""
    if new.is_cpu and not torch.compiler.is_compiling() and (length := int(start) + tokens) > layer.max_cache_len:
        raise ValueError(f"the static cache holds {layer.max_cache_len} tokens, got {length}")


class PagedLayer:
    """What the dynamic and the static layer share.

    Assigning to `keys` or `values` drops the pages, and the next step builds them again from what was assigned. That
    keeps every inherited method right, and any code that edits a cache; the overrides only save copies.
    """

    selection: Selection
    pages: Pages | None = None
    _keys: Any = None
    _values: Any = None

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

    def append(self, key: Tensor, value: Tensor, live: Tensor | None) -> Pages:
        """Add one token under the mask `live`, [b, columns], and return the pages, ready for Quest."""
        raise NotImplementedError

    def takes_token(self, hidden: Tensor, live: Tensor | None) -> bool:
        """Whether `Pages.rotate_and_append` can add a token now. `count_token` must follow it."""
        raise NotImplementedError

    def count_token(self) -> None:
        raise NotImplementedError

    def most_columns(self) -> int:
        """That a step must allow for. A captured graph serves every length of a static layer."""
        raise NotImplementedError

    def after_dense_step(self, live: Tensor | None, budget: int) -> None:
        """Told the last query's mask, once dense attention is done with what `update` returned."""

    def _by_column(self, pages: Pages) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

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

    length = 0  # columns in the pages
    lent = False  # someone may hold views of the pages, so the cached columns must stay as they are

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self.pages is None else self.length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        pages, start = self._reserve(key_states, value_states), self.length
        self.length += key_states.shape[2]
        keys, values = pages.unpack(self.length, start)
        keys[:, :, start:], values[:, :, start:] = key_states.detach(), value_states.detach()
        if key_states.requires_grad or value_states.requires_grad:
            return torch.cat([keys[:, :, :start], key_states], 2), torch.cat([values[:, :, :start], value_states], 2)
        return keys, values

    def append(self, key: Tensor, value: Tensor, live: Tensor | None) -> Pages:
        if self.lent and live is not None:
            self._drop_pages()
        pages = self._reserve(key, value)
        if pages.append(key, value, self.length, live):
            self.length += 1
        else:
            self.update(key.detach(), value.detach())
            pages.arrange(self.length, live)
        return pages

    def takes_token(self, hidden: Tensor, live: Tensor | None) -> bool:
        if self.pages is None or (self.lent and live is not None):
            return False
        return self.pages.takes_live_token(hidden, self.length, live)

    def count_token(self) -> None:
        self.length += 1

    def most_columns(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        if self.pages is None or self.lent or tokens_to_remove > 0:  # versions differ on what a positive count means
            super().crop(tokens_to_remove)
        else:
            self.length = max(self.length + int(tokens_to_remove), 0)
            self.pages.truncate(self.length)

    def reset(self) -> None:
        self.pages = self._keys = self._values = None
        self.is_initialized, self.length = False, 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.pages is None:
            super().reorder_cache(beam_idx)
        else:
            self.pages.select(beam_idx, self.length, in_place=False)

    def _by_column(self, pages: Pages) -> tuple[Tensor, Tensor]:
        self.lent = True
        with torch.inference_mode(pages.keys.is_inference()):
            return pages.unpack(self.length, self.length)

    def _reserve(self, key: Tensor, value: Tensor) -> Pages:
        pages, self.length = self._writable_pages(key), self.get_seq_length()
        needed = self.length + key.shape[2]
        if pages is not None and needed <= pages.capacity:
            return pages
        pages = self._move_to_new_pages(key, value, self.length, room_for(needed))
        self.dtype, self.device, self.is_initialized = key.dtype, key.device, True
        self.lent = False
        return pages


class PagedWindowLayer(PagedDynamicLayer, DynamicSlidingWindowLayer):
    """Has pages until its window is full. From then on it runs transformers' code."""

    @property
    def cumulative_length(self) -> int:
        return self.length

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        self.length = length

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if fits_window(self, key_states.shape[2], self.sliding_window):
            return super().update(key_states, value_states, *args, **kwargs)
        self._drop_pages()
        return DynamicSlidingWindowLayer.update(self, key_states, value_states, *args, **kwargs)


class PagedStaticLayer(PagedLayer, StaticLayer):
    """Fixed addresses, its length on the device, and packed after every step: one-token steps can be captured."""

    max_cache_len: int
    _in_place = 0  # columns whose summaries outlast the last `update`

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        pages = self._reserve(key_states, value_states)
        self._in_place = pages.columns_in_place(self.cumulative_length)
        keys, values = pages.unpack(self.max_cache_len, self.cumulative_length)
        columns = torch.arange(key_states.shape[2], device=keys.device) + self.cumulative_length
        keys.index_copy_(2, columns, key_states.detach().to(keys.dtype))
        values.index_copy_(2, columns, value_states.detach().to(values.dtype))
        self.cumulative_length.add_(key_states.shape[2])
        if key_states.requires_grad or value_states.requires_grad:
            return keys.index_copy(2, columns, key_states), values.index_copy(2, columns, value_states.to(values.dtype))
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
        super().crop(tokens_to_remove)
        if self.pages is not None:
            self.pages.truncate(self.cumulative_length)

    def reset(self) -> None:
        if self.pages is None:
            super().reset()
        else:
            for tensor in (self.pages.keys, self.pages.values, self.cumulative_length):
                tensor.zero_()
            self.pages.truncate(0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.pages is None:
            super().reorder_cache(beam_idx)
        else:
            self.pages.select(beam_idx, self.pages.capacity, in_place=len(beam_idx) == len(self.pages.lens))

    def _by_column(self, pages: Pages) -> tuple[Tensor, Tensor]:
        return pages.read(self.max_cache_len)  # a captured graph relies on the rows staying packed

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
        pages = self._move_to_new_pages(key, value, held, self.max_cache_len)
        for rows in (pages.keys, pages.values):
            rows[:, held:].zero_()  # dense attention reads every column
        if not torch.compiler.is_compiling():
            for tensor in pages.tensors():
                torch._dynamo.mark_static_address(tensor)
        return pages


class PagedRollingLayer(PagedStaticLayer, StaticSlidingWindowLayer):
    """A static sliding layer that may be due to roll: transformers 5.17 does not record whether its size is its window.

    It counts its tokens on the host, as transformers' does, and runs transformers' code once they overflow.
    """

    cumulative_length_int: int

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.cumulative_length_int + key_states.shape[2] <= self.max_cache_len:
            self.cumulative_length_int += key_states.shape[2]
            return super().update(key_states, value_states, *args, **kwargs)
        if self.pages is not None:
            self.keys, self.values = self.pages.unpack(self.max_cache_len, self.cumulative_length)
        return StaticSlidingWindowLayer.update(self, key_states, value_states, *args, **kwargs)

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


def plain_layer(cache: Cache, index: int) -> Any:
    """The cache's layer, or None if the cache does more in `update` than hand tokens to it."""
    if cache.offloading or type(cache).update is not Cache.update:
        return None
    while cache.layer_class_to_replicate is not None and len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    return cache.layers[index]


def fits_window(layer: Any, tokens: int, window: int | None) -> bool:
    """Whether neither this window nor the layer's own hides a token: in this step, or in any of a static layer."""
    if isinstance(layer, StaticLayer):
        if window is None or layer.max_cache_len >= window:
            return False
        if _may_roll(layer):
            return layer.cumulative_length_int + tokens <= layer.max_cache_len
        return getattr(layer, "_is_croppable", True)  # not one that is made for more tokens than its window
    own = getattr(layer, "sliding_window", None)
    return layer.get_seq_length() + tokens < min(window or math.inf, own or math.inf)


def _may_roll(layer: Any) -> bool:
    return isinstance(layer, StaticSlidingWindowLayer) and not hasattr(layer, "_is_croppable")


_PAGED_KINDS: dict[type, Any] = {
    DynamicLayer: PagedDynamicLayer,
    DynamicSlidingWindowLayer: PagedWindowLayer,
    StaticLayer: PagedStaticLayer,
    StaticSlidingWindowLayer: PagedStaticLayer,
}


def paged_layer(cache: Cache, index: int, selection: Selection) -> PagedLayer | None:
    """The cache's layer, made a paged one in place if need be. None for one that is more than plain storage."""
    layer = plain_layer(cache, index)
    if isinstance(layer, PagedLayer):
        if layer.selection is not selection:
            layer._drop_pages()
            layer.selection = selection
        return layer
    if (kind := _PAGED_KINDS.get(type(layer))) is None:
        return None
    paged = cache.layers[index] = object.__new__(PagedRollingLayer if _may_roll(layer) else kind)
    for name, value in {**vars(layer), "selection": selection, "is_sliding": layer.is_sliding}.items():
        setattr(paged, name, value)
    return paged
