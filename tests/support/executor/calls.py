"""topkern's calls in the executor. Each follows an unknown kernel, takes another order, and gets poisoned memory."""

import contextlib
import os
import zlib
from unittest import mock

import torch

from support.executor.driver import Executor, executing
from topkern._core import unstable
from topkern._core.plan import Plan
from topkern._core.settings import scoped
from topkern._measure.tensors import poison

ORDERS = 4  # seeds that differ in kind
MOST_POISONED = 64 << 20  # bytes; larger tensors are mostly untouched memory, which a fill would make real


class CallExecutor(Executor):
    def may_omit_copy_fence(self, source):
        return super().may_omit_copy_fence(source) or not getattr(scoped().tactic, "fenced", True)


def _poisoned(shape, strides, dtype):
    x = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if x.nbytes <= MOST_POISONED:
        poison(x)
    return x


@contextlib.contextmanager
def executing_calls(device, edit=None):
    """The first seed follows from the test's name, so that between them the tests take every kind of order."""
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    executor, run_plan = CallExecutor(device, zlib.crc32(test.encode()) % ORDERS, edit), Plan.execute

    empty_strided = unstable.empty_strided

    def call(plan, args):
        executor.seed += 1
        executor.forget_launches()
        return run_plan(plan, args)

    with (
        executing(executor),
        mock.patch.object(Plan, "execute", call),
        mock.patch.object(unstable, "empty_strided", lambda kind: _poisoned if kind == "cpu" else empty_strided(kind)),
    ):
        yield executor
