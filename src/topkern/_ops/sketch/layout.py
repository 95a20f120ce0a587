"""The bytes of one page's sketch for one KV head. They are private, and may change between releases.

    levels    BF16 [2, channels]                 what a bit of 0 stands for in each channel, then a bit of 1
    bits      int32 [channels / 32, page_size]   one word for each token and 32 channels

`channels` is d in whole words, and the bytes are padded to a multiple of 16. Unused channels and tokens hold zeros.
A channel's levels lie a quarter of the way in from its least and its greatest finite key, and a bit says whether the
key is above their midpoint. `BIT_OF` orders a word so that `word >> s & 0x01010101` has four neighbouring channels
in its bytes, for a CPU, and `word >> s & 0x00010001` two in its halves, for a GPU.
"""

from typing import NamedTuple

import torch
from torch import Tensor

WORD = 32
BIT_OF = tuple(c // 4 + (0, 16, 8, 24)[c % 4] for c in range(WORD))
HIGHEST_LEVEL = torch.finfo(torch.bfloat16).max
UNALIGNED = "the rows of sketch are not contiguous runs that start on 16 bytes"  # why a Triton kernel declines


class SketchLayout(NamedTuple):
    page_size: int
    d: int

    @property
    def words(self) -> int:
        return (self.d + WORD - 1) // WORD

    @property
    def channels(self) -> int:
        return self.words * WORD

    @property
    def bits_at(self) -> int:
        return 4 * self.channels

    @property
    def nbytes(self) -> int:
        return self.bits_at + (self.words * self.page_size + 3) // 4 * 16

    def encode(self, keys: Tensor, used: Tensor) -> Tensor:
        """uint8 [..., nbytes] from FP32 `keys` [..., page_size, d], of which `used` [..., page_size] marks tokens."""
        keys = torch.nn.functional.pad(keys, (0, self.channels - self.d)).masked_fill(~used[..., None], torch.nan)
        non_finite = ~keys.isfinite()
        least = keys.masked_fill(non_finite, torch.inf).amin(-2).nan_to_num(posinf=0.0)
        most = keys.masked_fill(non_finite, -torch.inf).amax(-2).nan_to_num(neginf=0.0)
        quarter = most / 4 - least / 4
        levels = torch.cat([least + quarter, most - quarter], -1).clamp(-HIGHEST_LEVEL, HIGHEST_LEVEL).bfloat16()
        above = keys > (least / 2 + most / 2)[..., None, :]
        words = (above.unflatten(-1, (-1, WORD)).int() << _bit_of(keys.device)).sum(-1, dtype=torch.int32)
        words = words.mT.flatten(-2)
        words = torch.nn.functional.pad(words, (0, -words.shape[-1] % 4))
        return torch.cat([levels.contiguous().view(torch.uint8), words.contiguous().view(torch.uint8)], -1)

    def decode(self, sketch: Tensor) -> Tensor:
        """The estimated keys, BF16 [..., page_size, d], from a contiguous [..., nbytes]."""
        low, high = sketch[..., : self.bits_at].view(torch.bfloat16)[..., None, :].chunk(2, -1)
        words = sketch[..., self.bits_at :].view(torch.int32)[..., : self.words * self.page_size]
        words = words.unflatten(-1, (self.words, self.page_size)).mT
        above = (words[..., None] >> _bit_of(sketch.device) & 1).flatten(-2).bool()
        return torch.where(above, high, low)[..., : self.d]


def _bit_of(device: torch.device) -> Tensor:
    """`BIT_OF`, made on the device: a graph cannot capture a copy from the host."""
    c = torch.arange(WORD, dtype=torch.int32, device=device)
    return c // 4 + c % 2 * 16 + c % 4 // 2 * 8
