"""The parts of the benchmark, each under its dotted name."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import footprints, stages, steps, waits
from benchmarks.gpu_tests import gpu_tests
from benchmarks.many_tasks import thousand_tasks
from benchmarks.scale_out import scale_out
from benchmarks.scoring import scoring
from benchmarks.timing import GPU, TOY
from benchmarks.whole_run import seq_cifar10
from benchmarks.workloads import WORKLOADS
from ucl_dist.runtime.errors import unknown

Parts = dict[str, Callable[[], Any]]

# These run only if they are named, or at the toy size.
SLOW = ("probe", "paper_step", *(["memory", "start", "tasks"] if GPU else ["cifar10"]))


def all_parts(work: Path, cifar10: Path | None, measured: dict[str, Any]) -> Parts:
    """Some parts relate their figures to the steps that have been `measured` before them."""
    timed = {name: step for name, step in measured.get("steps", {}).items() if "ours" in step}
    speeds = {name: step["ours"] for name, step in timed.items()}
    step_seconds = {name: step["crops"] / step["ours"] for name, step in timed.items()}
    return {
        "cifar10": partial(seq_cifar10, cifar10, work),
        **{f"steps.{name}": partial(steps.measure, workload, work) for name, workload in WORKLOADS.items()},
        "scoring": partial(scoring, work, speeds.get("mcc_224")),
        **{
            f"waits.{wait}.{size}": partial(waits.measure, wait, size, work)
            for wait, (library, _, inputs) in waits.WAITS.items()
            for size in inputs
            if importlib.util.find_spec(library)
        },
        **{f"views.{size}": partial(stages.viewing, size, work) for size in (32, 224)},
        **{f"reads.{size}": partial(stages.reading, size, work) for size in (32, 224)},
        "eviction": partial(stages.eviction, step_seconds.get("small")),
        "knn": stages.neighbours,
        "scale_out": partial(scale_out, WORKLOADS["mcc_224"], work, step_seconds.get("mcc_224") if GPU else None),
        "start": footprints.start_up,
        "memory.eviction_gib": footprints.large_eviction_gib,
        "memory.bank_gib": footprints.large_bank_gib,
        "memory.fifty_tasks": partial(footprints.over_fifty_tasks, work),
        "probe": footprints.large_probe,
        "tasks": partial(thousand_tasks, work),
        "paper_step": partial(footprints.paper_step, work),
        "tests": partial(gpu_tests, work),
    }


def chosen(parts: Parts, only: Sequence[str] | None) -> list[str]:
    """In the order of `only`, where `steps` stands for every part whose name begins so."""
    if not only:
        return [name for name in parts if name != "tests" and (TOY or name.partition(".")[0] not in SLOW)]
    names = []
    for word in only:
        matching = [name for name in parts if f"{name}.".startswith(f"{word}.")]
        if not matching:
            raise unknown("part", word, list(parts))
        names += matching
    return list(dict.fromkeys(names))
