"""One layer's keys and values, stored so that both dense attention and Quest can read them in place.

transformers numbers a batch's tokens by column, and hides padding with a mask. Quest wants each request's live
tokens side by side, from the start of a page. So a request's row of slots is in one of two orders:

    by column    slot = column. Dense attention reads this, and so does Quest when there is no mask.
    packed       live tokens fill the row from the front, and masked ones from the back.

A packed token's slot follows from the mask's columns up to its own, so appending and cropping move nothing. Masked
tokens are kept because a later mask may show them.
"""

from typing import Any

import torch
from torch import Tensor

import topkern
from topkern._ops.quest.append_api import _append_token
from topkern.transformers._attention import holds
from topkern.transformers._selection import PagedCache, Selector

_MASK_CHANGED = "a one-token step changed the attention mask of tokens that are already cached"


class Pages:
    """No step syncs with a GPU, and only `select` gives a tensor a new address."""

    kept_views: tuple[PagedCache, Tensor] | None = None

    def __init__(self, key: Tensor, value: Tensor, tokens: int, selection: Selector) -> None:
        """Room, not cleared, for `tokens` tokens a request like `key` and `value`, which are [b, h_kv, any, d]."""
        batch, heads, _, width = key.shape
        self.selection, self.page_size = selection, selection.page_size(width)
        pages = -(-tokens // self.page_size)
        self.capacity = pages * self.page_size
        dtype = torch.promote_types(key.dtype, value.dtype)  # they differ under autocast
        self.keys = _empty((batch, self.capacity, heads, width), dtype, key.device)
        self.values = _empty((batch, self.capacity, heads, value.shape[3]), dtype, key.device)
        summary, summary_dtype = selection.summary(heads, width, dtype)
        self.summaries = _empty((batch, pages, *summary), summary_dtype, key.device)
        self.live = key.new_zeros(batch, self.capacity, dtype=torch.bool)  # by column; read only when packed
        self.lens = key.new_zeros(batch, dtype=torch.int32)
        self._number_pages()
        self.packed = False
        self.arranged = False  # whether the rows are in order for the mask, and `lens` counts them
        self.summarised = False  # whether `summaries` describes every token that has been attended to

    def __getstate__(self) -> dict[str, Any]:
        """Pickle would part the views from their base."""
        return {**vars(self), "kept_views": None}

    def check_fits(self, key: Tensor) -> None:
        held, given = (self.keys.shape[0], *self.keys.shape[2:]), (*key.shape[:2], key.shape[3])
        if held != given:
            raise ValueError(f"the cache holds [batch, KV heads, head size] of {list(held)}, got {list(given)}")

    def unpack(self, width: int, length: int | Tensor) -> tuple[Tensor, Tensor]:
        """Writable views of the first `width` columns, [b, h_kv, width, d]. `length` columns hold tokens."""
        if moved := self._columns_to_move(length):
            for rows, by_column in zip((self.keys, self.values), self.read(moved), strict=True):
                rows[:, :moved] = by_column.transpose(1, 2)
        self.packed = self.arranged = self.summarised = False
        return self.read(width)

    def read(self, width: int) -> tuple[Tensor, Tensor]:
        """The first `width` columns, [b, h_kv, width, d]: copies if packed. Changes nothing."""
        at = self._first_columns(width)
        return self.keys[at].transpose(1, 2), self.values[at].transpose(1, 2)

    def write(self, keys: Tensor, values: Tensor) -> None:
        """The first columns, as `read` gives them."""
        at = self._first_columns(keys.shape[2])
        self.keys[at], self.values[at] = keys.transpose(1, 2), values.transpose(1, 2)

    def has_moved(self, length: int) -> bool:
        """Whether any of the `length` tokens is out of its column. Syncs with a GPU."""
        return self.packed and min(self.lens.tolist(), default=length) < length

    def columns_in_place(self, length: int | Tensor) -> int:
        """Of the `length` held, those that are summarised and that `unpack` leaves as they are."""
        return int(length) if self.summarised and self.packed and not self._columns_to_move(length) else 0

    def arrange(self, length: int | Tensor, live: Tensor | None) -> bool:
        """Put the `length` columns of unpacked rows in order for the mask `live`, [b, width]. True if any moved."""
        if live is not None:
            self.live[:, : live.shape[1]] = live
            self.packed = True
        self.truncate(length)
        if moved := self._columns_to_move(length):
            slots = self._slots(moved)
            for rows in (self.keys, self.values):
                rows[self.requests[:, None], slots] = rows[:, :moved].clone()
        self.arranged = True
        return moved > 0

    def summarise(self, new_tokens: int | None = None) -> None:
        """Update the summaries of each request's last `new_tokens`, or of all. The rows must be arranged."""
        self.selection.update(self.views()[0], new_tokens)
        self.summarised = True

    def append(self, key: Tensor, value: Tensor, column: int | Tensor, live: Tensor | None) -> bool:
        """Add one token, [b, h_kv, 1, d]. False if the rows are not in order for this mask."""
        if not self.arranged or self.packed != (live is not None):
            return False
        key, value = (x.detach()[:, :, 0].to(self.keys.dtype) for x in (key, value))
        if live is None:
            self.keys[:, column], self.values[:, column] = key, value
            self.lens += 1
        else:
            at = column.reshape(1) if isinstance(column, Tensor) else slice(column, column + 1)
            self.live[:, at] = is_live = live[:, at]
            if not holds((self.live[:, : live.shape[1]] == live).all(), _MASK_CHANGED):
                return False
            slots = torch.where(is_live[:, 0], self.lens, self.lens + (self.capacity - 1 - column))
            self.keys[self.requests, slots], self.values[self.requests, slots] = key, value
            self.lens += is_live[:, 0]
        return True

    def takes_live_token(self, hidden: Tensor, column: int, live: Tensor | None) -> bool:
        """Prepare `rotate_and_append`, on a CPU. False for a changed mask, a hidden token or an unfit `hidden`."""
        keys = self.keys
        if column >= self.capacity or not keys.is_cpu or keys.dtype != hidden.dtype or keys.shape[0] != hidden.shape[0]:
            return False
        if keys.is_inference() and not torch.is_inference_mode_enabled():
            return False
        if not self.arranged:
            self.arrange(column, live)
        if live is None or not self.packed:
            return live is None and not self.packed
        self.live[:, column] = True  # `append` sets it anew
        known = self.live[:, : live.shape[1]]
        return torch.equal(known, live if len(live) == len(known) else live.expand_as(known))

    def rotate_and_append(self, q: Tensor, k: Tensor, v: Tensor, cos: Tensor | None, sin: Tensor | None) -> Tensor:
        """The rotary embedding and `append` at once. q, k and v are [b, 1, heads * d], and the result [b, h_q, d]."""
        cache, _ = self.views()
        return _append_token(q, k, v, cos, sin, cache.keys, cache.values, cache.table, cache.lens)

    def truncate(self, length: int | Tensor) -> None:
        """Forget the columns from `length` on. The next `attend` repairs the last page's summary."""
        if self.packed:
            self.live &= torch.arange(self.capacity, device=self.live.device) < length
            self.lens.copy_(self.live.sum(1))
        else:
            self.lens.fill_(length)

    def select(self, requests: Tensor, width: int, *, in_place: bool) -> None:
        """Keep these requests, in this order. Columns from `width` on need not be kept."""
        requests, width = requests.to(self.keys.device), self.capacity if self.packed else width
        pages = -(-width // self.page_size) if self.summarised else 0
        for name, used in (("keys", width), ("values", width), ("summaries", pages)):
            rows = getattr(self, name)
            if in_place:
                rows.copy_(rows.index_select(0, requests))
            else:
                setattr(self, name, chosen := _empty((len(requests), *rows.shape[1:]), rows.dtype, rows.device))
                torch.index_select(rows[:, :used], 0, requests, out=chosen[:, :used])
        for name in ("live", "lens"):
            rows = getattr(self, name)
            chosen = rows.index_select(0, requests)
            setattr(self, name, rows.copy_(chosen) if in_place else chosen)
        if len(self.requests) != len(requests):
            self._number_pages()
        self.kept_views = None

    def attend(self, q: Tensor, columns: int, budget: int, scale: float | None, sink: Tensor | None = None) -> Tensor:
        """After each `append`. [b, h_q, d] in, [b, h_q, d_v] out. No request holds more than `columns` tokens."""
        (cache, no_summaries), dtype = self.views(), q.dtype
        if dtype != self.keys.dtype:
            q = q.to(self.keys.dtype)
        if scale is not None and scale < 0:  # the choice takes large products for important ones
            q, scale = -q, -scale
        if columns <= budget:
            self.summarised = False
            out, _ = topkern.quest_decode(
                q, cache.keys, cache.values, no_summaries, cache.table, cache.lens, budget=self.capacity,
                first_pages=0, recent_pages=0, softmax_scale=scale, sink=sink,
            )  # fmt: skip
        else:
            if not self.summarised:
                self.summarise()
            out = self.selection.attend(q, cache, budget, scale, sink)
        return out if out.dtype == dtype else out.to(dtype)

    def views(self) -> tuple[PagedCache, Tensor]:
        """The second has the shape of Quest's summaries, for a budget that covers the table and so reads none.

        They are kept, but not for torch.compile, which would take them for inputs that alias others.
        """
        if not torch.compiler.is_compiling() and self.kept_views is not None:
            return self.kept_views
        keys, values = (rows.view(-1, self.page_size, *rows.shape[2:]) for rows in (self.keys, self.values))
        views = PagedCache(keys, values, self.summaries.flatten(0, 1), self.table, self.lens), keys[:, :2]
        if not torch.compiler.is_compiling():
            self.kept_views = views
        return views

    def _columns_to_move(self, length: int | Tensor) -> int:
        """Between the two orders, which are the same if no token is masked. All, where telling would take a sync."""
        if not self.packed:
            return 0
        if not self.lens.is_cpu or torch.compiler.is_compiling():
            return self.capacity
        return int(length) if self.has_moved(int(length)) else 0

    def _first_columns(self, width: int) -> tuple[Any, Any]:
        return (self.requests[:, None], self._slots(width)) if self.packed else (slice(None), slice(width))

    def _slots(self, width: int) -> Tensor:
        live = self.live[:, :width]
        return torch.where(live, live.cumsum(1) - 1, self.capacity - (~live).cumsum(1))

    def _number_pages(self) -> None:
        batch, pages = self.summaries.shape[:2]
        self.requests = torch.arange(batch, device=self.keys.device)
        self.table = torch.arange(batch * pages, dtype=torch.int32, device=self.keys.device).view(batch, pages)


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Empty [..., h_kv, d]. On a CPU each head lies in one piece, since long runs are much quicker to read there."""
    *outer, heads, channels = range(len(shape))
    order = [heads, *outer, channels] if device.type == "cpu" else [*outer, heads, channels]
    return torch.empty_permuted(shape, order, dtype=dtype, device=device)
