"""The speed of whole models on a CPU, on real text: Python's documentation.

    python benchmarks/model_speed.py decode    a sparse step with FP8 experts, against transformers and llama.cpp
    python benchmarks/model_speed.py parity    patched without FP8 experts against stock, in prefill and in decode

The context is read once, by stock transformers in FP32, and every contender continues from a copy of that cache.
Contenders take turns on the same tokens. The status is 1 if a target is missed or a result is wrong.
"""

import argparse
import copy
import gc
import importlib.util
import itertools
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import topkern
from topkern._cli.answer import cache_argument
from topkern._measure import machine
from topkern._measure.cpu.turns import settle
from topkern.transformers import patch

GRANITE, SMOLLM2 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
DTYPES = {"FP32": torch.float32, "BF16": torch.bfloat16, "FP16": torch.float16}
OURS, EXACT = "topkern, sparse, FP8 experts", "transformers FP32, dynamic cache"

WARM_UPS, LEAST_ROUNDS = 2, 3  # a patched model's first two steps may each compile
PREFILL_AT_ONCE = 8192
LEAST_SPEED_UPS = {("transformers", 256): 1.8, ("transformers", 8192): 2.5, ("llama.cpp", 8192): 1.0}
MOST_SLOWDOWN = 1.03
MOST_KL = 0.2  # requantising and Quest cost hundredths; a wrong conversion or kernel costs whole nats

Cached = list[tuple[Tensor, Tensor]]  # each layer's keys and values
Step = Callable[[Tensor], Tensor]  # tokens -> the last one's logits


class Text(NamedTuple):
    tokens: Tensor
    cached: Cached

    def first(self, count: int) -> Cached:
        return [(keys[:, :, :count], values[:, :, :count]) for keys, values in self.cached]


class Timed(NamedTuple):
    seconds: list[float]
    logits: list[Tensor]

    @property
    def ms(self) -> float:
        return 1e3 * statistics.median(self.seconds)

    def kl_from(self, exact: "Timed") -> float:
        p, q = (torch.stack(timed.logits).double().log_softmax(1) for timed in (exact, self))
        return (p.exp() * (p - q)).sum(1).mean().item()


class Continuation:
    """A transformers model with a cache of its own."""

    def __init__(self, model: Any, cached: Cached, static_room: int = 0) -> None:
        self.model, self.held = model, cached[0][0].shape[2]
        self.cache = transformers.DynamicCache(config=model.config)
        if static_room:
            self.cache = transformers.StaticCache(model.config, max_cache_len=self.held + static_room)
        for layer, pair in enumerate(cached if self.held else ()):
            self.cache.update(*(x.to(model.dtype, copy=True) for x in pair), layer)
        self.arguments = cache_argument(model, self.cache)

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.model(tokens[None], logits_to_keep=1, **self.arguments).logits[0, -1]

    def rewind(self) -> None:
        if self.held:
            self.cache.crop(self.held - self.cache.get_seq_length())
        else:
            self.cache = transformers.DynamicCache(config=self.model.config)
            self.arguments = cache_argument(self.model, self.cache)


def load(name: str, dtype: torch.dtype) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    for weight in model.parameters():  # off the mapped file, so that every contender reads the same kind of memory
        weight.data = weight.data.clone()
    return model


def sharing_weights(model: Any) -> Any:
    """A copy with parameters of its own, on the same memory."""
    return copy.deepcopy(model, {id(weight): torch.nn.Parameter(weight.data, False) for weight in model.parameters()})


def read_text(name: str, model: Any, context: int, more: int) -> Text:
    """Prefill on every core: it is not timed."""
    prose = "\n".join(topics[topic] for topic in sorted(topics))[: 16 * (context + more)]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(prose, verbose=False).input_ids)
    if len(tokens) < context + more:
        raise ValueError(f"the text has {len(tokens):,} tokens, and {context + more:,} are needed")
    cache, threads = transformers.DynamicCache(config=model.config), torch.get_num_threads()
    torch.set_num_threads(machine.cores())
    for part in tokens[:context].split(PREFILL_AT_ONCE):
        model(part[None], logits_to_keep=1, **cache_argument(model, cache))
    torch.set_num_threads(threads)
    return Text(tokens, [(layer.keys, layer.values) for layer in cache.layers])


def take_turns(
    steps: dict[str, Step], feed: Iterable[Tensor], seconds: float = torch.inf, after: Callable[[Any], None] = id
) -> dict[str, Timed]:
    """One round for each of `feed` while `seconds` last. Each round has another contender go first."""
    timed, names, end = {name: Timed([], []) for name in steps}, list(steps), time.perf_counter() + seconds
    gc.collect()
    for done, tokens in enumerate(feed):
        if done >= WARM_UPS + LEAST_ROUNDS and time.perf_counter() > end:
            break
        for name in names[done % len(names) :] + names[: done % len(names)]:
            settle()
            start = time.perf_counter()
            logits = steps[name](tokens)
            if done >= WARM_UPS:
                timed[name].seconds.append(time.perf_counter() - start)
                timed[name].logits.append(logits)
            after(steps[name])
    return timed


def with_fastest_experts(model: Any, text: Text) -> Any:
    """transformers has several ways to run experts, and its default need not be the best for one token."""
    if not any(type(module).__name__.endswith("Experts") for module in model.modules()):
        return model
    variants = {way: sharing_weights(model) for way in ("eager", "grouped_mm")}
    for way, variant in variants.items():
        variant.set_experts_implementation(way)
    steps: dict[str, Step] = {way: Continuation(variant, text.first(0)) for way, variant in variants.items()}
    timed = take_turns(steps, text.tokens[: WARM_UPS + 5].split(1))
    return variants[min(timed, key=lambda way: timed[way].ms)]


def llama_contexts(model: Any, text: Text, room: int) -> Callable[[int], dict[str, Step]]:
    """For a length of context, its contenders in llama.cpp; none if it cannot run the model."""
    missing = [name for name in ("llama_cpp", "gguf") if importlib.util.find_spec(name) is None]
    if missing or model.config.model_type != "granitemoe":
        why = "benchmarks/install_cpu_peers.sh installs it" if missing else "only Granite's MoE is converted"
        print(f"llama.cpp is left out: {why}.")
        return lambda context: {}
    import llama_granite

    with tempfile.TemporaryDirectory() as folder:
        llama_granite.convert(model, Path(folder, "model.gguf"))
        loaded = llama_granite.load(Path(folder, "model.gguf"))
    return lambda context: {
        f"llama.cpp Q8_0, flash attention {'on' if flash else 'off'}": llama_granite.Context(
            loaded, flash, text.tokens[:context], text.first(context), room
        )
        for flash in (True, False)
    }


def decode(name: str, options: argparse.Namespace) -> Iterator[bool]:
    """Yields whether each thing that is judged is well."""
    room, stock = WARM_UPS + options.steps, {"FP32": load(name, torch.float32)}
    text = read_text(name, stock["FP32"], max(options.contexts), room)
    stock["BF16"] = load(name, torch.bfloat16)
    ours = patch(load(name, torch.bfloat16), quest_budget=options.budget, fp8_experts=True)
    in_llama = llama_contexts(stock["BF16"], text, room)
    stock = {label: with_fastest_experts(model, text) for label, model in stock.items()}
    for context in options.contexts:
        steps: dict[str, Step] = {OURS: Continuation(ours, text.first(context))}
        for (label, model), static in itertools.product(stock.items(), (False, True)):
            kind = f"transformers {label}, {'static' if static else 'dynamic'} cache"
            steps[kind] = Continuation(model, text.first(context), room * static)
        steps |= in_llama(context)
        yield from report_decode(context, take_turns(steps, text.tokens[context : context + room].split(1)))


def report_decode(context: int, timed: dict[str, Timed]) -> Iterator[bool]:
    print(f"\n{f'A step at {context:,} tokens':40}{'median ms':>10}{'least ms':>10}{'KL from FP32':>14}")
    right = {}
    for name, times in timed.items():
        is_right = (kl := times.kl_from(timed[EXACT])) <= MOST_KL
        print(f"{name:40}{times.ms:10.1f}{1e3 * min(times.seconds):10.1f}{kl:14.4f}{'' if is_right else '  WRONG'}")
        right |= {name: times.ms} if is_right else {}
        yield is_right
    for peer in ("transformers", "llama.cpp"):
        if OURS in right and (theirs := [ms for name, ms in right.items() if name.startswith(peer)]):
            speed_up, least = min(theirs) / right[OURS], LEAST_SPEED_UPS.get((peer, context), 0)
            verdict = f"; least {least} {'met' if speed_up >= least else 'MISSED'}" if least else ""
            print(f"{speed_up:.2f}x {peer} at its best{verdict}", flush=True)
            yield speed_up >= least


def parity(name: str, options: argparse.Namespace) -> Iterator[bool]:
    room = WARM_UPS + options.steps
    text = read_text(name, load(name, torch.float32), max(options.contexts), max(room, options.chunk))
    print(f"{'':30}{'stock ms':>10}{'patched / stock':>18}{'with a budget':>18}")
    for label in options.dtypes:
        models = {"stock": load(name, DTYPES[label])}
        models["patched"] = patch(sharing_weights(models["stock"]))
        models["budget"] = patch(sharing_weights(models["stock"]), quest_budget=options.budget)
        for kind, context in [("prefill", 0), *itertools.product(("prefill", "decode"), options.contexts)]:
            steps: dict[str, Step] = {key: Continuation(model, text.first(context)) for key, model in models.items()}
            if kind == "prefill":
                chunks = [text.tokens[context : context + options.chunk]] * room
                timed = take_turns(steps, chunks, options.seconds, Continuation.rewind)
            else:
                timed = take_turns(steps, text.tokens[context : context + room].split(1), options.seconds)
            yield from report_parity(f"{label} {kind} after {context:,}", timed)


def report_parity(title: str, timed: dict[str, Timed]) -> Iterator[bool]:
    """Ratios are taken round by round, so that a drift in the machine's speed cancels."""
    stock, cells = timed["stock"], []
    for times in (timed["patched"], timed["budget"]):
        ratio = statistics.median(a / b for a, b in zip(times.seconds, stock.seconds, strict=True))
        fault = "WRONG " if not times.kl_from(stock) <= MOST_KL else "SLOWER " if ratio > MOST_SLOWDOWN else ""
        cells.append(f"{fault}{ratio:.3f}")
        yield not fault
    print(f"{title:30}{stock.ms:10.1f}{cells[0]:>18}{cells[1]:>18}", flush=True)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(required=True)
    defaults = {decode: ([GRANITE], [256, 8192], 20), parity: ([SMOLLM2, GRANITE], [256, 4096], 40)}
    for mode, (models, contexts, steps) in defaults.items():
        own = modes.add_parser(mode.__name__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        own.set_defaults(mode=mode)
        own.add_argument("--models", nargs="+", default=models, help="on the hub, or folders")
        own.add_argument("--contexts", nargs="+", type=count, default=contexts, help="tokens in the cache")
        own.add_argument("--steps", type=count, default=steps, help="the most that are timed")
        own.add_argument("--budget", type=count, default=2048, help="tokens that a sparse step reads")
        own.add_argument("--threads", type=count, default=torch.get_num_threads(), help="of every contender")
        if mode is parity:
            own.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES), help="of the model")
            own.add_argument("--chunk", type=count, default=32, help="tokens of a timed prefill")
            own.add_argument("--seconds", type=float, default=6, help="for a row, beyond its least rounds")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    options, verdicts = parse(arguments), []
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    print(machine.device_line(torch.device("cpu")))
    print(", ".join(f"{package.__name__} {package.__version__}" for package in (topkern, torch, transformers)))
    with torch.inference_mode(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Quest replaced nothing|fp8_experts quantised nothing")
        for name in options.models:
            print(f"\n{name}", flush=True)
            verdicts += options.mode(name, options)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
