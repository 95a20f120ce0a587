import contextlib

import pytest
import torch
import torch.distributed as dist

import topkern
from topkern._core.checks import FP8
from topkern.distributed import _agreement


def layer_for(rank, size, tokens, *, dtype=torch.bfloat16, fp8=False, share=2, hidden=128, inter=32, top_k=3):
    """This rank's arguments of `expert_parallel_moe`, and those of `fused_moe` for the same tokens and all experts."""
    experts, first = share * size, sum(tokens[:rank])
    weights = {"w13": torch.randn(experts, 2 * inter, hidden) / 8, "w2": torch.randn(experts, hidden, inter) / 8}
    for name, w in list(weights.items()):
        if fp8:
            weights[name], weights[f"{name}_scale"] = topkern.quantize_fp8(w, block=(128, 128))
        else:
            weights[name] = w.to(dtype)
    routed = {
        "x": torch.randn(sum(tokens), hidden).to(dtype),
        "topk_weights": torch.rand(sum(tokens), top_k),
        "topk_ids": torch.randint(max(experts, 1), (sum(tokens), top_k), dtype=torch.int32),
    }
    routed = {name: x[first : first + tokens[rank]] for name, x in routed.items()}
    return routed | {name: w[rank * share : (rank + 1) * share] for name, w in weights.items()}, routed | weights


def quantised(layer):
    x, x_scale = topkern.quantize_fp8(layer["x"])
    return layer | {"x": x, "x_scale": x_scale}


def strided(x):
    """The same values, with a gap after each."""
    stored = x.view(torch.uint8) if x.dtype == FP8 else x
    return torch.stack([stored, stored], -1)[..., 0].view(x.dtype)


def same_everywhere(x):
    mine = x.flatten().view(torch.uint8)
    theirs = mine.clone()
    dist.broadcast(theirs, 0)
    return torch.equal(mine, theirs)


@contextlib.contextmanager
def joining(way):
    """Small inputs take the way of large ones ("in shares"), or their own ("whole")."""
    with pytest.MonkeyPatch.context() as patch:
        if way == "in shares":
            patch.setattr(_agreement, "WORTH_A_COLLECTIVE", -(2**62))
        yield


WAYS = ("whole", "in shares")


def backends(size):
    """Triton's kernels get the same strided views on any number of ranks, so one launch pays for the interpreter."""
    yield contextlib.nullcontext()
    if size == 2:
        from support import backends, strict_interpreter

        strict_interpreter.install()
        yield backends.running_on("triton")
