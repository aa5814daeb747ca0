"""Lists of images: reading them as they are saved, and finding the images that they name."""

import csv
import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.folders import EXTENSIONS
from ucl_dist.data.sources.items import Packed
from ucl_dist.data.sources.names import split_in
from ucl_dist.data.sources.packs import COLUMNAR, Columns
from ucl_dist.data.sources.rows import ROLES, Cells, Row, cells_of, is_kept, text_of
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.storage import opened_text

TABLES = re.compile(r"\.(csv|tsv|txt|jsonl|ndjson)$", re.I)
PATH_COLUMNS = ("path", "file", "file_name", "filename", "filepath", "file_path", "image", "image_path")
ID_COLUMN = re.compile(r"((image|img|file|photo|picture)s?[_ .]?)?(id|name|code|key|path|file)?s?|.*[_ ]id|id_code|1")
LISTED_IN = "the name of its list"  # a column that holds the split that a name such as train.csv gives
SAMPLE = 50  # rows that tell what a column holds


@dataclass(frozen=True)
class Table:
    folders: tuple[str, ...]
    name: str
    item: str

    @property
    def path(self) -> str:
        return "/".join([*self.folders, self.name])

    def records(self, account: Account) -> Iterator[Cells]:
        if self.name.lower().endswith(COLUMNAR):
            yield from Columns(Path(self.item), account).records()
            return
        with self._lines() as lines:
            yield from self._json(lines) if self.name.lower().endswith(("jsonl", "ndjson")) else self._csv(lines)

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        if isinstance(self.item, Packed):
            content = self.item.read()
            try:
                yield io.StringIO(content.decode(json.detect_encoding(content)), newline=None)
            except UnicodeError as error:
                raise UserError(f"{self.item} is not UTF-8 text. Save it as UTF-8.") from error
        else:
            with opened_text(Path(self.item)) as file:
                yield file

    def _json(self, lines: Iterator[str]) -> Iterator[Cells]:
        for number, line in enumerate(lines, 1):
            try:
                yield from [cells_of(json.loads(line))] if line.strip() else []
            except (ValueError, AttributeError, RecursionError) as error:
                raise UserError(f"{self.item}, line {number}, is no JSON object.") from error

    def _csv(self, lines: Iterator[str]) -> Iterator[Cells]:
        top = list(islice(lines, SAMPLE))
        delimiter = max(",\t;|", key=lambda mark: sum(mark in line for line in top))
        if self.name.lower().endswith(".txt") and 2 * sum(delimiter in line for line in top) < len(top):
            yield from self._spaced(chain(top, lines))
            return
        start, columns, has_header = _header([next(csv.reader([line], delimiter=delimiter), []) for line in top])
        if any(columns.count(name) > 1 for name in (*PATH_COLUMNS, *ROLES)):
            raise UserError(f"{self.item} has two columns of one name: {listing(columns, 12)}.")
        start += has_header
        names = [name or f"unnamed {number}" for number, name in enumerate(columns, 1)]
        reader = csv.reader(chain(top[start:], lines), delimiter=delimiter, skipinitialspace=True)
        line = start + 1
        try:
            for cells in reader:
                if reader.line_num + start > line and _swallows_rows(cells, delimiter, len(columns)):
                    raise csv.Error
                if "".join(cells[len(columns) :]).strip():
                    raise UserError(f"{self.item}, line {line}, has more cells than there are columns.")
                texts = [text_of(cell) for cell in cells]
                if any(texts) and [text.lower() for text in texts] != columns:  # joined lists repeat their header
                    yield dict(zip(names, chain(texts, [""] * len(columns)), strict=False))
                line = reader.line_num + start + 1
        except csv.Error as error:
            raise UserError(
                f"{self.item}, line {line}, opens a quote that takes in the next rows. Close it."
            ) from error

    def _spaced(self, lines: Iterator[str]) -> Iterator[Cells]:
        """A line is a path, which may have spaces, and then any label."""
        for line in filter(None, map(text_of, lines)):
            path, _, label = line.rpartition(" ")
            if line.lower() not in PATH_COLUMNS:
                yield {"1": path.strip(), "2": label} if path and not EXTENSIONS.search(line) else {"1": line}


def _header(top: list[list[str]]) -> tuple[int, list[str], bool]:
    """Return the line at which a table starts, below any title, its columns, and whether that line names them."""
    texts = [[cell.strip().lower() for cell in cells] for cells in top]
    first_image = next((n for n, cells in enumerate(texts) if any(map(EXTENSIONS.search, cells))), None)
    above = texts[:first_image]
    known = [n for n, cells in enumerate(above) if set(cells) & set(PATH_COLUMNS)]
    filled = [sum(map(bool, cells)) for cells in above]
    if first_image is not None and not known and max(filled, default=0) < min(2, len(texts[first_image])):
        return first_image, [str(number + 1) for number in range(len(texts[first_image]))], False
    start = known[0] if known else next((n for n, count in enumerate(filled) if count >= min(2, max(filled))), 0)
    return start, texts[start] if texts else [], True


def _swallows_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Tell a cell with line breaks from one whose further lines are rows of the table."""
    has_endings = any(EXTENSIONS.search(cell) for cell in cells if "\n" not in cell)
    inner = [line.split(delimiter) for cell in cells for line in cell.splitlines()[1:]]
    return any(
        any(EXTENSIONS.search(c.strip(' "')) for c in row) if has_endings else len(row) == width for row in inner
    )


def path_column(table: Table, sample: Sequence[Cells], account: Account) -> list[str]:
    """Return the columns that may name the images. If several are returned, they hold names without an ending."""
    columns = list(dict.fromkeys(chain(*sample)))
    if account.keys.path and account.keys.path.lower() in columns:
        return [account.keys.path.lower()]
    with_endings = [
        column
        for column in columns
        if any(EXTENSIONS.search(value := cells.get(column, "")) and "://" not in value for cells in sample)
    ]
    chosen = [column for column in PATH_COLUMNS if column in (with_endings or columns)][:1] or with_endings
    if len(chosen) > 1:
        choices = [(f"To take {column}", account.key("path", column)) for column in chosen]
        raise account.stop(f"{table.path} has several columns of images: {listing(chosen)}.", *choices)
    return chosen or [column for column in columns if column and ID_COLUMN.fullmatch(column)]


class Finder:
    """Finds images by a path from some folder above them, with or without its ending."""

    def __init__(self, rows: Sequence[Row], account: Account) -> None:
        self._account = account
        self._by_path: defaultdict[str, list[Row]] = defaultdict(list)
        self._by_tail: defaultdict[tuple[str, ...], list[Row]] = defaultdict(list)
        for row in rows:
            *folders, stem = EXTENSIONS.sub("", text_of(row.path)).split("/")
            self._by_path["/".join([*folders, stem])].append(row)
            self._by_tail[stem,].append(row)
            self._by_tail["".join(folders[-1:]), stem].append(row)

    def find(self, name: str, table: Table) -> list[Row]:
        """Return the images that fit a name best."""
        parts = [part for part in EXTENSIONS.sub("", name.replace("\\", "/")).split("/") if part not in ("", ".", "..")]
        start = [*table.folders, *filter(None, (self._account.keys.images or "").split("/"))]
        found = self._by_path.get("/".join([*start, *parts])) or self._by_tail.get(tuple(parts[-2:]), [])
        split = split_in(table.name.rpartition(".")[0])[0]
        preferences: list[Callable[[Row], bool]] = [
            lambda row: name.endswith(row.name.rpartition("/")[2]),
            lambda row: list(row.folders[: len(start)]) == start,
            lambda row: f"/{EXTENSIONS.sub('', row.path)}".endswith("/".join(["", *parts])),
            lambda row: name.startswith("/") and EXTENSIONS.sub("", name).endswith(EXTENSIONS.sub("", row.path)),
            lambda row: bool(split) and any(split_in(folder)[0] == split for folder in row.folders),
        ]
        for prefers in preferences if len(found) > 1 else []:
            found = list(filter(prefers, found)) or found
        return found

    def column(self, table: Table, sample: Sequence[Cells]) -> str | None:
        """Return the column that names the most of these images, if any names one."""
        hits = {
            column: sum(bool(self.find(name, table)) for name in {cells.get(column, "") for cells in sample})
            for column in path_column(table, sample, self._account)
        }
        return max(hits, key=hits.__getitem__) if any(hits.values()) else None

    def join(self, table: Table, records: Sequence[Cells], column: str) -> tuple[list[Row], list[str]]:
        """Give the images their cells. Return them in the table's order, and the names that no image has."""
        joined = []
        absent = []
        split = split_in(table.name.rpartition(".")[0])[0]
        for name, cells in _named(table, records, column, self._account):
            found = self.find(name, table)
            if len(found) > 1:
                raise self._account.stop(
                    f"{table.path} lists {name}, which could be {listing([row.path for row in found], 3)}.",
                    ("To say where its images are", self._account.key("images", "FOLDER")),
                    ("To do without the table", self._account.ignoring([table.path])),
                )
            if found:
                found[0].add({**cells, LISTED_IN: split} if split else cells)
            joined += found
            absent += [] if found else [name]
        return joined, absent


def sample_of(records: Sequence[Cells]) -> Sequence[Cells]:
    return records[:: 1 + len(records) // SAMPLE]


def _named(table: Table, records: Sequence[Cells], column: str, account: Account) -> Iterator[tuple[str, Cells]]:
    columns = dict.fromkeys(chain.from_iterable(records))
    # In a list without a header, the only other column is the label.
    renamed = {name: "label" if list(columns) == ["1", "2"] else name for name in columns if name != column}
    kept = {name: new for name, new in renamed.items() if is_kept(new, account)}
    for number, cells in enumerate(records, 1):
        if not cells.get(column):
            raise UserError(
                f"{table.item}: row {number} has no {column}. It has {listing(filter(None, cells.values()))}."
            )
        yield cells[column].replace("\\", "/"), {new: cells.get(name, "") for name, new in kept.items()}


def listed_files(table: Table, records: Sequence[Cells], column: str, account: Account) -> list[Row]:
    """Return a row for each path in a list, whether or not the file is there."""
    start = str(Path(table.item).parent / Path(account.keys.images or "").expanduser())
    split = split_in(table.name.rpartition(".")[0])[0]
    shared: dict[str, tuple[str, ...]] = {}
    rows = []
    for name, cells in _named(table, records, column, account):
        folder = name.rpartition("/")[0]
        if folder not in shared:
            shared[folder] = tuple(part for part in folder.split("/") if part not in ("", ".", ".."))
        if account.keys.ignore and account.ignores_any((*shared[folder], name.rpartition("/")[2])):
            continue
        item = os.path.join(start, os.path.expanduser(name))  # noqa: PTH111, PTH118
        rows.append(Row(item, name, shared[folder], {**cells, LISTED_IN: split} if split else cells))
    return rows
