"""Where a checkpoint's quantised matrices go in a model, and whether they stay packed there or are decoded."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from topkern.transformers import _experts, _fp8_linear
from topkern.transformers._checkpoint import Checkpoint, StoredMatrix, by_matrix
from topkern.transformers._packed import FACTOR, MATRICES, NVFP4, SCALES, PackedExperts, PackedLinear, scales_shape

Reader = Callable[[], dict[str, Tensor]]  # gives tensors by their names in the model


class Part(NamedTuple):
    """One stored tensor of weights, of the many that a parameter may be joined from."""

    name: str
    roles: dict[str, str]
    pattern: str | None  # which of the converter's sources it is


@dataclass
class Target:
    """A parameter of the float model."""

    name: str
    like: Tensor
    converter: Any  # transformers' recipe for joining its parts
    parts: list[Part] = field(default_factory=list)
    matrices: dict[str, StoredMatrix] = field(default_factory=dict)  # the parts that are quantised

    @property
    def joins_experts(self) -> bool:
        """Whether it stacks a matrix of each expert, or a gate's rows and then an up's."""
        steps = [
            (type(step).__name__, getattr(step, "dim", None)) for step in getattr(self.converter, "operations", ())
        ]
        return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])

    @property
    def sides(self) -> int:
        """The matrices that it joins for each expert: a gate and an up, or just a down."""
        return len(self.converter.source_patterns)

    def place(self, part: Part) -> tuple[int, int]:
        """The expert and the side."""
        return int(re.findall(r"\.(\d+)\.", part.name)[-1]), self.converter.source_patterns.index(part.pattern)


class Layout:
    """Gives a meta model a packed module wherever a kernel can read the weights as they are stored."""

    def __init__(
        self, model: Any, checkpoint: Checkpoint, conversions: list[Any], blocks: Collection[Any], decode_all: bool
    ) -> None:
        self.model, self.checkpoint, self.decode_all = model, checkpoint, decode_all
        self.readers: dict[str, Reader] = {}  # by the float model's parameter
        self.claimed: dict[str, str] = {}  # that parameter, for each key that transformers must not read itself
        self.decoded: dict[str, str] = {}  # by module, why
        for owner, targets in self._find_targets(conversions, blocks).items():
            if quantised := {attribute: target for attribute, target in targets.items() if target.matrices}:
                self._lay_out(owner, quantised)

    def _find_targets(self, conversions: list[Any], blocks: Collection[Any]) -> dict[str, dict[str, Target]]:
        """By module, then by attribute."""
        state, prefix = self.model.state_dict(), self.model.base_model_prefix
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

        def locate(key: str) -> tuple[str, Any]:
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            return (key, None) if name not in state and key in state else (name, pattern)

        found: dict[str, dict[str, Target]] = {}
        for name, roles in by_matrix(self.checkpoint.files).items():
            target_name, pattern = locate(name)
            # A model's own parameter may be spelled like a scale.
            roles = {key: role for key, role in roles.items() if key == name or locate(key)[0] not in state}
            if target_name not in state:  # as those of a draft layer or a vision tower are
                if "codes" not in roles.values() and (stray := [key for key in roles if "weight_scale" in key]):
                    raise ValueError(f"the checkpoint holds {stray[0]}, which scales no weights")
                continue
            if not state[target_name].is_floating_point() or set(roles.values()) <= {"unneeded"}:
                continue
            owner, _, attribute = target_name.rpartition(".")
            new = Target(target_name, state[target_name], by_pattern.get(pattern))
            target = found.setdefault(owner, {}).setdefault(attribute, new)
            target.parts.append(Part(name, roles, pattern))
            if not self.checkpoint.holds_floats(roles):
                target.matrices[name] = StoredMatrix(self.checkpoint, name, roles, blocks)
        return found

    def _lay_out(self, owner: str, targets: dict[str, Target]) -> None:
        module = self.model.get_submodule(owner)
        for target in targets.values():
            _check_parts(target, module)
        reason = self._why_not_packed(owner, module, targets)
        if reason is None:
            packed, kind = _pack(module, targets), _fp8_linear if isinstance(module, nn.Linear) else _experts
            reason = kind.why_not_weights(packed)
        if reason is None:
            self.model.set_submodule(owner, packed)
        else:
            names = dict.fromkeys(m.format.name.upper() for each in targets.values() for m in each.matrices.values())
            self.decoded[owner] = f"from {' and '.join(names)} to floats, since {reason}"
        for target in targets.values():
            self.claimed |= {key: target.name for part in target.parts for key in part.roles}
            self.readers[target.name] = (
                functools.partial(self._read_decoded, target, module)
                if reason
                else functools.partial(_read_packed, target)
            )

    def _why_not_packed(self, owner: str, module: Any, targets: dict[str, Target]) -> str | None:
        if self.decode_all:
            return "dequantize=True was asked for"
        is_linear = type(module) is nn.Linear or type(module).__name__ == "DeepseekV4GroupedLinear"
        if not (list(targets) == ["weight"] if is_linear else hasattr(module, "is_concatenated")):
            return f"no kernel serves {type(module).__name__}"
        if any(target.converter is not None and not target.joins_experts for target in targets.values()):
            return "transformers rearranges its weights"
        if reason := _why_no_kernel(list(targets.values())):
            return reason
        matrix = next(matrix for target in targets.values() for matrix in target.matrices.values())
        if not is_linear:
            if set(targets) != set(MATRICES):
                return "its matrices differ in format"
            if module.is_transposed and not _is_transposed(matrix, module):
                return "its weights are stored transposed"
            return _experts.why_not_computed(module)
        if matrix.format.nibble:
            return "only experts have a four-bit kernel"
        tied = self.model.all_tied_weights_keys
        is_tied = f"{owner}.weight" in (*tied, *tied.values())
        return "other code reads its weight" if is_tied or _is_read_directly(self.model, owner) else None

    def _read_decoded(self, target: Target, module: nn.Module) -> dict[str, Tensor]:
        def read(part: Part) -> Tensor:
            if (matrix := target.matrices.get(part.name)) is None:
                return self.checkpoint.read(part.name).to(dtype)
            values = matrix.decode(dtype)
            return values.mT.contiguous() if _is_transposed(matrix, module) else values

        dtype = target.like.dtype
        if target.converter is None:
            return {target.name: read(target.parts[0])}
        converter = copy.deepcopy(target.converter)
        for part in sorted(target.parts, key=lambda part: [int(number) for number in re.findall(r"\d+", part.name)]):
            converter.add_tensor(target.name, part.name, part.pattern, functools.partial(read, part))
        return converter.convert(target.name, model=self.model, config=self.model.config)


def _check_parts(target: Target, module: nn.Module) -> None:
    """That none is missing or doubled, and that each has the model's shape."""
    wanted = tuple(target.like.shape)
    if target.joins_experts:
        places = [target.place(part) for part in target.parts]
        expected = [(expert, side) for expert in range(wanted[0]) for side in range(target.sides)]
        if sorted(places) != expected:
            odd = min(set(places) ^ set(expected), default=places[0])[0]
            raise ValueError(
                f"{target.name} is joined from {len(expected)} matrices, and the checkpoint holds {len(places)}: those "
                f"of expert {odd} are missing or extra"
            )
        wanted = (wanted[1] // target.sides, wanted[2])
    elif target.converter is not None:
        return
    for matrix in target.matrices.values():
        shape = (*wanted[:-2], wanted[-1], wanted[-2]) if _is_transposed(matrix, module) else wanted
        if matrix.shape != shape:
            raise ValueError(
                f"{matrix.keys['codes']} holds {list(matrix.shape)} {matrix.format.name.upper()} weights, and the "
                f"model takes {list(shape)}"
            )


def _is_transposed(matrix: StoredMatrix, module: nn.Module) -> bool:
    """Four-bit codes always run along the inputs, but some modules hold their floats as [inputs, outputs]."""
    return bool(matrix.format.nibble and len(matrix.shape) == 3 and getattr(module, "is_transposed", False))


def _why_no_kernel(targets: list[Target]) -> str | None:
    matrices = [matrix for target in targets for matrix in target.matrices.values()]
    if len(matrices) < sum(len(target.parts) for target in targets) or len({each.format for each in matrices}) > 1:
        return "its matrices differ in format"
    if matrices[0].format != NVFP4 and any(matrix.has_factor for matrix in matrices):
        return "only NVFP4's kernel takes a factor"
    return next(filter(None, (matrix.why_no_kernel() for matrix in matrices)), None)


def _pack(module: Any, targets: dict[str, Target]) -> nn.Module:
    """On the meta device."""
    packed = PackedLinear(module) if isinstance(module, nn.Linear) else PackedExperts(module)
    for attribute, target in targets.items():
        for suffix, tensor in _allocate(target, "meta").items():
            packed.register_parameter(attribute + suffix, nn.Parameter(tensor, requires_grad=False))
    return packed


def _allocate(target: Target, device: str) -> dict[str, Tensor]:
    """The packed parameters, by what follows the float one's name."""
    matrices = list(target.matrices.values())
    first, scale_dtypes = matrices[0], {matrix.scales_dtype for matrix in matrices}
    shape = tuple(target.like.shape) if target.joins_experts else first.shape
    packing = first.codes_dtype.itemsize * first.format.packing
    layouts = {
        "": ((*shape[:-1], shape[-1] // packing), first.codes_dtype),
        SCALES: (scales_shape(shape, first.format), scale_dtypes.pop() if len(scale_dtypes) == 1 else torch.float32),
    }
    if first.format == NVFP4:
        layouts[FACTOR] = ((shape[0], 2) if target.name.endswith(MATRICES[0]) else (shape[0],), torch.float32)
    return {suffix: torch.empty(size, dtype=dtype, device=device) for suffix, (size, dtype) in layouts.items()}


def _read_packed(target: Target) -> dict[str, Tensor]:
    """Each expert goes straight to its place, so that no more than one is held twice."""
    tensors = _allocate(target, "cpu")
    for part in target.parts:
        matrix, places = target.matrices[part.name], tensors
        if target.joins_experts:
            expert, side = target.place(part)
            places = {suffix: x[expert].view(target.sides, -1)[side] for suffix, x in tensors.items()}
            places[""].view(torch.uint8).copy_(matrix.codes().view(torch.uint8).flatten())
        else:
            tensors[""] = matrix.codes()
        places[SCALES].copy_(matrix.scales().reshape_as(places[SCALES]))
        if FACTOR in places:
            factor = matrix.factor()
            places[FACTOR].view(len(factor), -1).copy_(factor)
    return {target.name + suffix: nn.Parameter(x, requires_grad=False) for suffix, x in tensors.items()}


def _is_read_directly(model: nn.Module, name: str) -> bool:
    """Whether the code of a module around this layer names its weight, and so would take the codes for floats."""
    *path, attribute = name.split(".")
    around = (model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1))
    return any(attribute in _weights_named_by(kind) for module in around for kind in type(module).__mro__)


@functools.cache
def _weights_named_by(kind: type) -> set[str]:
    """Each x for which the class's source has self.x.weight or self.some.path.x.weight."""
    try:
        source = "" if kind in PreTrainedModel.__mro__ else inspect.getsource(kind)
    except (OSError, TypeError):  # it was defined in an interpreter
        source = ""
    return set(re.findall(r"\bself\.(?:[\w.\[\]-]+\.)?(\w+)\.weight\b", source))
