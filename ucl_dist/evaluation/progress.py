"""What each task did to the encoder: the `tasks` section of results.json."""

from ucl_dist.data.samples import Samples
from ucl_dist.evaluation import change
from ucl_dist.evaluation.metrics import mean
from ucl_dist.evaluation.records import Evaluation, TaskReport, row_of


def after_task(
    evaluation: Evaluation, last: Evaluation, start: Evaluation, samples: Samples, protocol: str | None
) -> TaskReport:
    """`last` is the evaluation after the task before, or the start's. Without labels there is no protocol."""
    row = evaluation["row"] or 0
    report: TaskReport = {
        "name": samples.task_names[row] if samples.task_names else str(row),
        "accuracy": None,
        "from_start": None,
        "from_last": None,
        "lost_most": None,
        "effective_rank": evaluation["effective_rank"],
        "drift": evaluation.get("drift"),
        "alarm": None,
    }
    if protocol:
        test = samples.test
        now, before, first = (change.unpacked(one["right"], len(test)) for one in (evaluation, last, start))
        report["accuracy"] = mean(row_of(evaluation, protocol) or [])
        report["from_start"] = change.paired(now - first, samples.column_of(test))
        report["from_last"] = change.paired(now - before, samples.column_of(test))
        report["lost_most"] = change.lost_most(now - first, samples.labels[test], samples.classes)
    fall = change.BELOW_START if change.is_clearly_a_fall(report["from_start"]) else None
    report["alarm"] = change.COLLAPSED if change.has_collapsed(evaluation, start) else fall
    return report


def after_each_task(evaluations: list[Evaluation], samples: Samples, protocol: str | None) -> list[TaskReport]:
    start = evaluations[0]
    rows = [one for one in evaluations if one["row"] is not None]
    return [after_task(one, last, start, samples, protocol) for one, last in zip(rows, [start, *rows], strict=False)]
