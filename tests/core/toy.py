"""An operation that exists only to show what the core does with a call: out = x * scale * decay + shift * bias."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from topkern._core.checks import FLOATS
from topkern._core.operation import OPERATIONS, Operation
from topkern._core.problem import Problem
from topkern._core.signature import Scale
from topkern._ops.audits import audit_values


class ToyArgs(NamedTuple):
    x: Tensor
    bias: Tensor | None
    scale: Scale
    shift: int
    gain: float
    decay: float
    flag: bool
    kind: str | None
    out: Tensor


@dataclass(frozen=True, kw_only=True)
class ToyProblem(Problem):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def outputs(self):
        return {"out": (self.shape, self.dtype)}


def _describe(args, shapes):
    shapes.check("x", args.x, "rows columns", FLOATS)
    shapes.check("bias", args.bias, "columns", FLOATS)
    return ToyProblem(shape=tuple(args.x.shape), dtype=args.x.dtype)


def _audit(args, name):
    audit_values("x", args.x, lambda x: x < 0, "at least 0")


TOY = Operation(
    "toy",
    ToyArgs,
    _describe,
    buffers=("out",),
    varying=("decay",),
    kernels=("gluon_toy", "triton_toy", "torch_toy"),
    audit=_audit,
)
del OPERATIONS["toy"]  # the tests and commands that walk every operation must not meet it


def toy(x, bias=None, scale=None, shift=1, gain=1.0, decay=1.0, flag=False, kind=None, out=None):
    return TOY.run(x, bias, scale, shift, gain, decay, flag, kind, out).out


toy.__module__ = "topkern._ops.toy"  # `explain` takes only the package's functions


class Tactic(NamedTuple):
    tile: int


class OutOfResources(Exception):
    """Named as Triton's is."""


class ToyKernel:
    """Stands for a kernel's module. It notes what it is asked, and declines or fails when told to."""

    def __init__(self):
        self.reason, self.errors = None, {}
        self.prepared, self.runs = [], []

    def why_not(self, problem):
        return self.reason

    def tactics(self, problem):
        return [Tactic(128), Tactic(64)]

    def prepare(self, problem, tactic, example):
        self.prepared.append((problem, tactic))

        def run(args):
            if tactic.tile in self.errors:
                raise self.errors[tactic.tile]
            self.runs.append(args)
            for row, out in zip(args.x, args.out, strict=True):  # writes while it still has rows to read
                out.copy_(row * args.decay * (1 if args.scale is None else args.scale))
                out += 0 if args.bias is None else args.shift * args.bias

        return run
