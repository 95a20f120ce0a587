"""FP8 in PyTorch, facts about memory, and the judges of cases."""

import runpy

import pytest
import torch

from topkern._core import unstable
from topkern._core.checks import FP8
from topkern._core.memory import rows_are_aligned, span, strides
from topkern._fp8 import for_kernel, narrow, widen
from topkern._testing.case import Sampler, WrongResult, largest_gap, relative_error, verify_attention
from topkern._testing.targets import TARGETS

CODES = torch.arange(4097).to(torch.uint8).view(FP8)


@pytest.mark.parametrize(
    "x",
    [CODES, CODES[:-1], CODES[1:], CODES[1:].view(64, 64).T, CODES[:256]],
    ids=["odd", "even", "offset", "T", "few"],
)
def test_every_byte_widens_as_pytorch_does(x):
    torch.testing.assert_close(widen(x), x.float(), rtol=0, atol=0, equal_nan=True)


def test_a_private_name_that_is_gone_is_named(monkeypatch):
    monkeypatch.delattr(torch.nn.Module, "_apply")
    with pytest.raises(ImportError, match=r"topkern needs torch.nn:Module._apply, which the installed torch lacks"):
        runpy.run_path(unstable.__file__)


def test_narrowing_saturates_and_rounds():
    assert narrow(torch.tensor([1000, -torch.inf, 1.95, 0]), FP8).float().tolist() == [448, -448, 2, 0]


def test_older_gpus_get_fp8_as_bytes():
    as_bytes = [arch for arch, device in TARGETS.items() if for_kernel(CODES, device).dtype == torch.uint8]
    assert as_bytes == ["sm80", "sm86", "gfx942"]


def test_spans_strides_and_alignment():
    pool = torch.zeros(4, 8)
    assert [span(x) for x in (pool, pool[:, :2], pool[0].expand(9, 8), pool[:0])] == [128, 104, 32, 0]
    assert strides(pool[:1]) == (0, 1)
    views = pool, pool[:, 4:], pool[:, 1:], pool[:, ::2], pool.view(-1)[:30].view(5, 6)
    assert [rows_are_aligned(x) for x in views] == [True, True, False, False, False]


def test_a_sampler_repeats_itself_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (Sampler("cpu", seed).normal(8) for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_errors_where_the_reference_is_zero_or_infinite():
    zeros, empty = torch.zeros(2, dtype=torch.float64), torch.full((2,), -torch.inf)
    assert relative_error(zeros, zeros) == 0 and relative_error(zeros + 1e-30, zeros) > 1
    assert (largest_gap(empty, empty.double()), largest_gap(-empty, empty.double())) == (0, torch.inf)


@pytest.mark.parametrize(
    ("part", "factor", "message"),
    [(0, 1.01, "out's worst row is off by 0.01"), (0, torch.nan, "off by nan"), (1, 1.001, "lse is off by 0.001")],
)
def test_one_wrong_row_among_many_is_found(part, factor, message):
    want = torch.ones(1000, 8, dtype=torch.float64), torch.ones(1000, dtype=torch.float64)
    got = tuple(x.float() for x in want)
    assert verify_attention(got, want, torch.bfloat16) == 0
    got[part][7] *= factor
    with pytest.raises(WrongResult, match=message):
        verify_attention(got, want, torch.bfloat16)
