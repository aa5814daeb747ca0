"""All the images of a file, a folder, a list or packs, whatever their labels and splits, in bounded memory."""

import logging
from collections.abc import Iterator
from pathlib import Path

from ucl_dist.config.data import Arrangement, Data
from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.finding import from_lists, holder_of
from ucl_dist.data.sources.inventory import Inventory, is_there
from ucl_dist.data.sources.rows import Row
from ucl_dist.runtime.errors import UserError

log = logging.getLogger(__name__)


def every_image(source: Path, data: Data) -> Iterator[str]:
    """Yield them as they are found, and then log the account."""
    if not is_there(source):
        raise UserError(f"There is no {source}.")
    account = Account(source, Arrangement(path=data.read.path, images=data.read.images, ignore=data.read.ignore))
    for row in _rows(Inventory(account, in_order=True)):
        account.holders[holder_of(row)] += 1
        yield row.item
    log.info("%s", "\n".join(account.lines()))


def _rows(inventory: Inventory) -> Iterator[Row]:
    account = inventory.account
    yield from inventory.rows()
    if account.holders:
        account.pass_over("tables and texts", (table.path for table in inventory.tables))
    else:
        yield from from_lists(inventory.tables, account)
