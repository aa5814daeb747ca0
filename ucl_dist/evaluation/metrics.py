"""Summaries of an accuracy matrix. Row i is the state after task i, and column j the score on task j."""

from collections.abc import Collection, Sequence
from statistics import fmean

from ucl_dist.evaluation.records import Measured, Summary

Row = Sequence[float | None]
CHENG, CHAUDHRY = "Cheng et al.", "Chaudhry et al."
# The formulas for forgetting. A summary names its own, unless that is Cheng et al.'s.
FORMULAS = {
    CHENG: "a task's best score at any time, less its last",
    CHAUDHRY: "a task's best score from its training until before the last task, less its last",
}


def headline(wanted: str, defined: Collection[str]) -> str | None:
    """Return the config's choice of protocol, unless the run leaves that undefined. Without labels there is none."""
    return next((name for name in (wanted, "all_classes", "within_task") if name in defined), None)


def mean(values: Row) -> float | None:
    """Return the mean of the values that are defined."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def _difference(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b


def forgetting(matrix: Sequence[Row], over: Sequence[int] | None = None) -> float | None:
    """Follow Cheng et al.'s equation 14: a task's best score in any row less its last, over all but the last task.

    `over` names other columns.
    """
    columns = [[value for value in column if value is not None] for column in zip(*matrix, strict=True)]
    chosen = columns[:-1] if over is None else [columns[j] for j in over]
    return mean([max(column) - column[-1] for column in chosen if column])


def forgetting_since_learned(matrix: Sequence[Row]) -> float | None:
    """Follow Chaudhry et al.: a task's best score from its own row to the last but one, less its last score.

    It is the mean over all tasks but the last, and is negative where later tasks help.
    """
    *earlier, last = matrix
    peaks = [max((v for row in earlier[j:] if (v := row[j]) is not None), default=None) for j in range(len(earlier))]
    return mean([_difference(peak, score) for peak, score in zip(peaks, last, strict=False)])


def with_papers_forgetting(summary: Summary, paper: str | None, start: Measured) -> Summary:
    """Return a protocol's summary with the forgetting of its benchmark's paper. `start` is the first evaluation."""
    columns_are_tasks = summary.get("backward_transfer") is not None
    if paper != "budget" or not columns_are_tasks:
        return summary
    restated: Summary = {"forgetting": forgetting_since_learned(summary["matrix"]), "forgetting_as_in": CHAUDHRY}
    if summary.get("untrained_forgetting") is not None:
        restated["untrained_forgetting"] = forgetting_since_learned(start["seen_matrix"])
    return {**summary, **restated}


def forgetting_words(summary: Summary) -> str:
    """Say which formula a summary's forgetting has."""
    source = summary.get("forgetting_as_in", CHENG)
    return f"as in {source}: {FORMULAS[source]}"


def backward_transfer(matrix: Sequence[Row]) -> float | None:
    """A task's last score less its score just after it was learned."""
    return mean([_difference(matrix[-1][j], matrix[j][j]) for j in range(len(matrix) - 1)])


def forward_transfer(matrix: Sequence[Row], untrained: Row) -> float | None:
    """A task's score just before it is learned, less the untrained encoder's."""
    return mean([_difference(matrix[j - 1][j], untrained[j]) for j in range(1, len(matrix))])


def summarise(matrix: Sequence[Row], untrained: Row) -> Summary:
    """Accuracy is equation 13, the mean over tasks. The measures of change need a column for each row."""
    is_square = len(matrix) == len(untrained)
    return {
        "accuracy": mean(matrix[-1]),
        "forgetting": forgetting(matrix) if is_square else None,
        "untrained": mean(untrained),
        "backward_transfer": backward_transfer(matrix) if is_square else None,
        "forward_transfer": forward_transfer(matrix, untrained) if is_square else None,
        "average_accuracy": mean([mean(row) for row in matrix]),
        "matrix": [list(row) for row in matrix],
        "untrained_row": list(untrained),
    }
