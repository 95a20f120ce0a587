"""The figure of a benchmark run. matplotlib is imported only here, and only when a figure is drawn."""

import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from topkern._core.backends import BACKENDS, CPU, backend_of
from topkern._measure.bench import Row

FORMATS = ("png", "svg", "pdf")
_COLOURS = dict(zip(BACKENDS, itertools.cycle(("#0b6e4f", "#2f7fc1", "#3b6ea5", "#d98e32"))))


def draw(rows: Sequence[Row], title: str, file_format: str, names: Mapping[str, str] | None = None) -> bytes:
    """One bar a timed row: its ratio to the peer if it has one, else its share of the roofline. `names` label cases."""
    image = io.BytesIO()
    figure(rows, title, names).savefig(image, format=file_format, dpi=130)
    return image.getvalue()


def figure(rows: Sequence[Row], title: str, names: Mapping[str, str] | None = None) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    compared = [(row, ratio) for row in rows if (ratio := row.ratio()) is not None]
    alone = [(row, 100 * share) for row in rows if row.ratio() is None and (share := row.roofline) is not None]
    panels = [bars for bars in (compared, alone) if bars]
    heights = [len(bars) + 1 for bars in panels]
    canvas = Figure(figsize=(8, 0.9 + 0.45 * len(panels) + 0.22 * sum(heights)), layout="constrained")
    canvas.suptitle(title, fontsize=10)
    for axes, bars in zip(
        canvas.subplots(len(panels), squeeze=False, height_ratios=heights)[:, 0], panels, strict=True
    ):
        if bars is compared:
            labels = [f"{ratio:.2f}x {row.peer.name}" for row, ratio in bars if row.peer]
            peer = "fastest peer" if any(row.peers for row, _ in bars) else "peer"
            _panel(axes, bars, labels, 1, f"the {peer}'s time / topkern's (above 1, topkern is faster)")
        else:
            labels = [f"{share:.0f}%" if share >= 10 else f"{share:.1f}%" for _, share in bars]
            _panel(axes, bars, labels, 100, "share of the measured roofline (%)")
        axes.set_yticks(range(len(bars)), [(names or {}).get(row.case, row.case) for row, _ in bars], fontsize=8)
    kinds = sorted({(_backend(row), row.forced is not None) for row, _ in compared + alone})
    keys = [Patch(color=_COLOURS[name], label=f"{name} kernel{' (forced)' * forced}") for name, forced in kinds]
    if kinds != [(CPU.name, False)]:
        canvas.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=9)
    return canvas


def _panel(axes: Any, bars: list[tuple[Row, float]], labels: list[str], mark: float, caption: str) -> None:
    places, values = range(len(bars)), [value for _, value in bars]
    drawn = axes.barh(places, values, height=0.72, color=[_COLOURS[_backend(row)] for row, _ in bars])
    axes.axvline(mark, color="0.35", linewidth=0.8, linestyle="--")
    axes.bar_label(drawn, labels, padding=4, fontsize=8, bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.6})
    axes.set(xlim=(0, max(1.2 * max(values), 1.05 * mark)), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlabel(caption, fontsize=9)
    axes.tick_params(axis="x", labelsize=8)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def _backend(row: Row) -> str:
    return backend_of(str(row.ours.name)).name
