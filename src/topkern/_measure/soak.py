"""Replaying one call many times, to catch a race that goes wrong once in thousands."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from topkern._measure.tensors import bits, poison, refill, tensors_in
from topkern._measure.timing import Thunk, Timer
from topkern._testing.case import Case, Inputs, Sampler, WrongResult

VARIANTS = 4
REPLAYS_A_SYNC = 1000
LENGTHS = "seq_lens", "topk_lens", "extra_topk_lens", "ends"


class OtherWork:
    """Runs a call beside work on a second stream, which competes for processors, L2 and memory in turn."""

    def __init__(self, device: torch.device, cuda: Any = torch.cuda, size: int = 2048) -> None:
        factor, source = Sampler(device).normal(size, size, dtype=torch.bfloat16), Sampler(device).uniform(4, size**2)
        product, target = torch.empty_like(factor), torch.empty_like(source)
        # Three, so that each meets each of the four variants.
        work = (lambda: torch.mm(factor, factor, out=product), lambda: target.copy_(source), lambda: target[0].neg_())
        self.cuda, self.main, self.second = cuda, cuda.current_stream(), cuda.Stream()
        self.turns = itertools.cycle(work)

    def __call__(self, call: Thunk) -> None:
        # Without the two waits, one stream would run ahead and they would seldom overlap.
        self.second.wait_stream(self.main)
        with self.cuda.stream(self.second):
            next(self.turns)()
        call()
        self.main.wait_stream(self.second)


def variant(case: Case, device: torch.device, seed: int) -> Inputs:
    """Odd seeds get shorter lengths, since some cases give every seed the same."""
    sample = Sampler(device, seed)
    inputs = case.inputs(sample)
    for name in LENGTHS if seed % 2 else ():
        if isinstance(lengths := inputs.get(name), Tensor):
            lengths.copy_(lengths * sample.uniform(*lengths.shape))
    return inputs


def soak_case(case: Case, device: torch.device, timer: Timer, replays: int) -> float:
    """Return the largest error of the variants' eager calls, whose bits each replay must give. Raises WrongResult."""
    inputs = case.inputs(Sampler(device))
    call = functools.partial(case.function, **inputs)
    written = [inputs.get(name) for name in case.operation.writes]
    captured = timer.capture(call)
    wrong = torch.zeros((), dtype=torch.int32, device=device)

    def outcome(result: Any) -> Tensor:
        return torch.cat([bits(x) for x in tensors_in([result, written])])

    def load(values: Inputs) -> None:
        poison(captured.result)
        refill(inputs, values, device)

    def compare(want: Tensor) -> None:
        wrong.add_((outcome(captured.result) != want).any())

    # Loading and comparing are graphs too, or the host would leave the GPU idle between replays.
    steps, errors = [], []
    for seed in range(VARIANTS):
        loading = timer.capture(functools.partial(load, variant(case, device, seed)))
        loading.replay()
        result = call()
        errors.append(case.verify(inputs, result))
        steps.append((loading, timer.capture(functools.partial(compare, outcome(result)))))

    beside: Callable[[Thunk], Any] = OtherWork(device) if device.type == "cuda" else lambda call: call()
    wrong.zero_()
    for done, (loading, comparing) in zip(range(1, replays + 1), itertools.cycle(steps)):
        loading.replay()
        beside(captured.replay)
        comparing.replay()
        if (done % REPLAYS_A_SYNC == 0 or done == replays) and (count := int(wrong)):
            raise WrongResult(f"{count} of {done} replays differed from the verified call")
    return max(errors)
