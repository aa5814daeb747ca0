"""The plots of a run's report."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ucl_dist.evaluation.metrics import mean
from ucl_dist.evaluation.records import ACCURACY, Evaluation, Results, row_of, summaries
from ucl_dist.runtime.console import printable

Work = Literal["step", "crops", "backward_crops"]
Lines = Sequence[dict[str, Any]]
POINTS = 1500  # a longer curve is averaged down to this many
AREAS = 100  # the memory's plot has at most this many, and as many points
WORK = {"step": "optimiser step", "crops": "crops processed", "backward_crops": "backward passes, in crops"}
NAMED = 20  # the most classes that a legend lists


@contextmanager
def style() -> Iterator[None]:
    """Names stay text: no dollar sign starts mathematics."""
    settings: Any = {
        "text.parse_math": False,
        "text.usetex": False,
        "svg.fonttype": "none",
        "font.size": 9,
        "pdf.fonttype": 42,
    }
    settings |= {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False}
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        yield


def panels(count: int = 1, height: float = 3.0) -> tuple[Figure, list[Axes]]:
    figure = Figure((9, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _boundaries(axes: Axes, evaluations: list[Evaluation], key: Work = "step") -> None:
    ends = [one[key] or 0 for one in evaluations if one["row"] is not None][:-1]
    axes.vlines(ends, 0, 1, transform=axes.get_xaxis_transform(), color="0.88", linewidth=0.7, zorder=0)
    axes.set_xlabel(WORK[key])
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def heat_maps(results: Results) -> Figure:
    defined = sorted(summaries(results).items(), key=lambda pair: pair[0] != results["headline"])
    columns = len(defined) if len(defined) <= 4 else 3
    rows = math.ceil(len(defined) / columns)
    figure = Figure((9, rows * (3.9 if len(defined) > 1 else 5)), layout="constrained")
    for place, (name, knn) in enumerate(defined, start=1):
        panel = figure.add_subplot(rows, columns, place)
        matrix = np.array(knn["matrix"], dtype=float)
        image = panel.imshow(matrix, cmap="viridis", interpolation="none")
        figure.colorbar(
            image, ax=panel, label=printable(f"{knn.get('measure', ACCURACY)}, %"), location="bottom", shrink=0.8
        )
        panel.set(title=name, xlabel=f"tested on {'group' if results['groups'] else 'task'}", ylabel="after task")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(min(10, len(matrix[0])), integer=True, min_n_ticks=1))
        if max(matrix.shape) <= 10:
            low, high = image.get_clim()
            panel.set_yticks(range(len(matrix)), [printable(task["name"])[:16] for task in results["tasks"]])
            if results["groups"] and len(results["groups"]) == len(matrix[0]):
                panel.set_xticks(range(len(matrix[0])), [printable(name)[:16] for name in results["groups"]])
            for (i, j), value in np.ndenumerate(matrix):
                if np.isfinite(value):
                    colour = "white" if value <= low + 0.6 * (high - low) else "black"
                    panel.text(j, i, f"{value:.0f}", ha="center", va="center", color=colour, size=7)
    return figure


def score_curves(evaluations: list[Evaluation], names: list[str], baseline: str) -> Figure:
    figure, axes = panels(2)
    work: Work = "crops" if evaluations[-1]["backward_crops"] is None else "backward_crops"
    keys: list[Work] = ["step", work]
    for panel, key in zip(axes, keys, strict=True):
        for name in names:
            points = [(one[key], mean(row_of(one, name) or [])) for one in evaluations]
            [line] = panel.plot(*zip(*points, strict=True), marker=".", label=name)
            panel.axhline(points[0][1] or 0, color=line.get_color(), linestyle=":", label=f"{name}, {baseline}")
        _boundaries(panel, evaluations, key)
    axes[0].set_ylabel("score, %")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=min(4, len(names)))
    return figure


def step_curves(evaluations: list[Evaluation], lines: Lines, series: dict[str, list[float | None]]) -> Figure:
    """Return one panel for each series, which has a value or None for each line of the log."""
    figure, axes = panels(len(series), height=2.6)
    steps = np.array([line["step"] for line in lines], dtype=float)
    for panel, (title, values) in zip(axes, series.items(), strict=True):
        points = np.column_stack([steps, np.array(values, dtype=float)])
        points = points[np.isfinite(points[:, 1])]
        if len(points) > POINTS:
            points = np.array([bin_.mean(0) for bin_ in np.array_split(points, POINTS)])
        panel.plot(*points.T, linewidth=0.9)
        panel.set_title(printable(title))
        _boundaries(panel, evaluations)
    return figure


def memory_contents(results: Results) -> Figure:
    figure, [axes] = panels(height=3.4)
    evaluations = results["evaluations"][:: -(1 + len(results["evaluations"]) // AREAS)][::-1]
    held = [one["memory"] for one in evaluations]
    counts = np.array(list(zip_longest(*held, fillvalue=0)))  # a stream that went on has more tasks than it had
    names = results["classes"] if results["labelled"] else [task["name"] for task in results["tasks"]]
    names = names if len(names) == len(counts) else [f"task {task}" for task in range(len(counts))]
    arrival = [label for labels in results["task_classes"] or [list(range(len(counts)))] for label in labels]
    few = len(arrival) <= NAMED
    palette = matplotlib.colormaps[("tab10" if len(arrival) <= 10 else "tab20") if few else "turbo"]
    bands = [counts[some].sum(0) for some in np.array_split(arrival, min(len(arrival), AREAS))]
    colours = palette(np.arange(len(bands)) if few else np.linspace(0, 1, len(bands)))
    areas = axes.stackplot([one["step"] for one in evaluations], bands, colors=colours)
    if few:
        labels = [printable(names[label])[:40] for label in arrival]
        figure.legend(areas[::-1], labels[::-1], loc="outside right center", ncols=1 + (len(labels) > 12))
    else:
        scale = matplotlib.cm.ScalarMappable(matplotlib.colors.Normalize(0, len(arrival) - 1), palette)
        figure.colorbar(scale, ax=axes, label="class, in order of arrival")
    axes.set(xlabel="optimiser step", ylabel="images in the memory")
    axes.margins(x=0)
    return figure


def rank_curve(results: Results) -> Figure:
    figure, [axes] = panels(height=2.4)
    axes.plot(
        *zip(*((one["step"], one["effective_rank"]) for one in results["evaluations"]), strict=True),
        marker=".",
    )
    axes.set(ylabel="effective rank", ylim=(0, None))
    _boundaries(axes, results["evaluations"])
    return figure
