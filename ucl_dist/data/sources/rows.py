"""An image as it is found: where it lies, and what is written about it."""

import json
import math
import re
import unicodedata
import zlib
from dataclasses import dataclass
from typing import Any

from ucl_dist.data.sources.account import Account

SEVERAL = "\0"  # joins the values of a cell that has more than one
LONGEST = 1000  # a longer text is no path and no label
ROLES = ("split", "label", "task", "group")
# Columns that describe a file, and so say nothing about classes, splits or tasks. They are named, and not kept.
TECHNICAL = re.compile(
    r"((original|roi|image|img)[_. ]?)?(width|height|[xy]\d|[xy]_?(min|max))|url|key|error_message"
    r"|exif(\..*)?|sha\d*|md5|hash|caption|license|format|(file|image)_?size|channels|bbox.*|__.*__|unnamed: \d+"
)

Cells = dict[str, str]


class PackName(str):
    """The name of a pack without its ending, where it stands among the folders that lead to an image."""

    __slots__ = ()


@dataclass(slots=True)
class Row:
    item: str
    name: str  # its path, within any list or pack, which orders it
    folders: tuple[str, ...]  # from the top
    cells: Cells | None = None  # by column
    # What the folders and the cells are found to mean. What is not given is empty.
    split: str = ""
    label: str = ""
    task: str = ""
    group: str = ""

    @property
    def path(self) -> str:
        return "/".join([*self.folders, self.name.rpartition("/")[2]])

    def add(self, cells: Cells) -> None:
        """A column that is given two values keeps both, which is an error only if that column is used."""
        own = dict(self.cells or {})
        for column, value in cells.items():
            earlier = own.get(column)
            if not earlier or (value and value not in earlier.split(SEVERAL)):
                own[column] = f"{earlier}{SEVERAL}{value}" if earlier else value
        self.cells = own


def is_kept(column: str, account: Account) -> bool:
    """Tell whether a column may matter. One that cannot is entered in the account."""
    keys = account.keys
    if not TECHNICAL.fullmatch(column) or column in [(getattr(keys, role) or "").lower() for role in ROLES]:
        return True
    if column not in account.examples["columns"]:
        account.pass_over("columns", [column])
    return False


def text_of(value: Any) -> str:
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value.strip())
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list):
        return SEVERAL.join(dict.fromkeys(map(text_of, value)))
    return json.dumps(value, default=str) if isinstance(value, dict) else str(value)


def _shortened(text: str) -> str:
    """Some tools put the whole image into its JSON file."""
    return text if len(text) < LONGEST else f"{text[:40]}... {zlib.crc32(text.encode(errors='replace')):x}"


def cells_of(record: dict[str, Any], prefix: str = "") -> Cells:
    """Return a JSON object's values as text. Those of an object within it have dotted names."""
    cells = {}
    for name, value in record.items():
        column = f"{prefix}{name.strip().lower()}"
        cells.update(cells_of(value, f"{column}.") if isinstance(value, dict) else {column: _shortened(text_of(value))})
    return cells
