"""Every decoder of e4m3 gives what PyTorch gives, for all 256 bytes."""

import pytest
import torch

from support.backends import DEVICE, device_for, needs_triton
from topkern._core.backends import why_not_triton
from topkern._core.checks import FP8
from topkern._fp8 import narrow, widen

BYTES = torch.arange(256, dtype=torch.uint8)

if why_not_triton() is None:
    import triton
    import triton.language as tl

    from topkern._lang.fp8 import as_operand

    @triton.jit
    def _decode(codes_ptr, out_ptr):
        i = tl.arange(0, 256)
        tl.store(out_ptr + i, as_operand(tl.load(codes_ptr + i), out_ptr.dtype.element_ty))


def assert_decodes(got, codes):
    want = codes.view(FP8).float()
    torch.testing.assert_close(got.float(), want, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])


@needs_triton
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("stored", [torch.uint8, FP8])
def test_kernels_decode_every_byte(stored, dtype):
    if stored == FP8 and not device_for("triton").reads_fp8:
        pytest.skip("this GPU cannot convert e4m3")
    out = torch.empty(256, dtype=dtype, device=DEVICE)
    _decode[(1,)](BYTES.to(DEVICE).view(stored), out)
    assert_decodes(out.cpu(), BYTES)


PAIRS = torch.cartesian_prod(BYTES, BYTES)


@pytest.mark.parametrize(
    "codes",
    [BYTES, PAIRS, PAIRS.T, PAIRS.flatten()[1:-1], PAIRS.flatten()[1:], PAIRS[:, 1]],
    ids=["few", "every pair", "transposed", "odd offset", "odd count", "strided"],
)
def test_pytorch_kernels_decode_every_byte(codes):
    assert_decodes(widen(codes.view(FP8)), codes)


def test_narrowing_saturates_and_keeps_nan():
    got = narrow(torch.tensor([1.95, 1000, -torch.inf, torch.nan]), FP8).float()
    torch.testing.assert_close(got, torch.tensor([2, 448, -448, torch.nan]), rtol=0, atol=0, equal_nan=True)
