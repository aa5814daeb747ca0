"""What each file of an unlabelled stream was found to hold, so that an unchanged one is never read again."""

import json
import zipfile
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import check_format, replacing

FORMAT = 1
SEEN = "seen.npz"  # in a run's folder, and as a cache in a shard folder

# What a file holds. One that could not be opened is tried again, since the fault may not be its own.
PICTURE, BLANK, UNREADABLE, UNOPENED = range(4)
ROW = np.dtype(
    [
        ("stamp", "<u8"),  # a hash of its path, size and times, and of `reading`
        ("path", "<u8"),  # a hash of its path alone
        ("reading", "<u8"),  # a hash of the keys that it was decoded with
        ("file", "<u8"),  # a hash of its bytes, or 0
        ("pixels", "<u8"),  # a hash of its pixels, or 0
        ("kind", "u1"),
    ]
)


@dataclass(frozen=True, eq=False)
class Seen:
    """A row and a path for each file. It holds hashes, and no pixels."""

    rows: np.ndarray = field(default_factory=lambda: np.empty(0, ROW))
    paths: np.ndarray = field(default_factory=lambda: np.empty(0, object))
    reasons: dict[str, str] = field(default_factory=dict)  # why a path is unreadable
    # Only a run has these.
    forgotten: np.ndarray = field(default_factory=lambda: np.empty(0, "<u8"))  # hashes of files and of pixels
    shard_folders: tuple[str, ...] = ()

    @classmethod
    def load(cls, path: Path | None) -> Self:
        """Return an empty record if there is no such file."""
        if path is None or not path.is_file():
            return cls()
        try:
            with path.open("rb") as opened, np.load(opened, allow_pickle=False) as file:
                check_format(path, int(file["format"]), FORMAT)
                text = json.loads(file["text"].tobytes())
                paths = np.array(text["paths"], object)
                return cls(file["rows"], paths, text["reasons"], file["forgotten"], tuple(text["shard_folders"]))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(
                f"{path} is damaged: {error}.\n"
                "Restore it, or remove it. Files are then read again, and a run no longer knows what it has forgotten."
            ) from error

    def save(self, path: Path) -> None:
        text = json.dumps({"paths": self.paths.tolist(), "reasons": self.reasons, "shard_folders": self.shard_folders})
        as_bytes = np.frombuffer(text.encode(), np.uint8)
        with replacing(path) as partial, partial.open("wb") as file:
            np.savez_compressed(file, format=FORMAT, rows=self.rows, text=as_bytes, forgotten=self.forgotten)

    def only(self, places: np.ndarray) -> Self:
        return replace(self, rows=self.rows[places], paths=self.paths[places])

    def with_files_of(self, newer: "Seen") -> Self:
        """Add files. A path keeps a row for each content that it has had, so that all of them can be forgotten."""
        is_kept = ~np.isin(versions(self.rows), versions(newer.rows))
        rows = np.concatenate([self.rows[is_kept], newer.rows])
        paths = np.concatenate([self.paths[is_kept], newer.paths])
        return replace(self, rows=rows, paths=paths, reasons={**self.reasons, **newer.reasons})

    def with_shard_folder(self, folder: Path) -> Self:
        return replace(self, shard_folders=tuple(sorted({*self.shard_folders, str(folder.resolve())})))


def versions(rows: np.ndarray) -> np.ndarray:
    """Return hashes that change with a file's path or bytes, and not when it is only touched."""
    return rows["path"] ^ rows["file"]


def holds_any(rows: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return which of the files have one of these hashes, of their bytes or of their pixels."""
    return np.isin(rows["file"], hashes) | np.isin(rows["pixels"], hashes)


def places_in(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the last place of each key among the known ones, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    order = np.argsort(known, kind="stable")
    places = order[np.searchsorted(known[order], keys, side="right") - 1]
    return np.where(known[places] == keys, places, -1)
