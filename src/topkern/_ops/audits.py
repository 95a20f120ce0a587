"""For TOPKERN_DEBUG=1: find the first value on the device that a kernel would skip and that is not plain padding."""

from collections.abc import Callable

import torch
from torch import Tensor

from topkern._core.checks import Namer


def audit_values(name: str, values: Tensor, is_wrong: Callable[[Tensor], Tensor], wanted: str) -> None:
    """Sync, and name the first element that `is_wrong` marks."""
    found = is_wrong(values.long()).nonzero()
    if len(found):
        at = found[0].tolist()
        raise ValueError(f"{name}{at} must be {wanted}, got {values[tuple(at)].item()}")


def audit_lengths(name: str, lengths: Tensor, most: int) -> None:
    audit_values(name, lengths, lambda length: (length < 0) | (length > most), f"between 0 and {most}")


def audit_indices(name: str, indices: Tensor, rows: int, lengths_name: str = "", lengths: Tensor | None = None) -> None:
    """-1 is padding, and so is whatever lies past a length. `lengths` covers the leading dimensions of `indices`."""
    width = indices.shape[-1]
    used = torch.ones(width, dtype=torch.bool, device=indices.device)
    if lengths is not None:
        audit_lengths(lengths_name, lengths, width)
        ends = lengths.reshape(*lengths.shape, *[1] * (indices.dim() - lengths.dim()))
        used = torch.arange(width, device=indices.device) < ends
    audit_values(name, indices, lambda index: used & ((index < -1) | (index >= rows)), f"-1 or below {rows}")


def audit_block_table(table: Tensor, seq_lens: Tensor, cache: Tensor, name: Namer, page_size: int = 0) -> None:
    """`cache` has an entry for each page, and without `page_size` a row in it for each token."""
    width, pages, page_size = table.shape[1], len(cache), page_size or cache.shape[1]
    audit_lengths(name("seq_lens"), seq_lens, width * page_size)
    used = torch.arange(width, device=table.device) * page_size < seq_lens[:, None]
    audit_values("block_table", table, lambda page: used & ((page < -1) | (page >= pages)), f"-1 or below {pages}")
