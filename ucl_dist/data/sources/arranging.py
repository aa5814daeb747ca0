"""The one reader of a user's own images: it gives each its split, label and task, or stops and says which key would."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.columns import NONE, ColumnRoles
from ucl_dist.data.sources.dates import in_order, is_date
from ucl_dist.data.sources.finding import Found, find
from ucl_dist.data.sources.folders import natural
from ucl_dist.data.sources.items import Packed
from ucl_dist.data.sources.level_checks import LevelChecks
from ucl_dist.data.sources.levels import Levels
from ucl_dist.data.sources.names import (
    MISSING,
    REST,
    STORAGE,
    TASK,
    is_generic,
    is_split,
    is_unsorted,
    spelling,
    split_in,
    splits_among,
    tells_of_splits,
)
from ucl_dist.data.sources.rows import Row
from ucl_dist.data.sources.split_folders import SplitFolders
from ucl_dist.runtime.errors import UserError, listing

WHOLE = "all"  # the name of a stream's only task, where it has no other
PREFIX = re.compile(r"(\D+?)[-_. ]*\(?\d+\)?\.\w+")
CAMERAS = re.compile(r"img|dsc.?|p|pxl|dji|gopr|im|image|photo|frame|scan|screenshot", re.I)
NAMED_BY_SPLIT = re.compile(r"(train|test|val)[-_.\d]", re.I)


@dataclass(frozen=True)
class Wanted:
    """What the config says about a path."""

    kind: Literal["auto", "classes", "tasks", "scored"]  # `tasks` have no labels, and a `scored` set has no tasks
    classes: Sequence[str] = ()  # the only ones to use
    is_cut: bool = False  # data.tasks makes the tasks
    is_literal: bool = False  # the folders at the top are the tasks, even a lone one
    within: str | None = None  # where a run that goes on found its earlier tasks
    known: Sequence[str] = ()  # the classes of a stored run, which has settled what they and its splits are


@dataclass(frozen=True)
class Arranged:
    train: list[Row]
    test: list[Row]  # empty if there is no split to score on
    has_labels: bool
    tasks: list[str]  # in order
    within: str  # the folders that wrap the tasks
    has_order: bool  # whether the rows are in an order of their own, which the user wants kept


def arrange(account: Account, wanted: Wanted) -> Arranged:
    found = find(account, may_be_arriving=wanted.kind == "tasks", may_be_gone=wanted.within is not None)
    rows = found.rows
    if not rows and wanted.within is not None:
        return Arranged([], [], False, [], wanted.within, False)
    if not rows:
        others = [name for names in account.examples.values() for name in names]
        forms = "Folders, .csv, .tsv, .txt, .lst and .jsonl lists, tars, zips, and Parquet and Arrow files are read."
        raise UserError(
            f"{account.source} holds no images" + (f", only {listing(others)}.\n{forms}" if others else ".")
        )
    roles = {"tasks": ("split", "task"), "scored": ("split", "label", "group")}.get(
        wanted.kind, ("split", "label", "task")
    )
    if wanted.kind != "tasks":
        _add_prefixes(rows)
    columns = ColumnRoles(rows, account, may_hide_splits=wanted.kind != "scored" and not wanted.known)
    columns.assign(role for role in roles if role not in account.roles_of_levels)
    needs_labels = wanted.kind in ("classes", "scored") or wanted.is_cut
    levels = Levels(rows, found.empty, account)
    checks = LevelChecks(levels, account, roles, needs_labels)
    labels_are_in_columns = "label" in account.origins
    if account.keys.levels is not None:
        checks.check_deep_enough(account.keys.levels)
        levels.as_said(account.keys.levels, roles)
    _read_splits(levels, checks, found, account, wanted)
    for row in rows if REST in account.keys.train else []:
        row.split = row.split or REST
    if account.keys.missing == "skip" and "split" in account.origins and any(row.split for row in rows):
        account.pass_over("images without a split", (row.path for row in rows if not row.split))
        rows[:] = [row for row in rows if row.split]
        levels.keep(lambda row: bool(row.split))
    _check_all_are_split(rows, account)
    if account.keys.levels is None:
        _read_levels(levels, checks, found, account, wanted)
    columns.complete_labels()
    has_labels = "label" in account.origins and any(row.label for row in rows)
    lacking = [role for role in roles if role not in account.origins and role != "group"]
    lacking = [role for role in lacking if role != "task" or not wanted.is_cut]
    if found.has_metadata and not labels_are_in_columns and "label" in roles and account.keys.levels is None:
        lacking = list(dict.fromkeys(["label", *lacking]))
    columns.check_the_rest(lacking)
    _check_unread(account, lacking)
    if needs_labels and not has_labels:
        finding = "it has no labels. They may be class folders, a column `label`, or `.cls` members in a tar."
        raise account.stop(finding, ("To name another column", account.key("label", "COLUMN")))

    train, test = _by_split(rows, account, has_labels, goes_on=wanted.within is not None)
    empty = levels.empty_heads()
    if has_labels:
        train, test = (_labelled(some, account, wanted) for some in (train, test))
        unfilled = [name for name in empty if not wanted.classes or name in wanted.classes]
        if unfilled and account.origins["label"].startswith("folders") and not account.keys.ignore:
            paths = [account.source.joinpath(*empty[name]) for name in unfilled]
            raise UserError(f"There are no images in {listing(paths)}. Fill or remove each empty folder.")
        unscored = [Path(*folders) for folders in found.empty if _is_to_score(folders)]
        if unscored and not test:
            raise UserError(f"{account.source}: there are no test images in {listing(unscored)}. Fill or remove them.")
        _check_one_label_each(train, account)
        account.holds_out = not test
        _count(account, "label", train, sorted({row.label for row in train}, key=natural))
    for role in ("task", "group"):
        _check_all_have(role, train if role == "task" else [*train, *test], account)
        _settle_spellings(role, [*train, *test], account)
    for row in train if not has_labels else []:
        row.task = row.task or WHOLE
    has_order = account.keys.order == "listed" and (found.is_list or all(row.cells for row in train))
    names = list(dict.fromkeys(row.task for row in train if row.task))
    if not (has_order and found.is_list) or account.keys.tasks:
        names = in_order(names, account)
    _count(account, "task", train, names)
    return Arranged(train, test, has_labels, names, "/".join(levels.within) or ".", has_order)


def _add_prefixes(rows: Sequence[Row]) -> None:
    """In a folder of `cat.0.jpg` and `dog.0.jpg`, the names' first words are a column, which may hold the labels."""
    if any(row.cells for row in rows) or len({row.folders for row in rows}) > 3:
        return
    prefixes = [(row, found[1]) for row in rows if (found := PREFIX.fullmatch(row.name.rpartition("/")[2]))]
    prefixes = [(row, prefix) for row, prefix in prefixes if not is_split(prefix) and not CAMERAS.fullmatch(prefix)]
    pairs = {(row.folders, prefix) for row, prefix in prefixes}
    for row, prefix in prefixes if len(pairs) > len({folders for folders, _ in pairs}) else []:
        row.cells = {"file_prefix": prefix}


def _is_to_score(folders: Sequence[str]) -> bool:
    return any(is_split(name) and split_in(name)[0] != "train" for name in folders)


def _read_splits(levels: Levels, checks: LevelChecks, found: Found, account: Account, wanted: Wanted) -> None:
    keys = account.keys
    rows = found.rows
    if keys.split == NONE or "split" in account.roles_of_levels:
        return
    is_all_said = all(row.split for row in rows)
    if is_all_said and found.is_list:
        return
    has_labels = "label" in account.origins
    classes = {*wanted.classes, *(row.label for row in rows)} if has_labels else wanted.classes
    is_lenient = has_labels or found.is_list or keys.levels is not None
    SplitFolders(keys, checks, classes, is_lenient).take(levels.places)
    for place in (place for place in levels.places if place.split):
        account.origins.setdefault("split", levels.origin)
        for row in place.rows:
            row.split = row.split or place.split
    if "split" not in account.origins and NAMED_BY_SPLIT.match(rows[0].name.rpartition("/")[2]):
        marks = [NAMED_BY_SPLIT.match(row.name.rpartition("/")[2]) for row in rows]
        if all(marks):
            account.origins["split"] = "the files' names"
            for row, mark in zip(rows, filter(None, marks), strict=True):
                row.split = mark[1]


def _check_all_are_split(rows: Sequence[Row], account: Account) -> None:
    splits = sorted({row.split for row in rows})
    if len(splits) > 1 and not splits[0]:
        paths = [row.path for row in rows if not row.split]
        used = {row.folders[:1] for row in rows if row.split}
        apart = {row.folders for row in rows if not row.split and row.folders and row.folders[:1] not in used}
        # The lists may lie beside such a folder, as annotations/test.txt does beside annotations/trimaps.
        depth = None if len(apart) < 3 and not any(isinstance(row.item, Packed) for row in rows) else 1
        tops = {"/".join(row.folders[:depth]) if row.folders in apart else row.path for row in rows if not row.split}
        train = [REST, *(name for name in splits if split_in(name)[0] == "train")]
        raise account.stop(
            f"some images have a split, and {listing(paths, 3)} none. Give each one, or point at a folder within.",
            *([("To leave them out", account.ignoring(sorted(tops)))] if len(tops) < 9 else []),
            ("To train on them", account.key("train", train)),
            ("To leave out whatever has no split", account.key("missing", "skip")),
            (f"If {listing(splits[1:])} is no split", account.key("split", NONE)),
        )


def _read_levels(levels: Levels, checks: LevelChecks, found: Found, account: Account, wanted: Wanted) -> None:
    """Decide what the first level of folders is that is neither a split nor a wrapper."""
    origins = account.origins
    if found.is_list:
        levels.unwrap()
        levels.join_dates()
        checks.check_paths_mean_nothing(wanted.kind != "tasks", wanted.kind != "scored" and not wanted.is_cut)
        levels.within = []
        return
    if wanted.within is not None:
        levels.pass_into(Path(wanted.within).parts)
    elif not wanted.is_literal or any(isinstance(row.item, Packed) for row in found.rows):
        levels.unwrap(keeps_names=wanted.kind == "tasks")
    levels.join_dates()
    if "task" in origins and account.keys.task is None and not isinstance(found.rows[0].item, Packed):
        checks.check_agree_on_tasks(are_tasks=wanted.kind == "tasks")
    if "label" in origins:
        if not isinstance(found.rows[0].item, Packed) and account.keys.label is None:
            _reconcile_labels(levels, checks, origins["label"], has_precedence=found.has_metadata)
        checks.check_mean_nothing(may_be_tasks=wanted.kind != "scored" and not wanted.is_cut)
    elif wanted.kind == "tasks" and "task" in origins:
        return
    elif wanted.within is not None:
        checks.check_photos()
        origins["task"] = "folders and packs"
        for place in levels.places:
            place.give("task", place.head or WHOLE)
    elif not levels.heads:
        # A lone folder or pack names the only task.
        if levels.within and not is_generic(levels.within[-1]) and wanted.kind == "auto" and "task" not in origins:
            name = str(levels.within.pop())
            for place in levels.places:
                place.give("task", name)
    elif wanted.kind == "tasks":
        has_dates_below = not levels.are_dates() and any(is_date(place.below) for place in levels.places)
        checks.check_first_level("task", is_certain=wanted.is_literal or not has_dates_below)
        levels.give("task")
    elif "task" in origins and (levels.are_dates() or levels.follow("task") or isinstance(found.rows[0].item, Packed)):
        return
    elif wanted.kind == "auto" and not wanted.classes and not wanted.is_cut and levels.are_dates():
        checks.check_first_level("task", is_certain=False)
        levels.give("task")
    else:
        if wanted.kind != "classes" and not wanted.classes:
            checks.check_are_classes()
        checks.check_first_level("label", is_certain=bool(wanted.classes))
        levels.give("label")


def _reconcile_labels(levels: Levels, checks: LevelChecks, column: str, has_precedence: bool) -> None:
    """Files may have labels both in a table and as folders. They must agree, unless the table `has_precedence`."""
    heads = levels.heads
    are_no_classes = levels.are_dates() or all(STORAGE.fullmatch(name) or TASK.fullmatch(name) for name in heads)
    if has_precedence or len(heads) < 2 or are_no_classes:
        return
    if not levels.follow("label") and any(row.label for place in levels.places if place.head for row in place.rows):
        raise checks.stop_at_other_labels(column)
    levels.name_classes(column)


def _check_unread(account: Account, lacking: Collection[str]) -> None:
    """Stop at a file in no known form, where it may hold what has not been found elsewhere."""
    for role in ("split", "label"):
        if role in lacking and getattr(account.keys, role) is None and "task" not in account.origins:
            files = [path for path in account.unread if role == "label" or tells_of_splits(path.rpartition("/")[2])]
            if files:
                raise account.stop(
                    f"{listing(files, 3)} may hold the {role}s, in a form that is not read. "
                    f"If so, write them to a .csv with the columns path and {role}.",
                    (f"To do without those {role}s", account.key(role, NONE)),
                )


def _by_split(rows: list[Row], account: Account, has_labels: bool, goes_on: bool) -> tuple[list[Row], list[Row]]:
    """Return the images to train on and those to score. `test` is scored, unless it has no labels, and then `val`."""
    keys = account.keys
    named = defaultdict(list)
    for row in rows:
        named[row.split].append(row)
    absent = [name for name in (*keys.train, *keys.test) if name.lower() not in map(str.lower, named)]
    if absent and not goes_on:
        raise account.stop(
            f"there is no split {listing(absent)}. The splits: {listing(filter(None, named)) or 'none'}."
        )
    if len(named) == 1:  # a single split, whatever its name, is all that there is
        if goes_on and _role_of(rows[0].split, named, account) in ("test", "val"):  # unless the rest is yet to come
            finding = f"it has only the split {rows[0].split}. Add the training images."
            raise account.stop(finding, ("To train on it", account.key("train", [rows[0].split])))
        _settle_spellings("label", rows, account)
        return rows, []
    roles = {name: _role_of(name, named, account) for name in sorted(named, key=natural)}
    unknown = [name for name, role in roles.items() if not role]
    if (unknown and not (keys.train and keys.test)) or "train" not in roles.values():
        finding = f"the split '{unknown[0]}' may be for training or for scoring" if unknown else "no split is `train`"
        raise account.stop(f"{finding}. The splits: {listing(roles, 9)}.", *_ways_to_split(list(roles), account))
    of_role = {role: [row for row in rows if roles[row.split] == role] for role in ("train", "test", "val")}
    _settle_spellings("label", rows, account)
    classes = {row.label for row in of_role["train"]} - MISSING
    labelled = [role for role in ("test", "val") if any(row.label.lower() not in MISSING for row in of_role[role])]
    fitting = [role for role in labelled if any(row.label in classes for row in of_role[role])]
    scored = next(iter(fitting or labelled), "") if has_labels else ""
    used = [name for name in roles if roles[name] in ("train", scored) and roles[name]]
    account.counts["split"] = Counter(
        {name: len(named[name]) for name in sorted(used, key=lambda n: roles[n] != "train")}
    )
    for name in (name for name in roles if name not in used):
        kind = "splits" if roles[name] in ("", *labelled) or not has_labels else "splits without labels"
        account.pass_over(kind, [f"{name} ({len(named[name]):,})"])
    return of_role["train"], of_role.get(scored, [])


def _role_of(split: str, splits: Collection[str], account: Account) -> str:
    keys = account.keys
    for role, said in ("train", keys.train), ("test", keys.test):
        if split.lower() in map(str.lower, said):
            return role
    role = split_in(split)[0] if split in splits_among(splits) else ""
    is_taken = keys.train if role == "train" else keys.test
    return "other" if role and is_taken else role


def _ways_to_split(splits: list[str], account: Account) -> list[tuple[str, str]]:
    training = [name for name in splits if split_in(name)[0] == "train"]
    scored = [name for name in splits if split_in(name)[0] in ("test", "val")]
    ways = []
    for test in (scored or [name for name in splits if name not in training])[:5]:
        for train in training, [name for name in splits if name not in (test, *scored)]:
            keys = account.splitting(train, [test])
            ways += [(f"To train on {listing(train, 3)} and score on {test}", keys)] if train else []
    return list(dict.fromkeys(ways))


def _labelled(rows: list[Row], account: Account, wanted: Wanted) -> list[Row]:
    """Return the images that have one of the classes in use. A mark for a missing label is no class."""
    only = set(wanted.classes)
    if only:
        account.pass_over("classes that data.classes leaves out", sorted({row.label for row in rows} - only - {""}))
        rows = [row for row in rows if row.label in only or not row.label]
    labels = {row.label for row in rows}.difference(only, wanted.known)
    marks = {label for label in labels if label.lower() in MISSING or is_unsorted(label)}
    marks &= {""} if account.keys.missing == "keep" else marks
    blank = [row for row in rows if row.label in marks] if marks else []
    if blank and account.keys.missing != "skip":
        shown = listing(f"'{mark}'" for mark in sorted(marks - {""}))
        raise account.stop(
            f"some images have a label, and {listing([row.path for row in blank], 3)} none"
            + (f", or only {shown}." if shown else "."),
            ("To leave them out", account.key("missing", "skip")),
            *([(f"If {shown} is a class", account.key("missing", "keep"))] if shown else []),
        )
    account.pass_over("labels that stand for none", sorted(marks - {""}))
    account.pass_over("images without a label", (row.path for row in blank))
    return [row for row in rows if row.label not in marks]


def _check_one_label_each(rows: Sequence[Row], account: Account) -> None:
    """A cell such as `cat|dog` or `haze primary` names several classes, where each also stands alone."""
    labels = {row.label for row in rows}
    parts = {label: set(re.split(r"[|;,+ ]+", label)) for label in sorted(labels)}
    joined = [label for label, own in parts.items() if len(own) > 1 and own <= labels]
    if joined and account.origins["label"].startswith("the column") and account.keys.spellings != "keep":
        raise account.stop(
            f"the label {listing(map(repr, joined), 3)} seems to name several classes. An image has one label.",
            ("If each is a class of its own", account.key("spellings", "keep")),
            ("To do without these labels", account.key("label", NONE)),
        )


def _check_all_have(role: str, rows: Sequence[Row], account: Account) -> None:
    values = {getattr(row, role) for row in rows}
    is_column = account.origins.get(role, "").startswith("the column") and account.keys.missing != "keep"
    marks = {value for value in values if not value or (is_column and value.lower() in MISSING)}
    if marks and values != {""}:
        blank = [row.path for row in rows if getattr(row, role) in marks]
        raise account.stop(
            f"some images have a {role}, and {listing(blank, 3)} none. Fill it in.",
            (f"To do without {role}s", account.key(role, NONE)),
            *([(f"If {listing(marks)} is a {role}", account.key("missing", "keep"))] if "" not in marks else []),
        )


def _settle_spellings(role: str, rows: Sequence[Row], account: Account) -> None:
    counts = Counter(getattr(row, role) for row in rows)
    alike = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        if name.lower() not in MISSING:
            alike[spelling(name)].append(name)
    groups = [names for names in alike.values() if len(names) > 1]
    if groups and account.keys.spellings == "stop":
        raise account.stop(
            f"some {role}s differ only in spelling: {listing(' and '.join(map(repr, names)) for names in groups)}.",
            ("If they are the same", account.key("spellings", "merge")),
            ("If they are different", account.key("spellings", "keep")),
        )
    if groups and account.keys.spellings == "merge":
        commonest = {name: names[0] for names in groups for name in names}
        for row in rows:
            setattr(row, role, commonest.get(getattr(row, role), getattr(row, role)))


def _count(account: Account, role: str, rows: Sequence[Row], names: Sequence[str]) -> None:
    if role in account.origins:
        counts = Counter(getattr(row, role) for row in rows)
        account.counts[role] = Counter({name: counts[name] for name in names})
