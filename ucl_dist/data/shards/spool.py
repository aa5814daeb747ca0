"""Images that sifting has decoded, set aside so that building their shards need not decode them again."""

import os
import tempfile
import threading
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ucl_dist.data.sources.decode import Levels
from ucl_dist.data.sources.items import Packed
from ucl_dist.runtime.storage import file_stamp, writing


class Read(NamedTuple):
    """What is kept of an image once it has been decoded."""

    encoded: Any  # as a shard holds it, or None if none is written
    sides: tuple[int, ...]  # its height and width
    checksum: bytes  # of its file
    pixel_hash: bytes
    levels: Levels


class Spool(ExitStack):
    """The pixels wait in a file without a name, so a killed process leaves none behind. Threads may share it."""

    def __init__(self, folder: Path, jpeg_quality: int | None) -> None:
        """Without a quality no shards are written, and it keeps only hashes."""
        super().__init__()
        self._folder = folder
        self._quality = jpeg_quality
        self._lock = threading.Lock()
        self._held: dict[str, tuple[str, Read]] = {}

    @cached_property
    def _file(self) -> IO[bytes]:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self.enter_context(tempfile.TemporaryFile(dir=self._folder))

    def put(self, item: str, stamp: str, image: np.ndarray, read: Read) -> None:
        """Keep an image, with the `stamp_of` its file from before that was read."""
        if self._quality is not None:
            from ucl_dist.data.shards.beton import encode

            record, content = encode(image, self._quality)
            with self._lock, writing(self._folder):
                read = read._replace(encoded=(record, len(content), self._file.tell()))
                self._file.write(content.data)
                self._file.flush()
        self._held[item] = stamp, read

    def get(self, item: str) -> Read | None:
        """Return None if it has no such image, or if the file has changed since."""
        stamp, read = self._held.get(item, ("", None))
        if read is None or stamp != stamp_of(item):
            return None
        if read.encoded is None:
            return read
        record, size, offset = read.encoded
        return read._replace(encoded=(record, np.frombuffer(os.pread(self._file.fileno(), size, offset), np.uint8)))


def stamp_of(item: str) -> str:
    return file_stamp(item.file if isinstance(item, Packed) else item)
