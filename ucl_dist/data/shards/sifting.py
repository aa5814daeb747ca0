"""Sorting an unlabelled stream's files by their content, so that only new pictures become tasks."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ucl_dist.config.data import Data
from ucl_dist.data.shards.examining import examine, stamped
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.shards.prepared import Past
from ucl_dist.data.shards.seen import BLANK, ROW, SEEN, UNOPENED, UNREADABLE, Seen, holds_any, places_in, versions
from ucl_dist.data.shards.spool import Spool
from ucl_dist.data.sources.arrivals import FEWEST, LEFT_OUT, Arrival, gather, undated
from ucl_dist.data.sources.catalog import UNLABELLED, Catalog, make_part
from ucl_dist.runtime.console import printable, progress
from ucl_dist.runtime.errors import RunError, UserError, alike, listing
from ucl_dist.runtime.storage import Pace

log = logging.getLogger(__name__)

FATES = ("new", *LEFT_OUT)
NEW = FATES.index("new")
NAMED = 10  # folders that an error describes


def needs_sifting(listed: Catalog, data: Data) -> bool:
    """Return whether a listing is a stream of files without labels, in named tasks."""
    training = [part for part in listed.parts if part.split == "train"]
    is_stream = all(part.runs[0][0] == UNLABELLED and isinstance(part.items, list) for part in training)
    return is_stream and listed.task_names is not None and (data._sifts or data._past is not None)


class Sifter:
    """A stream's listing beside what is known of its files. Until `read`, each unknown file counts as a new picture."""

    def __init__(self, listed: Catalog, data: Data, shard_folder: Path) -> None:
        self._listed = listed
        self._data = data
        self._cache = shard_folder / SEEN
        self._past: Past | None = data._past
        self._tasks = list(self._past.tasks) if self._past else []
        self._learned = _rows_of(self._past.manifest) if self._past else np.empty(0, ROW)
        self._own = Seen.load(self._past.seen if self._past else None)

        training = (part.items for part in listed.parts if part.split == "train")
        folders = dict(zip(listed.task_names or [], training, strict=True))
        self._undated = undated(folders, self._tasks, data)
        # Of two copies, the one that comes first is kept.
        names = sorted(folders, key=lambda name: (name in self._undated, name not in self._tasks))
        edges = pairwise([0, *accumulate(len(folders[name]) for name in names)])
        self._spans = {name: slice(*edge) for name, edge in zip(names, edges, strict=True)}
        stream = [item for name in names for item in folders[name]]
        # The test images are needed to find their copies, and the bank's so that a path can be forgotten.
        tests, bank = (_files_in(listed, split) if stream else [] for split in ("test", "bank"))
        self._items: list[str] = [*stream, *tests, *bank]
        self._stream = len(stream)
        self._tests = slice(len(stream), len(stream) + len(tests))

        self._known = Seen.load(self._cache).with_files_of(self._own) if stream else Seen()
        self._files = stamped(self._items, data)
        known = self._known.rows[self._known.rows["kind"] != UNOPENED]
        places = places_in(known["stamp"], self._files.rows["stamp"])
        self._files.rows[places >= 0] = known[places[places >= 0]]
        self._files.reasons.update(self._known.reasons)
        self.unread = np.flatnonzero(places < 0)
        self._sort()

    def read(self, spool: Spool | None) -> None:
        """Read the unknown files. What they hold is cached, also if this is interrupted."""
        rows = self._known.rows
        twins = np.concatenate([rows[rows["reading"] == self._files.rows["reading"][0]], self._learned])
        pace = Pace()
        done = 0
        try:
            with progress("Sifting images", len(self.unread)) as advance:
                for count in examine(self._items, self._files, self.unread, self._data, twins, spool):
                    done += count
                    advance(count)
                    if pace.is_due and done < len(self.unread):
                        with pace.saving():
                            self._cache_files(self.unread[:done])
        finally:
            self._cache_files(self.unread[:done])
        self.unread = self.unread[:0]
        self._sort()

    @property
    def seen(self) -> Seen:
        """The run's record of files, with those that are there now."""
        return self._own.with_files_of(self._files)

    def files_of_past(self) -> dict[int, str]:
        """Return, by id, the files that learned images are in now, unless they have been forgotten."""
        rows = self._files.rows[: self._stream]
        places = places_in(rows["pixels"], self._learned["pixels"])
        places = np.maximum(places, places_in(rows["file"] * (rows["kind"] <= BLANK), self._learned["file"]))
        is_there = (places >= 0) & ~holds_any(self._learned, self._own.forgotten)
        return {id_: self._items[places[id_]] for id_ in np.flatnonzero(is_there).tolist()}

    def tell(self) -> None:
        """Log each arrival that is more than a folder of new pictures."""
        for arrival in self.arrivals:
            if not arrival.is_plain:
                log.info("%s", printable(arrival.describe()))
        for warning in self._warnings():
            log.warning("%s", printable(warning))

    def _cache_files(self, places: np.ndarray) -> None:
        with suppress(RunError):  # a read-only folder has no cache
            Seen.load(self._cache).with_files_of(self._files.only(places)).save(self._cache)

    def _fates(self) -> np.ndarray:
        """Return the place in `FATES` of each file of the stream."""
        rows = self._files.rows[: self._stream]
        is_undated = np.zeros(len(rows), bool)
        for name in self._undated:
            is_undated[self._spans[name]] = True
        is_copy = np.ones(len(rows), bool)
        is_copy[np.unique(rows["pixels"], return_index=True)[1]] = False
        first_that_holds = {
            "unreadable": rows["kind"] >= UNREADABLE,
            "forgotten": holds_any(rows, self._own.forgotten),
            "learned": holds_any(rows, np.concatenate([self._learned["file"], self._learned["pixels"]])),
            "undated": is_undated,
            "blank": rows["kind"] == BLANK,
            "test_copies": holds_any(rows, self._files.rows["pixels"][self._tests]),
            "repeated": is_copy,
        }
        return np.select(list(first_that_holds.values()), [FATES.index(fate) for fate in first_that_holds], NEW)

    def _sort(self) -> None:
        """Set `catalog`, which has the new tasks alone, and `arrivals`."""
        fates = self._fates()
        new = {name: span.start + np.flatnonzero(fates[span] == NEW) for name, span in self._spans.items()}
        tasks = gather({name: len(places) for name, places in new.items()}, self._tasks)
        parts = []
        for task, folders in enumerate(tasks.values(), len(self._tasks)):
            items = [self._items[place] for name in folders for place in new[name].tolist()]
            parts.append(make_part("train", task, [(UNLABELLED, items)]))
        parts += [part for part in self._listed.parts if part.split != "train"]
        self.catalog = replace(self._listed, parts=parts, task_names=[*self._tasks, *tasks])

        # A file that was left out is counted once. Those that may yet be learned are counted each time.
        is_counted = ~np.isin(versions(self._files.rows[: self._stream]), versions(self._own.rows))
        self._unreadable = np.flatnonzero(is_counted & (fates == FATES.index("unreadable")))
        is_counted |= np.isin(fates, [NEW, FATES.index("undated")])
        task_of = {name: task for task, folders in tasks.items() for name in folders}
        self.arrivals = []
        for name, span in self._spans.items():
            counts = np.bincount(fates[span][is_counted[span]], minlength=len(FATES)).tolist()
            if any(counts):
                self.arrivals.append(Arrival(name, task_of.get(name), **dict(zip(FATES, counts, strict=True))))
        if not self.catalog.task_names:
            lines = [f"{self._data.source} has no images to train on: a task needs {FEWEST} usable ones."]
            lines += [*(arrival.describe() for arrival in self.arrivals[:NAMED]), *self._warnings()]
            raise UserError("\n".join(lines))

    def _warnings(self) -> list[str]:
        warnings = []
        paths = self._files.paths[self._unreadable]
        if len(paths):
            lines = alike({path: self._files.reasons[path] for path in paths})
            warnings.append("\n".join(["These cannot be read. Each joins an update once it is whole:", *lines]))
        folders = [arrival.folder for arrival in self.arrivals if arrival.undated]
        if folders:
            warnings.append(
                f"Left out {listing(folders)}: the other folders are named by date.\n"
                "To learn such a folder, name it by date too, or set data.folders=tasks."
            )
        return warnings


def _files_in(listed: Catalog, split: str) -> list[str]:
    parts = [part.items for part in listed.parts if part.split == split and isinstance(part.items, list)]
    return [item for items in parts for item in items]


def _rows_of(manifest: Manifest) -> np.ndarray:
    """Return a row for each training image, by id. Where its file's hash is unknown, its pixels' stands in."""
    rows = np.zeros(sum(entry.count for entry in manifest.training), ROW)
    if len(rows):
        rows["pixels"] = np.concatenate([entry.image_hashes for entry in manifest.training])
        rows["file"] = np.concatenate([entry.hashes_of_files for entry in manifest.training])
    return rows
