"""All the images of a file, a folder, a list or packs, whatever their labels and splits, in bounded memory."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ucl_dist.config.data import Arrangement, Data
from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.finding import from_lists, holder_of
from ucl_dist.data.sources.inventory import AT_ONCE, Inventory, is_there
from ucl_dist.data.sources.rows import Row
from ucl_dist.data.sources.tables import LISTED_IN, Table, listed_files, path_column, sample_of
from ucl_dist.runtime.console import printable
from ucl_dist.runtime.errors import UserError

log = logging.getLogger(__name__)


def every_image(source: Path, data: Data) -> Iterator[str]:
    """Yield them as they are found, and then log the account."""
    if not is_there(source):
        raise UserError(f"There is no {source}.")
    keys = Arrangement(path=data.read.path, images=data.read.images, ignore=data.read.ignore)
    # A first look at the files' names finds what would stop the command, before any work can be lost.
    first_look = Inventory(Account(source, keys), in_order=True)
    first_look.opens_packs = False
    deque(first_look.rows(), maxlen=0)
    account = Account(source, keys)
    columns: set[str] = set()
    for row in _rows(Inventory(account, in_order=True)):
        columns.update(row.cells or ())
        account.holders[holder_of(row)] += 1
        yield row.item
    account.pass_over("columns", sorted(columns - {LISTED_IN}))
    log.info("%s", printable("\n".join(account.lines())))


def _rows(inventory: Inventory) -> Iterator[Row]:
    account = inventory.account
    yield from inventory.rows()
    if account.holders:
        account.pass_over("tables and texts", (table.path for table in inventory.tables))
    elif len(inventory.tables) == 1:
        yield from _listed(inventory.tables[0], account)
    else:
        yield from from_lists(inventory.tables, account)


def _listed(table: Table, account: Account) -> Iterator[Row]:
    """A list of paths is taken piece by piece. One whose images have to be searched for is taken whole."""
    records = table.records(account)
    some = list(islice(records, AT_ONCE))
    columns = path_column(table, sample_of(some), account)
    rows = listed_files(table, some, columns[0], account) if columns else []
    if not any(os.path.isfile(row.item) for row in rows):  # noqa: PTH113
        yield from from_lists([table], account)
        return
    yield from rows
    while some := list(islice(records, AT_ONCE)):
        yield from listed_files(table, some, columns[0], account)
