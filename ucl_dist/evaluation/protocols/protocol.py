"""The interface of a protocol: a way to score an encoder by its features."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ucl_dist import config
from ucl_dist.evaluation.change import packed
from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.knn import Bank
from ucl_dist.evaluation.records import ACCURACY, Keys, Row
from ucl_dist.runtime.errors import UserError

Entries = dict[str, Any]  # of an evaluation
Predict = Callable[[Tensor, Bank, int], np.ndarray]  # from queries, this rank's share of a bank, and its whole size
RIGHT = "right of "  # followed by a protocol's name, the entry that says which test images it gets right


class Protocol:
    """A subclass defines `score`. The first line of its docstring describes it in tables, and may hold {options}."""

    Options: ClassVar[type[config.Options]] = config.Options
    measure: ClassVar[str] = ACCURACY  # the title of its column. Only an accuracy is ranked, or has forgetting
    revision: ClassVar[int] = 1

    def __init__(self, options: Any, objective: Any) -> None:
        """`objective` is the class of the run's objective."""
        self.options = options

    @property
    def words(self) -> str:
        words = inspect.cleandoc(type(self).__doc__ or self.measure).partition("\n")[0].rstrip(".")
        for name, value in self.options:
            words = words.replace(f"{{{name}}}", str(value))
        return words

    @property
    def setting(self) -> Keys:
        """Return the options that must be equal for two runs' scores to share a column."""
        return self.options.model_dump(mode="json")

    def score(self, features: Features) -> float | Row | np.ndarray:
        """Return one number, a list with one for each column, or an array that says which test images are right."""
        raise NotImplementedError

    def entries(self, name: str, features: Features) -> Entries:
        found = self.score(features)
        is_per_image = (
            isinstance(found, np.ndarray) and found.dtype == bool and found.shape == features.test_labels.shape
        )
        if isinstance(found, np.ndarray) and is_per_image:
            return {name: features.by_column(found), RIGHT + name: packed(found)}
        row = found if isinstance(found, list) else [found]
        if len(row) not in (1, features.samples.columns) or not all(one is None or _is_number(one) for one in row):
            raise UserError(
                f"The protocol {name} must give a finite number, a list of {features.samples.columns} of them, "
                "or a NumPy array with a bool for each test image."
            )
        return {name: [None if one is None else float(one) for one in row]}


def _is_number(value: Any) -> bool:
    return np.ndim(value) == 0 and bool(np.isfinite(float(value)))


def are_right(features: Features, predict: Predict, queries: Tensor, bank: Bank, first: int, stop: int) -> np.ndarray:
    """Classify the test images of these columns among the bank's images of the same columns."""
    voters = np.concatenate(features.samples.by_column(features.samples.bank)[first:stop])
    rows = slice(*np.searchsorted(features.test_columns, [first, stop]))
    if rows.start == rows.stop:
        return np.zeros(0, bool)
    return predict(queries[rows], bank.between(voters[0], voters[-1]), len(voters)) == features.test_labels[rows]


def classify(features: Features, predict: Predict, queries: Tensor, bank: Bank, names: tuple[str, str, str]) -> Entries:
    """Classify among all classes and, where tasks have their own, among the classes so far.

    `names` are for those two rows, and for the starting encoder's matrix of the second after every task.
    """
    samples = features.samples
    among_all, so_far, matrix = names
    right = are_right(features, predict, queries, bank, 0, samples.columns)

    def seen_row(tasks: int) -> Row:
        some = right if tasks >= samples.columns else are_right(features, predict, queries, bank, 0, tasks)
        return features.by_column(some, slice(len(some)))

    entries: Entries = {among_all: features.by_column(right), RIGHT + among_all: packed(right)}
    if samples.tasks_own_classes and not features.encoding.config.joint:
        entries[so_far] = seen_row(features.seen) if features.seen else None
        if not features.seen:
            entries[matrix] = [seen_row(task + 1) for task in range(samples.columns)]
    return entries
