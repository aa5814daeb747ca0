"""An image's bytes, wherever they lie: in a file of their own, in an archive or in a column."""

import os
import stat
import tarfile
import tempfile
import threading
import zipfile
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from PIL import UnidentifiedImageError

from ucl_dist.data.sources.decode import MAX_BYTES
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.storage import file_stamp

CACHE_BYTES = 2**31  # of the spool stay in memory. A larger one moves to a temporary file

_lock = threading.Lock()


class Packed(str):
    """An image inside another file. As text, it is that file's path followed by its own name there."""

    __slots__ = ("file", "place")
    file: str
    place: tuple[Any, ...]

    @classmethod
    def at(cls, file: Path, name: str, *place: Any) -> "Packed":
        item = cls(f"{file}/{name}")
        item.file = str(file)
        item.place = place
        return item

    def read(self) -> bytes:
        raise NotImplementedError

    def likeness(self) -> Hashable:
        """Return a mark that is the same for copies, and for few other images."""
        return len(self.read())


class InTar(Packed):
    """Its place is an offset and a size."""

    __slots__ = ()

    def read(self) -> bytes:
        offset, size = self.place
        _check_file(size <= MAX_BYTES)
        with Path(self.file).open("rb") as file:
            file.seek(offset)
            return file.read(size)

    def likeness(self) -> Hashable:
        return self.place[1]


class InZip(Packed):
    """Its place is its number among the members."""

    __slots__ = ()

    def read(self) -> bytes:
        archive = _zip(self.file, file_stamp(self.file))
        member = archive.filelist[self.place[0]]
        _check_file(member.file_size <= MAX_BYTES)
        with _lock:
            return archive.read(member)

    def likeness(self) -> Hashable:
        return _zip(self.file, file_stamp(self.file)).filelist[self.place[0]].CRC + 1


class InCompressedTar(Packed):
    """Its place is its number among the plain files."""

    __slots__ = ()

    def read(self) -> bytes:
        return _spool.read(unpacked(self.file)[self.place[0]])


class InParquet(Packed):
    """Its place is a column, a row group and a row in that."""

    __slots__ = ()

    def read(self) -> bytes:
        column, group, row = self.place
        key = self.file, file_stamp(self.file), column, group
        return _spool.read(_spool.kept(key, lambda: (("", cell) for cell in _row_group(*key)))[row])


class InParquetInOrder(InParquet):
    """For a reader that takes the rows once and as they are stored, so that nothing has to be kept."""

    __slots__ = ()

    def read(self) -> bytes:
        column, group, row = self.place
        with _lock:
            return _recent_row_group(self.file, file_stamp(self.file), column, group)[row]


class InArrow(Packed):
    """Its place is as in Parquet. The file is mapped into memory, so any row can be read alone."""

    __slots__ = ()

    def read(self) -> bytes:
        column, batch, row = self.place
        cell = arrow_batches(self.file, file_stamp(self.file))[batch].column(column.removesuffix(".bytes"))[row].as_py()
        return (cell["bytes"] if isinstance(cell, dict) else cell) or b""


class Kept(NamedTuple):
    name: str
    offset: int
    size: int


class _Spool:
    """Holds what can only be read whole, so that it is read once in whatever order its images are wanted."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._kept: dict[Hashable, list[Kept]] = {}

    def kept(self, key: Hashable, load: Callable[[], Iterable[tuple[str, bytes]]]) -> list[Kept]:
        with _lock:
            if key not in self._kept:
                self._kept[key] = [Kept(name, self._append(content), len(content)) for name, content in load()]
            return self._kept[key]

    def read(self, kept: Kept) -> bytes:
        assert self._file is not None
        with _lock:
            self._file.seek(kept.offset)
            return self._file.read(kept.size)

    def _append(self, content: bytes) -> int:
        try:
            self._file = self._file or tempfile.SpooledTemporaryFile(CACHE_BYTES)  # noqa: SIM115
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(content)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"Cannot keep the images of packs in {tempfile.gettempdir()}: {error.strerror}.\n"
                "Set TMPDIR to a folder that has room for the dataset."
            ) from error
        return offset


_spool = _Spool()


def unpacked(file: str) -> list[Kept]:
    """Return the plain files of a compressed tar."""

    def members() -> Iterator[tuple[str, bytes]]:
        with tarfile.open(file, "r:*") as tar:
            for member in tar:
                _check_file(member.size <= MAX_BYTES)
                if content := tar.extractfile(member):  # of a file, or of a link to one
                    yield member.name, content.read()
            cast(IO[bytes], tar.fileobj).read(2**20)  # which fails if the file is cut short between two members

    return _spool.kept((file, file_stamp(file)), members)


def _row_group(file: str, _stamp: str, column: str, group: int) -> list[bytes]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(file) as parquet:
        return [cell or b"" for cell in parquet.read_row_group(group, [column]).flatten().column(0).to_pylist()]


_recent_row_group = lru_cache(maxsize=4)(_row_group)


@lru_cache(maxsize=256)
def arrow_batches(file: str, _stamp: str) -> list[Any]:
    import pyarrow

    return list(pyarrow.ipc.open_stream(pyarrow.memory_map(file)))


@lru_cache(maxsize=64)
def _zip(file: str, _stamp: str) -> zipfile.ZipFile:
    return zipfile.ZipFile(file)


def contents(item: str) -> bytes:
    if isinstance(item, Packed):
        return item.read()
    status = Path(item).stat()
    _check_file(stat.S_ISREG(status.st_mode) and status.st_size <= MAX_BYTES)
    return Path(item).read_bytes()


def _check_file(is_plain: bool) -> None:
    if not is_plain:
        raise ValueError(f"not a plain file of at most {MAX_BYTES // 2**30} GiB")


def why_unreadable(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "empty, or no image in a supported format"
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def reading_image(name: object) -> Iterator[None]:
    """Turn a decoder's error, of whatever type, into a message."""
    try:
        yield
    except (MemoryError, RunError):
        raise
    except Exception as error:
        raise UserError(f"{name} cannot be read: {why_unreadable(error)}.") from error
