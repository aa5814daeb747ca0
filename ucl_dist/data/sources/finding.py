"""The images under a path, each with all that tables, packs and the files beside it say of it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ucl_dist.config.text import parse
from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.folders import MAX_IMAGES, check_count, natural
from ucl_dist.data.sources.inventory import Folders, Inventory
from ucl_dist.data.sources.items import InArrow, InParquet, InZip, Packed, contents
from ucl_dist.data.sources.names import NO_PHOTOS, series_of, tells_of_splits
from ucl_dist.data.sources.rows import ROLES, SEVERAL, Row, text_of
from ucl_dist.data.sources.tables import (
    LIST_NAME,
    LISTED_IN,
    SAMPLE,
    Finder,
    Table,
    listed_files,
    path_column,
    sample_of,
)
from ucl_dist.runtime.errors import UserError, listing

DECORATION = re.compile(r"(cover|logo|banner|teaser|preview|thumbnail|folder|icon|overview|(ex|s)amples?)\.\w+", re.I)
COMPANION = re.compile(rf"[-_.]({NO_PHOTOS})\.\w+$", re.I)


@dataclass
class Found:
    rows: list[Row]
    empty: list[Folders] = field(default_factory=list)  # folders in which there is nothing at all
    is_list: bool = False  # a list chose the images, so their folders only say where they lie
    has_metadata: bool = False  # Hugging Face's table, which takes the place of class folders


def find(account: Account, may_be_arriving: bool = False, may_be_gone: bool = False) -> Found:
    """In a stream without labels, packs `may_be_arriving`, and the files of a list's earlier tasks `may_be_gone`."""
    inventory = Inventory(account, may_be_arriving=may_be_arriving)
    rows = list(islice(inventory.rows(), MAX_IMAGES + 1))
    check_count(len(rows), account.source)
    found = Found(rows, inventory.empty)
    if not rows:
        found = Found(from_lists(inventory.tables, account, may_be_gone), inventory.empty, bool(inventory.tables))
    else:
        _take_out_decoration(found, inventory)
        _check_companions(found.rows, account)
        _join(found, inventory.tables, account)
        for folders, readme in inventory.readmes:
            _follow_card(found, folders, readme, account)
    _add_partitions(found.rows)
    account.holders.update(map(holder_of, found.rows))
    return found


def holder_of(row: Row) -> str:
    if not isinstance(row.item, Packed):
        return "image files"
    kinds = {InZip: "zips", InParquet: "Parquet files", InArrow: "Arrow files"}
    return "images in " + next((name for kind, name in kinds.items() if isinstance(row.item, kind)), "tars")


def from_lists(tables: Sequence[Table], account: Account, may_be_gone: bool = False) -> list[Row]:
    """Return the images that lists name, where those lists are all that the user pointed at."""
    rows: dict[str, Row] = {}
    by_list = {}
    for table in tables:
        records = list(table.records(account))
        columns = path_column(table, sample_of(records), account)
        if records and not columns and len(tables) == 1:
            finding = f"no column of {table.name} names images. It has: {listing(records[0], 12)}."
            raise account.stop(finding, ("To say which does", account.key("path", "COLUMN")))
        if not columns:
            account.pass_over("tables that name no image", [table.path])
            continue
        listed = listed_files(table, records, columns[0], account)
        if listed and not any(os.path.isfile(row.item) for row in listed):  # noqa: PTH113
            searched = _searched(table, records, account)
            if not searched and not may_be_gone:
                raise account.stop(
                    f"none of the {len(listed):,} files in {table.name} is there. The first would be {listed[0].item}.",
                    ("If its paths start at another folder", account.key("images", "FOLDER")),
                    ("If another column names the images", account.key("path", "COLUMN")),
                )
            listed = searched or listed
        for row in listed:
            if rows.setdefault(row.item, row) is not row:
                rows[row.item].add(row.cells or {})
        by_list[table] = listed
    _add_list_names(by_list, account)
    _choose_lists(list(rows.values()), by_list, account)
    return list(rows.values())


def _choose_lists(rows: list[Row], by_list: dict[Table, list[Row]], account: Account) -> None:
    """Where lists split the same images in several ways, `train` and `test` may name the lists that count."""
    account.split_lists = sorted({table.stem for table in by_list if table.cells}, key=natural)
    said = {*account.keys.train, *account.keys.test}
    shared = (SEVERAL in (row.cells or {}).get(LISTED_IN, "") for row in rows)
    if said and said <= set(account.split_lists) and any(shared):
        chosen = defaultdict(set)
        for table in (table for table in by_list if table.stem in said):
            for row in by_list[table]:
                chosen[row.item].add(table.stem)
        for row in (row for row in rows if LISTED_IN in (row.cells or {})):
            row.cells = {**(row.cells or {}), LISTED_IN: SEVERAL.join(sorted(chosen[row.item])) or "other lists"}


def _add_list_names(by_list: dict[Table, list[Row]], account: Account) -> None:
    """Lists that share out the images among them may be splits, classes or tasks, whatever they are called."""
    series = series_of(table.stem for table in by_list)
    names = {table: series[table.stem] for table in by_list if not table.cells}
    pairs = {(row.item, name) for table, name in names.items() for row in by_list[table]}
    is_asked_for = LIST_NAME in (getattr(account.keys, role) for role in ROLES)
    if is_asked_for or (len(set(names.values())) > 1 and len(pairs) == len({item for item, _ in pairs})):
        for table, name in names.items():
            for row in by_list[table]:
                row.add({LIST_NAME: name})


def _searched(table: Table, records: list[dict[str, str]], account: Account) -> list[Row]:
    """A competition's list has names, often without their endings, of images in some folder beside it."""
    top = Path(table.item).parent / Path(account.keys.images or "").expanduser()
    if isinstance(table.item, Packed) or not top.is_dir():
        return []
    inventory = Inventory(Account(top, account.keys), in_order=True)
    inventory.opens_packs = inventory.is_strict = False
    finder = Finder(list(inventory.rows()), account)
    table = Table((), table.name, table.item)
    column = finder.column(table, sample_of(records))
    rows, absent = finder.join(table, records, column) if column else ([], [])
    if absent:
        raise UserError(f"{table.item} lists {len(absent):,} images that are not under {top}: {listing(absent, 3)}.")
    return rows


def _join(found: Found, tables: Sequence[Table], account: Account) -> None:
    finder = Finder(found.rows, account) if tables else None
    by_list = {}
    for table in tables:
        assert finder is not None
        is_text = table.name.lower().endswith(".txt")
        if is_text and finder.find(table.name[:-4], table):
            account.pass_over(".txt files that are named after images", [table.path])
            continue
        try:
            records = list(table.records(account))
        except UserError as error:
            if not is_text:
                raise account.stop(str(error), ("To do without it", account.ignoring([table.path]))) from error
            records = []
        column = finder.column(table, [*records[:SAMPLE], *sample_of(records)])
        if column is None:
            account.pass_over("tables and texts that name no image", [table.path])
            is_telling = "label" in table.name.lower() or tells_of_splits(table.name)
            account.unread += [table.path] if records and (is_telling or not is_text) else []
            continue
        by_list[table], absent = finder.join(table, records, column)
        account.pass_over("rows whose image is not there", (f"{name} in {table.path}" for name in absent))
        found.has_metadata |= table.name.lower().startswith("metadata.")
    _add_list_names(by_list, account)
    _choose_lists(found.rows, by_list, account)
    if by_list and account.keys.order == "listed":
        found.rows = list({row.item: row for row in chain(*by_list.values(), found.rows)}.values())


def _take_out_decoration(found: Found, inventory: Inventory) -> None:
    """A picture that a README shows, or that is named like a cover, is no data if it lies apart from the rest."""
    shown = set()
    for folders, readme in inventory.readmes:
        with suppress(OSError, ValueError):
            links = re.findall(r"[^\s\"'()<>=]+\.\w+", contents(readme).decode(errors="replace"))
            shown |= {(folders, link.rpartition("/")[2]) for link in links}
    names = {name for _, name in shown}
    counts = Counter(row.folders for row in found.rows)
    parents = {folders[:depth] for folders in counts for depth in range(len(folders))}
    has_packs = any(isinstance(row.item, Packed) for row in found.rows)

    def is_decoration(row: Row) -> bool:
        is_apart = row.folders in parents or (has_packs and not isinstance(row.item, Packed))
        if not is_apart and not (names and counts[row.folders] <= len(names)):
            return False
        name = row.name.rpartition("/")[2]
        is_asset = bool(row.folders) and re.fullmatch(r"assets?|docs?|figures?|figs?|media", row.folders[-1], re.I)
        return bool((name in names and (is_apart or is_asset)) or (is_apart and DECORATION.fullmatch(name)))

    marks = [is_decoration(row) for row in found.rows]
    pairs = list(zip(found.rows, marks, strict=True)) if any(marks) else []
    inventory.account.pass_over("pictures of a README or a cover", (row.path for row, mark in pairs if mark))
    found.rows = [row for row, mark in pairs if not mark] if pairs else found.rows


def _check_companions(rows: Sequence[Row], account: Account) -> None:
    """Masks and the like are image files too, and are told by a word after the name of their photograph."""
    marked = [(row, found) for row in rows if (found := COMPANION.search(row.name[-24:]))]
    if marked and account.keys.levels is None:
        stems = {row.name.rpartition(".")[0] for row in rows}
        patterns = [f"*{found[0]}" for row, found in marked if row.name.removesuffix(found[0]) in stems]
        if patterns:
            raise account.stop(
                f"{len(patterns):,} images such as {marked[0][0].path} seem to belong to another image.",
                ("To leave them out", account.ignoring(patterns, anywhere=True)),
                ("To use every image, say what the folders are", account.key("levels", ["label"])),
            )


def _add_partitions(rows: Sequence[Row]) -> None:
    """A folder `COLUMN=VALUE`, as Hive and Spark write them, is a cell and no level."""
    parted = {}
    for folders in {row.folders for row in rows}:
        pairs = [name.split("=", 1) for name in folders if re.match(r"\w+=", name)]
        if pairs:
            cells = {column.lower(): text_of(unquote(value)) for column, value in pairs}
            parted[folders] = tuple(name for name in folders if not re.match(r"\w+=", name)), cells
    for row in rows if parted else []:
        if row.folders in parted:
            row.folders, cells = parted[row.folders]
            row.add(cells)


def _follow_card(found: Found, top: Folders, readme: str, account: Account) -> None:
    """The README of a repository on Hugging Face's hub says which files make each config and each split."""
    configs = {}
    with suppress(UserError, OSError, ValueError, LookupError, TypeError):
        card = parse(contents(readme).decode().split("---")[1], readme)
        configs = {config["config_name"]: _patterns(config) for config in card["configs"]}
    files: dict[str, list[Row]] = {}
    for row in found.rows if configs else []:
        file = row.item.file if isinstance(row.item, Packed) else row.item
        files.setdefault(file.removeprefix(readme[: -len("README.md")]), []).append(row)
    present = {
        name: {file: split for file in files for split, pattern in patterns if fnmatchcase(file, pattern)}
        for name, patterns in configs.items()
    }
    present = {name: splits for name, splits in present.items() if splits}
    if len({frozenset(splits) for splits in present.values()}) > 1 and account.keys.levels is None:
        choices = []
        for name, own in present.items():
            others = [p for other in present for _, p in configs[other] if not any(fnmatchcase(f, p) for f in own)]
            choices.append((f"To take {name}", account.ignoring("/".join([*top, other]) for other in others)))
        raise account.stop(f"its README has several configs: {listing(present)}.", *choices[:8])
    splits = {file: split for own in present.values() for file, split in own.items()}
    for file, split in splits.items():
        for row in files[file] if split else []:
            row.cells = {**(row.cells or {}), LISTED_IN: split}


def _patterns(config: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each pattern of a config's files, with its split if it has one."""
    entries = config.get("data_files") or f"{config['data_dir']}/*"
    pairs = []
    for entry in entries if isinstance(entries, list) else [entries]:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("", entry)
        pairs += [(split, path.replace("**/", "*")) for path in (paths if isinstance(paths, list) else [paths])]
    return pairs
