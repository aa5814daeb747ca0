"""Features and paths that arrive round by round, as one .npz that is never in memory whole."""

import json
import logging
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from ucl_dist.runtime.storage import clearing_partials, replacing, writing

log = logging.getLogger(__name__)

FORMAT = 2  # which adds `checksum`


@contextmanager
def spooling(out: Path) -> Iterator["Spool"]:
    """In nameless files beside `out`, which a kill leaves nothing of."""
    with clearing_partials(out.parent, out.name), writing(out), ExitStack() as stack:
        out.parent.mkdir(parents=True, exist_ok=True)
        yield Spool(*(stack.enter_context(tempfile.TemporaryFile(dir=out.parent)) for _ in range(3)))


class Spool:
    """An .npy file begins with its shape, so the rows wait on disk until that is known."""

    def __init__(self, features: IO[bytes], paths: IO[bytes], skipped: IO[bytes]) -> None:
        self._features = features
        self._texts = {"paths": paths, "skipped": skipped}
        self._counts = dict.fromkeys(self._texts, 0)
        self._longest = 1
        self._width = 0
        self._first_skipped: str | None = None

    def add(self, features: np.ndarray, items: list[str], was_read: np.ndarray) -> None:
        self._features.write(features[was_read].astype("<f4").tobytes())
        self._width = features.shape[1]
        if self._first_skipped is None and not was_read.all():
            self._first_skipped = items[was_read.argmin()]
        self._longest = max(self._longest, *map(len, items))
        for name, wanted in (("paths", was_read), ("skipped", ~was_read)):
            self._texts[name].write(json.dumps([items[i] for i in np.flatnonzero(wanted)]).encode() + b"\n")
            self._counts[name] += int(wanted.sum())
        if self._counts["paths"] // 100_000 > (self._counts["paths"] - was_read.sum()) // 100_000:
            log.info("Embedding: %s images", f"{self._counts['paths']:,}")

    @property
    def images(self) -> int:
        return self._counts["paths"]

    @property
    def skipped(self) -> tuple[int, str | None]:
        """How many images were left out, and the first of them."""
        return self._counts["skipped"], self._first_skipped

    def write(self, out: Path, notes: dict[str, str]) -> None:
        count = self.images
        text = f"<U{self._longest}"
        for file in (self._features, *self._texts.values()):
            file.seek(0)
        with replacing(out) as partial, zipfile.ZipFile(partial, "w") as archive:
            write_array(archive, "features", "<f4", (count, self._width), iter(lambda: self._features.read(2**24), b""))
            for name, lines in self._texts.items():
                pieces = (np.array(json.loads(line), text).tobytes() for line in lines)
                write_array(archive, name, text, (self._counts[name],), pieces)
            write_notes(archive, {"format": FORMAT, **notes})
        log.info("Wrote %s: %s images, %d features each, from %s.", out, f"{count:,}", self._width, notes["encoder"])


def write_notes(archive: zipfile.ZipFile, notes: Mapping[str, object]) -> None:
    for name, value in notes.items():
        array = np.array(value)
        write_array(archive, name, array.dtype.str, (), [array.tobytes()])


def write_array(
    archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...], pieces: Iterable[bytes]
) -> None:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
        np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
        for piece in pieces:
            file.write(piece)
