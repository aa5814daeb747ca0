"""A dataset that is ready to be read, and the part of it that a run has behind it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from ucl_dist.config.data import Data
from ucl_dist.data.shards.manifest import Entry, Manifest
from ucl_dist.data.shards.memory_pixels import MemoryPixels
from ucl_dist.data.shards.seen import Seen
from ucl_dist.data.sources.arrivals import Arrival
from ucl_dist.data.sources.catalog import Catalog, Items


@dataclass(frozen=True)
class Past:
    """Tasks without labels that have been trained on. Their images are not read again, and may be gone."""

    manifest: Manifest  # as the run read it
    may_grow: bool  # whether to look for further tasks
    # The run may lack either of these files.
    kept: Path | None = None  # the pixels of those images that its memory holds
    seen: Path | None = None  # its record of files, and of what it has forgotten

    @property
    def entries(self) -> list[Entry]:
        return self.manifest.training

    @property
    def tasks(self) -> dict[str, Entry]:
        return dict(zip(self.manifest.task_names or [], self.entries, strict=True))

    @property
    def within(self) -> str:
        return self.manifest.within

    def until(self, tasks: int) -> Self:
        """Return only its first tasks. The images of the others are then new again, unless they are forgotten."""
        entries = [entry for entry in self.manifest.entries if entry.split != "train" or entry.task < tasks]
        return replace(self, manifest=replace(self.manifest, entries=entries, task_names=list(self.tasks)[:tasks]))

    def before(self, data: Data) -> Data:
        """Return a copy of `data` that begins after these tasks."""
        data = data.model_copy()
        data._past = self
        return data


@dataclass(frozen=True)
class Prepared:
    loader: str
    folder: Path
    manifest: Manifest
    catalog: Catalog | None  # the files that `direct` reads
    past: Past | None = None  # whose entries come first in the manifest, and have no part in the catalog
    seen: Seen | None = None  # of an unlabelled stream that has been listed
    past_files: dict[int, str] = field(default_factory=dict)  # by id, the past's images that are still in files

    @property
    def past_parts(self) -> int:
        return len(self.past.entries) if self.past else 0

    @property
    def arrivals(self) -> list[Arrival]:
        """Return what has come to each folder of an unlabelled stream."""
        return self.manifest.arrivals or []

    def at_hand(self, ids: np.ndarray) -> np.ndarray:
        """Return which of these images can be read: those of new tasks, and earlier ones in the memory or in a file."""
        if self.past is None:
            return np.ones(len(ids), bool)
        is_there = np.isin(ids, [*MemoryPixels(self.past.kept).ids, *self.past_files])
        is_new = ids >= sum(entry.count for entry in self.past.entries)
        forgotten = self.past.manifest.ids_with((self.seen or Seen()).forgotten)
        return is_new | (is_there & ~np.isin(ids, forgotten))

    def items(self, place: int) -> Items:
        """Return the items of the manifest's entry at that place."""
        assert self.catalog is not None
        items = self.catalog.parts[place - self.past_parts].items
        skipped = {row for row, _ in self.manifest.entries[place].skipped}
        if not skipped or isinstance(items, np.ndarray):
            return items
        return [path for row, path in enumerate(items) if row not in skipped]
