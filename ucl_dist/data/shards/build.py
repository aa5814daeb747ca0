"""Bringing a shard folder up to date with its dataset."""

import importlib.util
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ucl_dist.config.schema import DEFAULTS, Data
from ucl_dist.data.shards.manifest import (
    Entry,
    Manifest,
    load_manifest,
    origin_of,
    settings_of,
    shard_folder,
    stamps_of,
)
from ucl_dist.data.shards.scan import Scanner
from ucl_dist.data.sources.catalog import UNLABELLED, Catalog, Part
from ucl_dist.data.sources.download import MissingDataError
from ucl_dist.data.sources.layouts import read_catalog
from ucl_dist.runtime.console import not_in_silence, progress
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.locks import locked
from ucl_dist.runtime.processes import cores
from ucl_dist.runtime.storage import clearing_partials, writing

log = logging.getLogger(__name__)

MANIFEST = "manifest.json"
UNFINISHED = "unfinished.json"  # the parts that an interrupted build completed
STAT_THREADS = 16  # they wait for a file server, and need no core each
INSTALL_FFCV = (
    "install OpenCV and libjpeg-turbo (Debian: libopencv-dev libturbojpeg0-dev pkg-config), "
    "then `pip install ffcv==1.0.2`"
)


@dataclass(frozen=True)
class Prepared:
    """A dataset that is ready to be read."""

    loader: str
    folder: Path
    manifest: Manifest
    catalog: Catalog | None  # the files that `direct` reads


def resolve_loader(data: Data) -> str:
    installed = importlib.util.find_spec("ffcv") is not None
    if data.loader == "ffcv" and not installed:
        raise UserError(f"FFCV is not installed. Use data.loader=direct, or {INSTALL_FFCV}.")
    return data.loader if data.loader != "auto" else "ffcv" if installed else "direct"


def prepare(
    data: Data,
    checked: bool = False,
    before_reading: Callable[["ShardStatus"], object] = lambda _: None,
    before_replacing: Callable[[Manifest], object] = lambda _: None,
) -> Prepared:
    """Check the dataset, and read whatever part of it is new or has changed.

    If it has been `checked` already and its shards are untouched, it is not even listed. The two functions may
    refuse the command: before any image is read, and before a new manifest takes the place of the old.
    """
    if checked and resolve_loader(data) == "ffcv":
        folder = shard_folder(data)
        stored = load_manifest(folder / MANIFEST)
        whole = stored and all(entry.shard and entry.shard.is_untouched(folder) for entry in stored.entries)
        if stored and whole and stored.settings == settings_of(data):
            return Prepared("ffcv", folder, stored, None)
    status = ShardStatus(data)
    if data.loader == "auto" and status.loader == "direct":
        log.info("FFCV is not installed, so images come from the dataset's own files. To add it, %s.", INSTALL_FFCV)
    if status.catalog is None:
        log.info("%s is not here, so the shards in %s stand for it.", data.source, status.folder)
    manifest = status.current()
    if manifest is None:
        if status.catalog:
            status.check_hold_out()
            before_reading(status)
        with locked(status.folder / ".lock"), clearing_partials(status.folder):
            manifest = status.current() or status.build(before_replacing)  # another build may have finished meanwhile
    skipped = sum(len(entry.skipped) for entry in manifest.entries)
    if skipped:
        log.warning("Left out %d unreadable images. %s lists them.", skipped, status.folder / MANIFEST)
    return Prepared(status.loader, status.folder, manifest, status.catalog if status.loader == "direct" else None)


def finished_parts(data: Data) -> set[str]:
    """The stamps of those that a build under way has completed."""
    manifest = load_manifest(shard_folder(data) / UNFINISHED)
    return {entry.stamp for entry in manifest.entries} if manifest else set()


class ShardStatus:
    """A dataset's listing beside what its shard folder holds. Making one decodes no image."""

    def __init__(self, data: Data) -> None:
        self.data = data
        self.loader = resolve_loader(data)
        self.folder = shard_folder(data)
        self.settings = settings_of(data)
        self.catalog: Catalog | None = None
        try:
            with not_in_silence(lambda: f"listing {data.source}."):
                self.catalog = read_catalog(data)
        except MissingDataError:
            if self.loader == "direct" or data.source.exists() or not (self.folder / MANIFEST).is_file():
                raise

    @cached_property
    def stamps(self) -> list[str]:
        assert self.catalog is not None
        with (
            not_in_silence(lambda: f"comparing the files in {self.data.source} with the manifest."),
            ThreadPoolExecutor(STAT_THREADS) as pool,
        ):
            return stamps_of(self.catalog.parts, pool)

    def current(self) -> Manifest | None:
        """The manifest, if it and the shards that the loader needs match the dataset."""
        manifest = load_manifest(self.folder / MANIFEST)
        if manifest is None:
            return None
        changes = [key for key, value in self.settings.items() if manifest.settings.get(key) != value]
        if changes:
            raise UserError(
                f"The shards in {self.folder} were built with another data.{', data.'.join(changes)}.\n"
                "Name another folder in data.shards, or use the settings in its manifest.json."
            )
        if self.catalog and (
            self.stamps != [entry.stamp for entry in manifest.entries] or self.catalog.classes != manifest.classes
        ):
            return None
        before = repr(manifest.entries)
        with not_in_silence(lambda: f"verifying the shards in {self.folder}."):
            if not all(self._usable(entry) for entry in manifest.entries):
                return None
        if repr(manifest.entries) != before and os.access(self.folder, os.W_OK):
            with locked(self.folder / ".stamps.lock"):
                manifest.save(self.folder / MANIFEST)  # copied shards are verified once
        return manifest

    def check_hold_out(self) -> None:
        """Whether a dataset has a test split of its own shows only once it has been listed."""
        share = self.data.hold_out
        if self.catalog and share != DEFAULTS["data.hold_out"] and not (self.folder / MANIFEST).exists():
            other = read_catalog(self.data.model_copy(update={"hold_out": 0.99 if share < 0.5 else 0.01}))
            if [part.runs for part in other.parts] == [part.runs for part in self.catalog.parts]:
                raise UserError("data.hold_out would change nothing: this dataset has a test split. Leave it out.")

    def build(self, before_replacing: Callable[[Manifest], object] = lambda _: None) -> Manifest:
        if self.catalog is None:
            stored = load_manifest(self.folder / MANIFEST)
            bad = [
                e.shard.file if e.shard else "all" for e in (stored.entries if stored else []) if not self._usable(e)
            ]
            raise UserError(
                f"Shards in {self.folder} are missing or damaged: {listing(dict.fromkeys(bad))}.\n"
                "Copy them again, or point data.root at the dataset so that they can be built."
            )
        manifest = Manifest(
            self.settings, self.catalog.classes, self.catalog.tasks_own_classes, origin_of(self.data), []
        )
        stored = load_manifest(self.folder / MANIFEST)
        earlier = [m for m in (stored, load_manifest(self.folder / UNFINISHED)) if m]
        known = {(e.split, e.task, e.stamp): e for m in earlier if m.settings == self.settings for e in m.entries}
        placed = {(e.split, e.task): e for m in earlier if m.settings == self.settings for e in m.entries}
        todo = []
        for part, stamp in zip(self.catalog.parts, self.stamps, strict=True):
            entry = known.get((part.split, part.task, stamp))
            if entry and self._usable(entry):
                manifest.entries.append(entry)
            else:
                entry = placed.get((part.split, part.task))
                todo.append((part, stamp, entry if entry and self._usable(entry) else None))
        if stored and (stored.files or self.loader == "direct"):
            log.info("%d parts in %s are missing, damaged or older than the dataset.", len(todo), self.folder)
        self._scan(todo, manifest)

        places = {(part.split, part.task): place for place, part in enumerate(self.catalog.parts)}
        manifest.entries.sort(key=lambda entry: places[entry.split, entry.task])
        _check_nothing_emptied(self.catalog, manifest)
        if stored and stored.files and stored.origin != manifest.origin and stored.fingerprint != manifest.fingerprint:
            self._remove(manifest.files - stored.files)
            raise UserError(
                f"{self.folder} holds the shards of another dataset than {self.data.source}.\n"
                "Name another folder in data.shards, or remove this one."
            )
        # A check without FFCV writes no shard, and leaves those that are still right to the runs that use them.
        still_right = {(e.split, e.task, e.content): e.shard for e in (stored.entries if stored else [])}
        for entry in manifest.entries:
            entry.shard = entry.shard or still_right.get((entry.split, entry.task, entry.content))
        before_replacing(manifest)
        manifest.save(self.folder / MANIFEST)
        self._remove({name for old in earlier for name in old.files} - manifest.files)
        return manifest

    def _usable(self, entry: Entry) -> bool:
        return self.loader == "direct" or (entry.shard is not None and entry.shard.is_whole(self.folder))

    def _scan(self, todo: list[tuple[Part, str, Entry | None]], manifest: Manifest) -> None:
        write = self.loader == "ffcv"
        workers = self.data.workers or cores()
        if write:
            importlib.import_module("ucl_dist.data.shards.beton")  # here, not in several threads at once
        title = "Building shards" if write else "Checking images"
        with (
            progress(title, sum(len(part.items) for part, _, _ in todo)) as advance,
            ThreadPoolExecutor(workers) as decoders,
            ThreadPoolExecutor(workers) as writers,
        ):
            scanner = Scanner(self.data, self.folder, decoders, advance)
            try:
                jobs = [writers.submit(scanner.scan, part, stamp, write, earlier) for part, stamp, earlier in todo]
                for done in as_completed(jobs):
                    entry = done.result()
                    if entry:
                        manifest.entries.append(entry)
                        manifest.save(self.folder / UNFINISHED)
            finally:
                scanner.cancelled.set()
                writers.shutdown(cancel_futures=True)
        if scanner.unreadable and not self.data.skip_unreadable:
            lines = [f"  {path}: {reason}" for path, reason in sorted(scanner.unreadable.items())]
            remedy = "Replace or remove them, or leave them out with data.skip_unreadable=true."
            raise UserError("\n".join([f"{len(lines)} images cannot be read:", *lines, remedy]))

    def _remove(self, shards: set[str]) -> None:
        """Only files that a manifest of ours named: the folder may hold a user's own."""
        with writing(self.folder):
            for name in (*shards, UNFINISHED):
                (self.folder / name).unlink(missing_ok=True)


def _check_nothing_emptied(catalog: Catalog, manifest: Manifest) -> None:
    for part, entry in zip(catalog.parts, manifest.entries, strict=True):
        lost = {label for label, count in part.runs if count} - {label for label, _ in entry.runs}
        if lost:
            names = [f"task {part.task}" if label == UNLABELLED else catalog.classes[label] for label in lost]
            raise UserError(f"No {part.split} image of {listing(sorted(names))} can be read.")


def without_skipped(part: Part, entry: Entry) -> Part:
    if not entry.skipped or isinstance(part.items, np.ndarray):
        return part
    skipped = {row for row, _ in entry.skipped}
    return replace(part, runs=entry.runs, items=[path for row, path in enumerate(part.items) if row not in skipped])
