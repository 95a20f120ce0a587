"""The peak memory of `topkern.transformers.load` on a four-bit checkpoint. Exits with 1 if the bar is missed.

The bar is 1.2 times the checkpoint's size, plus one layer's. Memory is what the process holds resident beyond its
imports, mapped files included, from before `load` until every weight has been read once. Needs Linux.

Without a folder, it writes a checkpoint of random codes in each format and measures each in a process of its own.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

from topkern.transformers import load, report

FORMATS = ("deepseek_v4", "gpt_oss", "mxfp4", "nvfp4", "int4")  # the last three in Qwen3-MoE, by compressed-tensors
FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
MOST_SHARE = 1.2


def stored_as(name: str, key: str, shape: torch.Size) -> dict[str, torch.Tensor]:
    """What a checkpoint holds for a module's stack of expert matrices, each [outputs, inputs]."""
    (experts, rows, columns), (module, _, matrix) = shape, key.rpartition(".")

    def codes(*sizes: int) -> torch.Tensor:
        return torch.randint(256, sizes, dtype=torch.uint8)

    if name == "gpt_oss":
        scales = torch.full((experts, rows, columns // 32), 120, dtype=torch.uint8)
        return {f"{key}_blocks": codes(*scales.shape, 16), f"{key}_scales": scales}
    spellings = {"gate": "w1", "up": "w3", "down": "w2"} if name == "deepseek_v4" else {}
    parts = [spellings.get(part, f"{part}_proj") for part in matrix.split("_")[:-1]]
    rows //= len(parts)
    stored = {}
    for stem in (f"{module}.{expert}.{part}" for expert in range(experts) for part in parts):
        packed, scales = (
            codes(rows, columns // 2),
            torch.full((rows, columns // (16 if name == "nvfp4" else 32)), 2**-6),
        )
        tensors = {
            "deepseek_v4": {"weight": packed.view(torch.int8), "scale": scales.to(E8M0)},
            "mxfp4": {"weight_packed": packed, "weight_scale": scales.to(E8M0).view(torch.uint8)},
            "nvfp4": {"weight_packed": packed, "weight_scale": scales.to(FP8), "weight_global_scale": torch.ones(1)},
            "int4": {"weight_packed": packed.view(torch.int32), "weight_scale": scales.bfloat16()},
        }[name]
        stored |= {f"{stem}.{suffix}": tensor for suffix, tensor in tensors.items()}
    return stored


def write_checkpoint(folder: Path, name: str, layers: int, experts: int, width: int) -> None:
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers, "vocab_size": 1024}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 128, "num_local_experts": experts}
    if name != "gpt_oss":
        sizes["moe_intermediate_size"] = width
    if name == "deepseek_v4":
        sizes |= {"q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "index_n_heads": 4}
    config = transformers.AutoConfig.for_model(name if name in FORMATS[:2] else "qwen3_moe", **sizes, dtype="bfloat16")
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    stored = {}
    for key, like in state.items():
        if like.dim() == 3 and ".experts." in key:
            stored |= stored_as(name, key, like.mT.shape if name == "gpt_oss" else like.shape)
        else:
            stored[key] = torch.zeros(like.shape, dtype=like.dtype)
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    method = {"deepseek_v4": "fp8", "gpt_oss": "mxfp4"}.get(name, "compressed-tensors")
    (folder / "config.json").write_text(
        json.dumps(config.to_dict() | {"quantization_config": {"quant_method": method}})
    )


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def measure(folder: Path) -> bool:
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)  # imports the model's code
    before = resident("VmRSS")
    model = load(folder)
    for tensor in model.state_dict().values():
        tensor.reshape(-1).view(torch.uint8).max()
    peak, size = resident("VmHWM") - before, sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    bar = size * (MOST_SHARE + 1 / config.get_text_config().num_hidden_layers)
    decoded = len(report(model).decoded)
    print(f"{folder.name:14}{size / 2**20:11.0f}{peak / 2**20:10.0f}{peak / size:7.2f}{bar / size:7.2f}{decoded:9}")
    return peak <= bar


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="a checkpoint of your own")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--experts", type=int, default=64)
    parser.add_argument("--width", type=int, default=1024, help="the hidden size, and that of an expert")
    parser.add_argument("--no-heading", action="store_true")
    args = parser.parse_args()
    if not args.no_heading:
        print(f"{'Checkpoint':14}{'Size, MiB':>11}{'Peak, MiB':>10}{'Ratio':>7}{'Bar':>7}{'Decoded':>9}", flush=True)
    if args.folder is not None:
        return int(not measure(args.folder))
    failed = False
    for name in FORMATS:
        with tempfile.TemporaryDirectory() as parent:
            (folder := Path(parent, name)).mkdir()
            write_checkpoint(folder, name, args.layers, args.experts, args.width)
            failed |= subprocess.run([sys.executable, __file__, folder, "--no-heading"], check=False).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
