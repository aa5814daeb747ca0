"""A stream of a thousand small tasks, as a folder of that many classes gives by default."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from PIL import Image

from benchmarks.timing import sized
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.experiments.loading import load_config
from ucl_dist.workflows.loop import Loop
from ucl_dist.workflows.training import train


def thousand_tasks(work: Path) -> dict[str, Any]:
    """At `debug` size, where a step is cheapest and saving weighs most. A task is 4 images, and one more is scored."""
    rng = np.random.default_rng(0)
    for task in range(sized(1000, 4)):
        (work / "many" / str(task)).mkdir(parents=True)
        for i in range(5):
            Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(work / "many" / str(task) / f"{i}.png")
    keys = [f"data.root={work / 'many'}", f"data.shards={work / 'many-shards'}", f"run_dir={work / 'many-run'}"]
    keys += ["data.size=8", "stream.batch=4", "stream.repeats=1", "eval.bank_per_class=1", "eval.batch=1000"]
    laps: list[float] = []

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            start = time.perf_counter()
            function(*args, **kwargs)
            laps.append(time.perf_counter() - start)

        return call

    start = time.perf_counter()
    with patch.object(Loop, "_save", timed(Loop._save)), patch.object(Manifest, "save", timed(Manifest.save)):
        manifest = train(load_config(["folder_seq", "debug"], keys)).manifest()
    seconds = time.perf_counter() - start
    assert manifest is not None
    shares = [entry.shard.size / (2 * 3 * entry.pixels + 2**16) for entry in manifest.entries if entry.shard]
    return {"seconds": seconds, "saving_seconds": sum(laps), "worst_shard": max(shares, default=None)}
