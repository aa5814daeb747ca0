"""The record of a shard folder: what each part holds, where it came from, and whether it is still whole."""

import base64
import hashlib
import os
from concurrent.futures import Executor
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ucl_dist.config.data import Data, data_home
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.data.sources.arrivals import Arrival
from ucl_dist.data.sources.catalog import UNLABELLED, Catalog, Part
from ucl_dist.data.sources.decode import DEEPEST, Reading
from ucl_dist.data.sources.items import Packed
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import digest, file_digest, file_stamp, read_json, read_text, write_json

# 2 added the entries' `hashes` and levels, and the names of tasks and groups; 3 added `file_hashes`; 4 adds `arrivals`,
# and drops the entries' `names`; 5 adds their `panoramas`.
FORMAT = 5
MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"  # the parts that an interrupted build completed
READERS = ".readers"  # a lock that all who read a folder's shards share
RAW_PIXELS = 128 * 128  # larger images are stored as JPEG
STAT_THREADS = 16  # they wait for a file server, and need no core each
STAT_BATCH = 256  # files that a thread looks at in one go
# The keys that decide what shards hold. Subsets (`per_class`, `validation`) only choose among their images.
SETTINGS = (
    *("dataset", "tasks", "task_by", "label_by", "class_order"),
    *("hold_out", "split_seed", "max_side", "jpeg_quality", "skip_unreadable"),
)
LATER_SETTINGS = ("folders", "range", "bands")  # which count only where they are set


@dataclass
class Shard:
    """A `.beton` file, as it was when it was last verified."""

    file: str
    size: int
    sha256: str
    stamp: str

    def is_untouched(self, folder: Path) -> bool:
        path = folder / self.file
        return path.is_file() and file_stamp(path) == self.stamp

    def is_whole(self, folder: Path) -> bool:
        """Check the file, which is read only if it has been touched or copied since the last check."""
        path = folder / self.file
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        stamp = file_stamp(path)
        if stamp != self.stamp and file_digest(path) != self.sha256:
            return False
        self.stamp = stamp
        return True


@dataclass
class Entry:
    """One part, as it was when its images were last read."""

    split: str
    task: int
    stamp: str  # changes when a file is touched, and is cheap to take
    content: str  # a hash of the labels and of the files' bytes
    runs: list[tuple[int, int]]  # (label, count)
    pixels: int
    largest: int  # the pixels of the largest image
    skipped: list[tuple[int, str]] = field(default_factory=list)  # (place in the part, path)
    shard: Shard | None = None
    hashes: str | None = None  # 8 bytes for each image's pixels, in base 64
    # Of images with more than 8 bits: the highest of their `Levels`, and the white that they were read with.
    peak: int = 0
    bright: int = 0
    white: int = DEEPEST
    file_hashes: str | None = None  # as `hashes`, of each file's bytes, which no key changes
    panoramas: int | None = None  # the images that stayed longer than `max_side`. None if none was allowed to

    @property
    def count(self) -> int:
        return sum(count for _, count in self.runs)

    @property
    def image_hashes(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.hashes or ""), "<u8")

    @property
    def hashes_of_files(self) -> np.ndarray:
        """Return the files' hashes. Where they are unknown, those of the pixels stand in."""
        return np.frombuffer(base64.b64decode(self.file_hashes or self.hashes or ""), "<u8")

    def is_read_as(self, data: Data) -> bool:
        """Return whether it suits `data.keep_panoramas`. A part that is known to have no panorama suits both values."""
        return self.panoramas is not None if data.keep_panoramas else not self.panoramas

    def rows_with(self, hashes: np.ndarray) -> np.ndarray:
        """Return the rows of the images that have one of these hashes, of their pixels or of their files."""
        return np.flatnonzero(np.isin(self.image_hashes, hashes) | np.isin(self.hashes_of_files, hashes))

    @property
    def labels(self) -> np.ndarray:
        labels, counts = zip(*self.runs, strict=True)
        return np.repeat(labels, counts)


@dataclass
class Manifest:
    """What manifest.json holds."""

    settings: dict[str, Any]
    classes: list[str]
    tasks_own_classes: bool
    origin: str  # a hash of where the dataset was
    entries: list[Entry]
    # As in a catalog.
    task_names: list[str] | None = None
    groups: list[str] | None = None
    within: str = "."
    arrivals: list[Arrival] | None = None  # of an unlabelled stream. None if its files were taken as they came

    @classmethod
    def of(cls, catalog: Catalog, data: Data, entries: list[Entry]) -> "Manifest":
        described = catalog.classes, catalog.tasks_own_classes, origin_of(data)
        return cls(settings_of(data), *described, entries, catalog.task_names, catalog.groups, catalog.within)

    @property
    def fingerprint(self) -> str:
        """Return a hash that is the same for the same images, labels and tasks, wherever they lie."""
        parts = [(entry.split, entry.task, entry.content) for entry in self.entries]
        return digest([self.classes, parts, *([self.groups] if self.groups else [])])

    @property
    def training(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.split == "train"]

    @property
    def tasks(self) -> int:
        return len(self.training)

    @property
    def has_labelled_stream(self) -> bool:
        return self.entries[0].runs[0][0] != UNLABELLED

    @property
    def has_hashes(self) -> bool:
        return all(entry.hashes is not None for entry in self.entries)

    @property
    def image_hashes(self) -> np.ndarray:
        """Return the hashes of the pixels, by sample id."""
        return np.concatenate([entry.image_hashes for entry in self.entries])

    def hashes_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return ids and hashes, pair by pair: each image has its pixels' hash, and its file's if that is known."""
        has_file_hash = np.concatenate([np.full(entry.count, entry.file_hashes is not None) for entry in self.entries])
        of_files = np.zeros(len(has_file_hash), "<u8")
        packed = b"".join(base64.b64decode(entry.file_hashes or "") for entry in self.entries)
        of_files[has_file_hash] = np.frombuffer(packed, "<u8")
        known = ids[has_file_hash[ids]]
        return np.concatenate([ids, known]), np.concatenate([self.image_hashes[ids], of_files[known]])

    def ids_with(self, hashes: np.ndarray) -> list[int]:
        """Return the ids of the images that have one of these hashes, of their pixels or of their files."""
        starts = np.cumsum([0, *(entry.count for entry in self.entries)])
        pairs = zip(starts, self.entries, strict=False)
        return [id_ for start, entry in pairs for id_ in (start + entry.rows_with(hashes)).tolist()]

    @property
    def white(self) -> int:
        """Return the top of the least usual depth that holds all the dataset's values."""
        peak = max((entry.peak for entry in self.entries), default=0)
        least = self.settings.get("least_white", 0)
        return white_for(max(peak, least)) if peak else DEEPEST

    @property
    def is_deep(self) -> bool:
        """Return whether it has images that its `white` applies to."""
        return any(entry.peak for entry in self.entries)

    @property
    def has_panoramas(self) -> bool:
        return any(entry.panoramas for entry in self.entries)

    def reading(self, entry: Entry) -> Reading:
        """Return how the files of one of its entries were read."""
        settings = self.settings
        keys = settings["max_side"], settings.get("range"), settings.get("bands")
        return Reading(*keys, entry.white, keep_panoramas=bool(entry.panoramas))

    @property
    def files(self) -> set[str]:
        return {Path(entry.shard.file).name for entry in self.entries if entry.shard}

    def encoding(self, loader: str, split: str | None = None) -> str:
        """Return how a loader's pixels differ from the files', in one split or in any."""
        entries = [entry for entry in self.entries if split in (None, entry.split)]
        lossy = loader == "ffcv" and any(entry.largest > RAW_PIXELS for entry in entries)
        return f"jpeg{self.settings['jpeg_quality']}" if lossy else "exact"

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **asdict(self)})


def white_for(peak: int) -> int:
    """Return the top of the least usual depth that holds this value."""
    return next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if peak < 2**bits)


def continued_path(folder: Path, manifest: Manifest) -> Path:
    """Return the place of a continued run's manifest. The folder's own stays that of the whole dataset."""
    return folder / f"continued-{manifest.fingerprint[:12]}.json"


def load_manifest(path: Path) -> Manifest | None:
    """Read a manifest in any format: what an earlier one lacks has its default."""
    if not path.is_file():
        return None
    stored = read_json(path, FORMAT)
    try:
        fields = {key: value for key, value in stored.items() if key != "format"}
        fields["entries"] = [_entry(entry) for entry in stored["entries"]]
        if fields.get("arrivals"):
            fields["arrivals"] = [Arrival(**arrival) for arrival in stored["arrivals"]]
        return Manifest(**fields)
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged. Remove it, and the shards will be built again.") from error


def _entry(stored: dict[str, Any]) -> Entry:
    fields = {key: value for key, value in stored.items() if key != "names"}
    fields["shard"] = stored["shard"] and Shard(**stored["shard"])
    return Entry(**fields)


def settings_of(data: Data) -> dict[str, Any]:
    settings = {key: getattr(data, key) for key in SETTINGS}
    if data.dataset != "folder" and not data.shuffles_classes:
        settings["split_seed"] = None  # it then picks subsets only
    later = data.model_dump(mode="json", include=set(LATER_SETTINGS))
    settings.update((key, value) for key, value in later.items() if value != DEFAULTS[f"data.{key}"])
    settings.update(data.arrangement)
    settings.update({"least_white": data.least_white} if data.least_white else {})
    classes = digest(read_text(data.classes).split()) if data.classes else None
    return {**settings, "classes": classes, "labelled": data.labelled is not None}


def reading_of(data: Data, white: int | None = DEEPEST) -> Reading:
    return Reading(data.max_side, data.range, data.bands, white, data.keep_panoramas)


def origin_of(data: Data) -> str:
    return digest([str(path.resolve()) for path in (data.source, data.labelled) if path])


def shard_folder(data: Data) -> Path:
    name = f"{data.dataset}-{digest([origin_of(data), settings_of(data)])[:10]}"
    return data.shards or (data_home() or Path.cwd()) / "shards" / name


def stamps_of(parts: list[Part], pool: Executor) -> list[str]:
    """Return, for each part, a hash of its files' real paths, sizes and times.

    On a network, each file is a round trip.
    """
    real_folder = cache(os.path.realpath)

    pack_stamp = cache(file_stamp)

    def line(path: str) -> str:
        folder, _, name = path.rpartition(os.sep)
        try:
            if isinstance(path, Packed):
                return f"{path!a}:{pack_stamp(path.file)}\n"
            return f"{real_folder(folder) + os.sep + name!a}:{file_stamp(path)}\n"
        except OSError:
            return "unreadable\n"  # reading the part names it

    def lines(paths: list[str]) -> bytes:
        return "".join(map(line, paths)).encode()

    stamps = [hashlib.sha256(repr(part.runs).encode()) for part in parts]
    owners = []
    batches = []
    for part, stamp in zip(parts, stamps, strict=True):
        if isinstance(part.items, np.ndarray):
            stamp.update(np.ascontiguousarray(part.items).data)
            continue
        for start in range(0, len(part.items), STAT_BATCH):
            owners.append(stamp)
            batches.append(part.items[start : start + STAT_BATCH])
    for stamp, text in zip(owners, pool.map(lines, batches), strict=True):
        stamp.update(text)
    return [stamp.hexdigest() for stamp in stamps]
