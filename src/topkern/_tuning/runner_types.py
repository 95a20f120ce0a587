"""The types with which a user describes an operation to FlashInfer's tuner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]
Initializer = Callable[[Shape, torch.dtype, torch.device], Tensor]


@dataclass(unsafe_hash=True)
class DynamicTensorSpec:
    """Dimensions that move together, the sizes at which to measure them, and the bucket that a size belongs to."""

    input_idx: tuple[int, ...]
    dim_idx: tuple[int, ...]
    gen_tuning_buckets: tuple[int, ...] | Callable[[int], Iterable[int]]
    map_to_tuning_buckets: Callable[[int], int]


@dataclass(unsafe_hash=True)
class ConstraintSpec:
    """A dimension that `infer_shape` computes from the shapes of all inputs. It is no part of the key."""

    input_idx: int
    dim_idx: int
    infer_shape: Callable[[tuple[Shape, ...]], int]


@dataclass(kw_only=True, unsafe_hash=True)
class TuningConfig:
    """How to make a runner's inputs. Of the switches for timing, only `use_cuda_graph` has an effect here."""

    dynamic_tensor_specs: tuple[DynamicTensorSpec, ...] = ()
    constraint_specs: tuple[ConstraintSpec, ...] = ()
    tensor_initializers: tuple[tuple[int, Initializer], ...] = ()
    use_cold_l2_cache: bool = False
    use_cuda_graph: bool = False
    cuda_graph_profile_replays: int = 1
    profiling_repeat: int | None = None
    use_cold_l2_graph_replay: bool = False
    cold_chain_launches: int = 1
    value_aware_input_indices: tuple[int, ...] = ()
    profile_arena_input_indices: tuple[int, ...] = ()
    inputs_pre_hook: Callable[[list[Any]], Iterable[Any]] | None = None
    use_cuda_graph_individual_timing: bool = False


@dataclass(frozen=True)
class OptimizationProfile:
    """The shapes of one bucket. What is no tensor has the shape (0,)."""

    shapes: tuple[Shape, ...]

    def get_opt_shapes(self) -> tuple[Shape, ...]:
        return self.shapes

    get_hash_key = get_opt_shapes


class TunableRunner(ABC):
    """One way to run an operation, with tactics of its own."""

    @abstractmethod
    def get_valid_tactics(self, inputs: list[Any], profile: OptimizationProfile) -> list[Any]:
        """The tactics that can run these inputs. Of those that are equally fast, the earliest wins."""

    @abstractmethod
    def forward(self, inputs: list[Any], tactic: Any = -1, do_preparation: bool = False, **kwargs: Any) -> Any:
        """Run with `tactic`. Tactic -1 must work for every shape, and the others are checked against it."""

    def get_cache_key_extras(self, inputs: list[Any]) -> tuple[Any, ...]:
        """What bears on the choice beside the inputs' shapes, dtypes and layouts."""
        return ()

    def __call__(self, inputs: list[Any], **kwargs: Any) -> Any:
        return self.forward(inputs, **kwargs)

    def __hash__(self) -> int:
        values = attributes_of(self).items()
        return hash(tuple((name, value if is_hashable(value) else id(value)) for name, value in values))


def attributes_of(runner: Any) -> dict[str, Any]:
    return {name: value for name, value in getattr(runner, "__dict__", {}).items() if not name.endswith("_cache")}


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


@dataclass
class AutoTunerStatistics:
    """Counts for runners, by the name of the operation."""

    cache_misses: int = 0
    cache_miss_config_collection: dict[str, set[OptimizationProfile]] = field(default_factory=dict)
    failed_profiling_count: dict[str, set[OptimizationProfile]] = field(default_factory=dict)
    tuned_op_total_configs: dict[str, int] = field(default_factory=dict)
    tuned_op_successful_configs: dict[str, int] = field(default_factory=dict)
    failed_tactics: dict[str, set[Any]] = field(default_factory=dict)
