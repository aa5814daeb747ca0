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
    STAT_THREADS,
    UNFINISHED,
    Entry,
    Manifest,
    continued_path,
    load_manifest,
    settings_of,
    shard_folder,
    stamps_of,
    white_for,
)
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.shards.reading import Reader
from ucl_dist.data.shards.scan import Scanner, pixel_hash
from ucl_dist.data.shards.sifting import Sifter, needs_sifting
from ucl_dist.data.shards.spool import Spool
from ucl_dist.data.sources.catalog import UNLABELLED, Catalog, Part
from ucl_dist.data.sources.decode import DEEPEST
from ucl_dist.data.sources.download import MissingDataError
from ucl_dist.data.sources.layouts import layout_of, read_catalog
from ucl_dist.runtime.console import progress, watchdog
from ucl_dist.runtime.errors import RunError, UserError, alike, listing
from ucl_dist.runtime.limits import cores
from ucl_dist.runtime.locks import locked
from ucl_dist.runtime.storage import Pace, clearing_partials

log = logging.getLogger(__name__)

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
    if checked and data._past is None and resolve_loader(data) == "ffcv":
        folder = shard_folder(data)
        stored = load_manifest(folder / MANIFEST)
        whole = stored and all(entry.shard and entry.shard.is_untouched(folder) for entry in stored.entries)
        is_alike = stored and stored.settings == settings_of(data) and all(e.is_read_as(data) for e in stored.entries)
        if stored and whole and is_alike:
            return _with_hashes(Prepared("ffcv", folder, stored, None), data, None)
    status = ShardStatus(data)
    if data.loader == "auto" and status.loader == "direct":
        log.info("FFCV is not installed, so images come from the dataset's own files. To add it, %s.", INSTALL_FFCV)
    if status.catalog is None:
        log.info("%s is not here, so the shards in %s stand for it.", data.source, status.folder)
    manifest = status.current()
    if manifest is None:
        status.check_panoramas()
    if manifest is None and status.catalog and status.catalog.parts:
        status.check_hold_out()
        before_reading(status)
    with status.spool:
        if status.has_unread:
            status.sift()
            manifest = status.current()
        if manifest is None:
            with locked(status.folder / ".lock"), clearing_partials(status.folder):
                manifest = status.current() or status.build(before_replacing)  # another may have finished meanwhile
    skipped = [path for entry in manifest.entries[len(status.past) :] for _, path in entry.skipped]
    if skipped:
        log.warning("Left out %d unreadable images: %s.", len(skipped), listing(skipped))
    files = status.catalog if status.loader == "direct" else None
    prepared = Prepared(status.loader, status.folder, manifest, files, data._past)
    if status.sifter:
        status.sifter.tell()
        prepared = replace(prepared, seen=status.sifter.seen, past_files=status.sifter.files_of_past())
    return _with_hashes(prepared, data, status.catalog)


def prune(prepared: Prepared) -> None:
    """Delete all shards but those of the dataset as it is now."""
    with locked(prepared.folder / ".lock"):
        clear(prepared.folder, prepared.manifest, set(), asked=True)


def _with_hashes(prepared: Prepared, data: Data, catalog: Catalog | None) -> Prepared:
    """Add hashes to a manifest of format 1 that cannot be built again: its dataset is gone, or it is read-only."""
    if prepared.manifest.has_hashes or layout_of(data).official:
        return prepared
    reader = Reader(replace(prepared, catalog=catalog))
    with watchdog(lambda: f"reading {prepared.folder} for copies of training images."):
        for entry, start in zip(prepared.manifest.entries, reader.starts, strict=False):
            images = reader.images(range(start, start + entry.count))
            entry.hashes = entry.hashes or base64.b64encode(b"".join(map(pixel_hash, images))).decode()
    return prepared


def finished_parts(data: Data) -> set[str]:
    """Return the stamps of the parts that a build under way has completed."""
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
        self.goes_on = data._past is not None
        self._listed: Catalog | None = None
        self.sifter: Sifter | None = None
        self.spool = Spool(self.folder, data.jpeg_quality if self.loader == "ffcv" else None)
        try:
            with watchdog(lambda: f"listing {data.source}."):
                self._listed = read_catalog(data)
                if needs_sifting(self._listed, data):
                    self.sifter = Sifter(self._listed, data, self.folder)
        except MissingDataError:
            has_shards = self.loader == "ffcv" and (self.folder / MANIFEST).is_file()
            if self.goes_on or data.source.exists() or not has_shards:
                raise

    @property
    def catalog(self) -> Catalog | None:
        """The parts to read. In an unlabelled stream they hold only what is new, as far as that is known."""
        return self.sifter.catalog if self.sifter else self._listed

    @property
    def has_unread(self) -> bool:
        """Return whether an unlabelled stream has files whose content is not known yet."""
        return self.sifter is not None and len(self.sifter.unread) > 0

    def sift(self) -> None:
        """Read those files, after which the catalog is final."""
        assert self.sifter is not None
        if self.loader == "ffcv":
            importlib.import_module("ucl_dist.data.shards.beton")  # here, not in several threads at once
        is_built = self.folder.exists() and not os.access(self.folder, os.W_OK)
        self.sifter.read(None if is_built else self.spool)

    @cached_property
    def _stamped(self) -> list[tuple[Part, str]]:
        assert self.catalog is not None
        with (
            watchdog(lambda: f"comparing the files in {self.data.source} with the manifest."),
            ThreadPoolExecutor(STAT_THREADS) as pool,
        ):
            return list(zip(self.catalog.parts, stamps_of(self.catalog.parts, pool), strict=True))

    def current(self) -> Manifest | None:
        """Return the manifest, if it and the shards that the loader needs match the dataset."""
        if self.has_unread:
            return None
        if self.goes_on:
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
        if self.sifter:
            manifest.arrivals = self.sifter.arrivals  # a read-only folder's may be older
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
        described = catalog.task_names, self.sifter.arrivals if self.sifter else None
        lacks_hashes = any(map(self._lacks_hashes, manifest.entries))
        return (manifest.task_names, manifest.arrivals) == described and not lacks_hashes

    def _lacks_hashes(self, entry: Entry) -> bool:
        return entry.hashes is None and not layout_of(self.data).official

    def check_panoramas(self) -> None:
        """Refuse shards that have read panoramas the other way, where they cannot be built again."""
        if self.catalog and os.access(self.folder, os.W_OK):
            return
        stored = load_manifest(self.folder / MANIFEST)
        if stored and any(self._is_whole(entry) and not self._usable(entry) for entry in stored.entries):
            raise UserError(
                f"The shards in {self.folder} were built with another data.keep_panoramas.\n"
                f"Set data.keep_panoramas={str(not self.data.keep_panoramas).lower()}. To build them again instead, "
                "they need their dataset in data.root, and a folder that can be written."
            )

    def check_hold_out(self) -> None:
        """Whether a dataset has a test split of its own shows only once it has been listed."""
        share = self.data.hold_out
        if self._listed and share != DEFAULTS["data.hold_out"] and not (self.folder / MANIFEST).exists():
            other = read_catalog(self.data.model_copy(update={"hold_out": 0.99 if share < 0.5 else 0.01}))
            if [part.runs for part in other.parts] == [part.runs for part in self._listed.parts]:
                raise UserError("data.hold_out would change nothing: this dataset has a test split. Leave it out.")

    def build(self, before_replacing: Callable[[Manifest], object] = lambda _: None) -> Manifest:
        if self.catalog is None:
            stored = load_manifest(self.folder / MANIFEST)
            entries = stored.entries if stored else []
            bad = [entry.shard.file if entry.shard else "all" for entry in entries if not self._is_whole(entry)]
            raise UserError(
                f"Shards in {self.folder} are missing or damaged: {listing(dict.fromkeys(bad))}.\n"
                "Copy them again, or point data.root at the dataset so that they can be built."
            )
        stored = load_manifest(self.folder / MANIFEST)
        earlier = self._earlier(UNFINISHED)
        manifest, todo = self._take_over(earlier)
        if stored and todo and not self.sifter and (stored.files or self.loader == "direct"):
            log.info("%d parts in %s are missing, damaged or older than the dataset.", len(todo), self.folder)
        self._scan(
            todo, manifest, max((entry.white for entry in (*earlier, *self.past) if entry.peak), default=DEEPEST)
        )
        written = manifest.files | {entry.shard.file for entry in earlier if entry.shard}
        self._settle_white(manifest)
        places = {(part.split, part.task): place for place, part in enumerate(self.catalog.parts)}
        manifest.entries.sort(key=lambda entry: places[entry.split, entry.task])
        _check_nothing_emptied(self.catalog, manifest)
        if self.goes_on:
            manifest.save(continued_path(self.folder, manifest))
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
        if stored and manifest.has_panoramas and any(entry.panoramas is None for entry in stored.entries):
            log.info("Panoramas now keep their shorter side. A run that shrank them needs data.keep_panoramas=false.")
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
        """Return a manifest of the entries that still hold, and the other parts."""
        assert self.catalog is not None
        manifest = Manifest.of(self.catalog, self.data, [])
        manifest.arrivals = self.sifter.arrivals if self.sifter else None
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
        white = replace(manifest, entries=[*self.past, *manifest.entries]).white
        return {(entry.split, entry.task) for entry in manifest.entries if entry.peak and entry.white != white}

    def _settle_white(self, manifest: Manifest) -> None:
        """A dataset's depth shows only once all of it has been read. Parts that took another white are read again.

        Tasks that have been learned stay as they were read, so a brighter month raises the white from there on.
        """
        whole = replace(manifest, entries=[*self.past, *manifest.entries])
        white = whole.white
        bright = max(entry.bright for entry in whole.entries)
        so_far = replace(manifest, entries=self.past)
        if 0 < 16 * bright <= white and white > (so_far.white if so_far.is_deep else 255):
            few = f"A few pixels of {self.data.source} need the range up to {white}, and nearly all are below {bright}."
            if not self.goes_on:
                raise UserError(f"{few}\nSay which value is white, as in data.range=[0,{bright}].")
            white = white_for(max([bright, *(entry.peak for entry in self.past)]))
            log.warning("%s Those above %d count as white.", few, white)
        _clip_peaks(manifest, white)
        stale = self._of_another_white(manifest)
        if stale:
            log.info("The images have %d bits, so %d is white. data.range overrides that.", white.bit_length(), white)
            manifest.entries = [entry for entry in manifest.entries if (entry.split, entry.task) not in stale]
            self._scan([(p, stamp, None) for p, stamp in self._stamped if (p.split, p.task) in stale], manifest, white)
            _clip_peaks(manifest, white)

    def _usable(self, entry: Entry) -> bool:
        """A shard's sizes can show that it has no panorama, and its files need then not be read again."""
        if not self._is_whole(entry):
            return False
        if entry.shard and entry.panoramas is None and self.data.keep_panoramas and self.loader == "ffcv":
            from ucl_dist.data.shards.beton import Beton

            if not Beton(self.folder / entry.shard.file).may_hold_shrunk_panoramas(self.data.max_side):
                entry.panoramas = 0
        return entry.is_read_as(self.data)

    def _is_whole(self, entry: Entry) -> bool:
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
            batches = max(4, 2 * workers // max(1, len(todo)))
            scanner = Scanner(self.data, self.folder, decoders, advance, white, batches, self.spool)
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
            lines = alike(scanner.unreadable)
            remedy = "Replace or remove them, or leave them out with data.skip_unreadable=true."
            raise UserError("\n".join([f"{len(scanner.unreadable):,} images cannot be read:", *lines, remedy]))


def _clip_peaks(manifest: Manifest, white: int) -> None:
    manifest.entries = [replace(entry, peak=min(entry.peak, white)) for entry in manifest.entries]


def _check_nothing_emptied(catalog: Catalog, manifest: Manifest) -> None:
    for part, entry in zip(catalog.parts, manifest.entries, strict=True):
        lost = {label for label, count in part.runs if count} - {label for label, _ in entry.runs}
        if lost:
            names = [f"task {part.task}" if label == UNLABELLED else catalog.classes[label] for label in lost]
            raise UserError(f"No {part.split} image of {listing(sorted(names))} can be read.")
