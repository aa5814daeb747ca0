"""Summaries of an accuracy matrix. Row i is the state after task i, and column j the score on task j."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

Row = Sequence[float | None]


def mean(values: Row) -> float | None:
    """Of those that are defined."""
    defined = [value for value in values if value is not None]
    return fmean(defined) if defined else None


def _difference(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b


def forgetting(matrix: Sequence[Row]) -> float | None:
    """Cheng et al., equation 14: a task's best score in any row less its last, over all tasks but the last."""
    columns = [[value for value in column if value is not None] for column in zip(*matrix, strict=True)]
    return mean([max(column) - column[-1] for column in columns[:-1]])


def backward_transfer(matrix: Sequence[Row]) -> float | None:
    """A task's last score less its score just after it was learned."""
    return mean([_difference(matrix[-1][j], matrix[j][j]) for j in range(len(matrix) - 1)])


def forward_transfer(matrix: Sequence[Row], untrained: Row) -> float | None:
    """A task's score just before it is learned, less the untrained encoder's."""
    return mean([_difference(matrix[j - 1][j], untrained[j]) for j in range(1, len(matrix))])


def summarise(matrix: Sequence[Row], untrained: Row, sequential: bool, can_forget: bool) -> dict[str, Any]:
    """`sequential`: row j is when task j was learned. Accuracy is equation 13, the mean over tasks."""
    return {
        "accuracy": mean(matrix[-1]),
        "forgetting": forgetting(matrix) if sequential and can_forget else None,
        "untrained": mean(untrained),
        "backward_transfer": backward_transfer(matrix) if sequential and can_forget else None,
        "forward_transfer": forward_transfer(matrix, untrained) if sequential else None,
        "average_accuracy": mean([mean(row) for row in matrix]),
        "matrix": [list(row) for row in matrix],
        "untrained_row": list(untrained),
    }
