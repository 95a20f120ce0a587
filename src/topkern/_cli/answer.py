"""Prefilling a prompt once, and decoding its answer with Quest and, to compare, densely."""

import copy
import inspect
import sys
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.utils.logging import disable_progress_bar, tqdm

from topkern._cli import models
from topkern._cli.output import printable
from topkern._core.checks import check_int
from topkern._core.operation import Call, intercepted
from topkern.transformers import patch, report
from topkern.transformers._pages import Pages
from topkern.transformers._patch import served_by
from topkern.transformers._quest import Quest
from topkern.transformers._selection import LEAST_BUDGET, ByPages

# Tokens in a prefill step: enough to keep the device busy, few enough for the bar to move.
CPU_CHUNK, GPU_CHUNK = 256, 4096


class Decoded(NamedTuple):
    tokens: list[int]  # with the one that ended the answer
    logits: list[Tensor]  # one row a token, if they were kept
    rate: float | None  # tokens a second, leaving out the first, which pays for compiling

    def speed(self) -> str:
        return "not measured on one token" if self.rate is None else f"{self.rate:.1f}"


def answer(
    name: str, document: str, question: str, budget: int, selection: str, fp8_experts: bool, longest: int, compare: bool
) -> None:
    check_int("--budget", budget, LEAST_BUDGET)
    if not sys.stderr.isatty():
        disable_progress_bar()  # transformers', the hub's and ours
    config, tokenizer, has_quest = models.load_description(name, fp8_experts=fp8_experts)
    if compare and not has_quest:
        raise ValueError(f"--compare sets Quest against dense attention, and {name} has latent attention instead")
    context = models.context_length(config)
    prompt = models.build_prompt(tokenizer, document, question, context)
    limit = min(longest, context - len(prompt))
    model = models.load_weights(name, **models.one_rotation(config, len(prompt) + limit - 1))
    patch(model, quest_budget=budget if has_quest else None, fp8_experts=fp8_experts, selection=selection)
    print(report(model), file=sys.stderr)
    if not has_quest:
        print("This model has latent attention, so --budget does not apply.", file=sys.stderr)
    elif budget >= len(prompt):
        print(f"The budget covers the prompt's {len(prompt):,} tokens, so Quest reads them all.", file=sys.stderr)

    stops = _stop_tokens(model, tokenizer)
    # The prompt's last token is left for a decode step, so that the answer's first token is sparse too.
    cache, label = prefill(model, prompt[:-1]), "Quest" if has_quest else "Decode"
    quest = _decode(model, copy.deepcopy(cache) if compare else cache, prompt[-1], limit, stops, label, compare)
    if quest.tokens[-1] not in stops:
        print(f"The answer was cut off after {limit} tokens.", file=sys.stderr)
    if not compare:
        _say(_text(tokenizer, quest, stops))
        return

    kernels, layers = _kernels(model, cache, prompt[-1]), len(served_by(model, Quest))
    # The cache stays preallocated and the experts fused, so the two runs differ by attention alone.
    patch(model, fp8_experts=fp8_experts)
    dense = _decode(model, copy.deepcopy(cache), prompt[-1], limit, stops, "Dense", keep=False)
    kl = divergence(step(model, cache, [prompt[-1], *quest.tokens[:-1]], keep=0), torch.stack(quest.logits))
    pages = next((layer.pages for layer in cache.layers if getattr(layer, "pages", None) is not None), None)
    lengths = range(len(prompt), len(prompt) + len(quest.tokens))
    kept, summaries = (1.0, 0.0) if pages is None else share_read(lengths, budget, pages)
    parts = f"{kept:.1%} {selection}, {summaries:.1%} summaries"
    rows = {
        "Quest answer": _text(tokenizer, quest, stops),
        "Dense answer": _text(tokenizer, dense, stops),
        "Answers": _agreement(tokenizer, quest.tokens, dense.tokens),
        "Prompt": f"{len(prompt):,} tokens, with a budget of {budget:,}",
        "KL from dense": f"{kl.mean():.4f} nats a token along Quest's answer, and {kl.max():.4f} at worst",
        "Cache read": f"{kept + summaries:.1%} ({parts}) in {layers} Quest layers",
        "Tokens a second": f"Quest {quest.speed()}, dense {dense.speed()}",
        "Kernel": kernels,
    }
    _say("\n".join(f"{label + ':':17}{text}" for label, text in rows.items()))


@torch.no_grad()
def step(model: Any, cache: Any, tokens: list[int], keep: int = 1) -> Tensor:
    """The FP32 logits of the last `keep` tokens (0 for all), [keep, vocabulary]."""
    ids = torch.tensor([tokens], device=model.device)
    held = 0 if cache is None else cache.get_seq_length()
    positions = torch.arange(len(tokens), device=model.device)[None] + held  # or some hybrid models count from 0
    options = {"position_ids": positions, "use_cache": True, "logits_to_keep": keep}
    logits = model(ids, **options, **cache_argument(model, cache)).logits[0].float()
    if not logits.amax(-1).isfinite().all():
        raise ValueError(f"the model's logits are not finite: its weights are damaged, or {model.dtype} overflows")
    return logits


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """Its keyword differs between versions of transformers."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def prefill(model: Any, tokens: list[int]) -> Any:
    cache = DynamicCache(config=model.config)
    chunks = -(-len(tokens) // (CPU_CHUNK if model.device.type == "cpu" else GPU_CHUNK))
    with tqdm(total=len(tokens), desc="Prefill", unit="token") as bar:
        # Even chunks, since one of a single token would be a sparse step.
        for chunk in torch.tensor(tokens).tensor_split(chunks):
            step(model, cache, chunk.tolist())
            bar.update(len(chunk))
    return cache


def divergence(dense_logits: Tensor, sparse_logits: Tensor) -> Tensor:
    """KL(dense || sparse) of each row, in nats."""
    dense, sparse = dense_logits.log_softmax(-1), sparse_logits.log_softmax(-1)
    return (dense.exp() * (dense - sparse)).sum(-1).clamp(min=0)


def share_read(lengths: range, budget: int, pages: Pages) -> tuple[float, float]:
    """What steps at these cache lengths read of tokens and of summaries, as shares of what dense steps would."""
    unit = pages.page_size if isinstance(pages.selection, ByPages) else 1
    sparse = [length for length in lengths if length > budget]
    # The last page is always kept, so those left out are full.
    left_out = sum(-(-length // unit) - -(-budget // unit) for length in sparse) * unit
    summary = pages.summaries[0, 0].nbytes / (pages.keys[0, 0].nbytes + pages.values[0, 0].nbytes)  # in tokens
    return 1 - left_out / sum(lengths), sum(-(-length // pages.page_size) for length in sparse) * summary / sum(lengths)


def _agreement(tokenizer: Any, sparse: list[int], dense: list[int]) -> str:
    """Both end at a stop token or at the limit, so they can differ only where both have a token."""
    for place, pair in enumerate(zip(sparse, dense, strict=False), 1):
        if pair[0] != pair[1]:
            ours, theirs = (repr(tokenizer.decode([token])) for token in pair)
            return f"DIFFER from token {place} on: Quest has {ours} where dense attention has {theirs}"
    return "the same, token for token"


def _decode(model: Any, cache: Any, token: int, limit: int, stops: set[int], label: str, keep: bool) -> Decoded:
    """Greedy decoding."""
    tokens, kept, times = [], [], []
    for _ in tqdm(range(limit), desc=label, unit="token", leave=False):
        logits = step(model, cache, [token])[0]
        token = int(logits.argmax())
        times.append(time.perf_counter())
        tokens.append(token)
        if keep:
            kept.append(logits)
        if token in stops:
            break
    return Decoded(tokens, kept, (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None)


def _stop_tokens(model: Any, tokenizer: Any) -> set[int]:
    listed = model.generation_config.eos_token_id
    return {*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None}


def _text(tokenizer: Any, decoded: Decoded, stops: set[int]) -> str:
    tokens = [token for token in decoded.tokens if token not in stops]
    return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()


def _say(text: str) -> None:
    print(printable(text.replace("\r\n", "\n")))


def _kernels(model: Any, cache: Any, token: int) -> str:
    """Those that a decode step runs."""
    found = []

    def note(call: Call, proceed: Any) -> Any:
        found.append(call.explain())
        return proceed(call)

    with intercepted(note):
        step(model, copy.deepcopy(cache), [token])
    return f"{', '.join(sorted({str(choice.kernel) for choice in found}))} on {found[-1].device}" if found else "none"
