"""All of Seq-CIFAR-10 as one command, with start-up, evaluations and the report."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import command_seconds
from benchmarks.timing import sized
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.sources.layouts.generated import textures
from ucl_dist.evaluation.records import figure_of, summaries
from ucl_dist.experiments.loading import load_config
from ucl_dist.experiments.runs import Run

RECORDS = 10_000  # in each of CIFAR-10's six files


def seq_cifar10(root: Path | None, work: Path) -> dict[str, Any]:
    """On generated images in CIFAR's format, unless `root` has the real ones. Shards are built beforehand."""
    keys = [f"data.root={root or _generated(work / 'cifar10')}", f"data.shards={work / 'shards-cifar10'}"]
    prepare(load_config(["cifar10_seq"], keys).data)
    presets = sized(["-c", "cifar10_seq"], ["-c", "cifar10_seq", "-c", "debug"])
    seconds = command_seconds("ucl_dist", "train", *presets, *keys, f"run_dir={work / 'cifar10-run'}")
    results = Run(work / "cifar10-run").results()
    scores = {key: figure_of(summaries(results)["all_classes"], key) for key in ("accuracy", "forgetting", "untrained")}
    return {"seconds": seconds, "crops": results["crops"], **(scores if root else {})}


def _generated(folder: Path) -> Path:
    folder.mkdir()
    images = np.concatenate([*textures("bench", sized(RECORDS // 8, 5)).values()]).transpose(0, 3, 1, 2)
    images = np.resize(images, (RECORDS, images[0].size))
    records = np.column_stack([(np.arange(RECORDS) % 10).astype(np.uint8), images])
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        records.tofile(folder / f"{name}.bin")
    return folder
