"""The tactics that only tuning reaches, for the kernels whose own tests run only the default."""

import pytest
import torch

from support.backends import DEVICE, device_for, needs_triton, running_on
from topkern import sparse_mla_prefill
from topkern._core.checks import FP8
from topkern._core.settings import override
from topkern._ops.mla.cases import Decode, Prefill, SparseDecode
from topkern._ops.quest import cases as quest

pytestmark = needs_triton


def other_tactics(name, case):
    from topkern._measure.machine import tactics_of

    (kernel,) = (kernel for kernel in case.operation.kernels if kernel.name == name)
    with running_on(name):
        tactics = tactics_of(case, kernel, device_for(kernel.backend))
    assert len(tactics) > 2
    return tactics[1:]


CASES = [
    ("gluon_narrow", Decode(lengths=(700, 3), heads=8, hostile=True).named("bf16")),
    ("gluon_narrow", Decode(lengths=(700, 3), heads=8, q_dtype=FP8, hostile=True).named("fp8")),
    ("gluon_wide", Decode(lengths=(900, 3), heads=40, hostile=True).named("bf16")),
    ("gluon_wide_fp8", Decode(lengths=(900, 3), heads=40, q_dtype=FP8, hostile=True).named("fp8")),
    ("gluon_decoding", SparseDecode(batch=1, topk=600, heads=8, cache_format="dsv32", hostile=True).named("dsv32")),
    ("triton_attend", Decode(lengths=(400, 3), heads=8, d_qk=96, d_v=64, hostile=True).named("bf16")),
    ("triton_decode", quest._decode("bf16", quest.PagedBatch([500], h_kv=1), budget=256)),
]


@pytest.mark.parametrize(("kernel", "case"), CASES, ids=[f"{kernel}-{case.name}" for kernel, case in CASES])
def test_every_tactic_matches_the_reference(kernel, case):
    for tactic in other_tactics(kernel, case):
        with running_on(kernel, tactic):
            case.run(DEVICE)  # raises WrongResult past the case's limits


@pytest.mark.ptx
def test_more_headroom_still_keeps_small_probabilities():
    q, kv = torch.zeros(1, 64, 576), torch.ones(2048, 576)
    q[..., -1], kv[0], kv[1:, -1] = 1, 0, -7
    inputs = [x.to(DEVICE) for x in (q.to(FP8), kv.to(FP8), torch.arange(2048)[None])]
    tactics = other_tactics("gluon_wide_fp8", Prefill(queries=1, heads=64, topk=2048, rows=2048, q_dtype=FP8).named(""))
    with running_on("gluon_wide_fp8"), override(tactic=max(tactics, key=lambda tactic: tactic.headroom)):
        out, _ = sparse_mla_prefill(*inputs, softmax_scale=1.0, q_scale=1.0, kv_scale=1.0)
    assert (out.float() - 0.651).abs().max() < 0.01
