"""Bringing a shard folder up to date with its dataset."""

import base64
import importlib.util
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from ucl_dist.config.data import Data
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.data.shards.cleanup import clear, delete_unused, retire, retired
from ucl_dist.data.shards.manifest import (
    MANIFEST,
    Entry,
    Manifest,
    load_manifest,
    settings_of,
    shard_folder,
    stamps_of,
)
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.shards.reading import Reader
from ucl_dist.data.shards.scan import Scanner, pixel_hash
from ucl_dist.data.sources.catalog import UNLABELLED, Catalog, Part
from ucl_dist.data.sources.decode import DEEPEST
from ucl_dist.data.sources.download import MissingDataError
from ucl_dist.data.sources.layouts import layout_of, read_catalog
from ucl_dist.runtime.console import progress, watchdog
from ucl_dist.runtime.errors import RunError, UserError, listing
from ucl_dist.runtime.limits import cores
from ucl_dist.runtime.locks import locked
from ucl_dist.runtime.storage import Pace, clearing_partials

log = logging.getLogger(__name__)

UNFINISHED = "unfinished.json"  # the parts that an interrupted build completed
STAT_THREADS = 16  # they wait for a file server, and need no core each
INSTALL_FFCV = (
    "install OpenCV and libjpeg-turbo (Debian: libopencv-dev libturbojpeg0-dev pkg-config), "
    "then `pip install ffcv==1.0.2`"
)
Job = tuple[Part, str, Entry | None]  # a part, its stamp, and the entry that was in its place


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
            return _with_hashes(Prepared("ffcv", folder, stored, None), data, None)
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
    files = status.catalog if status.loader == "direct" else None
    return _with_hashes(Prepared(status.loader, status.folder, manifest, files, data._past), data, status.catalog)


def prune(prepared: Prepared) -> None:
    """Delete all shards but those of the dataset as it is now."""
    with locked(prepared.folder / ".lock"):
        clear(prepared.folder, prepared.manifest, set(), asked=True)


def _with_hashes(prepared: Prepared, data: Data, catalog: Catalog | None) -> Prepared:
    """For a manifest of format 1 that cannot be built again, since its dataset is gone or its folder read-only."""
    if prepared.manifest.has_hashes or layout_of(data).official:
        return prepared
    reader = Reader(replace(prepared, catalog=catalog))
    with watchdog(lambda: f"reading {prepared.folder} for copies of training images."):
        for entry, start in zip(prepared.manifest.entries, reader.starts, strict=False):
            images = reader.images(range(start, start + entry.count))
            entry.hashes = entry.hashes or base64.b64encode(b"".join(map(pixel_hash, images))).decode()
    return prepared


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
        self.past: list[Entry] = data._past.entries if data._past else []
        self.catalog: Catalog | None = None
        try:
            with watchdog(lambda: f"listing {data.source}."):
                self.catalog = read_catalog(data)
        except MissingDataError:
            if self.past or self.loader == "direct" or data.source.exists() or not (self.folder / MANIFEST).is_file():
                raise

    @cached_property
    def _stamped(self) -> list[tuple[Part, str]]:
        assert self.catalog is not None
        with (
            watchdog(lambda: f"comparing the files in {self.data.source} with the manifest."),
            ThreadPoolExecutor(STAT_THREADS) as pool,
        ):
            return list(zip(self.catalog.parts, stamps_of(self.catalog.parts, pool), strict=True))

    def current(self) -> Manifest | None:
        """The manifest, if it and the shards that the loader needs match the dataset."""
        if self.past:
            present, todo = self._take_over(self._earlier())
            is_settled = not todo and not self._of_another_white(present)
            return replace(present, entries=[*self.past, *present.entries]) if is_settled else None
        manifest = load_manifest(self.folder / MANIFEST)
        if manifest is None:
            return None
        changes = [
            key
            for key in {**self.settings, **manifest.settings}
            if manifest.settings.get(key) != self.settings.get(key)
        ]
        if changes:
            raise UserError(
                f"The shards in {self.folder} were built with another data.{', data.'.join(changes)}.\n"
                "Name another folder in data.shards, or use the settings in its manifest.json."
            )
        if self.catalog and not self._describes(manifest, self.catalog):
            return None
        before = repr(manifest.entries)
        with watchdog(lambda: f"verifying the shards in {self.folder}."):
            if not all(self._usable(entry) for entry in manifest.entries):
                return None
        if repr(manifest.entries) != before and os.access(self.folder, os.W_OK):
            with locked(self.folder / ".stamps.lock"):
                manifest.save(self.folder / MANIFEST)  # copied shards are verified once
        return manifest

    def _describes(self, manifest: Manifest, catalog: Catalog) -> bool:
        return (
            [(e.split, e.task, e.stamp) for e in manifest.entries] == [(p.split, p.task, s) for p, s in self._stamped]
            and (manifest.classes, manifest.groups) == (catalog.classes, catalog.groups)
            and (not os.access(self.folder, os.W_OK) or self._is_in_todays_format(manifest, catalog))
        )

    def _is_in_todays_format(self, manifest: Manifest, catalog: Catalog) -> bool:
        return manifest.task_names == catalog.task_names and not any(map(self._lacks_hashes, manifest.entries))

    def _lacks_hashes(self, entry: Entry) -> bool:
        return entry.hashes is None and not layout_of(self.data).official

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
        stored = load_manifest(self.folder / MANIFEST)
        earlier = self._earlier(UNFINISHED)
        manifest, todo = self._take_over(earlier)
        if stored and not self.past and (stored.files or self.loader == "direct"):
            log.info("%d parts in %s are missing, damaged or older than the dataset.", len(todo), self.folder)
        self._scan(
            todo, manifest, max((entry.white for entry in (*earlier, *self.past) if entry.peak), default=DEEPEST)
        )
        written = manifest.files | {entry.shard.file for entry in earlier if entry.shard}
        self._settle_white(manifest)
        places = {(part.split, part.task): place for place, part in enumerate(self.catalog.parts)}
        manifest.entries.sort(key=lambda entry: places[entry.split, entry.task])
        _check_nothing_emptied(self.catalog, manifest)
        if self.past:
            # The folder's own manifest stays that of the whole dataset, which other runs rely on.
            manifest.save(self.folder / f"continued-{manifest.fingerprint[:12]}.json")
            delete_unused(self.folder, {*written, UNFINISHED})
            return replace(manifest, entries=[*self.past, *manifest.entries])

        if stored and stored.files and stored.origin != manifest.origin and stored.fingerprint != manifest.fingerprint:
            delete_unused(self.folder, {*written, UNFINISHED})
            raise UserError(
                f"{self.folder} holds the shards of another dataset than {self.data.source}.\n"
                "Name another folder in data.shards, or remove this one."
            )
        # A check without FFCV writes no shard, and leaves those that are still right to the runs that use them.
        still_right = {(e.split, e.task, e.content): e.shard for e in (stored.entries if stored else [])}
        for entry in manifest.entries:
            entry.shard = entry.shard or still_right.get((entry.split, entry.task, entry.content))
        before_replacing(manifest)
        if stored:
            retire(self.folder, stored, manifest)
        manifest.save(self.folder / MANIFEST)
        clear(self.folder, manifest, {*written, UNFINISHED})
        return manifest

    def _earlier(self, *more: str) -> list[Entry]:
        found = [*retired(self.folder).values(), *(load_manifest(self.folder / name) for name in (MANIFEST, *more))]
        return [entry for old in found if old and old.settings == self.settings for entry in old.entries]

    def _take_over(self, earlier: list[Entry]) -> tuple[Manifest, list[Job]]:
        """A manifest of the entries that still hold, and the other parts."""
        assert self.catalog is not None
        manifest = Manifest.of(self.catalog, self.data, [])
        known = {(entry.split, entry.task, entry.stamp): entry for entry in earlier}
        placed = {(entry.split, entry.task): entry for entry in earlier}
        todo = []
        for part, stamp in self._stamped:
            entry = known.get((part.split, part.task, stamp))
            if entry and self._usable(entry) and not self._lacks_hashes(entry):
                manifest.entries.append(entry)
            else:
                entry = placed.get((part.split, part.task))
                todo.append((part, stamp, entry if entry and self._usable(entry) else None))
        return manifest, todo

    def _of_another_white(self, manifest: Manifest) -> set[tuple[str, int]]:
        whole = replace(manifest, entries=[*self.past, *manifest.entries])
        white = whole.white
        return {(entry.split, entry.task) for entry in whole.entries if entry.peak and entry.white != white}

    def _settle_white(self, manifest: Manifest) -> None:
        """A dataset's depth shows only once all of it has been read. Parts that took another white are read again."""
        whole = replace(manifest, entries=[*self.past, *manifest.entries])
        white = whole.white
        stale = self._of_another_white(manifest)
        if any((entry.split, entry.task) in stale for entry in self.past):
            raise UserError(f"The new images have values up to {white}, above the white of the earlier tasks.")
        bright = max(entry.bright for entry in whole.entries)
        if 0 < 16 * bright <= white and white > 255:
            raise UserError(
                f"A few pixels of {self.data.source} need the range up to {white}, and nearly all are below {bright}.\n"
                f"Say which value is white, as in data.range=[0,{bright}]."
            )
        if stale:
            log.info("The images have %d bits, so %d is white. data.range overrides that.", white.bit_length(), white)
            manifest.entries = [entry for entry in manifest.entries if (entry.split, entry.task) not in stale]
            self._scan([(p, stamp, None) for p, stamp in self._stamped if (p.split, p.task) in stale], manifest, white)

    def _usable(self, entry: Entry) -> bool:
        return self.loader == "direct" or (entry.shard is not None and entry.shard.is_whole(self.folder))

    def _scan(self, todo: list[Job], manifest: Manifest, white: int) -> None:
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
            # However few the parts are, there is work for every thread.
            scanner = Scanner(
                self.data, self.folder, decoders, advance, white, max(4, 2 * workers // max(1, len(todo)))
            )
            pace = Pace()
            try:
                jobs = [writers.submit(scanner.scan, part, stamp, write, earlier) for part, stamp, earlier in todo]
                for done in as_completed(jobs):
                    entry = done.result()
                    if entry:
                        manifest.entries.append(entry)
                    if entry and pace.is_due:
                        with pace.saving():
                            manifest.save(self.folder / UNFINISHED)
            finally:
                scanner.cancelled.set()
                writers.shutdown(cancel_futures=True)
                with suppress(RunError):  # a full disk has its own message
                    manifest.save(self.folder / UNFINISHED)
        if scanner.unreadable and not self.data.skip_unreadable:
            lines = [f"  {path}: {reason}" for path, reason in sorted(scanner.unreadable.items())]
            remedy = "Replace or remove them, or leave them out with data.skip_unreadable=true."
            raise UserError("\n".join([f"{len(lines)} images cannot be read:", *lines, remedy]))


def _check_nothing_emptied(catalog: Catalog, manifest: Manifest) -> None:
    for part, entry in zip(catalog.parts, manifest.entries, strict=True):
        lost = {label for label, count in part.runs if count} - {label for label, _ in entry.runs}
        if lost:
            names = [f"task {part.task}" if label == UNLABELLED else catalog.classes[label] for label in lost]
            raise UserError(f"No {part.split} image of {listing(sorted(names))} can be read.")
