"""Sample ids, and which of them a run trains on, votes with and is scored on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ucl_dist.config import Config
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.sources.catalog import UNLABELLED
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.seeds import generator


@dataclass(frozen=True)
class Samples:
    """An id is an image's place among all the manifest's parts, so ascending ids go task by task."""

    classes: list[str]
    labels: np.ndarray  # by id
    tasks: np.ndarray  # by id
    train: list[np.ndarray]  # ids, for each task
    bank: np.ndarray  # ids
    test: np.ndarray  # ids
    tasks_own_classes: bool

    @property
    def columns(self) -> int:
        """The groups of test images that are scored apart."""
        return len(self.train) if self.tasks_own_classes else 1

    @property
    def labelled(self) -> bool:
        """Whether the training images have labels."""
        return bool(self.labels[self.train[0][0]] != UNLABELLED)

    @property
    def task_classes(self) -> list[list[int]] | None:
        """The labels of each task, if tasks have classes of their own."""
        return [np.unique(self.labels[ids]).tolist() for ids in self.train] if self.tasks_own_classes else None

    @property
    def within_task(self) -> bool:
        """Whether every task has classes of its own to tell apart."""
        return all(len(labels) > 1 for labels in self.task_classes or [[]])

    def describe(self) -> str:
        images = (
            f"{sum(map(len, self.train)):,} training images in {len(self.train)} tasks, {len(self.test):,} to score"
        )
        return f"{images}; {len(self.classes)} classes: {listing(self.classes)}."

    def column_of(self, ids: np.ndarray) -> np.ndarray:
        return self.tasks[ids] if self.tasks_own_classes else np.zeros_like(ids)


# Puts ascending ids into groups, each in a random order. It takes the group and the task of every id, the groups'
# names, a seed and a purpose.
Drawing = Callable[[np.ndarray, np.ndarray, np.ndarray, list[str], int, str], list[np.ndarray]]


def by_class(
    ids: np.ndarray, groups: np.ndarray, tasks: np.ndarray, names: list[str], seed: int, purpose: str
) -> list[np.ndarray]:
    """A class's order depends on its own name and images alone. Each task holds out its own validation images."""
    shuffled = []
    for group in grouped(ids, groups):
        lots = generator(seed, f"{purpose} {names[groups[group[0]]]}").random(len(group))
        group = group[lots.argsort()]
        shuffled += grouped(group, tasks) if purpose == "validation" else [group]
    return shuffled


def grouped(ids: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """A group for each key, in which the ids keep their order."""
    ids = ids[np.argsort(keys[ids], kind="stable")]
    return np.split(ids, np.flatnonzero(np.diff(keys[ids])) + 1)


def select(manifest: Manifest, config: Config, drawing: Drawing = by_class) -> Samples:
    data = config.data
    parts = manifest.entries
    sizes = [sum(count for _, count in part.runs) for part in parts]
    labels = np.concatenate([part.labels for part in parts])
    tasks = np.repeat([part.task for part in parts], sizes)
    splits = np.repeat([("train", "bank", "test").index(part.split) for part in parts], sizes)
    train, labelled, test = (np.flatnonzero(splits == split) for split in range(3))
    # For `per_class`, the images of an unlabelled task count as a class.
    groups = np.where(labels == UNLABELLED, len(manifest.classes) + tasks, labels)
    names = [*manifest.classes, *(f"task {task}" for task in range(manifest.tasks))]

    def shuffled_groups(ids: np.ndarray, purpose: str) -> list[np.ndarray]:
        return drawing(ids, groups, tasks, names, data.split_seed, purpose)

    def at_most(ids: np.ndarray, count: int | None, purpose: str) -> np.ndarray:
        if count is None:
            return ids
        return np.sort(np.concatenate([group[:count] for group in shuffled_groups(ids, purpose)]))

    train = at_most(train, data.per_class, "per class")
    bank = labelled if len(labelled) else train
    if data.validation:
        classes = shuffled_groups(bank, "validation")
        for group in classes:
            if len(group) < 2:
                name = manifest.classes[labels[group[0]]]
                raise UserError(f"data.validation needs two training images of a class, and {name} has one.")
        held = [group[: np.clip(round(data.validation * len(group)), 1, len(group) - 1)] for group in classes]
        test = np.sort(np.concatenate(held))
        train = np.setdiff1d(train, test)
        bank = np.setdiff1d(bank, test)

    by_task = np.split(train, np.searchsorted(tasks[train], np.arange(1, manifest.tasks)))
    bank = at_most(bank, config.eval.bank_per_class, "bank")
    test = at_most(test, config.eval.test_per_class, "test")
    return Samples(manifest.classes, labels, tasks, by_task, bank, test, manifest.tasks_own_classes)
