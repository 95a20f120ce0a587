"""The peers' recorded calls, each through the shim of the library that made it, with no conversion on either side."""

import math

import pytest
import torch

from support.backends import backend_fixture
from support.vectors import each_vector, load_vector
from topkern._testing.case import ATTENTION_LIMITS, largest_gap, relative_error, worst_row_error
from topkern.compat import flash_mla, sglang, vllm

backend = backend_fixture("torch", "cpu", "triton", "gluon")

RESULTS = "out", "max_logits", "lse"
FREE_SCALES = 1.2e-2, 2.5e-2, 4e-2  # FlashMLA rounds a packed cache's scales to BF16; ours stay FP32


def split(name):
    """The call's arguments, and its results in their order."""
    tensors, facts = load_vector(name)
    want = {key: tensors.pop(key) for key in RESULTS if key in tensors}
    return tensors | facts["args"], want, facts


def assert_matches(got, want, limits):
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in want.values()]
    out, *statistics = want.values()
    assert relative_error(got[0], out.double()) <= limits[0]
    assert worst_row_error(got[0], out.double()) <= limits[1]
    assert all(largest_gap(ours, theirs) <= limits[2] for ours, theirs in zip(got[1:], statistics, strict=True))


@each_vector("attn_prefill_*")
def test_prefill(name):
    arguments, want, facts = split(name)
    shim = vllm if facts["version"].startswith("vllm") else sglang
    assert_matches(getattr(shim, facts["function"])(**arguments), want, ATTENTION_LIMITS[arguments["q"].dtype])


@each_vector("attn_[ds]*")  # dense and sparse
def test_decode(name):
    arguments, want, facts = split(name)
    schedule, splits = sglang.get_mla_metadata(torch.zeros(len(want["out"]), dtype=torch.int32), 16, 1)
    arguments = {"block_table": None, "cache_seqlens": None} | arguments
    got = sglang.flash_mla_with_kvcache(**arguments, tile_scheduler_metadata=schedule, num_splits=splits)
    assert_matches(got, want, decode_limits(arguments, facts))


def decode_limits(arguments, facts):
    return FREE_SCALES if "free FP32 scales" in facts["covers"] else ATTENTION_LIMITS[arguments["q"].dtype]


# The other builds differ from SGLang's in translation alone, which one back end shows.
on_pytorch = pytest.mark.parametrize("backend", ["torch"], indirect=True)


@on_pytorch
@each_vector("attn_prefill_bf16_*")
def test_prefill_of_the_other_builds(name):
    arguments, want, facts = split(name)
    unit = math.log(2) if facts["log_base"] == "2" else 1
    want |= {key: want[key] * unit for key in RESULTS[1:]}
    for shim in (flash_mla, vllm):
        assert_matches(shim.flash_mla_sparse_fwd(**arguments), want, ATTENTION_LIMITS[torch.bfloat16])


@on_pytorch
@each_vector("attn_[ds]*")  # dense and sparse
def test_decode_of_the_other_builds(name):
    arguments, want, facts = split(name)
    rest = {"block_table": None, "cache_seqlens": None, "num_splits": None}
    arguments = rest | arguments | {"tile_scheduler_metadata": flash_mla.get_mla_metadata()[0]}
    other = vllm.flash_mla_with_kvcache_fp8 if "descale_q" in arguments else flash_mla.flash_mla_with_kvcache
    for function in (vllm.flash_mla_with_kvcache, other):
        assert_matches(function(**arguments), want, decode_limits(arguments, facts))
