"""A call of a user's runners: its buckets, and the key under which a choice is stored and looked up."""

import bisect
import enum
import functools
import inspect
import itertools
import numbers
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from topkern._core.device import describe_device
from topkern._testing.outline import TensorSpec
from topkern._tuning.file import plain
from topkern._tuning.keys import device_key, digest
from topkern._tuning.runner_types import (
    DynamicTensorSpec,
    Shape,
    TunableRunner,
    TuningConfig,
    attributes_of,
    is_hashable,
)
from topkern._tuning.session import sizes_of

PREFIX = "runner:"  # keeps a user's names apart from topkern's operations

_PLAIN = (numbers.Number, str, enum.Enum, torch.dtype)
_own_hashes: dict[tuple[str, type], dict[int, int]] = {}


def has_data(x: Any) -> bool:
    """Whether the tuner makes its own version of `x`. Anything else reaches the runner as it is."""
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_meta and x.numel() > 0


def shapes_of(inputs: Sequence[Any]) -> tuple[Shape, ...]:
    return tuple(tuple(x.shape) if isinstance(x, Tensor) else (0,) for x in inputs)


def describe(value: Any, levels: int = 4) -> Any:
    """For the file: the same in every process, so with no address in it."""
    if isinstance(value, (enum.Enum, torch.device)):
        return str(value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else plain(float(value))
    if value is None or isinstance(value, (bool, str, torch.dtype)):
        return plain(value)
    if isinstance(value, Tensor):
        return plain([value.dtype, value.shape])
    if isinstance(value, type) or inspect.isroutine(value):
        return value.__qualname__
    if levels == 0:
        return type(value).__qualname__
    if isinstance(value, (tuple, list)):
        return [describe(x, levels - 1) for x in value]
    if isinstance(value, (set, frozenset)):
        return sorted((describe(x, levels - 1) for x in value), key=repr)
    if isinstance(value, dict):
        return {str(describe(name, 0)): describe(x, levels - 1) for name, x in value.items()}
    if type(value).__repr__ is not object.__repr__ and " at 0x" not in (text := repr(value)):
        return text
    return [type(value).__qualname__, describe(attributes_of(value), levels - 1)]


def _describe_runner(name: str, runner: TunableRunner) -> list[Any]:
    kind = type(runner)
    if kind.__hash__ not in (TunableRunner.__hash__, None):
        # A hash differs from process to process, and the order in which a program meets its runners does not.
        seen = _own_hashes.setdefault((name, kind), {})
        return [kind.__qualname__, seen.setdefault(hash(runner), len(seen))]
    # What can change in place, such as a log of calls, counts by its type alone.
    attributes = {
        field: describe(x, levels=0 if type(x).__hash__ in (None, object.__hash__) else 3)
        for field, x in attributes_of(runner).items()
    }
    return [kind.__qualname__, attributes]


@functools.cache
def source_hash(kind: type) -> str:
    try:
        return digest(inspect.getsource(kind))
    except (OSError, TypeError):  # defined at a prompt
        return ""


def _layout(x: Any, shape: Shape) -> Any:
    if not has_data(x):
        return "no data" if isinstance(x, Tensor) else type(x).__qualname__
    steps = TensorSpec.of(x).resized(shape).strides
    in_use = [(step, size) for step, size in zip(steps, shape, strict=True) if size > 1]
    packed = all(step == inner * size for (step, _), (inner, size) in itertools.pairwise([*in_use, (1, 1)]))
    return [plain(x.dtype), "contiguous" if packed else "rows" if in_use[-1][0] == 1 else "strided"]


class RunnerCall(NamedTuple):
    """The arguments of `choose_one`, checked."""

    name: str
    runners: Sequence[TunableRunner]
    config: TuningConfig
    inputs: Sequence[Any]

    @property
    def device(self) -> torch.device:
        devices = [x.device for x in self.inputs if has_data(x)]
        return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))

    def places(self, spec: DynamicTensorSpec) -> list[tuple[int, int]]:
        """(input, dimension) for those of the spec's inputs that hold data. The first gives the size."""
        return [(i, dim) for i, dim in zip(spec.input_idx, spec.dim_idx, strict=True) if has_data(self.inputs[i])]

    def specs(self) -> list[tuple[DynamicTensorSpec, int]]:
        """Each with its present size."""
        found = ((spec, self.places(spec)) for spec in self.config.dynamic_tensor_specs)
        return [(spec, self.inputs[places[0][0]].shape[places[0][1]]) for spec, places in found if places]

    def shapes_at(self, sizes: Sequence[int]) -> tuple[Shape, ...]:
        shapes = [list(shape) for shape in shapes_of(self.inputs)]
        for (spec, _), size in zip(self.specs(), sizes, strict=True):
            for i, dim in self.places(spec):
                shapes[i][dim] = size
        for rule in self.config.constraint_specs:
            if has_data(self.inputs[rule.input_idx]):
                shapes[rule.input_idx][rule.dim_idx] = int(rule.infer_shape(tuple(map(tuple, shapes))))
        return tuple(map(tuple, shapes))

    def buckets(self, chosen: tuple[int, ...] | None) -> Iterator[tuple[int, ...]]:
        """The sizes to measure. Of several with one key, the bucket's own size comes first."""
        ladders = (chosen or _own_sizes_first(spec, _ladder(spec, size)) for spec, size in self.specs())
        return itertools.product(*ladders)

    def present(self, chosen: tuple[int, ...] | None, round_up: bool) -> tuple[int, ...]:
        if not (chosen or round_up):
            return tuple(size for _, size in self.specs())
        ladders = ((size, chosen or _ladder(spec, size) or (size,)) for spec, size in self.specs())
        return tuple(round_to_nearest_bucket(size, ladder, round_up) for size, ladder in ladders)

    def signature(self) -> tuple[Any, ...]:
        """Cheap values that differ whenever the key or the valid tactics do. Hashing them may raise a TypeError."""
        runners = [(type(x), _stand_in(x), x.get_cache_key_extras(list(self.inputs))) for x in self.runners]
        inputs = [
            (x.shape, x.stride(), x.dtype, x.device) if has_data(x) else (type(x), isinstance(x, _PLAIN) and x)
            for x in self.inputs
        ]
        return self.name, self.config.dynamic_tensor_specs, self.config.constraint_specs, *runners, *inputs

    def identity(self) -> dict[str, Any]:
        """The part of the key that is the same for every bucket."""
        return {
            "operation": PREFIX + self.name,
            "device": device_key(describe_device(self.device)),
            "runners": [_describe_runner(self.name, runner) for runner in self.runners],
            "extras": [describe(runner.get_cache_key_extras(list(self.inputs))) for runner in self.runners],
        }

    def key(self, identity: dict[str, Any], sizes: Sequence[int], chosen: tuple[int, ...] | None) -> dict[str, Any]:
        """For storing and for look-up alike. Each `chosen` size is a bucket, whatever a spec would map it to."""
        pairs = zip(self.specs(), sizes, strict=True)
        shapes = self.shapes_at(
            [size if chosen else int(spec.map_to_tuning_buckets(size)) for (spec, _), size in pairs]
        )
        layouts = [_layout(x, shape) for x, shape in zip(self.inputs, shapes, strict=True)]
        listed = [list(shape) if has_data(x) else None for x, shape in zip(self.inputs, shapes, strict=True)]
        for rule in self.config.constraint_specs:
            if (shape := listed[rule.input_idx]) is not None:
                shape[rule.dim_idx] = -1
        return identity | {"shapes": listed, "layouts": layouts}


def _stand_in(runner: TunableRunner) -> Any:
    """The runner's hash, and its identity too where that hash holds an address, which a later object may reuse."""
    if type(runner).__hash__ is not TunableRunner.__hash__ or is_hashable(tuple(attributes_of(runner).values())):
        return hash(runner)
    return hash(runner), weakref.ref(runner)


def _ladder(spec: DynamicTensorSpec, size: int) -> tuple[int, ...]:
    made = spec.gen_tuning_buckets
    return sizes_of("gen_tuning_buckets", [n for n in (made(size) if callable(made) else made) if n != 0])


def round_to_nearest_bucket(x: int, buckets: Sequence[int], round_map: bool = False) -> int:
    """The nearest of the ascending `buckets` below `x`, or with `round_map` above it; failing that, the end one."""
    if not buckets:
        raise ValueError("buckets must hold at least one size, got none")
    place = bisect.bisect_left(buckets, x) if round_map else bisect.bisect_right(buckets, x) - 1
    return buckets[min(max(place, 0), len(buckets) - 1)]


def _own_sizes_first(spec: DynamicTensorSpec, sizes: Sequence[int]) -> list[int]:
    return sorted(sizes, key=lambda size: spec.map_to_tuning_buckets(size) != size)


def checked_call(custom_op: Any, runners: Any, config: Any, inputs: Any) -> RunnerCall:
    if not isinstance(custom_op, str):
        raise TypeError(f"custom_op must be a str, got {type(custom_op).__name__}")
    if not isinstance(runners, (list, tuple)) or not all(isinstance(x, TunableRunner) for x in runners):
        raise TypeError(f"runners must be a list of topkern.compat.flashinfer.TunableRunner, got {runners!r:.80}")
    if not runners:
        raise ValueError("runners must hold at least one runner, got none")
    if not isinstance(config, TuningConfig):
        raise TypeError(f"tuning_config must be a topkern.compat.flashinfer.TuningConfig, got {type(config).__name__}")
    if not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list, got {type(inputs).__name__}")
    named = [(rule.input_idx, rule.dim_idx) for rule in config.constraint_specs]
    for spec in config.dynamic_tensor_specs:
        if len(spec.input_idx) != len(spec.dim_idx):
            raise ValueError(f"input_idx and dim_idx must be of one length, got {spec.input_idx} and {spec.dim_idx}")
        named += zip(spec.input_idx, spec.dim_idx, strict=True)
    for i, dim in [*named, *((i, None) for i, _ in config.tensor_initializers)]:
        if not -len(inputs) <= i < len(inputs):
            raise ValueError(f"tuning_config names input {i}, and inputs holds {len(inputs)}")
        if dim is not None and has_data(x := inputs[i]) and not -x.dim() <= dim < x.dim():
            raise ValueError(f"tuning_config names dimension {dim} of input {i}, whose shape is {list(x.shape)}")
    return RunnerCall(custom_op, runners, config, inputs)
