"""Getting a model and its prompt. Whatever can be refused is refused before the weights are downloaded."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import SafetensorError
from transformers import AddedToken, AutoConfig, AutoModelForCausalLM, AutoTokenizer

from topkern._core.processor import why_not_vectors
from topkern.transformers import patch
from topkern.transformers._compressed import Compressed
from topkern.transformers._experts import Experts
from topkern.transformers._latent import Latent
from topkern.transformers._loading import load_unpatched
from topkern.transformers._patch import served_by, why_no_experts, why_no_quest
from topkern.transformers._quest import Quest

_MESSAGE = "\0"  # stands for the user's message in a rendered chat template; no document holds it
_CHARACTERS_A_TOKEN = 16  # several times what prose averages


class Description(NamedTuple):
    config: Any
    tokenizer: Any
    has_quest: bool  # otherwise its attention is latent


def load_description(name: str, *, fp8_experts: bool = False) -> Description:
    """Refuses a model whose attention topkern cannot serve, or whose experts it cannot if they are to be quantised."""
    with _quietly():
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise OSError(_why_no_config(name, error)) from error
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{name} is a {config.model_type} model, which does not generate text")
        if config.model_type in ("jamba", "minimax", "recurrent_gemma"):  # a longer step drops or refuses their state
            raise ValueError(f"{name} is a {config.model_type} model, which cannot be prefilled in chunks")
        with torch.device("meta"):
            skeleton = patch(AutoModelForCausalLM.from_config(config), quest_budget=2048)
        has_quest = bool(served_by(skeleton, Quest))
        if not has_quest and not served_by(skeleton, (Latent, Compressed)):
            raise ValueError(f"Quest can serve no layer of {name}: {why_no_quest(skeleton)}")
        if fp8_experts and not served_by(skeleton, Experts):
            raise ValueError(f"--fp8-experts can quantise nothing in {name}: {why_no_experts(skeleton)}")
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise OSError(f"cannot load the tokenizer of {name}: {_first_line(error)}") from error
    # Where its files are missing, transformers may make a tokenizer of control tokens alone.
    if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):
        raise OSError(f"cannot load the tokenizer of {name}: it has no vocabulary, such as a tokenizer.json")
    return Description(config, tokenizer, has_quest)


def load_weights(name: str, **changes: Any) -> Any:
    """In the checkpoint's dtype, FP8 too. On a CPU without our kernels in FP32, which PyTorch is quick at."""
    placement: dict[str, Any] = {"dtype": torch.float32 if why_not_vectors() else "auto"}
    if torch.cuda.is_available():
        placement = {"device_map": "auto", "dtype": "auto"}
    try:
        return load_unpatched(name, trust_remote_code=False, **placement | changes)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot load the weights of {name}: {_first_line(error)}") from error


def context_length(config: Any) -> int:
    """Qwen's models get their long context from a YaRN factor, with `max_position_embeddings` left as it was."""
    longest, rope = config.get_text_config(decoder=True).max_position_embeddings, _rope(config)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(longest, int(rope["factor"] * rope.get("original_max_position_embeddings", longest)))
    return longest


def one_rotation(config: Any, tokens: int) -> dict[str, Any]:
    """Changes to the config that rotate all of `tokens` alike, in steps of any size.

    LongRoPE picks its factors by the last position of a step, so early steps would cache keys that later queries do
    not match.
    """
    rope = _rope(config)
    if rope.get("rope_type") != "longrope" or tokens <= rope["original_max_position_embeddings"]:
        return {}
    return {"rope_parameters": {**rope, "short_factor": rope["long_factor"]}}


def _rope(config: Any) -> dict[str, Any]:
    return getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}


def build_prompt(tokenizer: Any, document: str, question: str, context: int) -> list[int]:
    """The prompt's tokens, which leave room in `context` for an answer."""
    # A part that is too long on its own spares tokenising the rest.
    for part in (document[: context * _CHARACTERS_A_TOKEN], document):
        tokens = _encode_chat(tokenizer, f"{part}\n\n{question}")
        if len(tokens) >= context:
            count = f"{len(tokens):,}" if len(part) == len(document) else f"over {len(tokens):,}"
            raise ValueError(
                f"the document and the question take {count} tokens, which leaves no room for an answer in the "
                f"model's context of {context:,}; shorten the document or choose another model"
            )
        if len(part) == len(document):
            break
    return tokens


def _encode_chat(tokenizer: Any, message: str) -> list[int]:
    def encode(text: str, by: Any = tokenizer, add_special_tokens: bool = False, **options: bool) -> list[int]:
        return by(text, add_special_tokens=add_special_tokens, verbose=False, **options).input_ids

    rendered = ""
    if tokenizer.chat_template is not None:
        chat = [{"role": "user", "content": _MESSAGE}]
        rendered = tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
    controls, plain = _control_tokens(tokenizer), tokenizer
    if spells_a_control := not controls.keys().isdisjoint(encode(message)):
        # A document that spells a control token, such as the end of a turn, only speaks of it.
        plain = copy.deepcopy(tokenizer)
        plain.add_tokens([AddedToken(text, special=True, normalized=False) for text in controls.values()], True)
        # One that ordinary merges make too, such as an HTML tag, is text unless it is flagged or the template uses it.
        for number in sorted(controls.keys() & encode(message, plain, split_special_tokens=True)):
            text = controls[number]
            if tokenizer.added_tokens_decoder[number].special or text in f"{tokenizer.chat_template}{rendered}":
                raise ValueError(f"the text holds {text!r}, which this tokenizer can only read as a control")
    if tokenizer.chat_template is None:
        return encode(f"{message}\nAnswer:", plain, add_special_tokens=True, split_special_tokens=True)
    before, _, after = rendered.partition(_MESSAGE)
    if not spells_a_control:
        return encode(before + message + after)
    return encode(before) + encode(message, plain, split_special_tokens=True) + encode(after)


def _control_tokens(tokenizer: Any) -> dict[int, str]:
    """Role markers need not be flagged special, so any added token counts unless it is a word or white space."""
    return {
        number: token.content
        for number, token in tokenizer.added_tokens_decoder.items()
        if (token.special or not (token.content.replace("▁", " ").isspace() or token.content.isalnum()))
        and (number != tokenizer.unk_token_id or number == tokenizer.eos_token_id)
    }


def _why_no_config(name: str, error: Exception) -> str:
    if Path(name).is_file():
        return f"MODEL must be a model's name or folder, and {name} is a file; a document goes after --file"
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        return f"the folder {name} holds no model: it has no config.json"
    if not Path(name).exists() and (name.startswith(("/", ".", "~")) or name.count("/") > 1):
        return f"the folder {name} does not exist"
    return f"cannot load the model {name}: {_first_line(error)}"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """No bars, retries or warnings, so that a refusal is the only line."""
    switch = transformers.utils.logging
    bars, level = switch.is_progress_bar_enabled(), logging.root.manager.disable
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        switch.disable_progress_bar()
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(level)
            if bars:
                switch.enable_progress_bar()
