"""Cases and jobs that go wrong in each way that a kernel can. Child processes import this module by name."""

import functools
import itertools
import os
import signal
import sys
import time
from dataclasses import replace

import torch

from topkern import _ops, merge_attention
from topkern._core.settings import scoped
from topkern._measure.timing import Captured, Timing
from topkern._measure.workers import hangs_after


def hang():
    time.sleep(600)


def hang_where_it_may_not():
    with hangs_after(0.05):
        hang()


def crash():
    print("an illegal memory access was encountered", file=sys.stderr, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise RuntimeError("CUDA error:\nout of luck")


def chatter():
    os.write(1, b"a library prints this\n")
    return "the answer"


def _spoiled(name, spoil):
    """A merge whose real results pass through `spoil(inputs, out)`."""

    @functools.wraps(merge_attention)
    def function(**inputs):
        out, lse = merge_attention(**inputs)
        if not scoped().compile_only:
            spoil(inputs, out)
        return out, lse

    case = next(case for case in _ops.checks() if case.name == "merge-transposed")
    return replace(case, name=name, function=function, flops=2000, nbytes=4000)


def cases():
    calls, first = itertools.count(), []

    def wobble(inputs, out):
        out *= 1 + 2e-7 * next(calls)

    def remember(inputs, out):
        first.append(out.clone())
        out.copy_(first[0])

    def scribble(inputs, out):
        inputs["outs"].nan_to_num_()

    spoilers = {
        "OK1-fp32": lambda inputs, out: None,
        "WRONG-fp32": lambda inputs, out: out.mul_(1.1),
        "NAN-fp32": lambda inputs, out: out[0].fill_(torch.nan),
        "RACE-fp32": wobble,
        "STALE-fp32": remember,
        "SCRIBBLE-fp32": scribble,
        "RAISE-fp32": lambda inputs, out: fail(),
        "CRASH-fp32": lambda inputs, out: crash(),
        "HANG-fp32": lambda inputs, out: hang(),
        "OK2-fp32": lambda inputs, out: None,
    }
    return [_spoiled(name, spoil) for name, spoil in spoilers.items()]


def named(*names):
    known = {case.name: case for case in cases()}
    return [known[name] for name in names]


class FixedTimer:
    """The first contender takes 10 us in a burst and the second 15; under load they take 12 and 24."""

    def __init__(self, device=None):
        pass

    def capture(self, call):
        return Captured(call, call())

    def burst(self, contenders):
        return [Timing(us, 0.01) for us in (10, 15)[: len(contenders)]]

    def sustained(self, contenders):
        return [Timing(us, 0.01) for us in (12, 24)[: len(contenders)]]

    def host_us(self, call):
        return 7.0
