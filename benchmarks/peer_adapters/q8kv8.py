"""SGLang 1.0.1's FP8 sparse prefill kernel behind a plain C entry, so without its wrapper's host syncs."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from peer_adapters.common import Prefill, descale, pad, prefill_judge
from topkern._core.checks import FP8
from topkern._measure.peers import Rival
from topkern._testing.case import Case, Inputs

NAME = "q8kv8"
FILES = ("q8kv8.so",)
BUILD = None


@functools.cache
def load(bundle: Path) -> Any:
    """The function of benchmarks/q8kv8/entry.cu."""
    entry = ctypes.CDLL(str(bundle.resolve() / FILES[0])).q8kv8
    entry.argtypes = [ctypes.c_void_p, *[ctypes.c_int] * 5, ctypes.c_float, ctypes.c_void_p]
    return entry


def prepare(case: Case, inputs: Inputs, bundle: Path) -> Rival:
    q, kv, indices, scale, d_v, sink, lens = Prefill.of(inputs, head_multiple=64)
    (t, h, d_qk), topk, device = q.shape, indices.shape[-1], q.device
    # Nothing behind the C entry checks its arguments.
    if q.dtype != FP8 or kv.dtype != FP8 or topk % 128 or d_qk not in (512, 576) or d_v != 512:
        raise ValueError("q8kv8 takes an FP8 q and kv, d_qk 512 or 576, d_v 512 and a topk that 128 divides")
    if lens is None and (sink is not None or ((indices < 0) | (indices >= len(kv))).any()):
        lens = torch.full((t,), topk, dtype=torch.int32, device=device)  # only with lengths does it mask or take a sink
    kv = pad(kv, 0, len(kv) + topk)  # it reads these rows of zeros, which SGLang appends, for negative indices
    scales = descale(inputs["q_scale"], device), descale(inputs["kv_scale"], device)
    entry = load(bundle)

    def call() -> tuple[Tensor, Tensor, Tensor]:
        out = torch.empty(t, h, d_v, dtype=torch.bfloat16, device=device)
        max_logits, lse = (torch.empty(t, h, dtype=torch.float32, device=device) for _ in range(2))
        tensors = q, kv, indices, sink, lens, *scales, out, max_logits, lse
        pointers = (ctypes.c_void_p * len(tensors))(*(None if x is None else x.data_ptr() for x in tensors))
        if status := entry(pointers, t, len(kv), h, d_qk, topk, scale, torch.cuda.current_stream().cuda_stream):
            raise RuntimeError(f"q8kv8's launch failed with CUDA error {status}")
        return out, max_logits, lse

    return Rival(call, prefill_judge(case, inputs))
