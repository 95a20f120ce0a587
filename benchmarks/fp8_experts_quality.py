"""How close a real model stays to itself once `patch(model, fp8_experts=True)` has quantised its experts.

Each text runs in one dense step, through the stock model and then through the patched one. Exits with 1 if a bar is
missed.
"""

import argparse
import math
import platform
import sys
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

import topkern
from topkern._cli.answer import divergence, step
from topkern._cli.models import load_description, load_weights
from topkern.transformers import patch

TEXTS = ("specialnames", "compound", "types", "execmodel")
MOST_KL, MOST_CHANGE = 0.012, 0.015


class Result(NamedTuple):
    kl: float
    top1: float
    stock_loss: float
    loss: float

    @property
    def change(self) -> float:
        """Of perplexity, as a share of the stock model's."""
        return math.expm1(self.loss - self.stock_loss)


def compare(stock: torch.Tensor, patched: torch.Tensor, tokens: list[int]) -> Result:
    following = torch.tensor(tokens[1:], device=stock.device)
    losses = (torch.nn.functional.cross_entropy(logits[:-1], following).item() for logits in (stock, patched))
    top1 = (stock.argmax(-1) == patched.argmax(-1)).float().mean().item()
    return Result(divergence(stock, patched).mean().item(), top1, *losses)


def missed_bars(total: Result) -> list[str]:
    bars = {
        f"mean KL at most {MOST_KL}": total.kl <= MOST_KL,
        f"perplexity within {MOST_CHANGE:.1%}": abs(total.change) <= MOST_CHANGE,
    }
    return [bar for bar, is_met in bars.items() if not is_met]


def show(name: str, result: Result) -> None:
    perplexities = f"{math.exp(result.stock_loss):9.3f}{math.exp(result.loss):9.3f}"
    print(f"{name:16}{result.kl:8.4f}{result.top1:8.3f}{perplexities}{result.change:+9.2%}", flush=True)


def encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer(" ".join(topics[text].split()), add_special_tokens=False, verbose=False).input_ids


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--texts", nargs="+", default=TEXTS, choices=sorted(topics), metavar="TOPIC")
    parser.add_argument("--tokens", type=int, default=512, help="of each text")
    options = parser.parse_args(arguments)
    if options.tokens < 2:
        parser.error("--tokens must be at least 2")

    tokenizer = load_description(options.model, fp8_experts=True).tokenizer
    texts = {text: encode(tokenizer, text)[: options.tokens] for text in options.texts}
    for text, tokens in texts.items():
        if len(tokens) < options.tokens:
            parser.error(f"the text {text} has {len(tokens)} tokens in this Python, and {options.tokens} are needed")
    model = load_weights(options.model, dtype=torch.float32)
    if any(weight.element_size() == 1 for weight in model.parameters()):
        parser.error(f"{options.model} is quantised already")
    versions = ", ".join(f"{package.__name__} {package.__version__}" for package in (topkern, torch, transformers))
    print(f"{options.model}, {model.dtype} on {model.device}; {options.tokens} tokens")
    print(f"Python {platform.python_version()}, {versions}")
    stock = {text: step(model, None, tokens, keep=0) for text, tokens in texts.items()}
    patch(model, fp8_experts=True)
    print(f"{'text':16}{'KL':>8}{'top-1':>8}{'stock':>9}{'FP8':>9}{'change':>9}")
    results = []
    for text, tokens in texts.items():
        results.append(compare(stock[text], step(model, None, tokens, keep=0), tokens))
        show(text, results[-1])
    total = Result(*(sum(column) / len(results) for column in zip(*results, strict=True)))
    show("all", total)
    missed = missed_bars(total)
    print(f"Missed: {'; '.join(missed)}" if missed else "Every bar is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
