"""The members of tars and zips, and the rows of Parquet and Arrow files."""

import json
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.items import (
    InArrow,
    InCompressedTar,
    InParquet,
    InParquetInOrder,
    InTar,
    InZip,
    arrow_batches,
    unpacked,
)
from ucl_dist.data.sources.rows import Cells, Row, is_kept, text_of
from ucl_dist.runtime.errors import UserError, listing, need
from ucl_dist.runtime.storage import file_stamp

PACKS = re.compile(r"\.(tar(\.(gz|bz2|xz))?|tgz|zip|parquet|arrow)$", re.I)
COLUMNAR = (".parquet", ".arrow")


class DamagedPackError(UserError):
    """A pack cannot be listed. It may still be on its way."""


def members(file: Path) -> list[tuple[str, str]]:
    """Return the name and the item of each plain file in an archive, in the order in which they are stored."""
    try:
        if file.suffix.lower() == ".zip":
            with zipfile.ZipFile(file) as archive:
                names = [name.replace("\\", "/") for name in archive.namelist()]
            return [(name, InZip.at(file, name, place)) for place, name in enumerate(names) if name[-1:] != "/"]
        with file.open("rb") as opened:
            is_compressed = opened.read(6).startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zXZ"))
        if is_compressed:
            kept = unpacked(str(file))
            return [(one.name, InCompressedTar.at(file, one.name, place)) for place, one in enumerate(kept)]
        with tarfile.open(file, "r:") as tar:
            listed = [member for member in tar if member.isfile() or member.islnk() or member.issym()]
            if tar.offset + tarfile.BLOCKSIZE > file.stat().st_size:
                raise tarfile.ReadError("it has no end mark")
        plain = {posixpath.normpath(member.name): member for member in listed if member.isfile()}
        named = [(member.name, member if member.isfile() else plain[_target(member)]) for member in listed]
        return [(name, InTar.at(file, name, member.offset_data, member.size)) for name, member in named]
    except KeyError as error:
        raise UserError(f"{file} has a link to {error}, which is no file in it. Pack it again with tar -h.") from error
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, ValueError) as error:
        raise DamagedPackError(f"{file} is damaged or cut short: {str(error).splitlines()[0]}.") from error


def _target(link: tarfile.TarInfo) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(link.name) if link.issym() else "", link.linkname))


class Columns:
    """A Parquet or an Arrow file. Hugging Face writes an image as its `bytes` and its `path`."""

    def __init__(self, file: Path, account: Account) -> None:
        need("pyarrow", extra="parquet")
        import pyarrow.parquet

        self._file = file
        self._account = account
        self._is_arrow = file.suffix.lower() == ".arrow"
        with self._reading():
            if self._is_arrow:
                schema = pyarrow.ipc.open_stream(pyarrow.memory_map(str(file))).schema
            else:
                schema = pyarrow.parquet.read_schema(file)
        self._types = {leaf.name: str(leaf.type) for field in schema for leaf in field.flatten()}
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {})
        self._names = {name: one["names"] for name, one in features.items() if isinstance(one, dict) and "names" in one}
        account.class_labels.update(name.lower() for name in self._names)
        self.images = self._image_column()

    def _image_column(self) -> str | None:
        binary = {name.removesuffix(".bytes"): name for name, kind in self._types.items() if kind.endswith("binary")}
        binary = {name: leaf for name, leaf in binary.items() if not re.search("hash|md5|sha|embed", name)}
        chosen = [name for name in binary if name.lower() == (self._account.keys.path or "image").lower()] or binary
        if len(chosen) > 1:
            choices = [(f"To take {name}", self._account.key("path", name)) for name in binary]
            raise self._account.stop(f"{self._file.name} has several columns of images: {listing(binary)}.", *choices)
        return next((binary[name] for name in chosen), None)

    def records(self) -> Iterator[Cells]:
        """Yield every row of a file that has no images."""
        for _, cells, _ in self._groups([name for name, kind in self._types.items() if "binary" not in kind]):
            yield from cells

    def rows(self, folders: tuple[str, ...], in_order: bool) -> Iterator[Row]:
        assert self.images is not None
        paths = f"{self.images.removesuffix('.bytes')}.path"
        others = [name for name in self._types if name not in (self.images, paths)]
        plain = [
            name
            for name in others
            if not re.search("binary|struct|(item|element): (half)?(float|double)", self._types[name])
        ]
        unused = {name.lower().partition(".")[0] for name in others if name not in plain}
        self._account.pass_over("columns", sorted(unused - set(self._account.examples["columns"])))
        wanted = [name for name in plain if is_kept(name.lower(), self._account)]
        kind = InArrow if self._is_arrow else InParquetInOrder if in_order else InParquet
        for group, records, has_bytes in self._groups([*wanted, *([paths] if paths in self._types else [])]):
            for number, cells in enumerate(records):
                path = cells.pop(paths.lower(), "")
                item = kind.at(self._file, f"{group}/{number}/{Path(path).name}", self.images, group, number)
                name = path or f"{self._file.name}/{group}/{number}.image"
                yield Row(item if has_bytes else str(self._file.parent / name), name, folders, cells)

    def _groups(self, columns: list[str]) -> Iterator[tuple[int, list[Cells], bool]]:
        """Yield each row group's number, its cells, and whether it holds its images and not only their paths."""
        import pyarrow.parquet

        with self._reading():
            if self._is_arrow:
                for group, batch in enumerate(arrow_batches(str(self._file), file_stamp(self._file))):
                    table = pyarrow.Table.from_batches([batch]).flatten()
                    has_bytes = bool(self.images) and table.column(self.images).null_count < len(table)
                    yield group, self._cells(table, columns, len(table)), has_bytes
                return
            with pyarrow.parquet.ParquetFile(self._file) as parquet:
                leaves = [column.path for column in parquet.schema]
                for group in range(parquet.num_row_groups):
                    stored = parquet.metadata.row_group(group)
                    counted = stored.column(leaves.index(self.images)).statistics if self.images else None
                    has_bytes = counted is None or counted.null_count != stored.num_rows
                    table = parquet.read_row_group(group, columns).flatten()
                    yield group, self._cells(table, columns, stored.num_rows), has_bytes

    def _cells(self, table: Any, columns: list[str], count: int) -> list[Cells]:
        texts = {}
        for column in columns:
            values = table.column(column).to_pylist()
            if names := self._names.get(column):
                values = [names[value] if value in range(len(names)) else None for value in values]
            texts[column.lower()] = [text_of(value) for value in values]
        return [{column: values[row] for column, values in texts.items()} for row in range(count)]

    @contextmanager
    def _reading(self) -> Iterator[None]:
        import pyarrow

        try:
            yield
        except (pyarrow.ArrowException, OSError) as error:
            raise DamagedPackError(f"{self._file} is damaged or cut short: {error}") from error
