"""What the adapters share."""

import contextlib
import lzma
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._testing.case import Case, Inputs


@contextlib.contextmanager
def installed(bundle: Path, files: dict[str, str]) -> Iterator[None]:
    """In this block, the bundle's files can be imported from the paths that they map to. An .xz file is unpacked."""
    with tempfile.TemporaryDirectory(prefix="topkern-peer-") as folder:
        for source, target in files.items():
            data, path = (bundle / source).read_bytes(), Path(folder, target)
            path.parent.mkdir(exist_ok=True)
            (path.parent / "__init__.py").touch()
            path.write_bytes(lzma.decompress(data) if source.endswith(".xz") else data)
        sys.path.insert(0, folder)
        try:
            yield
        finally:
            sys.path.remove(folder)


def pad(x: Tensor, dim: int, size: int) -> Tensor:
    """A contiguous copy of `x`, lengthened with zeros to `size`."""
    padded = x.new_zeros(*x.shape[:dim], size, *x.shape[dim + 1 :])
    padded.narrow(dim, 0, x.shape[dim]).copy_(x)
    return padded


def padded_heads(heads: int, multiple: int = 64) -> int:
    return heads + -heads % multiple


def descale(scale: Any, device: torch.device) -> Tensor:
    return torch.as_tensor(scale, dtype=torch.float32, device=device).reshape(1)


class Prefill(NamedTuple):
    """A sparse prefill's arguments as FlashMLA and its relatives take them, in their order."""

    q: Tensor
    kv: Tensor  # [n, 1, d_qk]
    indices: Tensor  # [t, 1, topk]
    sm_scale: float
    d_v: int
    attn_sink: Tensor | None
    topk_length: Tensor | None

    @classmethod
    def of(cls, inputs: Inputs, head_multiple: int) -> "Prefill":
        """Heads are padded with zeros, as engines pad them."""
        q, sink, lens = inputs["q"], inputs.get("sink"), inputs.get("topk_lens")
        heads = padded_heads(q.shape[1], head_multiple)
        return cls(
            q.contiguous() if heads == q.shape[1] else pad(q, 1, heads),
            inputs["kv"].contiguous().unsqueeze(1),
            inputs["indices"].int().contiguous().unsqueeze(1),
            float(inputs["softmax_scale"]),
            inputs.get("d_v", 512),
            None if sink is None else pad(sink, 0, heads),
            None if lens is None else lens.int().contiguous(),
        )


def our_lse(lse: Tensor) -> Tensor:
    """The peers give a query with no key +inf, and we give it -inf."""
    return lse.masked_fill(lse == torch.inf, -torch.inf)


def prefill_judge(case: Case, inputs: Inputs, to_natural_log: float = 1.0) -> Callable[[Any], float]:
    """Judges a peer's (out, max_logits, lse) as the case judges ours."""

    def verify(result: Any) -> float:
        out, max_logits, lse = (x[:, : inputs["q"].shape[1]] for x in result)
        ours = out, our_lse(lse) * to_natural_log, max_logits * to_natural_log
        return case.verify(inputs, ours if inputs.get("return_max_logits") else ours[:2])

    return verify
