"""`report --plots`: a figure for each benchmark, as wide as one column of a paper."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from ucl_dist.evaluation.metrics import mean
from ucl_dist.reporting.figures import WORK, style
from ucl_dist.reporting.groups import Group, by_benchmark
from ucl_dist.reporting.published_names import in_published_words
from ucl_dist.runtime.console import printable
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import replacing

COLUMN = 3.25  # inches
LINE = 0.115  # inches of a line of text
NAME = 30  # characters in a line of a row's name, unless one word is longer
# What `--against` takes from an evaluation.
AXES: dict[str, Literal["row", "step", "backward_crops"]] = {
    "tasks": "row",
    "steps": "step",
    "backward": "backward_crops",
}
BANDS = 6  # the most curves that get a band each, since more would hide them
MARKERS = "osD^v<>PX"  # so that curves can be told apart in gray


class Look(NamedTuple):
    """A row's, in all figures."""

    colour: tuple[float, float, float, float]
    marker: str


def write_comparison(groups: Sequence[Group], path: Path, against: str = "tasks") -> None:
    """Each page has final accuracy beside forgetting, and below them accuracy along the stream."""
    scored = [group for group in groups if group.scores]
    if not scored:
        raise UserError("There is nothing to plot: no run here has finished with an accuracy.")
    titles = list(dict.fromkeys(group.title for group in scored))
    palette = matplotlib.colormaps["tab10" if len(titles) <= 10 else "tab20"]
    looks = {title: Look(palette(i % palette.N), MARKERS[i % len(MARKERS)]) for i, title in enumerate(titles)}
    with style(), matplotlib.rc_context({"font.size": 7}), replacing(path) as partial, PdfPages(partial) as pdf:
        for rows in by_benchmark(scored):
            pdf.savefig(_figure(rows, [looks[row.title] for row in rows], against))


def _figure(rows: list[Group], looks: list[Look], against: str) -> Figure:
    names = [_wrapped(printable(row.with_alarms(row.title))) for row in rows]
    protocol = in_published_words(rows[0].protocol.partition(",")[0])
    title = fill(printable(f"{rows[0].benchmark_title}: {protocol}"), 58)
    lines = max(1.5, *(name.count("\n") + 1.2 for name in names)) * len(rows) + title.count("\n") + 1
    variants = "\n".join(fill(printable(row.variant), 70, break_long_words=False) for row in rows if row.variant)
    lines += len(variants.splitlines())
    heights = [0.7 + LINE * lines, *([1.6] if any(map(_has_curve, rows)) else [])]
    figure = Figure((COLUMN, sum(heights)), layout="constrained")
    above, *below = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    above.suptitle(title, size=7)
    if variants:
        above.supxlabel(variants, x=0.02, ha="left", size=6)
    accuracy, forgetting = above.subplots(1, 2, sharey=True)
    _bars(accuracy, rows, looks, "accuracy")
    _bars(forgetting, rows, looks, "forgetting")
    accuracy.plot([row.spread("untrained")[0] or 0 for row in rows], range(len(rows)), "k|", markersize=9)
    for place, look in enumerate(looks):  # the key to the curves
        accuracy.plot(0.07, place, look.marker, color="white", markersize=3, transform=accuracy.get_yaxis_transform())
    accuracy.set_xlabel(f"{_measure(rows)}\n(| {rows[0].baseline})")
    accuracy.set_yticks(range(len(rows)), names)
    accuracy.set_ylim(len(rows) - 0.5, -0.5)
    for part in below:
        _curves(part.subplots(), rows, looks, against)
    return figure


def _measure(rows: list[Group]) -> str:
    return printable(f"{rows[0].measure[:1].upper()}{rows[0].measure[1:]}, %")


def _wrapped(name: str) -> str:
    """Break a long name before its brackets and between words, and never inside a word."""
    parts = name.replace(" (", "\n(", 1).split("\n") if len(name) > NAME else [name]
    return "\n".join(fill(part, NAME, break_long_words=False, break_on_hyphens=False) for part in parts)


def _has_curve(row: Group) -> bool:
    """`ucl-dist eval` scores one encoder only."""
    return all("matrix" in scores for scores in row.scores)


def _bars(axes: Axes, rows: list[Group], looks: list[Look], key: str) -> None:
    """Whiskers are the sample deviation over seeds."""
    for place, (row, look) in enumerate(zip(rows, looks, strict=True)):
        centre, spread = row.spread(key)
        if centre is None:
            axes.text(0, place, " n/a", va="center")
        else:
            axes.barh(place, centre, 0.7, xerr=spread, color=look.colour, error_kw={"linewidth": 0.7})
    axes.set_xlabel(f"{key.capitalize()}, %")
    axes.set_xlim(left=min(0, axes.get_xlim()[0]) if any((row.spread(key)[0] or 0) < 0 for row in rows) else 0)
    axes.xaxis.set_major_locator(MaxNLocator(3))
    axes.tick_params(axis="y", length=0)


def _curves(axes: Axes, rows: list[Group], looks: list[Look], against: str) -> None:
    """Draw the curves in the bars' colours, from the starting encoder on."""
    key = AXES[against]
    for row, (colour, marker) in zip(rows, looks, strict=True):
        if not _has_curve(row):
            continue
        ends = [[one[key] for one in results["evaluations"] if one["row"] is not None] for results in row.results]
        work = np.array(ends, dtype=float).mean(0)
        if against == "tasks":
            work = np.linspace(0, len(row.results[0]["images"]["stream"]), len(work) + 1)[1:]
        scores = np.array([[own["untrained"], *map(mean, own["matrix"])] for own in row.scores], dtype=float)
        centres = scores.mean(0)
        spreads = scores.std(0, ddof=len(scores) > 1)
        axes.plot([0, *work], centres, marker=marker, markersize=2, linewidth=0.9, color=colour)
        if len(rows) <= BANDS:
            axes.fill_between([0, *work], centres - spreads, centres + spreads, color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel=WORK.get(key, "after task").capitalize(), ylabel=_measure(rows))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    by_number = FuncFormatter(lambda learned, _: f"{learned - 1:.0f}" if learned else "start")  # as --task counts
    axes.xaxis.set_major_formatter(by_number if against == "tasks" else EngFormatter(sep=""))
