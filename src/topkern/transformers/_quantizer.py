"""The quantizer through which `from_pretrained` loads a `Layout`.

transformers still finds the files, renames and casts the float tensors, and places and offloads everything. The keys
of quantised matrices are renamed to numbers, which none of its own patterns match. One converter takes all those
numbers, and hands back what the layout reads.
"""

from typing import Any

from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from topkern._core.checks import FP8
from topkern._ops.moe.formats import E8M0
from topkern.transformers._checkpoint import Checkpoint
from topkern.transformers._layout import Layout
from topkern.transformers._packed import FACTOR, FP8_BLOCK, MATRICES, SCALES, Packed, PackedExperts

METHOD = "topkern"
_CLAIMED = "topkern:"  # before such a number


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    def __init__(self, blocks: Any = (), key_mapping: Any = None, decode: bool = False, **_: Any) -> None:
        self.quant_method: Any = METHOD
        self.blocks, self.key_mapping, self.decode = blocks, key_mapping, decode


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    def __init__(self, quantization_config: PackedConfig, **_: Any) -> None:
        # So that transformers casts the floats as in any model, and reads a tensor only when a converter asks for it.
        super().__init__(quantization_config, pre_quantized=False)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config: Any = self.quantization_config
        checkpoint = Checkpoint(kwargs["checkpoint_files"])
        self.conversions = get_model_conversion_mapping(model, config.key_mapping)
        self.layout = Layout(model, checkpoint, self.conversions, config.blocks, config.decode)
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        return [_Numbering(self.layout), _Reading(self.layout), *weight_conversions]

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """Leave an ordinary model, which is cast, copied and saved as any other."""
        for name, tensor in model.state_dict().items():  # transformers 5.17 checks no shape under a quantizer
            if tensor.shape != self.shapes[name]:
                raise ValueError(
                    f"the checkpoint gives {name} the shape {list(tensor.shape)}, and the model takes "
                    f"{list(self.shapes[name])}"
                )
        for name, reason in self.layout.decoded.items():
            vars(model.get_submodule(name))["_topkern_decoded"] = reason
        self.remove_quantization_config(model)
        model._weight_conversions = [
            each for used in self.conversions if used.was_used() for each in _with_scales(used)
        ]
        packed = [module for module in model.modules() if isinstance(module, Packed)]
        for module in packed:
            for tensor in module.stored().values():
                tensor.requires_grad_(False)  # moving them to a GPU has made new parameters
        if packed:
            model.config.quantization_config = _describe(model)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False


class _Numbering(WeightRenaming):
    def __init__(self, layout: Layout) -> None:
        super().__init__(_CLAIMED, _CLAIMED)
        numbers = {name: number for number, name in enumerate(layout.readers)}
        self.new_keys = {key: f"{_CLAIMED}{numbers[name]}" for key, name in layout.claimed.items()}

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.new_keys[source_key], _CLAIMED) if source_key in self.new_keys else (source_key, None)


class _Reading(WeightConverter):
    def __init__(self, layout: Layout) -> None:
        super().__init__(_CLAIMED, _CLAIMED, [ConversionOps], force_cpu=True)
        self.names, self.readers = list(layout.readers), layout.readers

    def __deepcopy__(self, memo: Any) -> "_Reading":
        """transformers copies a converter for each key, but this one collects nothing."""
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        if not source_key.startswith(_CLAIMED):
            return source_key, None
        return self.names[int(source_key.removeprefix(_CLAIMED))], _CLAIMED

    def add_tensor(self, *_: Any, **__: Any) -> None:
        pass

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        return self.readers[layer_name]()


def _with_scales(conversion: Any) -> list[Any]:
    """Saving undoes the conversions. One that splits the experts' codes must split their scales and factors alike."""
    sources, targets = conversion._original_source_patterns, conversion._original_target_patterns
    if not isinstance(conversion, WeightConverter) or not targets[0].endswith(MATRICES):
        return [conversion]
    copies = [
        WeightConverter([source + suffix for source in sources], targets[0] + suffix, conversion.operations)
        for suffix in (SCALES, FACTOR)
    ]
    for each in copies:
        each.scope_prefix, each.base_model_prefix = conversion.scope_prefix, conversion.base_model_prefix
    return [conversion, *copies]


def _describe(model: nn.Module) -> dict[str, Any]:
    """What a saved copy holds. transformers can load one in FP8 by itself, and one in four bits only through us."""
    modules = dict(model.named_modules())
    if any(isinstance(module, PackedExperts) and module.down_proj.dtype != FP8 for module in modules.values()):
        return {"quant_method": METHOD}
    are_exponents = all(x.dtype == E8M0 for name, x in model.named_parameters() if name.endswith(SCALES))
    floats = [
        name
        for name, module in modules.items()
        if (isinstance(module, nn.Linear) or name.endswith(".experts")) and not isinstance(module, Packed)
    ]
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(FP8_BLOCK),
        "scale_fmt": "ue8m0" if are_exponents else "float",
        "modules_to_not_convert": floats,
    }
