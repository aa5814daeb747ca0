"""A dataset that is ready to be read, and the part of it that a run has behind it."""

import base64
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ucl_dist.config.data import Data
from ucl_dist.data.shards.manifest import Entry, Manifest
from ucl_dist.data.sources.catalog import Catalog, Items
from ucl_dist.data.sources.items import Packed, name_mark


@dataclass(frozen=True)
class Past:
    """Tasks without labels that have been trained on. Their images are not read again, and may be gone."""

    manifest: Manifest  # as the run read it
    may_grow: bool  # whether to look for further tasks
    kept: Path | None = None  # the pixels of those images that the run's memory holds

    @property
    def entries(self) -> list[Entry]:
        return self.manifest.training

    @property
    def tasks(self) -> dict[str, Entry]:
        return dict(zip(self.manifest.task_names or [], self.entries, strict=True))

    def unknown(self, task: str, items: list[str]) -> list[str]:
        """Those of a task's files that are there now, and were not then."""
        entry = self.tasks[task]
        marks = base64.b64decode(entry.names or "")
        known = {marks[start : start + 4] for start in range(0, len(marks), 4)}
        skipped = {Path(path).name for _, path in entry.skipped}
        present = (item for item in items if isinstance(item, Packed) or Path(item).is_file())
        return [item for item in present if marks and name_mark(item) not in known and Path(item).name not in skipped]

    @property
    def within(self) -> str:
        return self.manifest.within

    def before(self, data: Data) -> Data:
        """A copy of `data` that begins after these tasks."""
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

    @property
    def past_parts(self) -> int:
        return len(self.past.entries) if self.past else 0

    def items(self, place: int) -> Items:
        """Those of the manifest's entry at that place."""
        assert self.catalog is not None
        items = self.catalog.parts[place - self.past_parts].items
        skipped = {row for row, _ in self.manifest.entries[place].skipped}
        if not skipped or isinstance(items, np.ndarray):
            return items
        return [path for row, path in enumerate(items) if row not in skipped]
