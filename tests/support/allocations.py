"""What a call allocates, on meta tensors too."""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    """`sizes` holds the bytes of each new tensor, and `peak` the most that were held at once."""

    def __init__(self):
        super().__init__()
        self.sizes, self.held, self.peak = [], 0, 0

    def _add(self, nbytes):
        self.held += nbytes
        self.peak = max(self.peak, self.held)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {x.untyped_storage()._cdata for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and (storage := x.untyped_storage())._cdata not in given:
                self.sizes.append(storage.nbytes())
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result


@contextlib.contextmanager
def allocations():
    # A call that notices the mode goes through its operator, inside which the mode sees nothing.
    with mock.patch("topkern._core.operation.count_dispatch_modes", lambda: 0), Allocations() as seen:
        yield seen
