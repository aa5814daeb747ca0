"""The list that `ucl-dist reproduce` prints: every published figure, ours beside it, and its cost on this machine."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from rich import box
from rich.segment import Segments
from rich.table import Table

from ucl_dist.config.layering import stacked
from ucl_dist.config.schema import Model, Train
from ucl_dist.config.validation import validated
from ucl_dist.engine.learner import place
from ucl_dist.engine.ranks import Ranks
from ucl_dist.models.resnet import ResNet
from ucl_dist.reporting.published import Row
from ucl_dist.runtime.console import console
from ucl_dist.runtime.storage import read_text
from ucl_dist.workflows.reproduce import mean_and_deviation

PETAFLOP = Path(__file__).with_name("row_petaflop.json")  # of one seed of each row, as tools/published.py counts it
FLOP_A_CROP = 3.33e9  # forward and backward through CIFAR's ResNet-18
CROPS = {"cpu": 32, "cuda": 1024}
SECONDS = 0.5
WIDEST = 200  # columns, so that a narrow terminal never cuts a name short


def flop_a_second(train: Train) -> tuple[float, str]:
    """Time CIFAR's ResNet-18 on the device at hand. Returns its speed, and the precision that it had."""
    ranks = Ranks(train)
    network = ResNet(Model())
    place(network, ranks.device, ranks.dtype)
    crops = torch.randn(CROPS[ranks.device.type], 32, 32, 3, dtype=ranks.compute_dtype, device=ranks.device)
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < SECONDS:
        start = time.perf_counter()
        with ranks.autocast(ranks.compute_dtype != ranks.dtype):
            network(crops.permute(0, 3, 1, 2)).sum().backward()
        float(network.conv1.weight.grad.sum())  # type: ignore[union-attr]  # which waits for a GPU
        times.append(time.perf_counter() - start)
    return len(crops) * FLOP_A_CROP / min(times), ranks.precision


def show_rows(rows: Sequence[Row], overrides: Sequence[str]) -> None:
    """`overrides` may set the precision or the device that the costs are for."""
    petaflop = json.loads(read_text(PETAFLOP))
    speeds: dict[Train, tuple[float, str]] = {}
    table = Table("name", "published", "measured by us", "time here", box=box.SIMPLE_HEAD)
    for row in rows:
        keys = [key for key in (*row.keys, *overrides) if key.startswith("train.")]
        train = validated(Train, stacked([], keys).tree.get("train", {}), "train.")
        speed, precision = speeds[train] = speeds.get(train) or flop_a_second(train)
        ours = mean_and_deviation(row.measured.accuracies) if row.measured else "no"
        table.add_row(row.name, row.figure or "-", ours, f"{_in_words(petaflop[row.name] * 1e15 / speed)}, {precision}")
    console.print(Segments(console.render(table, console.options.update_width(WIDEST))))
    console.print(
        "Accuracy in percent, with forgetting in brackets. To train and score a row: ucl-dist reproduce NAME\n"
        "A time is for one seed: the row's arithmetic, at the speed that a ResNet-18 just had on this machine.\n"
        "Small steps cannot keep a GPU at that speed. `ucl-dist plan NAME` estimates a GPU's time for them."
    )


def _in_words(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(1, round(seconds / 60))} min"
