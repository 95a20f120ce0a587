"""What `patch` did to a model."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class Report:
    """Its fields are keyed by the names of `model.named_modules()`."""

    replaced: dict[str, str]  # what runs there now
    skipped: dict[str, str]  # why it was left as it is
    decoded: dict[str, str]  # why `load` did not keep its weights as they are stored

    def __repr__(self) -> str:
        if not self.replaced and not self.skipped and not self.decoded:
            return "topkern has patched nothing in this model"
        rows = [*_rows("replaced", self.replaced), *_rows("skipped", self.skipped), *_rows("decoded", self.decoded)]
        width = max(len(names) for _, names, _ in rows)
        lines = [f"  {verb:8}  {names:{width}}  {text}" for verb, names, text in rows]
        return "\n".join([f"topkern replaced {len(self.replaced)} and skipped {len(self.skipped)} modules", *lines])


def _rows(verb: str, texts: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    """One row for the modules that differ only in their layer's number."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for name, text in texts.items():
        if parts := re.fullmatch(r"((?:.*?\.)??)(\d+)(\..*|)", name):
            groups.setdefault((parts[1], parts[3], text), []).append(int(parts[2]))
        else:
            yield verb, name, text
    for (before, after, text), layers in groups.items():
        yield verb, f"{before}{_ranges(layers)}{after}", text


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text
