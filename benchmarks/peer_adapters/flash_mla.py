"""FlashMLA as sglang-kernel 0.4.4 ships it: 16-bit sparse prefill, dense decode, and sparse decode of 656-byte rows."""

import ctypes
import functools
import importlib
import math
from pathlib import Path
from typing import Any

import torch

from peer_adapters.common import Prefill, descale, installed, our_lse, pad, padded_heads, prefill_judge
from topkern._core.checks import FP8
from topkern._measure.peers import Rival
from topkern._testing.case import Case, Inputs

NAME = "FlashMLA"
FILES = {"sgl_flash_mla.py": "sgl_kernel/flash_mla.py", "sgl_flashmla_ops.so.xz": "sgl_kernel/flashmla_ops.abi3.so"}
BUILD = "sglang-kernel"


@functools.cache
def load(bundle: Path) -> Any:
    """`sgl_kernel.flash_mla`, without the rest of its wheel."""
    for nvrtc in Path(torch.__file__).parent.parent.glob("nvidia/*/lib/libnvrtc.so.13"):
        ctypes.CDLL(str(nvrtc))  # the binary links to it, and it is on no search path
    with installed(bundle, FILES):
        importlib.import_module("sgl_kernel.flashmla_ops")
        return importlib.import_module("sgl_kernel.flash_mla")


def prepare(case: Case, inputs: Inputs, bundle: Path) -> Rival:
    adapters = {"sparse_mla_prefill": _prefill, "mla_decode": _dense_decode, "sparse_mla_decode": _sparse_decode}
    return adapters[case.operation.name](case, inputs, load(bundle))


def _prefill(case: Case, inputs: Inputs, peer: Any) -> Rival:
    call = functools.partial(peer.flash_mla_sparse_fwd, *Prefill.of(inputs, head_multiple=64))
    return Rival(call, prefill_judge(case, inputs, to_natural_log=math.log(2)))  # this build's statistics are base 2


def _dense_decode(case: Case, inputs: Inputs, peer: Any) -> Rival:
    if inputs.get("sink") is not None:
        raise ValueError("FlashMLA's dense decode takes no sink")
    q, cache = inputs["q"].contiguous(), inputs["kv_cache"].unsqueeze(2)
    table, lens = inputs["block_table"].int().contiguous(), inputs["seq_lens"].int().contiguous()
    options = {"softmax_scale": float(inputs["softmax_scale"]), "causal": inputs.get("causal", True) and q.shape[1] > 1}
    if q.dtype == FP8:  # which has a scheduler of its own
        schedule = peer.get_mla_metadata(lens, q.shape[1] * q.shape[2], 1, is_fp8_kvcache=True)
        options["descale_q"], options["descale_k"] = (descale(inputs[x], q.device) for x in ("q_scale", "kv_scale"))
    else:
        schedule = peer.get_mla_metadata()
    call = functools.partial(
        peer.flash_mla_with_kvcache, q, cache, table, lens, inputs.get("d_v", 512), *schedule, **options
    )
    call()  # fills an empty schedule
    return Rival(call, lambda result: case.verify(inputs, (result[0], our_lse(result[1]).transpose(1, 2))))


def _sparse_decode(case: Case, inputs: Inputs, peer: Any) -> Rival:
    q, cache, indices, sink = inputs["q"], inputs["kv_cache"], inputs["indices"], inputs.get("sink")
    if inputs.get("cache_format") != "dsv32" or q.dtype != torch.bfloat16 or indices.shape[-1] % 64:
        raise ValueError("FlashMLA's sparse decode is timed with a BF16 q, a dsv32 cache and a topk that 64 divides")
    if inputs.get("topk_lens") is not None or inputs.get("extra_cache") is not None:
        raise ValueError("FlashMLA's sparse decode takes no topk_lens and no extra cache beside a dsv32 cache")
    heads, padded = q.shape[2], padded_heads(q.shape[2])
    # It skips -1 alone, and takes any other index as an address.
    slots = indices.where((indices >= 0) & (indices < cache.shape[0] * cache.shape[1]), -1).int().contiguous()
    call = functools.partial(
        peer.flash_mla_with_kvcache, pad(q, 2, padded), cache.unsqueeze(2), None, None, inputs.get("d_v", 512),
        *peer.get_mla_metadata(), softmax_scale=float(inputs["softmax_scale"]), is_fp8_kvcache=True, indices=slots,
        attn_sink=None if sink is None else pad(sink, 0, padded),
    )  # fmt: skip
    call()  # fills an empty schedule

    def verify(result: Any) -> float:
        out, lse = result
        return case.verify(inputs, (out[:, :, :heads], our_lse(lse[:, :heads]).transpose(1, 2)))

    return Rival(call, verify)
