"""Reading every image of a part once: to check it, to hash it and, with FFCV, to write its shard."""

import base64
import hashlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Executor
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ucl_dist.config.data import Data
from ucl_dist.data.shards.manifest import Entry, Shard, reading_of
from ucl_dist.data.shards.spool import Read, Spool
from ucl_dist.data.sources.catalog import Part
from ucl_dist.data.sources.decode import DEEPEST, Levels, decode_with_levels
from ucl_dist.data.sources.items import contents, why_unreadable
from ucl_dist.data.sources.layouts import layout_of
from ucl_dist.data.sources.threads import ahead
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.storage import aside, digest, file_digest, file_stamp, replacing, writing

T = TypeVar("T")

BATCH = 16  # images that a thread decodes at a time


class UnreadableError(Exception):
    """A part has images that cannot be decoded."""


@dataclass
class Scanner:
    """Reads parts, in threads, and collects the images that cannot be read."""

    data: Data
    folder: Path
    pool: Executor
    advance: Callable[[int], None]
    white: int
    batches: int  # of one part that threads work on at a time
    spool: Spool
    unreadable: dict[str, str] = field(default_factory=dict)  # path: reason
    cancelled: threading.Event = field(default_factory=threading.Event)

    def scan(self, part: Part, stamp: str, write: bool, earlier: Entry | None = None) -> Entry | None:
        """Return the part's entry, or None if it has unreadable images that may not be skipped.

        If the files were only touched, copied or moved since the `earlier` entry, none is decoded.
        """
        if earlier and self._has_the_bytes_of(earlier, part):
            if earlier.hashes is None and not layout_of(self.data).official:  # of format 1: only its shard is kept
                return self._with_hashes(part, stamp, earlier)
            self.advance(len(part.items))
            return replace(earlier, stamp=stamp)
        # Once the build is bound to fail, the rest is only searched for further unreadable images.
        write = write and (self.data.skip_unreadable or not self.unreadable)
        try:
            return self._scan(part, stamp, write, skipped=[])
        except UnreadableError:
            if not self.data.skip_unreadable:
                return None
        # A shard's length is fixed before its first image, so it takes a second pass.
        self.advance(-len(part.items))
        skipped = [(row, str(path)) for row, path in enumerate(part.items) if path in self.unreadable]
        try:
            return self._scan(part, stamp, write, skipped)
        except UnreadableError:
            raise UserError(f"{self.data.source} is changing. Repeat the command when it is complete.") from None

    def _with_hashes(self, part: Part, stamp: str, earlier: Entry) -> Entry | None:
        try:
            entry = self._scan(part, stamp, write=False, skipped=[])
        except UnreadableError:
            return self.scan(part, stamp, write=earlier.shard is not None)
        return replace(entry, shard=earlier.shard, content=earlier.content, white=earlier.white)

    def _has_the_bytes_of(self, entry: Entry, part: Part) -> bool:
        runs = [(label, count) for label, count in part.runs if count]
        if isinstance(part.items, np.ndarray) or entry.skipped or runs != [tuple(run) for run in entry.runs]:
            return False
        content = hashlib.sha256(repr(runs).encode())
        for start in range(0, len(part.items), BATCH * self.batches):
            if self.cancelled.is_set():
                raise CancelledError
            paths = part.items[start : start + BATCH * self.batches]
            try:
                for checksum in self.pool.map(lambda path: hashlib.sha256(contents(path)).digest(), paths):
                    content.update(checksum)
            except (OSError, ValueError):
                return False
        return self._content(content.hexdigest(), entry) == entry.content

    def _content(self, of_bytes: str, entry: Entry) -> str:
        """The same files are other images if they are read in another way."""
        black, white = self.data.range or (0, entry.white if entry.peak else DEEPEST)
        of_bytes = digest([of_bytes, "panoramas"]) if entry.panoramas else of_bytes
        is_usual = (black, white) == (0, DEEPEST) and self.data.bands is None
        return of_bytes if is_usual else digest([of_bytes, float(black), float(white), self.data.bands])

    def _scan(self, part: Part, stamp: str, write: bool, skipped: list[tuple[int, str]]) -> Entry:
        rows = np.delete(np.arange(len(part.items)), [row for row, _ in skipped])
        labels = np.repeat(*np.array(part.runs).T)[rows]
        runs = [(label, len(list(run))) for label, run in groupby(labels.tolist())]
        entry = Entry(part.split, part.task, stamp, "", runs, pixels=0, largest=0, skipped=skipped, white=self.white)
        self.advance(len(skipped))
        if write and len(rows):
            entry.shard = self._write(part, rows, entry)
        else:
            for _ in self._images(part, rows, entry, lambda _: None):
                pass
        return entry

    def _write(self, part: Part, rows: np.ndarray, entry: Entry) -> Shard:
        from ucl_dist.data.shards.beton import encode

        images = self._images(part, rows, entry, lambda image: encode(image, self.data.jpeg_quality))
        return write_shard(self.folder, entry, images, self.data.max_side, self.data.jpeg_quality)

    def _images(self, part: Part, rows: np.ndarray, entry: Entry, encode: Callable[[np.ndarray], T]) -> Iterator[T]:
        """Yield what the threads `encode` of each image, and complete `entry` on the way."""

        def read_batch(start: int) -> list[Read | None]:
            return [self._read(part.items[row], encode) for row in rows[start : start + BATCH]]

        content = hashlib.sha256(repr(entry.runs).encode())
        hashes = bytearray()
        file_hashes = bytearray()
        panoramas = 0
        failed = False
        for job in ahead((self.pool.submit(read_batch, start) for start in range(0, len(rows), BATCH)), self.batches):
            if self.cancelled.is_set():
                raise CancelledError
            for read in job.result():
                failed = failed or read is None
                if read is not None and not failed:
                    content.update(read.checksum)
                    hashes += read.pixel_hash
                    file_hashes += read.checksum[:8]
                    entry.peak = max(entry.peak, read.levels.peak)
                    entry.bright = max(entry.bright, read.levels.bright)
                    entry.pixels += math.prod(read.sides)
                    entry.largest = max(entry.largest, math.prod(read.sides))
                    panoramas += max(read.sides) > self.data.max_side
                    yield read.encoded
            self.advance(len(job.result()))
        if failed:
            raise UnreadableError
        entry.panoramas = panoramas if self.data.keep_panoramas else None
        entry.content = self._content(content.hexdigest(), entry)
        entry.hashes = base64.b64encode(hashes).decode()
        entry.file_hashes = base64.b64encode(file_hashes).decode()

    def _read(self, item: str | np.ndarray, encode: Callable[[np.ndarray], object]) -> Read | None:
        if isinstance(item, np.ndarray):
            content, image, levels = item.tobytes(), item, Levels()
        else:
            try:
                if spooled := self.spool.get(item):
                    return spooled
                content = contents(item)
                image, levels = decode_with_levels(content, reading_of(self.data, self.white))
            except (MemoryError, RunError):
                raise
            except Exception as error:  # decoders raise errors of many types
                self.unreadable[item] = why_unreadable(error)
                return None
        return Read(encode(image), image.shape[:2], hashlib.sha256(content).digest(), pixel_hash(image), levels)


def write_shard(folder: Path, entry: Entry, images: Iterable[Any], max_side: int, jpeg_quality: int) -> Shard:
    """Write an entry's encoded images. Its content need only be known once they have all been taken."""
    from ucl_dist.data.shards.beton import write_beton

    name = f"{entry.split}-{entry.task:03d}"
    unnamed = aside(folder / name)
    with replacing(unnamed) as partial:
        write_beton(partial, images, entry.labels)
    # Named by content, so that a rebuild never changes a file under a run that is reading it.
    content = digest([entry.content, max_side, jpeg_quality])
    with writing(unnamed):
        sha256 = file_digest(unnamed)
        path = folder / f"{name}-{content[:12]}.beton"
        if path.is_file() and file_digest(path) == sha256:
            unnamed.unlink()
        else:
            unnamed.replace(path)
    return Shard(path.name, path.stat().st_size, sha256, file_stamp(path))


def pixel_hash(image: np.ndarray) -> bytes:
    """Return a hash that is the same for the same picture, whatever its file's format and metadata."""
    hashed = hashlib.sha256(repr(image.shape).encode())
    hashed.update(np.ascontiguousarray(image).data)
    return hashed.digest()[:8]
