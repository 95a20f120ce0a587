"""cuDNN's dense decode, through PyTorch: what a sparse step replaces. It reads every token, from unpaged copies."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from topkern._measure.peers import Rival
from topkern._testing.case import Case, Inputs, relative_error, within

NAME = "cuDNN"
FILES = ()
BUILD = None
BACKEND = SDPBackend.CUDNN_ATTENTION
LIMIT = 1e-2  # relative L2; it rounds its probabilities to 16 bits


def prepare(case: Case, inputs: Inputs, bundle: Path | None) -> Rival:
    lens = set(inputs["seq_lens"].tolist())
    if len(lens) != 1 or inputs.get("sink") is not None:
        raise ValueError("dense cuDNN attention takes requests of one length, and no sink")
    table, length = inputs["block_table"].long(), lens.pop()
    k, v = (_unpaged(inputs[name], table, length) for name in ("k_cache", "v_cache"))
    (b, h_kv, _, d), given = k.shape, inputs.get("softmax_scale")
    q, scale = inputs["q"].reshape(b, -1, 1, d), d**-0.5 if given is None else given

    def call() -> Tensor:
        with sdpa_kernel(BACKEND):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=q.shape[1] != h_kv)

    def verify(out: Tensor) -> float:
        """Against dense attention in FP64, on the last request."""
        logits = q[-1].reshape(h_kv, -1, d).double() @ k[-1].double().mT * scale
        want = logits.softmax(-1) @ v[-1].double()
        return within("out", relative_error(out[-1].reshape(want.shape), want), LIMIT)

    return Rival(call, verify)


def _unpaged(cache: Tensor, table: Tensor, length: int) -> Tensor:
    """[b, h_kv, length, d], stored token by token."""
    pages = table[:, : -(-length // cache.shape[1])]
    return cache[pages].flatten(1, 2)[:, :length].contiguous().transpose(1, 2)
