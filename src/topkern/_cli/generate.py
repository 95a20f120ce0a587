"""`topkern generate`: answer a question about a long document."""

import enum
import importlib
from pathlib import Path
from typing import Annotated

import typer

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class SelectionMode(str, enum.Enum):
    tokens = "tokens"
    pages = "pages"


def generate(
    file: Annotated[Path, typer.Option(metavar="DOC", readable=False, help="The document, as plain text.")],
    ask: Annotated[str, typer.Option(metavar="TEXT", help="The question.")],
    model: Annotated[str, typer.Argument(help="A Hugging Face model's name, or its folder.")] = DEFAULT_MODEL,
    budget: Annotated[int, typer.Option(metavar="N", help="Cached tokens that a decode step reads.")] = 2048,
    selection: Annotated[SelectionMode, typer.Option(help="What the budget is spent on.")] = SelectionMode.tokens,
    fp8_experts: Annotated[bool, typer.Option("--fp8-experts", help="Quantise the experts to FP8.")] = False,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="The longest answer, in tokens.")] = 128,
    compare: Annotated[bool, typer.Option("--compare", help="Add the dense answer, and figures.")] = False,
) -> None:
    """Answer a question about a long document, decoding sparsely."""
    importlib.import_module("topkern.transformers")  # says what to install, where the extra is missing or old
    from topkern._cli.answer import answer
    from topkern._cli.document import read_document, read_question

    question = read_question(ask)
    if max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens must be at least 1, got {max_new_tokens}")
    answer(model, read_document(file), question, budget, selection.value, fp8_experts, max_new_tokens, compare)
