"""Verifying and timing the tactics of a user's runners at one bucket, on tensors that are not the caller's."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from topkern._core.memory import copy_of, extent
from topkern._core.settings import override
from topkern._core.unstable import count_writes
from topkern._fp8 import narrow
from topkern._measure.tensors import bits, tensors_in
from topkern._measure.timing import Captured, Timer, Timing
from topkern._measure.workers import Failure, one_line
from topkern._testing.case import Sampler, relative_error
from topkern._testing.outline import TensorSpec
from topkern._tuning.runner_keys import RunnerCall, has_data
from topkern._tuning.runner_types import OptimizationProfile, Shape
from topkern._tuning.search import Measured, Verdict, Wrong, search
from topkern._tuning.trials import on_device

# Relative L2. Tactics may differ in how they round, FP8 included; one that skips work is far beyond this.
LIMIT = 0.1
_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided)


class Candidate(NamedTuple):
    runner: int
    tactic: Any


FALLBACK = Candidate(0, -1)


class _Poisoning(TorchFunctionMode):
    """Fresh floats are NaN, or the allocator would hand a candidate the right answer of the one before it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        return result.fill_(torch.nan) if function in _ALLOCATORS and _takes_nan(result) else result


def _takes_nan(x: Tensor) -> bool:
    return has_data(x) and x.is_floating_point() and "float4" not in str(x.dtype)


def _resized(x: Tensor, shape: Shape, sample: Sampler) -> Tensor:
    """Floats are random. Other values repeat the caller's, which keeps indices valid."""
    if _takes_nan(x):
        values = narrow(sample.normal(*shape).to(x.device), x.dtype)
    else:
        values = x
        for dim, size in enumerate(shape):
            values = values.index_select(dim, torch.arange(size, device=x.device) % x.shape[dim])
    steps = TensorSpec.of(x).resized(shape).strides
    stored = tuple(slice(None) if step else slice(1) for step in steps)
    made = torch.empty_strided(shape, steps, dtype=x.dtype, device=x.device)
    made[stored].copy_(values[stored])
    return made


class Sandbox:
    """A bucket's inputs. Runners see copies, which are reset before each check."""

    def __init__(self, call: RunnerCall, shapes: tuple[Shape, ...], kwargs: dict[str, Any]) -> None:
        self.call, self.copies = call, dict[int, tuple[Tensor, Tensor]]()
        config, sample, count = call.config, Sampler("cpu" if call.device.type != "cuda" else call.device), len(shapes)
        initializers = {i % count: make for i, make in config.tensor_initializers}
        moving = {i % count for spec in config.dynamic_tensor_specs for i in spec.input_idx}
        moving |= {rule.input_idx % count for rule in config.constraint_specs}
        made = list(call.inputs)
        for i in sorted(i for i in moving if has_data(made[i])):
            x, make = made[i].detach(), initializers.get(i)
            made[i] = make(shapes[i], x.dtype, x.device) if make else _resized(x, shapes[i], sample)
        if config.inputs_pre_hook is not None:  # it may write in place
            made = list(config.inputs_pre_hook([self._copy(x) for x in made]))
            self.copies = {}
        self.inputs = [self._copy(x) for x in made]
        self.kwargs = {name: self._copy(x) for name, x in kwargs.items()}
        self.written: list[Tensor] = []  # by the fallback
        self.poisoned: list[Tensor] = []  # those of them that it does not read

    def _copy(self, x: Any) -> Any:
        if not has_data(x):
            return x
        if id(x) not in self.copies:
            self.copies[id(x)] = x, copy_of(x)
        return self.copies[id(x)][1]

    def run(self, candidate: Candidate, **options: Any) -> Any:
        return self.call.runners[candidate.runner](list(self.inputs), tactic=candidate.tactic, **self.kwargs | options)

    def reset(self) -> None:
        for original, copy in self.copies.values():
            extent(copy).copy_(extent(original))
        for x in self.poisoned:
            extent(x).fill_(torch.nan)

    def results(self, candidate: Candidate) -> list[Tensor]:
        """The tensors that it returns. With none, the inputs that the fallback writes, less workspaces of bytes."""
        self.reset()
        with _Poisoning():
            returned = [x for x in tensors_in(self.run(candidate)) if has_data(x)]
        return [x.clone() for x in returned or (x for x in self.written if x.dtype not in (torch.uint8, torch.int8))]

    def expected(self) -> list[Tensor] | None:
        """The fallback's results; None if they cannot judge others, since it fails or does not repeat itself."""
        try:
            self.reset()
            versions = {id(copy): count_writes(copy) for _, copy in self.copies.values()}
            self.run(FALLBACK)
            self.written = [
                copy
                for original, copy in self.copies.values()
                if count_writes(copy) != versions[id(copy)] or not torch.equal(bits(original), bits(copy))
            ]
            want = self.results(FALLBACK)
            if _difference(self.results(FALLBACK), want):
                return None
            for x in filter(_takes_nan, self.written):
                self.poisoned.append(x)
                if _difference(self.results(FALLBACK), want):
                    self.poisoned.pop()
        except torch.OutOfMemoryError:
            raise
        except Exception:
            return None
        return want


def _difference(got: list[Tensor], want: list[Tensor]) -> str | None:
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in want]:
        return "its results have other shapes or dtypes than those of tactic -1"
    for a, b in zip(got, want, strict=True):
        if not _takes_nan(b):
            if not torch.equal(bits(a), bits(b)):
                return "it differs from tactic -1"
            continue
        a, b = a.float(), b.float()
        judged = b.isfinite()  # tactic -1 may leave padding unwritten
        if not (error := relative_error(a.where(judged, 0), b.where(judged, 0))) <= LIMIT:
            return f"it is off from tactic -1 by {error:.3g}; the limit is {LIMIT}"
    return None


@contextlib.contextmanager
def _unseen(device: torch.device) -> Iterator[None]:
    """A user's initialisers and runners may draw from the global generators, and may call topkern."""
    devices = [device] if device.type == "cuda" else []
    with on_device(device), torch.random.fork_rng(devices), override(interceptors=()):  # noqa: SIM117
        with torch.inference_mode(False), torch.no_grad():  # an inference tensor does not count its writes
            yield


def _guarded(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step`, giving a Failure in place of any error but running out of memory, which ends the search."""

    def attempt(*args: Any, **kwargs: Any) -> Any:
        try:
            return step(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Failure(one_line(error))

    return attempt


def tune_bucket(
    call: RunnerCall, shapes: tuple[Shape, ...], kwargs: dict[str, Any], timer: Timer, tie_tolerance: float | None
) -> tuple[list[Candidate], Verdict]:
    with _unseen(call.device):
        box, candidates = Sandbox(call, shapes, kwargs), list[Candidate]()
        for i, runner in enumerate(call.runners):
            tactics = list(runner.get_valid_tactics(list(box.inputs), OptimizationProfile(shapes)))
            if tactics and "do_preparation" in inspect.signature(runner.forward).parameters:
                _guarded(box.run)(Candidate(i, -1), do_preparation=True)
            candidates += [Candidate(i, tactic) for tactic in tactics]
        want = box.expected() if candidates else None

        def race(places: list[int]) -> list[Timing]:
            box.reset()
            runs = [functools.partial(box.run, candidates[i]) for i in places]
            return timer.burst([timer.capture(f) if call.config.use_cuda_graph else Captured(f, f()) for f in runs])

        def screen(i: int) -> Measured | Wrong:
            wrong = want and _difference(box.results(candidates[i]), want)
            return Wrong(wrong) if wrong else Measured(race([i])[0], None)

        labels = [f"{call.name}, {type(call.runners[i]).__name__} with tactic {tactic!r}" for i, tactic in candidates]
        return candidates, search(labels, _guarded(screen), _guarded(race), tie_tolerance)
