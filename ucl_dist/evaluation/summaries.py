"""From a run's evaluations to each protocol's summary, with the reason for each figure that cannot be measured."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from ucl_dist.config import Config
from ucl_dist.data.samples import Samples
from ucl_dist.evaluation.change import has_collapsed
from ucl_dist.evaluation.metrics import backward_transfer, forgetting, mean, summarise, with_papers_forgetting
from ucl_dist.evaluation.records import ACCURACY, KNN, Evaluation, Matrix, Measured, Summary, row_of

OF_CHANGE = ("forgetting", "backward_transfer", "forward_transfer")


def of_a_run(
    name: str, about: Summary, evaluations: list[Evaluation], config: Config, samples: Samples
) -> Summary | None:
    """Summarise a protocol if it is defined. `about` describes it. The first evaluation is the starting encoder's."""
    start = evaluations[0]
    rows = [one for one in evaluations if one["row"] is not None]
    matrix = _matrix(rows, name)
    if not matrix:
        return None
    # In the end every class has been seen, so that is the starting score to compare with.
    summary = summarise(matrix, row_of(start, "all_classes" if name == "seen_classes" else name) or [None])
    undefined = _undefined(start, rows, config, samples)
    if about.get("measure", ACCURACY) != ACCURACY or len(matrix[0]) != samples.columns:
        undefined = dict.fromkeys(OF_CHANGE, "the protocol gives no accuracy for each task")
    elif samples.groups and samples.groups != samples.task_names:
        newest = (samples.task_names or [""])[-1]
        summary["forgetting"] = forgetting(matrix, [j for j, group in enumerate(samples.groups) if group != newest])
    if name == "seen_classes":
        frozen = start["seen_matrix"]
        summary["untrained_forgetting"] = forgetting(frozen)
        summary["untrained_backward_transfer"] = backward_transfer(frozen)
        summary["untrained_average_accuracy"] = _mean_of_rows(frozen)
    if name not in KNN:
        summary["seen_matrix"] = _matrix(rows, f"{name}_seen") or None
        summary["seen_average_accuracy"] = _mean_of_rows(summary["seen_matrix"] or [])
        frozen = cast(Mapping[str, Any], start).get(f"{name}_seen_matrix", [])
        summary["untrained_seen_average_accuracy"] = _mean_of_rows(frozen)
    summary = {**summary, **cast(Summary, dict.fromkeys(undefined)), "undefined": undefined, **about}
    return with_papers_forgetting(summary, config.paper, start)


def of_one_encoder(name: str, about: Summary, own: Measured, start: Measured, seen: int) -> Summary | None:
    """Summarise a protocol's scores of an encoder that has learned `seen` tasks, beside the starting encoder's."""
    row = row_of(own, name)
    if not row:
        return None
    before = start["seen_matrix"][seen - 1] if name == "seen_classes" else row_of(start, name)
    return {"accuracy": mean(row), "forgetting": None, "untrained": mean(before or []), "by_task": row, **about}


def settings_of(name: str, config: Config, samples: Samples) -> Summary:
    """Return what a score's mean is over and, for kNN, how many neighbours could vote."""
    columns = "tasks" if samples.tasks_own_classes else "groups"
    mean_over = columns if samples.columns > 1 else "images"
    if name not in KNN:
        return {"mean_over": mean_over}
    banks = samples.by_column(samples.bank) if name == "within_task" else [samples.bank]
    k = min(config.eval.k, max(map(len, banks)))
    return {"k": k, "temperature": config.eval.temperature, "mean_over": mean_over}


def _matrix(rows: Sequence[Measured], name: str) -> Matrix:
    """Return a row for each evaluation, or none at all unless each has one."""
    found = [row for one in rows if (row := row_of(one, name))]
    return found if len(found) == len(rows) else []


def _mean_of_rows(matrix: Matrix) -> float | None:
    return mean([mean(row) for row in matrix])


def _undefined(start: Evaluation, rows: list[Evaluation], config: Config, samples: Samples) -> dict[str, str]:
    """Give the reason for each figure that would mislead or has no meaning. Later reasons come first."""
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
