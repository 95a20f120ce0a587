"""What a GPU would be given, as far as it shows without one."""

import pytest
import torch

import topkern
from support.backends import needs_triton
from topkern._core.checks import FP8
from topkern._core.settings import override
from topkern._testing.targets import TARGETS
from topkern.distributed._records import Record


@pytest.mark.parametrize("dtype", [FP8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [0, 3, 512])
def test_rows_suit_wide_loads_and_fields_do_not_overlap(width, dtype):
    record = Record((width, dtype), (3, torch.float32), (5, torch.int32))
    fields = record.fields(record.empty(4, device="cpu"))
    for number, field in enumerate(fields):
        field.fill_(number)
    assert fields[0].stride(0) % 16 == 0
    assert all((field.float() == number).all() for number, field in enumerate(fields))


@needs_triton
@pytest.mark.parametrize("tokens", [4, 4096])
@pytest.mark.parametrize("backend", [None, "gluon"])
def test_tokens_that_arrive_get_the_kernel_of_packed_ones(tokens, backend):
    def kernel(x, weights, ids, x_scale):
        w13, w2 = torch.empty(32, 4096, 7168, dtype=FP8), torch.empty(32, 7168, 2048, dtype=FP8)
        scales = {"w13_scale": torch.empty(32, 32, 56), "w2_scale": torch.empty(32, 56, 16), "x_scale": x_scale}
        return topkern.explain(topkern.fused_moe, x, w13, w2, weights, ids, **scales).kernel

    record = Record((7168, FP8), (8, torch.float32), (8, torch.int32), (56, torch.float32))
    with torch.device("meta"), override(device=TARGETS["sm90"], backend=backend):
        fields = record.fields(record.empty(tokens, device="meta"))
        assert kernel(*fields) == kernel(*(field.contiguous() for field in fields)) != "torch_moe"
        assert kernel(*fields) is not None
