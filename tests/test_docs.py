"""Every Python example of the README and of docs/ runs, and every relative link leads somewhere."""

import re
import textwrap
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*).*\n((?s:.*?))^ *```$", re.MULTILINE)


def pages(chosen):
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


def text_of(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    """Each is compiled at its place on the page, so that a traceback shows the page's own lines."""
    text = text_of(page)
    return [
        compile("\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]), str(page), "exec")
        for block in FENCE.finditer(text)
        if block[1] == "python"
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", FENCE.sub("", text_of(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", text_of(page)))
    broken = []
    for link in re.findall(r"(?:\]\(|src=\"|^\[[^\]]+\]: +)([^)\s\"]+)", prose, re.MULTILINE):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if re.match(r"[a-z]+:", link):
            continue
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pages([page for page in PAGES if "```python" in text_of(page)])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, namespace = examples(page), {"__name__": "example"}
    assert len(blocks) == text_of(page).count("```python"), "a block is not closed"
    for block in blocks:
        exec(block, namespace)


@pages(PAGES)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_broken_links_and_examples_are_noticed(tmp_path):
    page = tmp_path / "page.md"
    links = "[a](#the-out-rule) [b](page.md#no) ![c](no.png) [d](https://example.com) `x[i](y)`"
    page.write_text(f"# The `out=` rule\n{links}\n\n  ```python\n  1 / 0\n  ```\n")
    assert broken_links(page) == ["page.md#no", "no.png"]
    with pytest.raises(ZeroDivisionError) as raised:
        exec(*examples(page))
    assert raised.traceback[-1].lineno + 1 == 5
