"""`ucl-dist preview`: what a config will train on."""

import logging
import math
from contextlib import closing
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ucl_dist.config import Config
from ucl_dist.data.frames import read_frames
from ucl_dist.data.samples import Samples, grouped, select
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.streams import Stream
from ucl_dist.data.views.augmentation import random_views
from ucl_dist.data.views.pixels import Pixels
from ucl_dist.data.views.recipes import DRAWS, central_recipes
from ucl_dist.data.views.render import render
from ucl_dist.reporting.figures import NAMED, style
from ucl_dist.runtime.console import printable
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.seeds import generator
from ucl_dist.runtime.storage import replacing

log = logging.getLogger(__name__)

IMAGES = 6
VIEWS = 10
DOTS = 20_000
EXAMPLES = 4  # of a task or a class, side by side in a strip
STRIPS = 5  # in a row
MOST_STRIPS = 1200
TILE = 48
CELL = TILE + 20, EXAMPLES * TILE + 12  # a strip's height and width, with its title and margin


def write_preview(config: Config, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".pdf", ".svg", ".jpg"):
        raise UserError(f"--out {path}: end the name in .png, .jpg, .pdf or .svg.")
    data = config.data.model_copy()
    data._accounts_in_full = True
    prepared = prepare(data)
    samples = select(prepared.manifest, config)
    log.info("%s", samples.describe())
    order = Stream(config, samples.train, labels=samples.labels, frames=read_frames(config, prepared)).first_pass()
    names = [printable(name)[:24] for name in samples.classes] if samples.labelled else _task_names(samples)
    groups = (samples.labels if samples.labelled else samples.tasks)[order]
    shown = np.linspace(0, len(order) - 1, IMAGES).astype(int)
    with closing(Pixels(prepared, torch.device("cpu"), workers=1)) as pixels:
        grid = _grid(config, pixels, order[shown])
        examples = _examples(samples)
        sheet = _sheet(config, pixels, [ids for _, ids in examples])

    with style():
        inches = 0.3 + 9 * sheet.shape[0] / sheet.shape[1]
        figure = Figure((10, 9.5 + inches), layout="constrained")
        top, bottom, below = figure.subplots(3, height_ratios=[5.7, 3.8, inches])
        _draw_sheet(below, sheet, [title for title, _ in examples])
        top.imshow(grid)
        top.set_title(f"As evaluation sees an image, then {VIEWS} training views of it")
        top.set_yticks((np.arange(IMAGES) + 0.5) * len(grid) / IMAGES, [names[group] for group in groups[shown]])
        top.set_xticks([])
        arrival = [label for labels in samples.task_classes or [[*range(len(names))]] for label in labels]
        places = np.linspace(0, len(order) - 1, min(DOTS, len(order))).astype(int)
        tasks = samples.tasks[order[places]] % 10
        bottom.scatter(
            places,
            np.argsort(arrival)[groups[places]],
            c=tasks,
            cmap="tab10",
            vmin=0,
            vmax=10,
            marker="|",
            s=20,
        )
        bottom.set(xlabel="images so far" + (", in one epoch a task" if config.stream.epochs > 1 else ""))
        bottom.set_title("Classes along the stream, coloured by task")
        bottom.xaxis.set_major_formatter(EngFormatter(sep=""))
        if len(names) <= NAMED:
            bottom.set_yticks(range(len(names)), [names[label] for label in arrival])
        else:
            bottom.set_ylabel("class, in order of arrival")
            bottom.yaxis.set_major_locator(MaxNLocator(integer=True))
        with replacing(path) as partial:
            figure.savefig(partial, format=path.suffix[1:].lower(), dpi=110)


def _task_names(samples: Samples) -> list[str]:
    return [printable(name)[:24] for name in samples.task_names or []] or [
        f"task {t}" for t in range(len(samples.train))
    ]


def _examples(samples: Samples) -> list[tuple[str, np.ndarray]]:
    """Return the title and the ids of each task and class. Tasks of one class are left to that class."""
    has_own_images = samples.task_classes is None or any(len(labels) > 1 for labels in samples.task_classes)
    tasks = zip(_task_names(samples), samples.train, strict=True) if has_own_images else []
    classes = grouped(samples.bank, samples.labels) if len(samples.bank) else []
    titled = [*tasks, *((printable(samples.classes[samples.labels[ids[0]]])[:24], ids) for ids in classes)]
    return [(f"{name} ({len(ids):,})", ids) for name, ids in titled]


def _sheet(config: Config, pixels: Pixels, groups: list[np.ndarray]) -> np.ndarray:
    """Return one picture with a strip of examples for each group, and room for a title above each strip."""
    views = config.views.model_copy(update={"mean": (0, 0, 0), "std": (1, 1, 1)})
    groups = groups[:MOST_STRIPS]
    sheet = np.ones((math.ceil(len(groups) / STRIPS) * CELL[0], STRIPS * CELL[1], 3), np.float32)
    for number, ids in enumerate(groups):
        images = pixels.get(ids[np.unique(np.linspace(0, len(ids) - 1, EXAMPLES).astype(int))])
        tiles = render(images, central_recipes(images, config.eval.crop), views, TILE, torch.float32)
        strip = tiles.clamp(0, 1).permute(2, 0, 3, 1).flatten(1, 2).numpy()
        row, column = divmod(number, STRIPS)
        bottom, left = (row + 1) * CELL[0], column * CELL[1]
        sheet[bottom - TILE : bottom, left : left + strip.shape[1]] = strip
    return sheet


def _draw_sheet(axes: Axes, sheet: np.ndarray, titles: list[str]) -> None:
    axes.imshow(sheet)
    axes.set_axis_off()
    which = "each task and class" if len(titles) <= MOST_STRIPS else f"the first {MOST_STRIPS:,} tasks and classes"
    axes.set_title(f"Examples of {which}")
    for number, title in enumerate(titles[:MOST_STRIPS]):
        row, column = divmod(number, STRIPS)
        axes.text(column * CELL[1], (row + 1) * CELL[0] - TILE - 4, title, fontsize=7, parse_math=False)


def _grid(config: Config, pixels: Pixels, ids: np.ndarray) -> np.ndarray:
    views = config.views.model_copy(update={"mean": (0, 0, 0), "std": (1, 1, 1)})
    images = pixels.get(ids)
    size = config.data.size
    columns = [render(images, central_recipes(images, config.eval.crop), views, size, torch.float32)]
    mean, std = (torch.tensor(values)[:, None, None] for values in (config.views.mean, config.views.std))
    spans = cycle([span for span in config.views.spans(size) for _ in span.numbers])
    for draws, span in zip(generator(config.seed, "preview").random((VIEWS, len(ids), DRAWS)), spans, strict=False):
        crops = mean + std * random_views(images, draws, span.views, span.size, torch.float32)
        columns.append(torch.nn.functional.pad(crops, [0, size - span.size] * 2, value=1))
    tiles = torch.stack(columns, dim=1).clamp(0, 1)
    tiles = torch.nn.functional.pad(tiles, [max(1, size // 32)] * 4, value=1)
    return tiles.permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1).numpy()
