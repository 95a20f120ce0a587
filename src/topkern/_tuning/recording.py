"""Recording calls as they run, keeping them in the tuning file, and making them again at other batch sizes."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch

from topkern._core.device import Device
from topkern._core.memory import rows_are_aligned
from topkern._core.operation import OPERATIONS, Call, intercepted
from topkern._core.plan import Run
from topkern._core.settings import Settings, current
from topkern._testing.outline import Outline, TensorSpec, batch_in
from topkern._tuning.file import plain
from topkern._tuning.keys import is_tunable, tuning_of


def recording(
    wants: Callable[[Call], bool], note: Callable[[Outline], Run | None]
) -> contextlib.AbstractContextManager[None]:
    """Show `note` the block's calls, once for each signature. What it returns runs before that call, each time."""

    def intercept(call: Call, proceed: Callable[[Call], Any]) -> Any:
        step = note(Outline.of(call)) if not call.settings.compile_only and wants(call) else None
        return proceed(call if step is None else call._replace(before=(*call.before, step)))

    return intercepted(intercept)


def to_record(outline: Outline) -> dict[str, Any]:
    """In terms of the arguments, which outlast any Problem's fields."""
    arguments = {
        name: {"shape": x.shape, "dtype": x.dtype} if isinstance(x, TensorSpec) else x
        for name, x in outline.arguments.items()
        if x is not None
    }
    return plain({"arguments": arguments, "unaligned": outline.problem.unaligned, "backend": outline.settings.backend})


def from_record(name: str, record: Any, facts: Device, device: torch.device) -> Outline:
    """Checks the arguments as a call would. A record that is not one, or that nothing here can run, raises."""
    operation, given = OPERATIONS[name], {}
    for field in operation.fields:
        if isinstance(x := record["arguments"].get(field.name, field.default), dict):
            x = _spec(x["shape"], getattr(torch, x["dtype"]), field.name not in record["unaligned"]).empty()
        given[field.name] = getattr(torch, x) if field.plain is torch.dtype and isinstance(x, str) else x
    now = Settings(backend=record["backend"], avoided=current().avoided, device=facts)
    outline = Outline.of(operation.resolve(list(given.values()), now))._replace(device=device)
    if not (outline.has_work and is_tunable(name)):
        raise ValueError("it has no work, or no kernel takes it here")
    return outline


def _spec(shape: list[int], dtype: torch.dtype, is_aligned: bool) -> TensorSpec:
    """Packed, but with padded rows or a shifted start where the recorded alignment needs it."""
    padding = -shape[-1] % max(16 // dtype.itemsize, 1) if is_aligned and math.prod(shape[:-1]) > 1 else 0
    steps = torch.empty([*shape[:-1], shape[-1] + padding] if padding else shape, device="meta").stride()
    spec = TensorSpec(tuple(shape), dtype, steps)
    return spec if rows_are_aligned(spec.empty()) == is_aligned else spec._replace(offset=1)


def batch_of(outline: Outline) -> int:
    """From the first argument that has one: the queries, or the hidden states."""
    tuning = tuning_of(outline.operation)
    return batch_in(outline.given[tuning.batched[0]].shape, tuning.axes[tuning.batched[0]])


def with_batch(outline: Outline, batch: int) -> Outline:
    call = outline.call_at(tuning_of(outline.operation).axes, {"batch": batch})
    return Outline.of(call)._replace(device=outline.device)
