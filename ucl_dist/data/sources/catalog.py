"""What a dataset holds, cut into one part for each task and split."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np

from ucl_dist.config.data import Data
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.seeds import generator
from ucl_dist.runtime.storage import read_text

Items = list[str] | np.ndarray  # paths of image files, or uint8 [images, height, width, 3]
ByClass = Mapping[str, Items]
UNLABELLED = -1
CASSLE_CLASS_SEED = 5
CASSLE_IMAGE_SEED = 42


@dataclass(frozen=True)
class Part:
    """The images of one task in one split. It becomes one shard."""

    split: str  # train, test, or bank: labelled images for kNN where the training images have no labels
    task: int
    runs: list[tuple[int, int]]  # (label, count), in the order of the items
    items: Items

    @property
    def name(self) -> str:
        return f"{self.split}-{self.task:03d}"


@dataclass(frozen=True)
class Catalog:
    classes: list[str]  # by label
    parts: list[Part]
    tasks_own_classes: bool  # if not, the test images are one group, or `groups`
    task_names: list[str] | None = None
    groups: list[str] | None = None  # the name of each task number among the scored parts
    within: str = "."  # the folder of `data.root` that holds the tasks' folders


@dataclass(frozen=True)
class Layout:
    """A kind of dataset. A plain function stands for one with these defaults."""

    read: Callable[[Data], Catalog]
    reads: tuple[str, ...] = ("data.root", "data.hold_out")  # which of these two keys it uses
    offers: tuple[str, ...] = ()  # of `Data.special_features`
    official: bool = False  # a public dataset, whose test split is scored as it is published, copies and all
    reads_files: bool = False  # `data.root` may be a file


def make_part(split: str, task: int, groups: Sequence[tuple[int, Items]]) -> Part:
    """Return a part from (label, items) pairs."""
    pieces = [items for _, items in groups]
    joined = np.concatenate(pieces) if isinstance(pieces[0], np.ndarray) else list(chain(*pieces))
    return Part(split, task, [(label, len(items)) for label, items in groups], joined)


def parts_by_group(
    split: str, images: ByClass, classes: Iterable[str], groups: list[str] | None, group_of: Mapping[str, str]
) -> list[Part]:
    """Return a part for each group that has some of these files, or one for all."""
    numbers = {name: number for number, name in enumerate(groups or [])}
    sorted_out: dict[int, dict[int, list[str]]] = {}
    for label, name in enumerate(classes):
        for item in images.get(name, []):
            sorted_out.setdefault(numbers[group_of[item]] if groups else 0, {}).setdefault(label, []).append(item)
    return [make_part(split, number, list(sorted_out[number].items())) for number in sorted(sorted_out)]


def class_list(data: Data) -> list[str] | None:
    """Return the names in `data.classes`, one a line."""
    if data.classes is None:
        return None
    names = [line.strip() for line in read_text(data.classes).splitlines() if line.strip()]
    return checked_list(names, data)


def checked_list(names: list[str], data: Data) -> list[str]:
    if not names:
        raise UserError(f"{data.classes} names no class.")
    if len(set(names)) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        raise UserError(f"{data.classes} names {listing(twice)} more than once.")
    return names


def class_incremental(
    train: ByClass, test: ByClass, data: Data, order: Sequence[str] | None = None, tasks: int | None = None
) -> Catalog:
    """Cut the classes in `order`, by default all, into consecutive tasks. Earlier tasks take any remainder."""
    order = list(order or train)
    if data.class_order == "cassle":
        by_label = sorted(order, key=list(train).index)
        order = [by_label[label] for label in _torch_permutation(len(order), CASSLE_CLASS_SEED)]
    if data.shuffles_classes:
        order = [order[i] for i in generator(data.split_seed, "class order").permutation(len(order))]
    tasks = data.tasks or min(tasks or len(order), len(order))
    if tasks > len(order):
        raise UserError(f"data.tasks={tasks} is more than the {len(order)} classes of {data.source}.")
    cuts = np.array_split(np.arange(len(order)), tasks)
    is_official = bool(data._layout and data._layout.official)
    return from_tasks(train, test, [[order[i] for i in cut] for cut in cuts], all_tested=is_official)


def data_incremental(train: ByClass, test: ByClass, data: Data) -> Catalog:
    """Deal the image files out to tasks at random, as CaSSLe does. The first task takes any remainder."""
    check_classes(train, test, list(train))
    files = [(label, file) for label, own in enumerate(train.values()) for file in sorted(own)]
    tasks = data.tasks or 5
    if tasks > len(files) // 2:
        raise UserError(f"data.tasks={tasks} would leave a task fewer than two of the {len(files):,} images.")
    ends = len(files) - len(files) // tasks * np.arange(tasks - 1, 0, -1)
    parts = []
    for task, places in enumerate(np.split(_torch_permutation(len(files), CASSLE_IMAGE_SEED), ends)):
        by_label = groupby((files[place] for place in np.sort(places)), key=lambda pair: pair[0])
        parts.append(make_part("train", task, [(label, [file for _, file in own]) for label, own in by_label]))
    scored = make_part("test", 0, [(label, test[name]) for label, name in enumerate(train)])
    return Catalog(list(train), [*parts, scored], tasks_own_classes=False)


def _torch_permutation(count: int, seed: int) -> np.ndarray:
    import torch

    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


def from_tasks(
    train: ByClass,
    test: ByClass,
    tasks: Sequence[Sequence[str]],
    all_tested: bool = True,
    task_names: list[str] | None = None,
) -> Catalog:
    """Labels follow the order of `train`, whatever the order of the tasks."""
    used = set(chain(*tasks))
    check_classes(train, test, sorted(used), all_tested)
    labels = {name: label for label, name in enumerate(name for name in train if name in used)}
    parts = [
        make_part(split, task, [(labels[name], images[name]) for name in names if len(images.get(name, ()))])
        for split, images in (("train", train), ("test", test))
        for task, names in enumerate(tasks)
        if any(len(images.get(name, ())) for name in names)
    ]
    return Catalog(list(labels), parts, tasks_own_classes=True, task_names=task_names)


def check_classes(train: ByClass, test: ByClass, names: Sequence[str], all_tested: bool = True) -> None:
    """Without `all_tested`, some classes may have no test image."""
    for split, images in (("training", train), ("test", test)):
        missing = [name for name in names if len(images.get(name, ())) == 0]
        if missing and (split == "training" or all_tested or len(missing) == len(names)):
            raise UserError(
                f"There are no {split} images of the class {listing(missing)}.\n"
                "Add some, or list the classes to use in a file and set data.classes=FILE."
            )
    if len(names) < 2:
        raise UserError(f"kNN needs two classes or more, and there is only {listing(names)}.")


def by_label(images: np.ndarray, labels: Sequence[int] | np.ndarray, names: Sequence[str]) -> ByClass:
    """Return an array dataset's images, by class name."""
    return {name: images[np.asarray(labels) == label] for label, name in enumerate(names)}
