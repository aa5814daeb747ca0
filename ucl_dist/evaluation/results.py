"""The `knn` and `linear` sections of results.json: each protocol's summaries, and why some cannot be measured."""

from typing import Any

from ucl_dist.config import Config
from ucl_dist.data.samples import Samples
from ucl_dist.evaluation.change import Evaluation, has_collapsed
from ucl_dist.evaluation.metrics import (
    LINEAR,
    PROTOCOLS,
    backward_transfer,
    forgetting,
    mean,
    summarise,
    with_papers_forgetting,
)

OF_CHANGE = ("forgetting", "backward_transfer", "forward_transfer")


def summary_of(name: str, evaluations: list[Evaluation], config: Config, samples: Samples) -> dict[str, Any] | None:
    """Of one protocol, if it is defined. The first evaluation is the starting encoder's."""
    start = evaluations[0]
    rows = [one for one in evaluations if one["row"] is not None]
    if rows[-1].get(name) is None:
        return None
    matrix = [one[name] for one in rows]
    # In the end every class has been seen, so that is the starting score to compare with.
    summary = summarise(matrix, start["all_classes" if name == "seen_classes" else name])
    if samples.groups and samples.groups != samples.task_names:
        newest = (samples.task_names or [""])[-1]
        summary["forgetting"] = forgetting(matrix, [j for j, group in enumerate(samples.groups) if group != newest])
    if name == "seen_classes":
        frozen = start["seen_matrix"]
        summary["untrained_forgetting"] = forgetting(frozen)
        summary["untrained_backward_transfer"] = backward_transfer(frozen)
        summary["untrained_average_accuracy"] = mean([mean(row) for row in frozen])
    if name == LINEAR:
        so_far = [one["linear_seen"] for one in rows] if "linear_seen" in start else None
        summary["seen_matrix"] = so_far
        summary["seen_average_accuracy"] = mean([mean(row) for row in so_far or []])
        summary["untrained_seen_average_accuracy"] = mean([mean(row) for row in start.get("linear_seen_matrix", [])])
    undefined = _undefined(start, rows, config, samples)
    summary = {**summary, **dict.fromkeys(undefined), "undefined": undefined, **settings_of(name, config, samples)}
    return with_papers_forgetting(summary, config.paper, start)


def settings_of(protocol: str, config: Config, samples: Samples) -> dict[str, Any]:
    """`k` is how many neighbours could vote."""
    columns = "tasks" if samples.tasks_own_classes else "groups"
    mean_over = {"mean_over": columns if samples.columns > 1 else "images"}
    if protocol not in PROTOCOLS:
        return mean_over
    banks = samples.by_column(samples.bank) if protocol == "within_task" else [samples.bank]
    return {"k": min(config.eval.k, max(map(len, banks))), "temperature": config.eval.temperature, **mean_over}


def _undefined(start: Evaluation, rows: list[Evaluation], config: Config, samples: Samples) -> dict[str, str]:
    """Each summary that would mislead or has no meaning, with the reason. Later reasons come first."""
    steps = [one["step"] for one in rows]
    has_no_columns = not samples.tasks_own_classes and not samples.groups
    rules = [
        (["forward_transfer"], steps[0] == 0, "the first task ended before the first step"),
        (OF_CHANGE[1:], bool(samples.groups) and samples.groups != samples.task_names, "the groups are not the tasks"),
        (OF_CHANGE, len(set(steps)) < len(steps), "some tasks share an encoder, since no step lies between their ends"),
        (OF_CHANGE[:2], start["all_classes"] is None, "each task has a network of its own"),
        (OF_CHANGE, has_collapsed(rows[-1], start), "the features collapsed"),
        (OF_CHANGE, has_no_columns, "the test images are one group"),
        (OF_CHANGE, len(rows) == 1, "there is one task"),
        (OF_CHANGE, config.joint, "all tasks are learned together"),
    ]
    return {key: reason for keys, applies, reason in rules if applies for key in keys}
