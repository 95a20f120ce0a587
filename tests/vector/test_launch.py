"""Tensors whose memory does not hold their values never reach native code."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import topkern
from support.backends import needs_vectors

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
def test_a_tensor_without_memory_is_refused_even_by_a_known_plan(kind, start):
    x = torch.eye(4, device="cpu")
    assert best(x[start:]) == [[i] for i in range(start, 4)]
    with pytest.raises(TypeError, match="scores must have memory of its own"):
        CALLS[kind](x, start)


def test_a_negated_view_is_refused_even_by_a_known_plan():
    z = torch.tensor([[1j, 2j, 3j]], device="cpu")
    assert best(z.imag) == [[2]] and best(z.conj().imag.resolve_neg()) == [[0]]
    with pytest.raises(ValueError, match=r"scores .* a negated view"):
        best(z.conj().imag)
