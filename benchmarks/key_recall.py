"""How many of the pass keys that dense attention finds are also found by choosing tokens, and by choosing pages.

Each document is a stretch of Python's manual with five-digit keys in it. They come in families of five that look
alike: their sentences differ by one word, and their numbers begin with the same digit. The document is read
densely. Each question and its key are then teacher-forced, and a key is found when all its tokens are the likeliest.
Exits with 1 if a bar is missed.

Every token of a question chooses for itself, as a decode step of a patched model does, but all in one pass: each is a
request of its own length. That is the same choice, since the page that later tokens change is always kept.
"""

import argparse
import itertools
import random
import sys
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import topkern
from topkern._cli.files import check_writable
from topkern._cli.models import load_description, load_weights
from topkern.transformers import patch
from topkern.transformers._selection import SELECTIONS

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"
FAMILIES = {
    "pass key": ("red", "blue", "green", "black", "white"),
    "door code": ("north", "south", "east", "west", "garden"),
    "ticket number": ("train", "bus", "ferry", "cinema", "museum"),
    "order total": ("coffee", "sugar", "flour", "butter", "honey"),
    "mine depth": ("iron", "copper", "gold", "silver", "coal"),
}
NAMES = [f"{word} {family}" for family, words in FAMILIES.items() for word in words]
DEFAULT_BUDGET = 2048
BUDGETS = {"1/32": lambda n: max(n // 32, 48), "1/8": lambda n: max(n // 8, 48), "default": lambda n: DEFAULT_BUDGET}
LEAST_RECALL = {"1/8": 0.90, "default": 0.97}
ROOM = 128  # tokens after the document; a multiple of every page size
DENSE = "dense", "all"


class Question(NamedTuple):
    tokens: list[int]  # the key comes last
    key_tokens: int


class Answer(NamedTuple):
    is_found: bool
    share_read: float  # of the bytes that dense attention reads, in a 16-bit cache


Answers = dict[tuple[str, str], list[Answer]]  # by selection and budget


class Reader:
    """A model that has read one document."""

    def __init__(self, model: Any, document: list[int]) -> None:
        self.model, self.held, self.way = model, len(document), ("dense", 0)
        self.rows: dict[int, Tensor] = {}  # for each layer, [2, tokens, h_kv, d]
        self.summaries: dict[tuple[int, str], Tensor] = {}
        transformers.AttentionInterface.register("key_recall", self._attend)
        model.config._attn_implementation = "key_recall"
        model(torch.tensor([document], device=model.device), use_cache=False, logits_to_keep=1)

    def logits(self, tokens: list[int], selection: str, budget: int, keep: int = 0) -> Tensor:
        self.way, ids = (selection, budget), torch.tensor([tokens], device=self.model.device)
        positions = torch.arange(len(tokens), device=ids.device)[None] + self.held
        return self.model(ids, position_ids=positions, use_cache=False, logits_to_keep=keep).logits[0]

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, **_: Any) -> Any:
        layer, new, (selection, budget) = module.layer_idx, torch.cat([k, v]).transpose(1, 2), self.way
        if layer not in self.rows:
            self.rows[layer] = torch.nn.functional.pad(new, (0, 0, 0, 0, 0, ROOM + -self.held % ROOM))
            return _dense(q, new, scaling), None
        rows, length = self.rows[layer], self.held + q.shape[2]
        rows[:, self.held : length] = new
        if selection == "dense":
            return _dense(q, rows[:, :length], scaling), None
        page_size = SELECTIONS[selection].page_size(q.shape[3])
        (keys, values), q = rows.unflatten(1, (-1, page_size)), q[0].transpose(0, 1)
        table = torch.arange(len(keys), device=q.device).expand(len(q), -1)
        lens = torch.arange(self.held, length, device=q.device) + 1
        shape, dtype = SELECTIONS[selection].summary(*keys.shape[2:], keys.dtype)
        new_lens = len(q) if (layer, selection) in self.summaries else None
        summaries = self.summaries.setdefault((layer, selection), keys.new_empty(len(keys), *shape, dtype=dtype))
        if selection == "pages":
            topkern.quest_update(keys, summaries, table[:1], lens[-1:], new_lens=new_lens)
            out, _ = topkern.quest_decode(q, keys, values, summaries, table, lens, budget=budget, softmax_scale=scaling)
        else:
            topkern.sketch_update(keys, summaries, table[:1], lens[-1:], new_lens=new_lens)
            slots = topkern.sketch_topk(q, summaries, table, lens, page_size=page_size, topk=budget)
            out, _ = topkern.sparse_gqa(q, keys, values, slots, softmax_scale=scaling)
        return out[None], None


def _dense(q: Tensor, rows: Tensor, scale: float) -> Tensor:
    """PyTorch's attention in FP32, for the last of the tokens in `rows`."""
    (t, n), (k, v) = (q.shape[2], rows.shape[1]), rows.float().transpose(1, 2)[:, None]
    mask = None if t == n else torch.ones(t, n, dtype=torch.bool, device=q.device).tril(n - t)
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q.float(), k, v, mask, is_causal=t == n, scale=scale, enable_gqa=True).transpose(1, 2).to(q.dtype)


def write_document(tokenizer: Any, seed: int, context: int, keys: int) -> tuple[list[int], list[Question]]:
    def encode(words: str) -> list[int]:
        return tokenizer(words, add_special_tokens=False, verbose=False).input_ids

    rng, prose = random.Random(seed), " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    body = encode(prose[rng.randrange(len(prose) - 8 * context) :][: 8 * context])
    numbers = [10000 * first + rest for first in rng.sample(range(1, 10), 5) for rest in rng.sample(range(10000), 5)]
    questions, at = [], 0
    for i, (name, key) in enumerate(rng.sample(list(zip(NAMES, numbers, strict=True))[:keys], keys)):
        at = max(at, int(context * (0.03 + 0.9 * i / keys)))
        at = next((j for j in range(at, at + context // 64) if tokenizer.decode(body[j - 1]).endswith(".")), at)
        body[at:at] = planted = encode(f" The {name} is {key}. Remember it. {key} is the {name}.")
        at += len(planted)
        tokens = encode(f"\nWhat is the {name}? The {name} is {key}")
        digits = next(n for n in range(1, len(tokens)) if str(key) in tokenizer.decode(tokens[-n:]))
        questions.append(Question(tokens, digits))
    if at > context:
        raise ValueError(f"{keys} keys do not fit a context of {context} tokens")
    return body[:context], questions


def ask(reader: Reader, questions: list[Question]) -> Answers:
    """To the questions that dense attention gets right."""

    def is_found(question: Question, selection: str, budget: int) -> bool:
        tokens, digits = question
        return reader.logits(tokens[:-1], selection, budget, digits).argmax(1).tolist() == tokens[-digits:]

    found = [question for question in questions if is_found(question, "dense", 0)]
    answers = {DENSE: [Answer(True, 1.0)] * len(found)}
    for selection, (name, budget_for) in itertools.product(SELECTIONS, BUDGETS.items()):
        budget = budget_for(reader.held)
        share = 1.0 if budget >= reader.held else budget / reader.held + 1 / 16
        answers[selection, name] = [Answer(is_found(question, selection, budget), share) for question in found]
    return answers


def count(answers: list[Answer]) -> int:
    return sum(answer.is_found for answer in answers)


def show(title: str, asked: int, answers: Answers) -> None:
    print(f"{title:24}{asked:6}", *(f"{count(each):16}" for each in answers.values()), sep="", flush=True)


def plot(path: Path, answers: Answers) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, found = figure.subplots(), max(len(answers[DENSE]), 1)
    for selection in (*SELECTIONS, "dense"):
        runs = [each for (way, _), each in answers.items() if way == selection]
        shares = [100 * sum(answer.share_read for answer in each) / found for each in runs]
        axes.plot(shares, [100 * count(each) / found for each in runs], "o-", label=selection)
    axes.set(xlabel="share of the cache that a step reads, summaries included (%)", xlim=(0, 103))
    axes.set(ylabel=f"recall of dense attention's {found} keys (%)", ylim=(0, 103))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=130)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--contexts", nargs="+", type=int, default=[4096, 4096, 4096, 8192], help="one a document")
    parser.add_argument("--keys", type=int, default=len(NAMES), choices=range(1, len(NAMES) + 1), metavar="N")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args(arguments)
    if options.plot:
        check_writable("--plot", options.plot)
    print(", ".join(f"{package.__name__} {package.__version__}" for package in (topkern, torch, transformers)))
    ways = ["dense", *(f"{way} {name}" for way in SELECTIONS for name in BUDGETS)]
    print(f"{'':24}{'keys':>6}", *(f"{way:>16}" for way in ways), sep="")
    total: Answers = defaultdict(list)
    for name in options.models:
        tokenizer, model = load_description(name).tokenizer, patch(load_weights(name))
        for seed, context in enumerate(options.contexts):
            document, questions = write_document(tokenizer, seed, context, options.keys)
            with torch.no_grad():
                answers = ask(Reader(model, document), questions)
            show(f"{Path(name).name[:16]} {context}", len(questions), answers)
            for way, each in answers.items():
                total[way] += each
    show("all", len(options.models) * len(options.contexts) * options.keys, total)
    if options.plot:
        plot(options.plot, total)
    missed = [
        name for name, bar in LEAST_RECALL.items() if count(total["tokens", name]) < bar * max(len(total[DENSE]), 1)
    ]
    print(f"Missed the least recall at: {', '.join(missed)}" if missed else "Every bar is met.")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
