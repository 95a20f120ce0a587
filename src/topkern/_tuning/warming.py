"""`warmup`: calls are noted as they run, then made again at other sizes on meta tensors, to compile and not launch."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

from topkern._core.backends import CPU
from topkern._core.checks import check_int
from topkern._core.dispatch import UnsupportedError, why_not
from topkern._core.launch import cdiv
from topkern._core.operation import Call
from topkern._testing.outline import Outline
from topkern._tuning.keys import buckets_to, is_tunable, tuning_of
from topkern._tuning.recording import recording
from topkern._tuning.trials import on_device, only_settings

EVERY_SIZE_TO = 33


def probes(most: int) -> list[int]:
    """Sizes that reach every variant: all small ones, then each edge of a bucket with its neighbours.

    The neighbours count because Triton compiles anew for a number that is, or is not, a multiple of 16.
    """
    edges = (edge + step for edge in [*buckets_to(most), most] for step in (-1, 0, 1))
    return sorted({size for size in itertools.chain(range(EVERY_SIZE_TO + 1), edges) if 1 <= size <= most})


def bucket_probes(most: int) -> list[int]:
    """A CPU's kernel serves every size, so only another tuned choice, in another bucket, needs other code."""
    return [min(size, most) for size in buckets_to(most)]


def _compiles(call: Call) -> bool:
    if call.problem.device.is_gpu:
        return not call.problem.device.interpreted
    return any(k.traits is CPU and not why_not(k, call.problem, call.settings) for k in call.operation.kernels)


def _at_other_sizes(outline: Outline, max_batch: int | None, max_length: int | None) -> Iterator[dict[str, int]]:
    page_size = getattr(outline.problem, "page_size", 0) or 1
    limits = {"batch": max_batch, "length": max_length, "pages": max_length and cdiv(max_length, page_size)}
    named = " ".join(_axes(outline).values())
    sizes_to = probes if outline.problem.device.is_gpu else bucket_probes
    ranges = {axis: sizes_to(most) for axis, most in limits.items() if most and axis in named}
    return (dict(zip(ranges, sizes, strict=True)) for sizes in itertools.product(*ranges.values()))


def _axes(outline: Outline) -> Mapping[str, str]:
    return tuning_of(outline.operation).axes if is_tunable(outline.operation) else {}


def _signature(outline: Outline, sizes: dict[str, int]) -> tuple[object, ...]:
    """Equal for calls that differ only in the sizes that are about to vary."""
    with contextlib.suppress(ValueError):
        outline = Outline.of(outline.call_at(_axes(outline), sizes))._replace(device=outline.device)
    return outline.operation, outline.device, outline.settings, *outline.given.values()


def _compile(outline: Outline, variants: list[dict[str, int]]) -> None:
    outline = outline._replace(settings=outline.settings._replace(compile_only=True, debug=False))
    with on_device(outline.device), only_settings(outline.settings):
        for sizes in variants:
            with contextlib.suppress(ValueError, UnsupportedError):  # a size that is refused needs no kernel
                outline.call_at(_axes(outline), sizes).run()


@contextlib.contextmanager
def warmup(*, max_batch: int | None = None, max_length: int | None = None) -> Iterator[None]:
    """When the block ends, compile and load the kernels that its calls would need at other sizes.

    The block's own calls run as usual. Nothing more is launched, and no tensor is read, written or kept. Tune first:
    a tuned call needs other kernels than an untuned one.

    Args:
        max_batch: cover from 1 to this many requests, or tokens where an operation takes those.
        max_length: cover contexts and block tables of up to this many tokens. Not needed for tables of a fixed width.
    """
    max_batch = None if max_batch is None else check_int("max_batch", max_batch, 1)
    max_length = None if max_length is None else check_int("max_length", max_length, 1)
    outlines: list[Outline] = []
    with recording(_compiles, outlines.append):
        yield
    done = set()
    for outline in outlines:
        variants = list(_at_other_sizes(outline, max_batch, max_length))
        if (signature := _signature(outline, variants[-1])) not in done:
            done.add(signature)
            _compile(outline, variants)
