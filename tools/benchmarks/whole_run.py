"""All of Seq-CIFAR-10 as one command, with start-up, evaluations and the report."""

import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from ucl_dist.data.shards.build import prepare
from ucl_dist.data.sources.layouts.generated import textures
from ucl_dist.experiments.loading import load_config
from ucl_dist.experiments.runs import Run


def seq_cifar10(root: Path | None, work: Path) -> dict[str, Any]:
    """On generated images in CIFAR's format, unless `root` has the real ones. Shards are built beforehand."""
    keys = [f"data.root={root or _generated(work / 'cifar10')}", f"data.shards={work / 'shards-cifar10'}"]
    prepare(load_config(["cifar10_seq"], keys).data)
    command = [sys.executable, "-m", "ucl_dist", "train", "-c", "cifar10_seq", *keys]
    start = time.perf_counter()
    subprocess.run([*command, f"run_dir={work / 'cifar10-run'}"], check=True)
    seconds = time.perf_counter() - start
    results = Run(work / "cifar10-run").results()
    scores = {key: results["knn"]["all_classes"][key] for key in ("accuracy", "forgetting", "untrained")}
    return {"seconds": seconds, "crops": results["crops"], **(scores if root else {})}


def _generated(folder: Path) -> Path:
    folder.mkdir()
    images = np.concatenate([*textures("bench", 1250).values()]).transpose(0, 3, 1, 2).reshape(10_000, -1)
    records = np.column_stack([(np.arange(10_000) % 10).astype(np.uint8), images])
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        records.tofile(folder / f"{name}.bin")
    return folder
