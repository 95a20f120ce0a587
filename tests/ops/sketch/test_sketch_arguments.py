"""What the sketch's operations refuse, and that their judge notices a wrong choice."""

import pytest
import torch

from topkern import new_sketch, sketch_topk, sketch_update, sparse_gqa
from topkern._core.checks import FP8
from topkern._ops.quest.cases import PagedBatch
from topkern._ops.sketch import cases
from topkern._testing.case import Sampler, WrongResult

CACHE, Q = torch.zeros(3, 32, 2, 64), torch.zeros(1, 4, 64)
PAGING = torch.zeros(1, 2, dtype=torch.int32), torch.tensor([40])
SLOTS = torch.zeros(1, 2, 5, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: new_sketch([1]), TypeError, "k_cache must be a tensor, got list"),
        (lambda: new_sketch(CACHE[0]), ValueError, r"k_cache must have shape \[pages, page_size, h_kv, d\]"),
        (lambda: new_sketch(CACHE.double()), TypeError, "k_cache must be .*, got float64"),
        (lambda: sketch_update(CACHE[:, :16], new_sketch(CACHE), *PAGING), ValueError, "pages of 16 tokens .* got 512"),
        (lambda: sketch_topk(Q, new_sketch(CACHE), *PAGING, page_size=64, topk=64), ValueError, "from new_sketch"),
        (lambda: sketch_topk(Q, new_sketch(CACHE), *PAGING, page_size=32, topk=47), ValueError, "= 48, got 47"),
        (lambda: sketch_topk(Q[:, :3], new_sketch(CACHE), *PAGING, page_size=32, topk=48), ValueError, "multiple of"),
        (lambda: sparse_gqa(Q, CACHE, CACHE, SLOTS.repeat(1, 2, 1)), ValueError, r"h_kv = 2 .* or \[t, 1, n\]"),
        (lambda: sparse_gqa(Q, CACHE.to(FP8), CACHE, SLOTS), TypeError, "v_cache must be float8_e4m3fn like k_cache"),
        (lambda: sparse_gqa(Q, *[CACHE.to(FP8)] * 2, SLOTS, k_scale=1.0), ValueError, "v_scale is required"),
    ],
)
def test_a_wrong_call_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("fault", ["another query", "order", "no first token", "too few"])
def test_the_judge_notices(fault):
    inputs = cases.topk("", PagedBatch([900], page_size=32), topk=200).inputs(sample := Sampler("cpu"))
    noisy = inputs["q"] + sample.normal(*inputs["q"].shape, dtype=torch.bfloat16, std=0.15)
    wrong = {
        "another query": lambda: sketch_topk(**inputs | {"q": noisy}),
        "order": lambda: sketch_topk(**inputs).flip(2),
        "no first token": lambda: sketch_topk(**inputs, first_tokens=0),
        "too few": lambda: torch.nn.functional.pad(sketch_topk(**inputs | {"topk": 199}), (0, 1), value=-1),
    }[fault]()
    with pytest.raises(WrongResult):
        cases.verify_topk(inputs, wrong)
