"""Arranged images as a catalog's parts, in an order that does not depend on the form in which they are kept."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from ucl_dist.config.data import Data
from ucl_dist.data.sources.arranging import Arranged
from ucl_dist.data.sources.catalog import (
    ByClass,
    Catalog,
    Part,
    check_classes,
    class_incremental,
    from_tasks,
    parts_by_group,
)
from ucl_dist.data.sources.copies import hold_out
from ucl_dist.data.sources.folders import name_order, natural
from ucl_dist.data.sources.rows import Row
from ucl_dist.runtime.errors import UserError


def _gathered(rows: Iterable[Row], role: str, by_name: bool = True) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, role)].append(row)
    gathered = {}
    for name in sorted(groups, key=natural):
        own = groups[name]
        places = name_order([row.name for row in own]) if by_name else range(len(own))
        gathered[name] = [own[place].item for place in places]
    return gathered


def by_task(arranged: Arranged) -> dict[str, list[str]]:
    images = _gathered(arranged.train, "task", by_name=not arranged.has_order)
    return {name: images[name] for name in arranged.tasks}


def by_class(arranged: Arranged, data: Data, only: Sequence[str] | None) -> tuple[ByClass, ByClass]:
    """Return training and test images. Without a test split, a seeded share of each class is held out."""
    train, test = _gathered(arranged.train, "label"), _gathered(arranged.test, "label")
    check_classes(train, train, only or [*train, *(name for name in test if name not in train)])
    return (train, test) if test else hold_out(train, data)


def stream_of_classes(arranged: Arranged, data: Data, order: Sequence[str] | None) -> Catalog:
    catalog = _cut_into_tasks(arranged, data, order)
    if not arranged.has_order:
        return catalog
    places = {row.item: place for place, row in enumerate(arranged.train)}
    return replace(catalog, parts=[_sorted(part, places) if part.split == "train" else part for part in catalog.parts])


def _sorted(part: Part, places: dict[str, int]) -> Part:
    labels = (label for label, count in part.runs for _ in range(count))
    pairs = sorted(zip(part.items, labels, strict=True), key=lambda pair: places[pair[0]])
    runs = [(label, len(list(run))) for label, run in groupby(label for _, label in pairs)]
    return replace(part, runs=runs, items=[item for item, _ in pairs])


def _cut_into_tasks(arranged: Arranged, data: Data, order: Sequence[str] | None) -> Catalog:
    """Tasks that the data gives may share classes, and each is then scored on its own images."""
    train, test = by_class(arranged, data, order)
    names = arranged.tasks
    if arranged.has_order and not order:
        order = list(dict.fromkeys(row.label for row in arranged.train))
    if not names or data.tasks == 1:
        return class_incremental(train, test, data, order)
    if data.tasks or data.class_order != "default":
        raise UserError(f"{data.source} has tasks of its own: drop data.tasks and data.class_order.")
    task_of = {row.item: row.task for row in (*arranged.train, *arranged.test)}
    pairs = {(task_of[item], label) for label, items in train.items() for item in items}
    names = [name for name in names if name in {task for task, _ in pairs}]
    if len(pairs) == len(train):
        task_of_class = {label: task for task, label in pairs}
        tasks = [[label for label in order or train if task_of_class[label] == name] for name in names]
        return from_tasks(train, test, tasks, all_tested=False, task_names=names)
    check_classes(train, test, list(train), all_tested=False)
    groups = names if {task_of[item] for items in test.values() for item in items} <= set(names) else None
    parts = [
        *parts_by_group("train", train, train, names, task_of),
        *parts_by_group("test", test, train, groups, task_of),
    ]
    return Catalog(list(train), parts, tasks_own_classes=False, task_names=names, groups=groups)
