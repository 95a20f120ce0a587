"""`warmup`: calls are noted as they run, then made again at other sizes on meta tensors, to compile and not launch."""

import contextlib
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.backends import CPU
from topkern._core.dispatch import why_not
from topkern._core.errors import UnsupportedError
from topkern._core.launch import cdiv
from topkern._core.memory import restrided
from topkern._core.operation import Operation
from topkern._core.problem import Problem
from topkern._core.settings import Settings, override, scoped
from topkern._core.tuning import buckets_to
from topkern._tuning.outlines import resized
from topkern._tuning.trials import on_device

EVERY_SIZE_TO = 33


class Layout(NamedTuple):
    """All that a compiled kernel can know of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int  # elements past a boundary of 16 bytes

    def at(self, shape: tuple[int, ...]) -> Tensor:
        steps = restrided(self.shape, self.strides, shape)
        size = self.offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, steps, strict=True))
        return torch.empty(size, dtype=self.dtype, device="meta").as_strided(shape, steps, self.offset)


class Call(NamedTuple):
    operation: Operation[Any]
    arguments: tuple[Any, ...]  # a Layout, a plain value or None
    page_size: int
    device: torch.device
    settings: Settings

    @property
    def axes(self) -> Mapping[str, str]:
        return tuning.axes if (tuning := self.operation.tuning) else {}


def _without_data(x: Any, device: torch.device) -> Any:
    if not isinstance(x, Tensor):
        return x
    if x.device != device:  # a scale on the host, which a kernel gets as a number
        return 1.0
    return Layout(tuple(x.shape), x.stride(), x.dtype, x.data_ptr() % 16 // x.element_size())


def probes(most: int) -> list[int]:
    """Sizes that reach every variant: all small ones, then each edge of a bucket with its neighbours.

    The neighbours count because Triton compiles anew for a number that is, or is not, a multiple of 16.
    """
    edges = (edge + step for edge in [*buckets_to(most), most] for step in (-1, 0, 1))
    return sorted({size for size in itertools.chain(range(EVERY_SIZE_TO + 1), edges) if 1 <= size <= most})


def bucket_probes(most: int) -> list[int]:
    """A CPU's kernel serves every size, so only another tuned choice, in another bucket, needs other code."""
    return [min(size, most) for size in buckets_to(most)]


def _compiles(operation: Operation[Any], problem: Problem, now: Settings) -> bool:
    if problem.device.is_gpu:
        return not problem.device.interpreted
    return any(kernel.traits is CPU and not why_not(kernel, problem, now) for kernel in operation.kernels)


def _arguments(call: Call, sizes: dict[str, int]) -> list[Any]:
    operation, axes = call.operation, call.axes
    given = dict(zip(operation.arguments._fields, call.arguments, strict=True))
    made = {
        name: x.at(resized(x.shape, axes.get(name, ""), sizes)) if isinstance(x, Layout) else x
        for name, x in given.items()
    } | dict.fromkeys(operation.results)
    if supplied := [name for name in operation.results if given[name] is not None]:
        outputs = operation.check(list(made.values()))[1].outputs()
        made |= {name: given[name].at(outputs[name][0]) for name in supplied if name in outputs}
    return list(made.values())


def _limits(call: Call, max_batch: int | None, max_length: int | None) -> dict[str, int]:
    limits = {"b": max_batch, "l": max_length, "p": max_length and cdiv(max_length, call.page_size)}
    return {axis: most for axis, most in limits.items() if most and axis in "".join(call.axes.values())}


def _kind(call: Call, limits: dict[str, int]) -> Call:
    """Equal for calls that differ only in the sizes that are about to vary."""
    try:
        made = _arguments(call, limits)
    except ValueError:
        return call
    return call._replace(arguments=tuple(_without_data(x, torch.device("meta")) for x in made))


def _compile(call: Call, limits: dict[str, int]) -> None:
    sizes_to = probes if call.settings.device and call.settings.device.is_gpu else bucket_probes
    with on_device(call.device), override(**call.settings._asdict()):
        for sizes in itertools.product(*map(sizes_to, limits.values())):
            # A call that is refused at some size needs no kernel for it.
            with contextlib.suppress(ValueError, UnsupportedError):
                call.operation.run_once(_arguments(call, dict(zip(limits, sizes, strict=True))))


def _limit(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not 1 <= int(value) < 2**31:
        raise ValueError(f"{name} must be from 1 to {2**31 - 1}, got {value}")
    return int(value)


@contextlib.contextmanager
def warmup(*, max_batch: int | None = None, max_length: int | None = None) -> Iterator[None]:
    """When the block ends, compile and load the kernels that its calls would need at other sizes.

    The block's own calls run as usual. Nothing more is launched, and no tensor is read, written or kept. Tune first:
    a tuned call needs other kernels than an untuned one.

    Args:
        max_batch: cover from 1 to this many requests, or tokens where an operation takes those.
        max_length: cover contexts and block tables of up to this many tokens. Not needed for tables of a fixed width.
    """
    max_batch, max_length = _limit("max_batch", max_batch), _limit("max_length", max_length)
    calls: dict[Call, None] = {}

    def note(operation: Operation[Any], given: Any, problem: Problem, now: Settings) -> None:
        if _compiles(operation, problem, now):
            device = given[0].device
            quiet = now._replace(recorders=(), listeners=(), debug=False, trial=True)
            settings = quiet._replace(device=problem.device, compile_only=True)
            arguments = tuple(_without_data(x, device) for x in given)
            calls[Call(operation, arguments, getattr(problem, "page_size", 0) or 1, device, settings)] = None

    with override(listeners=(*scoped().listeners, note)):
        yield
    done = set()
    for call in calls:
        if (kind := _kind(call, limits := _limits(call, max_batch, max_length))) not in done:
            done.add(kind)
            _compile(call, limits)
