"""Tokens a second of a patched model with Quest, against the same preallocated cache read densely.

The model has Llama-3-8B's shapes unless told otherwise. Its weights and its cache are random. Each timed step decodes
the token that fills the cache, so dense attention needs no mask and gets PyTorch's fastest kernel. On a GPU a step is
the replay of a CUDA graph, in BF16; on a CPU it is eager, in FP32. Exits with 1 if the two dense runs disagree.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import topkern
from topkern._cli.answer import cache_argument
from topkern.transformers import patch, unpatch
from topkern.transformers._selection import LEAST_BUDGET

SIZES = {"layers": 32, "hidden": 4096, "intermediate": 14336, "heads": 32, "kv-heads": 8, "vocabulary": 128256}
WARM_UP_STEPS = 3
# Between two dense kernels' logits, as a relative L2 error. BF16's rounding builds up over the layers.
MOST_ERROR = {torch.float32: 1e-4, torch.bfloat16: 0.1}

# transformers makes no mask for a name that has no mask function.
UNMASKED = "unmasked_sdpa"
transformers.AttentionInterface.register(UNMASKED, sdpa_attention_forward)


class Timed(NamedTuple):
    seconds: float  # the median step
    logits: Tensor


def build(options: argparse.Namespace, device: torch.device, dtype: torch.dtype) -> Any:
    config = transformers.LlamaConfig(
        num_hidden_layers=options.layers, hidden_size=options.hidden, intermediate_size=options.intermediate,
        num_attention_heads=options.heads, num_key_value_heads=options.kv_heads, vocab_size=options.vocabulary,
        max_position_embeddings=options.context, rope_parameters={"rope_type": "default", "rope_theta": 500000.0},
    )  # fmt: skip
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()


def cache_shape(config: Any, batch: int, tokens: int) -> tuple[int, ...]:
    """Of one layer's keys and values."""
    return 2, batch, config.num_key_value_heads, tokens, config.head_dim


def nearly_full_cache(model: Any, batch: int, context: int) -> Any:
    cache = transformers.StaticCache(model.config, max_cache_len=context)
    for layer in range(model.config.num_hidden_layers):
        keys, values = torch.randn(
            cache_shape(model.config, batch, context - 1), device=model.device, dtype=model.dtype
        )
        cache.update(keys, values, layer)
    return cache


def forget_last_token(cache: Any) -> None:
    for layer in cache.layers:
        layer.cumulative_length.sub_(1)
        layer.pages.truncate(layer.cumulative_length)


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


def measure(model: Any, cache: Any, ids: Tensor, steps: int, compiled: bool) -> Timed:
    arguments, forward = cache_argument(model, cache), model.forward

    def step() -> Tensor:
        return forward(ids, use_cache=True, **arguments).logits

    def wait() -> float:
        if ids.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    for _ in range(WARM_UP_STEPS):
        step()
        forget_last_token(cache)
        if compiled and forward == model.forward:  # only now, since the first step rearranges the cache
            torch.compiler.reset()
            forward = torch.compile(forward, fullgraph=True)
    run, times = captured(step) if ids.is_cuda else step, []
    for _ in range(steps):
        start = wait()
        logits = run()
        times.append(wait() - start)
        forget_last_token(cache)
    return Timed(statistics.median(times), logits.to(torch.float32, copy=True))


def compare(model: Any, options: argparse.Namespace) -> tuple[Timed, Timed, Timed]:
    """Quest, then dense attention by `quest_decode` with a budget that covers the cache, and by PyTorch."""
    cache = nearly_full_cache(model, options.batch, options.context)
    ids = torch.randint(options.vocabulary, (options.batch, 1), device=model.device)
    quest = measure(patch(model, quest_budget=options.budget), cache, ids, options.steps, options.compile)
    every_page = measure(patch(model, quest_budget=options.context), cache, ids, options.steps, options.compile)
    unpatch(model).set_attn_implementation(UNMASKED)
    return quest, every_page, measure(model, cache, ids, options.steps, options.compile)


def parse(arguments: list[str] | None, device: torch.device, dtype: torch.dtype) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    defaults = {"context": 131072, "budget": 2048, "batch": 1, "steps": 50, **SIZES}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"default: {default}")
    parser.add_argument("--compile", action="store_true", help="fuse the model's small operations with torch.compile")
    options = parser.parse_args(arguments)
    for name in defaults:
        least = LEAST_BUDGET if name in ("context", "budget") else 1
        if getattr(options, name.replace("-", "_")) < least:
            parser.error(f"--{name} must be at least {least}")
    if options.hidden % (2 * options.heads) or options.heads % options.kv_heads:
        parser.error("--hidden must be a multiple of twice --heads, and --heads of --kv-heads")

    skeleton = build(options, torch.device("meta"), dtype)
    cached = options.layers * torch.Size(cache_shape(skeleton.config, options.batch, options.context)).numel()
    needed = (skeleton.num_parameters() + cached) * dtype.itemsize
    on_gpu = device.type == "cuda"
    memory = torch.cuda.mem_get_info()[0] if on_gpu else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        parser.error(f"these sizes need {needed / 2**30:,.0f} GiB, and the {device.type} has {memory / 2**30:,.0f}")
    return options


def main(arguments: list[str] | None = None) -> int:
    on_gpu = torch.cuda.is_available()
    device, dtype = (torch.device("cuda"), torch.bfloat16) if on_gpu else (torch.device("cpu"), torch.float32)
    options = parse(arguments, device, dtype)
    torch.manual_seed(0)
    model = build(options, device, dtype)
    where = f"{torch.cuda.get_device_name()}, CUDA graph" if on_gpu else "cpu, no graph"
    print(f"{model.num_parameters():,} parameters, {dtype} on {where}{', compiled' if options.compile else ''}")
    print(f"batch {options.batch}, context {options.context:,}, budget {options.budget:,}, {options.steps} steps")
    print(", ".join(f"{package.__name__} {package.__version__}" for package in (topkern, torch, transformers)))
    with torch.no_grad():
        quest, every_page, sdpa = compare(model, options)

    error = ((every_page.logits - sdpa.logits).norm() / sdpa.logits.norm()).item()
    if not error <= MOST_ERROR[dtype] or not quest.logits.isfinite().all():
        print(f"Wrong results: the dense runs differ by {error:.1e}, or Quest's logits are not finite.")
        return 1
    print(f"{'attention':22}{'ms a step':>12}{'tokens a second':>18}")
    for name, timed in (("Quest", quest), ("dense, quest_decode", every_page), ("dense, PyTorch", sdpa)):
        print(f"{name:22}{timed.seconds * 1e3:12.3f}{options.batch / timed.seconds:18.1f}")
    print(f"The dense runs' logits differ by {error:.1e}.")
    print(f"Quest is {min(every_page.seconds, sdpa.seconds) / quest.seconds:.2f} times as fast as the faster of them.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
