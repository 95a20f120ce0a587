"""How close sparse decoding stays to dense attention on a real model, through `topkern.transformers.patch`.

Each text gives a prefix, with four five-digit pass keys planted in it, that is prefilled densely. Its next tokens,
and a question for each key, then run one at a time, teacher-forced, and are compared with the unpatched
model's. A key is found when all its tokens are the likeliest. Exits with 1 if a bar is missed.
"""

import argparse
import copy
import platform
import random
import sys
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

import topkern
from topkern._cli.answer import divergence, prefill, step
from topkern._cli.models import load_description, load_weights
from topkern.transformers import patch, unpatch

TEXTS = ("specialnames", "compound", "types", "string-methods", "formatstrings", "typesseq", "debugger")
DEPTHS = (0.1, 0.35, 0.6, 0.85)
COLOURS = ("red", "blue", "green", "black", "white", "gold")
MOST_KL, LEAST_TOP1, LEAST_SHARE_OF_KEYS = 0.012, 0.88, 22 / 28


class Question(NamedTuple):
    tokens: list[int]  # the key comes last
    key_tokens: int


class Result(NamedTuple):
    kl: float
    top1: float
    keys: int
    dense_keys: int


def plant_keys(tokenizer: Any, text: str, prefix: int) -> tuple[list[int], list[Question]]:
    def encode(words: str) -> list[int]:
        return tokenizer(words, add_special_tokens=False, verbose=False).input_ids

    body, questions, rng = encode(" ".join(topics[text].split())), [], random.Random(text)
    for depth, colour in zip(DEPTHS, rng.sample(COLOURS, len(DEPTHS)), strict=True):
        key, start = rng.randrange(10000, 99999), int(depth * prefix) + rng.randrange(prefix // 64)
        sentence_ends = (i for i in range(start, len(body)) if tokenizer.decode(body[i - 1]).endswith("."))
        at = next(sentence_ends, len(body))
        body[at:at] = encode(f" The {colour} pass key is {key}. Remember it. {key} is the {colour} pass key.")
        asked = f"\nWhat is the {colour} pass key? The {colour} pass key is"
        tokens = encode(f"{asked} {key}")
        digits = next(n for n in range(1, len(tokens)) if str(key) in tokenizer.decode(tokens[-n:]))
        questions.append(Question(tokens, digits))
    return body, questions


def follow(model: Any, cache: Any, tokens: list[int], *, one_by_one: bool) -> torch.Tensor:
    """The logits after each token. The cache is left as it was."""
    cache = copy.deepcopy(cache)
    if one_by_one:
        return torch.cat([step(model, cache, [token]) for token in tokens])
    return step(model, cache, tokens, keep=0)


def run(model: Any, cache: Any, tokens: list[int], questions: list[Question], sparse: bool) -> tuple[torch.Tensor, int]:
    """The logits along `tokens`, and the number of keys found."""
    found = 0
    for question, digits in questions:
        guesses = follow(model, cache, question[:-1], one_by_one=sparse).argmax(-1).tolist()
        found += guesses[-digits:] == question[-digits:]
    return follow(model, cache, tokens, one_by_one=sparse), found


def measure(model: Any, body: list[int], questions: list[Question], prefix: int, steps: int, **sparsity: Any) -> Result:
    cache, tokens = prefill(patch(model, **sparsity), body[:prefix]), body[prefix : prefix + steps]
    sparse, keys = run(model, cache, tokens, questions, sparse=True)
    dense, dense_keys = run(unpatch(model), cache, tokens, questions, sparse=False)
    top1 = (sparse.argmax(-1) == dense.argmax(-1)).float().mean().item()
    return Result(divergence(dense, sparse).mean().item(), top1, keys, dense_keys)


def missed_bars(total: Result, planted: int) -> list[str]:
    bars = {
        f"mean KL at most {MOST_KL}": total.kl <= MOST_KL,
        f"top-1 at least {LEAST_TOP1}": total.top1 >= LEAST_TOP1,
        f"at least {LEAST_SHARE_OF_KEYS:.0%} of the keys": total.keys / planted >= LEAST_SHARE_OF_KEYS,
    }
    return [bar for bar, is_met in bars.items() if not is_met]


def show(name: str, result: Result, planted: int) -> None:
    keys = f"{result.keys} of {planted}"
    print(f"{name:16}{result.kl:8.4f}{result.top1:8.3f}{keys:>10}{result.dense_keys:7}", flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--texts", nargs="+", default=TEXTS, choices=sorted(topics), metavar="TOPIC")
    parser.add_argument("--prefix", type=int, default=4096, help="tokens prefilled")
    parser.add_argument("--steps", type=int, default=64, help="tokens compared")
    parser.add_argument("--budget", type=int, help="tokens; an eighth of the prefix by default")
    parser.add_argument("--selection", choices=["tokens", "pages"], default="tokens")
    options = parser.parse_args(arguments)
    prefix, steps = options.prefix, options.steps
    budget = prefix // 8 if options.budget is None else options.budget
    if prefix < 384 or steps < 1:
        parser.error("--prefix must be at least 384, and --steps at least 1")

    tokenizer = load_description(options.model).tokenizer
    texts = {text: plant_keys(tokenizer, text, prefix) for text in options.texts}
    for text, (body, _) in texts.items():
        if len(body) < prefix + steps:
            parser.error(f"the text {text} has {len(body)} tokens in this Python, and {prefix + steps} are needed")
    model = load_weights(options.model, dtype=torch.float32)
    versions = ", ".join(f"{package.__name__} {package.__version__}" for package in (topkern, torch, transformers))
    print(f"{options.model}, {model.dtype} on {model.device}; prefix {prefix}, budget {budget}, {steps} steps")
    print(f"Python {platform.python_version()}, {versions}")
    print(f"{'text':16}{'KL':>8}{'top-1':>8}{'keys':>10}{'dense':>7}")
    results = []
    for text, (body, questions) in texts.items():
        results.append(measure(model, body, questions, prefix, steps, quest_budget=budget, selection=options.selection))
        show(text, results[-1], len(questions))
    kl, top1, keys, dense_keys = (sum(column) for column in zip(*results, strict=True))
    total, planted = Result(kl / len(texts), top1 / len(texts), keys, dense_keys), len(DEPTHS) * len(texts)
    show("all", total, planted)
    missed = missed_bars(total, planted)
    print(f"Missed: {'; '.join(missed)}" if missed else "Every bar is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
