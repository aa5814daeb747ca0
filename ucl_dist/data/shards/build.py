"""Bringing a shard folder up to date with its dataset."""

import base64
import importlib.util
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace

from ucl_dist.config.data import Data
from ucl_dist.data.shards.cleanup import clear, delete_unused, retire
from ucl_dist.data.shards.manifest import (
    MANIFEST,
    UNFINISHED,
    Manifest,
    continued_path,
    load_manifest,
    settings_of,
    shard_folder,
    white_for,
)
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.shards.reading import Reader
from ucl_dist.data.shards.scan import Scanner, pixel_hash
from ucl_dist.data.shards.status import INSTALL_FFCV, Job, ShardStatus, resolve_loader
from ucl_dist.data.sources.catalog import UNLABELLED, Catalog
from ucl_dist.data.sources.decode import DEEPEST
from ucl_dist.data.sources.layouts import layout_of
from ucl_dist.runtime.console import progress, watchdog
from ucl_dist.runtime.errors import RunError, UserError, alike, listing
from ucl_dist.runtime.limits import cores
from ucl_dist.runtime.locks import locked
from ucl_dist.runtime.storage import Pace, clearing_partials

log = logging.getLogger(__name__)


def prepare(
    data: Data,
    checked: bool = False,
    before_reading: Callable[[ShardStatus], object] = lambda _: None,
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
                manifest = status.current() or _build(status, before_replacing)  # another may have built them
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


def _build(status: ShardStatus, before_replacing: Callable[[Manifest], object]) -> Manifest:
    """Read the parts that are new or have changed, and put their manifest in the place of the old."""
    if status.catalog is None:
        raise status.damage()
    stored = load_manifest(status.folder / MANIFEST)
    earlier = status.earlier(UNFINISHED)
    manifest, todo = status.take_over(earlier)
    if stored and todo and not status.sifter and (stored.files or status.loader == "direct"):
        log.info("%d parts in %s are missing, damaged or older than the dataset.", len(todo), status.folder)
    white = max((entry.white for entry in (*earlier, *status.past) if entry.peak), default=DEEPEST)
    _scan(status, todo, manifest, white)
    written = manifest.files | {entry.shard.file for entry in earlier if entry.shard}
    _settle_white(status, manifest)
    places = {(part.split, part.task): place for place, part in enumerate(status.catalog.parts)}
    manifest.entries.sort(key=lambda entry: places[entry.split, entry.task])
    _check_nothing_emptied(status.catalog, manifest)
    if status.goes_on:
        manifest.save(continued_path(status.folder, manifest))
        delete_unused(status.folder, {*written, UNFINISHED})
        return replace(manifest, entries=[*status.past, *manifest.entries])

    if stored and stored.files and stored.origin != manifest.origin and stored.fingerprint != manifest.fingerprint:
        delete_unused(status.folder, {*written, UNFINISHED})
        raise UserError(
            f"{status.folder} holds the shards of another dataset than {status.data.source}.\n"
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
        retire(status.folder, stored, manifest)
    manifest.save(status.folder / MANIFEST)
    clear(status.folder, manifest, {*written, UNFINISHED})
    return manifest


def _settle_white(status: ShardStatus, manifest: Manifest) -> None:
    """A dataset's depth shows only once all of it has been read. Parts that took another white are read again.

    Tasks that have been learned stay as they were read, so a brighter month raises the white from there on.
    """
    whole = replace(manifest, entries=[*status.past, *manifest.entries])
    white = whole.white
    bright = max(entry.bright for entry in whole.entries)
    so_far = replace(manifest, entries=status.past)
    if 0 < 16 * bright <= white and white > (so_far.white if so_far.is_deep else 255):
        few = f"A few pixels of {status.data.source} need the range up to {white}, and nearly all are below {bright}."
        if not status.goes_on:
            raise UserError(f"{few}\nSay which value is white, as in data.range=[0,{bright}].")
        white = white_for(max([bright, *(entry.peak for entry in status.past)]))
        log.warning("%s Those above %d count as white.", few, white)
    _clip_peaks(manifest, white)
    stale = status.of_another_white(manifest)
    if stale:
        log.info("The images have %d bits, so %d is white. data.range overrides that.", white.bit_length(), white)
        manifest.entries = [entry for entry in manifest.entries if (entry.split, entry.task) not in stale]
        _scan(status, [(p, stamp, None) for p, stamp in status.stamped if (p.split, p.task) in stale], manifest, white)
        _clip_peaks(manifest, white)


def _scan(status: ShardStatus, todo: list[Job], manifest: Manifest, white: int) -> None:
    write = status.loader == "ffcv"
    workers = status.data.workers or cores()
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
        scanner = Scanner(status.data, status.folder, decoders, advance, white, batches, status.spool)
        pace = Pace()
        try:
            jobs = [writers.submit(scanner.scan, part, stamp, write, earlier) for part, stamp, earlier in todo]
            for done in as_completed(jobs):
                entry = done.result()
                if entry:
                    manifest.entries.append(entry)
                if entry and pace.is_due:
                    with pace.saving():
                        manifest.save(status.folder / UNFINISHED)
        finally:
            scanner.cancelled.set()
            writers.shutdown(cancel_futures=True)
            with suppress(RunError):  # a full disk has its own message
                manifest.save(status.folder / UNFINISHED)
    if scanner.unreadable and not status.data.skip_unreadable:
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
