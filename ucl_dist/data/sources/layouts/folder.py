"""A user's own images: a stream of classes, or tasks without labels beside any labelled set."""

import logging
import unicodedata

from ucl_dist.config.data import Data
from ucl_dist.data.sources import from_rows
from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.arranging import Wanted, arrange
from ucl_dist.data.sources.arrivals import new_tasks
from ucl_dist.data.sources.catalog import Catalog, Layout, check_classes, class_list, parts_by_group
from ucl_dist.data.sources.folders import natural
from ucl_dist.data.sources.inventory import is_there
from ucl_dist.runtime.console import printable
from ucl_dist.runtime.errors import UserError

log = logging.getLogger(__name__)


def read_folder(data: Data) -> Catalog:
    accounts: list[Account] = []
    catalog = _read(data, accounts)
    for account in accounts:
        log.info("%s", printable("\n".join(account.lines(data._accounts_in_full))))
    return catalog


def _read(data: Data, accounts: list[Account]) -> Catalog:
    order = [unicodedata.normalize("NFC", name) for name in class_list(data) or []] or None
    past = data._past
    if past and not past.may_grow:
        return _unlabelled({}, past.within, data, order, accounts)
    if data.labelled or past or data.folders == "tasks":
        wanted = Wanted("tasks", is_literal=data.folders == "tasks", within=past.within if past else None)
    else:
        wanted = Wanted(data.folders, order or (), is_cut=data.tasks is not None, known=data._known_classes)
    accounts.append(Account(data.source, data.read))
    arranged = arrange(accounts[-1], wanted)
    if arranged.has_labels:
        return from_rows.stream_of_classes(arranged, data, order)
    return _unlabelled(from_rows.by_task(arranged), arranged.within, data, order, accounts)


def _unlabelled(
    tasks: dict[str, list[str]], within: str, data: Data, order: list[str] | None, accounts: list[Account]
) -> Catalog:
    if data.tasks or data.class_order != "default" or (order and not data.labelled):
        raise UserError(
            f"{data.source} is read as tasks without labels, so it has no classes to cut or order.\n"
            "Drop data.tasks, class_order and classes or, if its folders are classes, set data.folders=classes."
        )
    names, parts = new_tasks(tasks, data)
    if data.labelled is None:
        return Catalog([], parts, tasks_own_classes=False, task_names=names, within=within)
    if not is_there(data.labelled):
        raise UserError(f"data.labelled: there is no {data.labelled}.")
    accounts.append(Account(data.labelled, data.read_labelled, "data.read_labelled"))
    labelled = arrange(accounts[-1], Wanted("scored", order or (), known=data._known_classes))
    bank, test = from_rows.by_class(labelled, data, order)
    check_classes(bank, test, list(bank), all_tested=False)
    group_of = {row.item: row.group for row in (*labelled.train, *labelled.test)}
    groups = sorted(set(group_of.values()) - {""}, key=natural) or None
    parts += [
        *parts_by_group("bank", bank, bank, groups, group_of),
        *parts_by_group("test", test, bank, groups, group_of),
    ]
    return Catalog(list(bank), parts, tasks_own_classes=False, task_names=names, groups=groups, within=within)


OFFERS = ("labelled", "read", "folders=classes", "folders=tasks")
DATASETS = {"folder": Layout(read_folder, offers=OFFERS, reads_files=True)}
