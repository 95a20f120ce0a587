"""Loading a model for `patch`.

transformers lets the config decide which layers are quantised, and how. It decodes all weights where it has no kernel,
and gets partial blocks and NVFP4's factor wrong when it does. So checkpoints in the formats that topkern knows go
through its own quantizer, which goes by the tensors.
"""

import copy
import json
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from transformers import AutoConfig, DeepseekV3Config, PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file, is_peft_available

from topkern._core.checks import FLOATS
from topkern.transformers._checkpoint import SCALING_ROLES, Checkpoint, by_matrix, has_scaled_matrices
from topkern.transformers._halves import is_llama_norm
from topkern.transformers._packed import MATRICES
from topkern.transformers._patch import check_options, patch
from topkern.transformers._quantizer import METHOD, PackedConfig

_METHODS = ("fp8", "mxfp8", "mxfp4", "nvfp4", "modelopt", "compressed-tensors", METHOD)
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SHARDING_OPTIONS = ("distributed_config", "tp_plan", "tp_size", "device_mesh")


def load(
    name: str | os.PathLike[str],
    *,
    quest_budget: int | None = None,
    fp8_experts: bool = False,
    selection: str = "tokens",
    **options: Any,
) -> Any:
    """`patch(AutoModelForCausalLM.from_pretrained(name, **options))`, but quantised weights stay packed on any device.

    Each layer's format is told from the checkpoint's tensors, whatever its config says: FP8 with scales, MXFP4, NVFP4
    or INT4. A layer that no kernel reads as it is stored is decoded to floats, and `report` says why. Raises
    ValueError if a weight or a scale is missing or misshapen, or if a scale would go unused. A model that exists only
    with a vision tower, such as Kimi K2.5, is loaded with it, and a PEFT adapter with its base model. Quantised weights
    cannot be sharded among processes.
    """
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name must be a model's name or folder, got {type(name).__name__}")
    check_options(quest_budget, fp8_experts, selection)
    model = load_unpatched(name, **options)
    return patch(model, quest_budget=quest_budget, fp8_experts=fp8_experts, selection=selection)


def load_unpatched(name: Any, **options: Any) -> Any:
    """`load` without `patch`."""
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    adapter_hub = hub | (options.get("adapter_kwargs") or {})
    if base := _base_of_adapter(name, adapter_hub):
        adapter_options = ("adapter_kwargs", "adapter_name", "revision", "subfolder")
        model = load_unpatched(base, **{key: value for key, value in options.items() if key not in adapter_options})
        outcome = model.load_adapter(os.fspath(name), options.get("adapter_name"), adapter_kwargs=adapter_hub)
        _check_none_missing(name, outcome.missing_keys)
        return model
    if Path(name, "adapter_config.json").exists() and Path(name, "config.json").exists():
        _check_model_beside_adapter(Path(name), options)
    given = options.get("config")
    stored = (
        given.to_dict() if isinstance(given, PreTrainedConfig) else PreTrainedConfig.get_config_dict(name, **hub)[0]
    )
    if stored and not options.get("gguf_file"):
        options = _with_own_configs(name, stored, hub, options)
    try:
        model, outcome = _auto_class(stored).from_pretrained(name, **options | {"output_loading_info": True})
    except RuntimeError as error:
        if "above report" not in str(error):
            raise
        raise ValueError(
            f"the checkpoint {name} has missing weights, or some of the wrong shape; see transformers' load report"
        ) from error
    _check_none_missing(name, outcome["missing_keys"])
    _check_scales_used(name, model, outcome["unexpected_keys"])
    _narrow_norms(model)
    return model


def _base_of_adapter(name: Any, hub: dict[str, Any]) -> str | None:
    """The other checkpoint from which transformers would take the weights, if `name` holds a PEFT adapter."""
    if not is_peft_available() or Path(name, "config.json").exists():
        return None
    file = _find_file(name, "adapter_config.json", hub)
    base = json.loads(Path(file).read_text())["base_model_name_or_path"] if file else None
    return None if base == os.fspath(name) else base


def _check_model_beside_adapter(folder: Path, options: dict[str, Any]) -> None:
    """transformers reports only the adapter's missing weights, so the model is first loaded alone, with no memory."""
    with tempfile.TemporaryDirectory(prefix=f"{folder.name}-") as alone:
        for file in folder.iterdir():
            if not file.name.startswith("adapter_"):
                Path(alone, file.name).symlink_to(file.absolute())
        load_unpatched(alone, **options | {"device_map": "meta", "use_kernels": False})


def _with_own_configs(name: Any, stored: dict[str, Any], hub: dict[str, Any], options: dict[str, Any]) -> Any:
    """The options, with a config for the model and one for the quantizer where transformers' own would not do."""
    declared = stored.get("quantization_config") or (stored.get("text_config") or {}).get("quantization_config") or {}
    is_packed = _is_known(declared) if declared else has_scaled_matrices(_weight_map(name, hub, options))
    if not is_packed and not _is_kimi_k2(stored, options):
        return options
    config, options = _read_config(name, stored, hub, options)
    if not is_packed:
        return options | {"config": config}
    if sharding := next((key for key in _SHARDING_OPTIONS if options.get(key) is not None), None):
        raise ValueError(
            f"{name} is quantised, and load cannot shard quantised weights as {sharding} asks; spread its layers "
            "over devices with device_map"
        )
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    config.dtype = config.dtype or _stored_dtype(name, hub, options)
    packed = PackedConfig(_blocks(declared), options.get("key_mapping"), _asks_to_decode(name, options))
    return options | {"config": config, "quantization_config": packed}


def _check_none_missing(name: Any, keys: Iterable[str]) -> None:
    if missing := sorted(keys):
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise ValueError(f"the checkpoint {name} has missing weights: {', '.join(missing[:3])}{more}")


def _check_scales_used(name: Any, model: Any, unused_keys: Iterable[str]) -> None:
    """Where transformers has no quantizer for a checkpoint, it takes the codes for the weights."""
    owners = {key.rpartition(".")[0] for key, weight in model.named_parameters() if weight.dim() > 1}
    owners |= {owner.removeprefix(f"{model.base_model_prefix}.") for owner in owners}
    prefixes = tuple(f"{owner}." for owner in owners)  # of layers that the model has, unlike a draft layer
    for matrix, roles in by_matrix(sorted(unused_keys)).items():
        scales = [key for key, role in roles.items() if role in SCALING_ROLES]
        if scales and matrix.startswith(prefixes) and matrix.endswith(("weight", *MATRICES)):
            raise ValueError(
                f"the checkpoint {name} holds scales that would go unused, such as {scales[0]}: its quant_method is "
                "unknown, or it is not in safetensors files"
            )


def _asks_to_decode(name: Any, options: dict[str, Any]) -> bool:
    """All that a `quantization_config` can ask of a checkpoint that is quantised already."""
    given = options.get("quantization_config") or {}
    settings = given if isinstance(given, dict) else vars(given)
    if settings.get("quant_method", METHOD) not in _METHODS:
        raise ValueError(f"{name} is quantised already, so it cannot take a {type(given).__name__}")
    return bool(settings.get("dequantize"))


def _narrow_norms(model: Any) -> None:
    """transformers 5.17 keeps DeepSeek-V4's norms in FP32, and then fails on their FP32 results in a 16-bit model."""
    for module in model.modules():
        if type(module).__name__ == "DeepseekV4RMSNorm" and is_llama_norm(type(module).forward):
            module.to(model.config.dtype)


def _auto_class(stored: dict[str, Any]) -> Any:
    """Some models that generate text, such as Kimi K2.5, exist only with their vision tower."""
    kind = stored.get("model_type")
    is_causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    needs_tower = not is_causal and kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if needs_tower else transformers.AutoModelForCausalLM


def _is_known(declared: dict[str, Any]) -> bool:
    """compressed-tensors also has 8-bit integers, sparsity and rotations, which are left to its own loader."""
    method = declared.get("quant_method", "modelopt" if "quant_algo" in declared else None)
    if method not in _METHODS or declared.get("transform_config") or declared.get("sparsity_config"):
        return False
    known: list[tuple[int, str | None]] = [(4, "float"), (8, "float")]
    if declared.get("format") != "int-quantized":  # which gives each integer a byte
        known += [(4, "int"), (4, None)]
    return all((each.get("num_bits"), each.get("type")) in known for each in _schemes(declared))


def _schemes(declared: dict[str, Any]) -> list[dict[str, Any]]:
    groups = (declared.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]


def _blocks(declared: dict[str, Any]) -> list[Any]:
    blocks = [declared.get("weight_block_size"), *(each.get("block_structure") for each in _schemes(declared))]
    blocks += [(1, each["group_size"]) for each in _schemes(declared) if (each.get("group_size") or 0) > 0]
    return [block for block in blocks if block]


def _weight_map(name: Any, hub: dict[str, Any], options: dict[str, Any]) -> dict[str, str]:
    """Each key's file, from the index where there is one, so that no shard is downloaded for this."""
    if options.get("use_safetensors") is False:
        return {}
    variant = f".{options['variant']}" if options.get("variant") else ""
    if file := _find_file(name, whole := f"model{variant}.safetensors", hub):
        return dict.fromkeys(safe_open(file, "pt").keys(), whole)
    index = _find_file(name, f"model.safetensors.index{variant}.json", hub)
    return json.loads(Path(index).read_text())["weight_map"] if index else {}


def _stored_dtype(name: Any, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    """Of the first matrix of floats. transformers would take a scale's, or raise on finding one in e8m0."""
    files = _weight_map(name, hub, options)
    for key, roles in by_matrix(files).items():
        if roles == {key: "codes"} and key.endswith(".weight") and (file := _find_file(name, files[key], hub)):
            header = Checkpoint([file]).header(key)
            if header.dim() == 2 and header.dtype in FLOATS:
                return header.dtype
    return None


def _find_file(name: Any, file: str, hub: dict[str, Any]) -> str | None:
    return cached_file(name, file, **hub, _raise_exceptions_for_missing_entries=False)


def _is_kimi_k2(stored: dict[str, Any], options: dict[str, Any]) -> bool:
    """Kimi K2 is DeepSeek-V3 under a model type that transformers does not know."""
    return stored.get("model_type") == "kimi_k2" and not options.get("trust_remote_code")


def _read_config(name: Any, stored: dict[str, Any], hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """The config with the options that change it, and the other options."""
    if isinstance(options.get("config"), PreTrainedConfig):
        return copy.deepcopy(options["config"]), options
    names = (*hub, "trust_remote_code", "code_revision", "dtype", "torch_dtype", "quantization_config")
    kept = {key: options[key] for key in names if key in options}
    changes = {key: value for key, value in options.items() if key not in kept} | {"return_unused_kwargs": True}
    if _is_kimi_k2(stored, options):
        config, rest = DeepseekV3Config.from_dict(stored | {"model_type": "deepseek_v3"}, **changes)
    else:
        remote = {key: options.get(key) for key in ("trust_remote_code", "code_revision")}
        config, rest = AutoConfig.from_pretrained(name, **hub, **remote, **changes)
    return config, rest | kept
