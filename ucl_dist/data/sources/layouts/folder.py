"""A user's own images: a stream of classes, or tasks without labels beside any labelled set."""

import logging
import unicodedata
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.data.sources import from_rows
from ucl_dist.data.sources.arrivals import new_tasks
from ucl_dist.data.sources.catalog import (
    ByClass,
    Catalog,
    Layout,
    check_classes,
    class_incremental,
    class_list,
    parts_by_group,
)
from ucl_dist.data.sources.class_folders import DATE, class_folders, inner
from ucl_dist.data.sources.folders import class_images, entries, images_in
from ucl_dist.data.sources.rows import PACKS, Row, holds_rows
from ucl_dist.runtime.errors import UserError, listing

log = logging.getLogger(__name__)

WHOLE = "all"  # the name of a stream's only task, where it has no folder


def read_folder(data: Data) -> Catalog:
    order = [unicodedata.normalize("NFC", name) for name in class_list(data) or []] or None
    past = data._past
    if past and not past.may_grow:
        return _unlabelled({}, past.within, data, order)
    may_have_classes = not (data.labelled or past or data.folders == "tasks")
    if holds_rows(data.source):
        rows = from_rows.distinct_rows(data.source)
        if may_have_classes and any(row.label for row in rows):
            return from_rows.stream_of_classes(rows, data, order)
        return _unlabelled(from_rows.tasks_of(rows, data.source, WHOLE), ".", data, order)

    root = (
        _still_at(data.source, past.within) if past else data.source if data.folders == "tasks" else inner(data.source)
    )
    folders, _ = entries(root)
    are_dates = data.folders == "auto" and all(map(DATE.match, folders))
    if may_have_classes and not are_dates:
        return class_incremental(*class_folders(root, data, order), data, order)
    return _unlabelled(_task_folders(root, data), str(root.relative_to(data.source)), data, order)


def _still_at(root: Path, within: str) -> Path:
    """The folder in which a run found its tasks, if any new ones can only be there."""
    tasks = root / within
    for name in Path(within).parts:
        if list(entries(root)[0]) != [name]:
            raise UserError(f"The run's tasks are the folders in {tasks}. Move the new ones there from {root}.")
        root = root / name
    return tasks


def _task_folders(root: Path, data: Data) -> dict[str, list[str]]:
    folders, loose = entries(root)
    packs = sorted(path.name for path in root.iterdir() if PACKS.search(path.name))
    if packs:
        log.warning("Left out %s: a stream is image files or packs, and %s has both.", listing(packs), root)
    known = data._past.tasks if data._past else {}
    if not folders and (loose or known):
        return {WHOLE: images_in(root)} if loose else {}
    new = class_images(root, [name for name in folders if name not in known])
    return {**{name: images_in(folders[name]) for name in folders if name in known}, **new}


def _unlabelled(tasks: dict[str, list[str]], within: str, data: Data, order: list[str] | None) -> Catalog:
    """Tasks that a run has trained on already get no part, and are not read."""
    if data.tasks or data.class_order != "default" or (order and not data.labelled):
        raise UserError(
            f"{data.source} is read as tasks without labels, so it has no classes to cut or order.\n"
            "Drop data.tasks, class_order and classes or, if its folders are classes, set data.folders=classes."
        )
    names, parts = new_tasks(tasks, data)
    if data.labelled is None:
        return Catalog([], parts, tasks_own_classes=False, task_names=names, within=within)
    bank, test, rows = _labelled_set(data.labelled, data, order)
    check_classes(bank, test, list(bank), all_tested=False)
    group_of = {row.item: row.group for row in rows}
    groups = from_rows.names_in(rows, "group", data.labelled)
    parts += [
        *parts_by_group("bank", bank, bank, groups, group_of),
        *parts_by_group("test", test, bank, groups, group_of),
    ]
    return Catalog(list(bank), parts, tasks_own_classes=False, task_names=names, groups=groups, within=within)


def _labelled_set(path: Path, data: Data, order: list[str] | None) -> tuple[ByClass, ByClass, list[Row]]:
    if not path.exists():
        raise UserError(f"data.labelled: there is no {path}.")
    if not holds_rows(path):
        return *class_folders(inner(path), data, order), []
    rows = from_rows.distinct_rows(path)
    return *from_rows.by_class(rows, path, data, order), rows


OFFERS = ("labelled", "read", "folders=classes", "folders=tasks")
DATASETS = {"folder": Layout(read_folder, offers=OFFERS, reads_files=True)}
