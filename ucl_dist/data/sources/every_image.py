"""All the images of a file, a folder, a list or packs, whatever their labels and splits, in bounded memory."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.data.sources.folders import EXTENSIONS, files_below, natural
from ucl_dist.data.sources.rows import holds_rows, read_rows
from ucl_dist.runtime.errors import UserError

SORTED = 200_000  # a folder's files are put in order this many at a time


def every_image(source: Path, data: Data) -> Iterator[str]:
    if not source.exists():
        raise UserError(f"There is no {source} to embed.")
    if source.is_file() and EXTENSIONS.search(source.name):
        yield str(source)
    elif holds_rows(source):
        yield from (row.item for row in read_rows(source))
    else:
        files = files_below(source, EXTENSIONS)
        while some := list(islice(files, SORTED)):
            yield from sorted(some, key=natural)
