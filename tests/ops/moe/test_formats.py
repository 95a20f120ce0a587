import pytest
import torch

from topkern._core.checks import FLOATS, FP8
from topkern._ops.moe.formats import WeightFormat, format_of


def test_only_fp8_weights_have_scales():
    assert [format_of(dtype).is_scaled for dtype in (FP8, *FLOATS)] == [True, False, False, False]
    assert all(format_of(dtype).dtype == dtype for dtype in (FP8, *FLOATS))


@pytest.mark.parametrize(("matrix", "scales"), [((0, 0), (0, 0)), ((128, 129), (1, 2)), ((4096, 7168), (32, 56))])
def test_a_short_block_has_a_scale_of_its_own(matrix, scales):
    assert format_of(FP8).scale_shape(*matrix) == scales


def test_a_block_need_not_be_square():
    assert WeightFormat("by rows", FP8, (torch.float32,), 1, 32).scale_shape(5, 70) == (5, 3)
