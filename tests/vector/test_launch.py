"""Tensors whose memory does not hold their values never reach native code."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import topkern
from support.backends import needs_vectors
from topkern import sparse_mla_prefill

pytestmark = needs_vectors


def best(scores):
    with topkern.use_backend("cpu"):
        return topkern.topk_indices(scores, 1).tolist()


def freed(x):
    x.untyped_storage().resize_(0)
    return x


CALLS = {
    "fake": lambda x, start: best(FakeTensorMode().from_tensor(x[start:])),
    "functional": lambda x, start: torch.func.functionalize(best)(x[start:]),
    "freed": lambda x, start: best(freed(x[start:])),
}


@pytest.mark.filterwarnings("ignore:.*data pointer of FakeTensor.*")
@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("kind", CALLS)
def test_a_tensor_without_memory_has_its_own_values_even_for_a_known_plan(kind, start):
    x = torch.eye(4, device="cpu")
    assert best(x[start:]) == [[i] for i in range(start, 4)]
    with pytest.raises(TypeError, match="scores must have memory of its own"):
        CALLS[kind](x, start)


def test_a_negated_view_is_refused_even_by_a_known_plan():
    z = torch.tensor([[1j, 2j, 3j]], device="cpu")
    assert best(z.imag) == [[2]] and best(z.conj().imag.resolve_neg()) == [[0]]
    assert best(z.conj().imag) == [[0]]


def test_a_negated_view_takes_a_result():
    kv, out = torch.ones(1, 4, device="cpu"), torch.zeros(1, 1, 4, dtype=torch.cfloat, device="cpu").conj().imag
    indices = torch.zeros(1, 1, dtype=torch.int32, device="cpu")
    assert sparse_mla_prefill(kv[None], kv, indices, softmax_scale=1.0, d_v=4, out=out)[0] is out
    assert torch.equal(out, kv[None])
