"""Comparing a shard folder with its dataset."""

import importlib.util
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property

from ucl_dist.config.data import Data
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.data.shards.cleanup import retired
from ucl_dist.data.shards.manifest import (
    MANIFEST,
    STAT_THREADS,
    Entry,
    Manifest,
    load_manifest,
    settings_of,
    shard_folder,
    stamps_of,
)
from ucl_dist.data.shards.sifting import Sifter, needs_sifting
from ucl_dist.data.shards.spool import Spool
from ucl_dist.data.sources.catalog import Catalog, Part
from ucl_dist.data.sources.download import MissingDataError
from ucl_dist.data.sources.layouts import layout_of, read_catalog
from ucl_dist.runtime.console import watchdog
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.locks import locked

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
    def stamped(self) -> list[tuple[Part, str]]:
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
            present, todo = self.take_over(self.earlier())
            is_settled = not todo and not self.of_another_white(present)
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
            [(e.split, e.task, e.stamp) for e in manifest.entries] == [(p.split, p.task, s) for p, s in self.stamped]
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

    def damage(self) -> UserError:
        """Return the error for shards that are not whole, where there is no dataset to build them from."""
        stored = load_manifest(self.folder / MANIFEST)
        entries = stored.entries if stored else []
        bad = [entry.shard.file if entry.shard else "all" for entry in entries if not self._is_whole(entry)]
        return UserError(
            f"Shards in {self.folder} are missing or damaged: {listing(dict.fromkeys(bad))}.\n"
            "Copy them again, or point data.root at the dataset so that they can be built."
        )

    def earlier(self, *more: str) -> list[Entry]:
        """Return the entries of all manifests in the folder that have these settings."""
        found = [*retired(self.folder).values(), *(load_manifest(self.folder / name) for name in (MANIFEST, *more))]
        return [entry for old in found if old and old.settings == self.settings for entry in old.entries]

    def take_over(self, earlier: list[Entry]) -> tuple[Manifest, list[Job]]:
        """Return a manifest of the entries that still hold, and the other parts."""
        assert self.catalog is not None
        manifest = Manifest.of(self.catalog, self.data, [])
        manifest.arrivals = self.sifter.arrivals if self.sifter else None
        known = {(entry.split, entry.task, entry.stamp): entry for entry in earlier}
        placed = {(entry.split, entry.task): entry for entry in earlier}
        todo = []
        for part, stamp in self.stamped:
            entry = known.get((part.split, part.task, stamp))
            if entry and self._usable(entry) and not self._lacks_hashes(entry):
                manifest.entries.append(entry)
            else:
                entry = placed.get((part.split, part.task))
                todo.append((part, stamp, entry if entry and self._usable(entry) else None))
        return manifest, todo

    def of_another_white(self, manifest: Manifest) -> set[tuple[str, int]]:
        """Return the split and task of each part that was read with another white than the whole dataset's."""
        white = replace(manifest, entries=[*self.past, *manifest.entries]).white
        return {(entry.split, entry.task) for entry in manifest.entries if entry.peak and entry.white != white}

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
