"""Loading a model for `patch`.

Where transformers has no FP8 kernel (a CPU, or a GPU before Ada) it decodes an FP8 checkpoint's weights. That doubles
their size at least. It also takes all of a matrix's blocks to be equal, so on a partial one it fails (DeepSeek's
576-row projection) or gives wrong weights.
"""

import os
from typing import Any
from unittest import mock

from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from topkern.transformers import _experts, _fp8_linear
from topkern.transformers._patch import check_options, patch
from topkern.transformers._replacement import Options


def load(
    name: str | os.PathLike[str],
    *,
    quest_budget: int | None = None,
    fp8_experts: bool = False,
    selection: str = "tokens",
    **options: Any,
) -> Any:
    """`patch(AutoModelForCausalLM.from_pretrained(name, **options))`, but an FP8 checkpoint stays FP8 on any device."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name must be a model's name or folder, got {type(name).__name__}")
    check_options(quest_budget, fp8_experts, selection)
    model = load_keeping_fp8(name, **options)
    return patch(model, quest_budget=quest_budget, fp8_experts=fp8_experts, selection=selection)


def load_keeping_fp8(name: Any, **options: Any) -> Any:
    """`from_pretrained`, but FP8 weights stay FP8 on any device, provided that `patch` will serve them all."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment") as skipped_check:
        model = AutoModelForCausalLM.from_pretrained(name, **options)
    reason = next(filter(None, map(_why_unserved, model.modules())), None) if skipped_check.called else None
    if reason is None:
        return model
    has_partial_blocks = any(map(_has_partial_blocks, model.modules()))
    del model
    model = AutoModelForCausalLM.from_pretrained(name, **options)
    if has_partial_blocks and not any(map(_is_quantised, model.modules())):
        raise ValueError(
            f"{name} cannot run on this device: transformers decodes its partial FP8 blocks wrongly, and topkern "
            f"cannot serve one of its layers, since {reason}"
        )
    return model


def _is_quantised(module: Any) -> bool:
    return any(weight.element_size() == 1 for weight in module.parameters(recurse=False))


def _why_unserved(module: Any) -> str | None:
    kinds = [kind for kind in (_experts, _fp8_linear) if kind.concerns(module) and _is_quantised(module)]
    return kinds[0].why_not(module, Options(quest_budget=None, fp8_experts=False)) if kinds else None


def _has_partial_blocks(module: Any) -> bool:
    if not _is_quantised(module) or not (block := getattr(module, "block_size", None)):
        return False
    shape = (module.down_proj if hasattr(module, "down_proj") else module.weight).shape[-2:]
    return any(size > edge and size % edge for size, edge in zip(shape, block, strict=True))
