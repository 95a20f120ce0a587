"""A checkpoint's quantised matrices, told from the names, dtypes and shapes in its safetensors headers."""

import dataclasses
import math
import os
from collections.abc import Collection, Iterable
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from topkern._core.checks import FP8, dtype_name
from topkern._ops.moe.formats import BLOCK_FP8, E8M0, WeightFormat, typed_scale
from topkern.transformers._packed import MXFP4, NVFP4, dequantise, format_of, scales_shape, shape_of

# The suffixes that make a matrix's name into the key of each tensor that belongs to it. One that starts with a dot
# takes the place of ".weight".
_UNNEEDED = "_shape _activation_scale .activation_scale .input_scale .input_global_scale .k_scale .v_scale"
_REFUSED = {
    "zero points": ["_zero_point"],
    "reordered groups": ["_g_idx"],
    "scales for its inputs' channels": [".pre_quant_scale"],
}
_ROLES = {
    "codes": ["", "_packed", "_blocks"],
    "scales": ["_scale_inv", "_scale", "_scales", ".scale"],
    "factor": ["_scale_2", "_factor"],
    "divisor": ["_global_scale"],
    "unneeded": _UNNEEDED.split(),  # activations and the cache are not quantised by these, and the shape is the model's
    **_REFUSED,
}
_ROLE_OF = {suffix: role for role, suffixes in _ROLES.items() for suffix in suffixes}
SCALING_ROLES = ("scales", "factor", "divisor")
_DTYPES = {
    "F8_E4M3": FP8, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": E8M0,
    "U8": torch.uint8, "I8": torch.int8, "I32": torch.int32,
    "BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64,
}  # fmt: skip
_USUAL_BLOCKS = ((128, 128), (32, 32), (1, 16), (1, 32), (1, 64), (1, 128))


def by_matrix(keys: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each name that a float checkpoint would use: the keys that belong to it, each with its role."""
    groups: dict[str, dict[str, str]] = {}
    for key in keys:
        suffix = max(filter(key.endswith, _ROLE_OF), key=len)
        name = key.removesuffix(suffix) + (".weight" if suffix.startswith(".") else "")
        groups.setdefault(name, {})[key] = _ROLE_OF[suffix]
    return groups


def has_scaled_matrices(keys: Iterable[str]) -> bool:
    return any({"codes", "scales"} <= set(roles.values()) for roles in by_matrix(keys).values())


class Checkpoint:
    """Reads by copying. Pages of a mapped file would stay resident beside the experts that are joined from them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.files: dict[str, Any] = {}
        for path in paths:
            if not path.endswith(".safetensors"):
                raise ValueError(f"a quantised checkpoint must be in safetensors files, got {os.path.basename(path)}")
            file = safe_open(path, "pt", backend="pread")
            self.files |= dict.fromkeys(file.keys(), file)

    def read(self, key: str) -> Tensor:
        return self.files[key].get_tensor(key)

    def header(self, key: str) -> Tensor:
        """A meta tensor."""
        stored = self.files[key].get_slice(key)
        return torch.empty(stored.get_shape(), dtype=_DTYPES.get(stored.get_dtype(), torch.int64), device="meta")

    def holds_floats(self, roles: dict[str, str]) -> bool:
        """Whether these keys are one plain tensor of weights."""
        if any(role not in ("codes", "unneeded") for role in roles.values()):
            return False
        headers = [self.header(key) for key, role in roles.items() if role == "codes"]
        return all(header.is_floating_point() and header.itemsize > 1 for header in headers)


class StoredMatrix:
    """A quantised matrix, or a stack of them. Raises unless its tensors fit together and all of them are used."""

    def __init__(self, checkpoint: Checkpoint, name: str, roles: dict[str, str], blocks: Collection[Any]) -> None:
        """`blocks` are shapes of blocks that the config names. They count only where they fit the tensors."""
        self.checkpoint, self.name, self.keys = checkpoint, name, _keys_by_role(name, roles)
        codes, scales = self._shaped(checkpoint.header(self.keys["codes"])), checkpoint.header(self.keys["scales"])
        if (stored := format_of(codes, scales)) is None or codes.dim() not in (2, 3):
            raise ValueError(
                f"{self.keys['scales']} scales a {codes.dim()}-D {dtype_name(codes.dtype)} tensor, but only matrices "
                "of FP8 or four-bit codes have scales"
            )
        self.format, self.codes_dtype, self.scales_dtype = stored, codes.dtype, typed_scale(scales).dtype
        self.shape = shape_of(codes, stored)
        self.count = math.prod(self.shape[:-2])
        self.as_stored = self._find_blocks(scales, blocks)  # `format`, but with the checkpoint's blocks
        self.has_factor = "factor" in self.keys or "divisor" in self.keys
        if stored == NVFP4 and not self.has_factor:
            raise ValueError(f"the checkpoint holds the NVFP4 weights {self.keys['codes']}, but not their factor")
        if stored == MXFP4 and self.scales_dtype != E8M0:
            floats, self.scales_dtype = checkpoint.read(self.keys["scales"]), E8M0
            if not torch.equal(floats.to(E8M0).to(floats.dtype), floats):  # as W4A8's are, whose codes are integers
                raise ValueError(
                    f"{self.keys['codes']} is in a four-bit format that topkern does not know: its scales are neither "
                    "MXFP4's powers of two nor NVFP4's FP8"
                )

    def codes(self) -> Tensor:
        return self._shaped(self.checkpoint.read(self.keys["codes"]))

    def scales(self) -> Tensor:
        """Repeated to one for each of the kernels' blocks, each of which must lie within one of the checkpoint's."""
        scales, counts = self._stored_scales().to(self.scales_dtype), scales_shape(self.shape, self.format)
        for dim, own, wanted in zip((-2, -1), _block(self.as_stored), _block(self.format), strict=True):
            if own != wanted:
                scales = scales.index_select(dim, torch.arange(counts[dim]) * wanted // own)
        return scales

    def factor(self) -> Tensor:
        """[matrices, parts], where a matrix's rows are split evenly among the parts."""
        if not self.has_factor:
            return torch.ones(self.count, 1)
        key = self.keys.get("factor") or self.keys["divisor"]
        factor = self.checkpoint.read(key).float()
        has_gate_and_up = len(self.shape) == 3 and factor.numel() == 2 * self.count
        if factor.numel() not in (1, self.count) and not has_gate_and_up:
            raise ValueError(f"{key} must hold one value for each matrix, got shape {list(factor.shape)}")
        factor = factor.view(-1, 2 if has_gate_and_up else 1).expand(self.count, -1)
        return factor if "factor" in self.keys else 1 / factor

    def decode(self, dtype: torch.dtype) -> Tensor:
        out = torch.empty(self.shape, dtype=dtype)
        stacks = (x if x.dim() == 3 else x[None] for x in (out, self.codes(), self._stored_scales()))
        for matrix, codes, scales, factor in zip(*stacks, self.factor(), strict=True):
            values = dequantise(codes, scales, torch.float32, self.as_stored)
            matrix.copy_(values.view(len(factor), -1).mul_(factor[:, None]).view_as(matrix))
        return out

    def why_no_kernel(self) -> str | None:
        sizes = zip(_block(self.as_stored), _block(self.format), self.shape[-2:], strict=True)
        if any(own % wanted and own < size for own, wanted, size in sizes):
            return f"no kernel takes blocks of {self.as_stored.block_rows} x {self.as_stored.block_columns}"
        return None

    def _shaped(self, codes: Tensor) -> Tensor:
        """gpt-oss gives each group of a row a dimension of its own."""
        return codes.flatten(-2) if self.keys["codes"].endswith("_blocks") and codes.dim() > 2 else codes

    def _stored_scales(self) -> Tensor:
        return typed_scale(self.checkpoint.read(self.keys["scales"])).view(scales_shape(self.shape, self.as_stored))

    def _find_blocks(self, scales: Tensor, declared: Collection[Any]) -> WeightFormat:
        """The first of the likely blocks for which the scales have the right shape."""
        whole = self.shape[-2:]
        if self.format == BLOCK_FP8 and scales.dim() < len(self.shape) and scales.numel() == self.count:
            return dataclasses.replace(self.format, block_rows=whole[0], block_columns=whole[1])  # one scale a matrix
        likely = (*declared, _block(self.format), (1, whole[1]), *([] if declared else [whole]), *_USUAL_BLOCKS)
        for block in likely:
            stored = dataclasses.replace(self.format, block_rows=block[0], block_columns=block[1])
            counts = scales_shape(self.shape, stored)
            squeezed = tuple(count for count in counts if count > 1)  # as transformers 5.17 saves them
            if scales.shape in (counts, squeezed) and (block[0] == 1 or not stored.nibble):
                return stored
        raise ValueError(
            f"{self.keys['scales']} has shape {list(scales.shape)}, which does not tile its {self.format.name.upper()} "
            f"weights of shape {list(self.shape)}"
        )


def _block(stored: WeightFormat) -> tuple[int, int]:
    return stored.block_rows, stored.block_columns


def _keys_by_role(name: str, roles: dict[str, str]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for key, role in roles.items():
        if role in _REFUSED:
            raise ValueError(f"topkern cannot load weights with {role}, such as {key}")
        other = keys.get("factor", keys.get("divisor")) if role in ("factor", "divisor") else keys.get(role)
        if other and role != "unneeded":
            raise ValueError(f"the checkpoint holds both {other} and {key}, of which only one can apply")
        keys[role] = key
    if "codes" not in keys:
        raise ValueError(f"the checkpoint holds {next(iter(roles))}, but not the weights {name}")
    if "scales" not in keys:
        raise ValueError(f"the checkpoint holds the quantised weights {keys['codes']}, but not their scales")
    return keys
