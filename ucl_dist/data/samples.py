"""Sample ids, and which of them a run trains on, votes with and is scored on."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ucl_dist.config import Config
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.sources.catalog import UNLABELLED
from ucl_dist.data.sources.layouts import layout_of
from ucl_dist.runtime.console import printable
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.seeds import generator
from ucl_dist.runtime.storage import digest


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
    task_names: list[str] | None = None
    groups: list[str] | None = None  # of the scored images, where tasks have no classes of their own
    hashes: np.ndarray | None = None  # of the pixels, by id
    left_out: int = 0  # images that are not scored, since they are copies of ones that are trained on or vote

    @property
    def columns(self) -> int:
        """Return the groups of test images that are scored apart."""
        return len(self.train) if self.tasks_own_classes else len(self.groups or [""])

    @property
    def labelled(self) -> bool:
        """Return whether the training images have labels."""
        return bool(self.labels[self.train[0][0]] != UNLABELLED)

    @cached_property
    def task_classes(self) -> list[list[int]] | None:
        """Return the labels of each task, if tasks have classes of their own."""
        return [np.unique(self.labels[ids]).tolist() for ids in self.train] if self.tasks_own_classes else None

    @cached_property
    def within_task(self) -> bool:
        """Return whether every task has classes of its own to tell apart."""
        return all(len(labels) > 1 for labels in self.task_classes or [[]])

    @property
    def scored(self) -> str:
        """Return a hash of all that scoring sees, wherever it lies among the ids."""
        by_id = [self.labels, self.tasks, *([] if self.hashes is None else [self.hashes])]
        return digest([self.classes, self.groups, [x[ids].tolist() for x in by_id for ids in (self.bank, self.test)]])

    def describe(self) -> str:
        tasks = "one task" if len(self.train) == 1 else f"{len(self.train)} tasks"
        stream = f"{sum(map(len, self.train)):,} training images in {tasks}"
        if not self.classes:
            return f"{stream}, without labels. Accuracy needs labels: name a labelled set in data.labelled."
        lines = [f"{stream}, {len(self.test):,} to score; {len(self.classes)} classes: {listing(self.classes)}."]
        return printable("\n".join([*lines, *([self.left_out_in_words()] if self.left_out else [])]))

    def left_out_in_words(self) -> str:
        return f"{self.left_out:,} images are not scored: they are identical to ones that are trained on or that vote."

    def column_of(self, ids: np.ndarray) -> np.ndarray:
        return self.tasks[ids] if self.tasks_own_classes or self.groups else np.zeros_like(ids)

    def by_column(self, ids: np.ndarray) -> list[np.ndarray]:
        """Split the ascending ids of one split by their column."""
        return np.split(ids, np.searchsorted(self.column_of(ids), np.arange(1, self.columns)))


# Puts ascending ids into groups, each in a random order. It takes the group and the task of every id, the groups'
# names, a seed and a purpose.
SubsetSampler = Callable[[np.ndarray, np.ndarray, np.ndarray, list[str], int, str], list[np.ndarray]]


def by_class(
    ids: np.ndarray, groups: np.ndarray, tasks: np.ndarray, names: list[str], seed: int, purpose: str
) -> list[np.ndarray]:
    """A class's order depends on its own name and images alone.

    Each task holds out its own validation images.
    """
    shuffled = []
    for group in grouped(ids, groups):
        lots = generator(seed, f"{purpose} {names[groups[group[0]]]}").random(len(group))
        group = group[lots.argsort()]
        shuffled += grouped(group, tasks) if purpose == "validation" else [group]
    return shuffled


def grouped(ids: np.ndarray, keys: np.ndarray) -> list[np.ndarray]:
    """Return a group for each key, in which the ids keep their order."""
    ids = ids[np.argsort(keys[ids], kind="stable")]
    return np.split(ids, np.flatnonzero(np.diff(keys[ids])) + 1)


def select(
    manifest: Manifest,
    config: Config,
    drawing: SubsetSampler = by_class,
    seen: np.ndarray | None = None,
    as_given: bool = False,
) -> Samples:
    """`seen` holds the hashes of any other images that the encoder was trained on.

    Test images that copy those or this run's are left out, unless the split is official or wanted `as_given`.
    """
    data = config.data
    parts = manifest.entries
    sizes = [part.count for part in parts]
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
        if count is None or not len(ids):
            return ids
        return np.sort(np.concatenate([group[:count] for group in shuffled_groups(ids, purpose)]))

    train = at_most(train, data.per_class, "per class")
    bank = train if manifest.has_labelled_stream else labelled
    if data.validation and not len(bank):
        raise UserError("data.validation holds out labelled images, and there are none. Set data.labelled.")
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
    hashes = manifest.image_hashes if manifest.has_hashes else None
    is_copy = np.zeros(len(test), bool)
    if hashes is not None and not as_given and not layout_of(data).official:
        is_copy = np.isin(hashes[test], np.concatenate([hashes[train], hashes[bank]]))
        if seen is not None:
            owners, own = manifest.hashes_of(test)
            is_copy |= np.isin(test, owners[np.isin(own, seen)])
    if is_copy.any() and is_copy.all():
        raise UserError(
            f"Nothing is left to score: all {len(test):,} test images are copies of training images.\n"
            "Give the test split images of its own."
        )
    bank = at_most(bank, config.eval.bank_per_class, "bank")
    test = at_most(test[~is_copy], config.eval.test_per_class, "test")
    samples = Samples(manifest.classes, labels, tasks, by_task, bank, test, manifest.tasks_own_classes)
    return replace(
        samples, task_names=manifest.task_names, groups=manifest.groups, hashes=hashes, left_out=int(is_copy.sum())
    )
