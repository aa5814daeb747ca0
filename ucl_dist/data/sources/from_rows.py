"""Rows as classes, splits and tasks, in the order that the same images would have in folders."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import ByClass, Catalog, check_classes, class_incremental, from_tasks, parts_by_group
from ucl_dist.data.sources.class_folders import hold_out
from ucl_dist.data.sources.folders import check_count, name_order, natural
from ucl_dist.data.sources.rows import FROM_FILE, SPLITS, Row, read_rows
from ucl_dist.runtime.errors import UserError, listing


def distinct_rows(path: Path) -> list[Row]:
    rows: dict[str, Row] = {}
    for row in read_rows(path):
        if rows.setdefault(row.item, row)[2:] != row[2:]:
            raise UserError(f"{path} lists {row.name} twice, with different labels, tasks, splits or groups.")
        check_count(len(rows), path)
    if not rows:
        raise UserError(f"{path} holds no images.")
    return list(rows.values())


def names_in(rows: Sequence[Row], column: str, path: Path) -> list[str] | None:
    """In natural order, or None if the column is empty."""
    names = {getattr(row, column) for row in rows}
    if "" in names and len(names) > 1:
        blank = [row.name for row in rows if not getattr(row, column)]
        raise UserError(f"In {path}, some images have a {column}, and {listing(blank, 3)} none. Fill it in.")
    return sorted(names - {""}, key=natural) or None


def _gathered(rows: Iterable[Row], column: str) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, column)].append(row)
    return {
        name: [groups[name][place].item for place in name_order([row.name for row in groups[name]])]
        for name in sorted(groups, key=natural)
    }


def _of_split(rows: Sequence[Row], path: Path) -> dict[str, list[Row]]:
    for name in set(names_in(rows, "split", path) or []) - set(SPLITS):
        raise UserError(f"{path} has the split '{name}'. A split is train, val or test.")
    splits = {name: [row for row in rows if (row.split or "train") == name] for name in ("train", "test", "val")}
    # A single split, whatever its name, is all that there is.
    present = [name for name in splits if splits[name]]
    return {"train": splits[present[0]], "test": [], "val": []} if len(present) == 1 else splits


def tasks_of(rows: Sequence[Row], path: Path, only_name: str) -> dict[str, list[str]]:
    """The training images of each task."""
    training = _of_split(rows, path)["train"]
    if not training:
        raise UserError(f"{path} has no image of the train split.")
    names_in(training, "task", path)
    return _gathered([row._replace(task=row.task.removeprefix(FROM_FILE) or only_name) for row in training], "task")


def by_class(rows: Sequence[Row], path: Path, data: Data, only: Sequence[str] | None) -> tuple[ByClass, ByClass]:
    """Training and test images. `test` is scored, unless it has no labels, and then `val`."""
    splits = _of_split(rows, path)
    scored = next((splits[name] for name in ("test", "val") if any(row.label for row in splits[name])), [])
    if names_in([*splits["train"], *scored], "label", path) is None:
        raise UserError(f"{path} has no labels: it needs a column `label`, or `.cls` members in a tar.")
    train, test = (
        _gathered([r for r in some if not only or r.label in only], "label") for some in (splits["train"], scored)
    )
    check_classes(train, train, only or [*train, *test.keys() - train.keys()])
    return (train, test) if scored else hold_out(train, data)


def stream_of_classes(rows: Sequence[Row], data: Data, order: Sequence[str] | None) -> Catalog:
    """With a `task` column, that makes the tasks. They may share classes, and each is then scored on its own images."""
    train, test = by_class(rows, data.source, data, order)
    task_of = {row.item: "" if row.task.startswith(FROM_FILE) else row.task for row in rows}
    training = [Row(item, item, label, task_of[item]) for label, items in train.items() for item in items]
    names = names_in(training, "task", data.source)
    if names is None or data.tasks == 1:
        return class_incremental(train, test, data, order)
    if data.tasks or data.class_order != "default":
        raise UserError(f"The column `task` of {data.source} fixes the tasks: drop data.tasks and data.class_order.")
    pairs = {(row.task, row.label) for row in training}
    if len(pairs) == len(train):
        task_of_class = {label: task for task, label in pairs}
        tasks = [[label for label in order or train if task_of_class[label] == name] for name in names]
        return from_tasks(train, test, tasks, all_tested=False, task_names=names)
    check_classes(train, test, list(train), all_tested=False)
    groups = names if all(task_of[item] in names for items in test.values() for item in items) else None
    parts = [
        *parts_by_group("train", train, train, names, task_of),
        *parts_by_group("test", test, train, groups, task_of),
    ]
    return Catalog(list(train), parts, tasks_own_classes=False, task_names=names, groups=groups)
