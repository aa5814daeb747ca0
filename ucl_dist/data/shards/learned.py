"""What a run leaves in a shard folder: a claim on its shards while it needs them, and no photos once it has learned."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ucl_dist.data.shards.cleanup import delete_unused, manifests_in
from ucl_dist.data.shards.manifest import READERS, Entry, continued_path
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.shards.seen import SEEN, Seen
from ucl_dist.runtime.locks import is_locked, locked
from ucl_dist.runtime.storage import clearing_partials, digest, read_json, write_json, writing

CLAIM_FORMAT = 1


def hold(prepared: Prepared, run: Path) -> None:
    """Keep other runs from removing the shards that this one has yet to learn, until it has settled or is deleted."""
    if prepared.manifest.has_labelled_stream:
        return
    Seen.load(run / SEEN).with_shard_folder(prepared.folder).save(run / SEEN)
    needed = replace(prepared.manifest, entries=prepared.manifest.entries[prepared.past_parts :]).files
    path = _claim_path(prepared.folder, run)
    if needed and os.access(prepared.folder, os.W_OK):
        files = sorted(needed | _claimed([path]))  # with those of an update that was given up, which go with these
        write_json(path, {"format": CLAIM_FORMAT, "run": str(run.resolve()), "files": files})


def settle(prepared: Prepared, run: Path) -> None:
    """End an update: record in the run which files it has seen, and remove the shards of the tasks that it has learned.

    A shard that another run claims or reads stays until the next call.
    """
    if prepared.manifest.has_labelled_stream or not os.access(run, os.W_OK):
        return
    own = Seen.load(run / SEEN)
    seen = own.with_files_of(prepared.seen or Seen.load(prepared.folder / SEEN)).with_shard_folder(prepared.folder)
    is_known = np.isin(seen.rows["stamp"] ^ seen.rows["file"], own.rows["stamp"] ^ own.rows["file"])
    if seen.shard_folders != own.shard_folders or not is_known.all():
        seen.save(run / SEEN)
    learned = np.concatenate([entry.image_hashes for entry in prepared.manifest.training])
    for folder in map(Path, seen.shard_folders):
        if os.access(folder, os.W_OK):
            with locked(folder / ".lock"), clearing_partials(folder), writing(folder):
                claim = _claim_path(folder, run)
                own_shards = _claimed([claim])
                claim.unlink(missing_ok=True)
                if not is_locked(folder / READERS):
                    _remove_learned(folder, learned, own_shards, seen)


def _claim_path(folder: Path, run: Path) -> Path:
    return folder / f"claim-{digest(str(run.resolve()))[:12]}.json"


def _claimed(paths: Iterable[Path]) -> set[str]:
    claims = [read_json(path, CLAIM_FORMAT) for path in paths if path.exists()]
    return {file for claim in claims if os.path.lexists(claim["run"]) for file in claim["files"]}


def _remove_learned(folder: Path, learned: np.ndarray, own_shards: set[str], seen: Seen) -> None:
    claimed = _claimed(folder.glob("claim-*.json"))

    def is_spent(entry: Entry) -> bool:
        file = entry.shard.file if entry.shard else None
        if entry.split != "train" or file in claimed:
            return False
        return file in own_shards or bool(np.isin(entry.image_hashes, learned).any())

    for path, manifest in manifests_in(folder).items():
        files = manifest.files
        if path.name.startswith("continued-"):
            entries = [entry for entry in manifest.entries if not is_spent(entry)]
            if len(entries) < len(manifest.entries):
                # What is left is the labelled set, so all months come to share one manifest.
                manifest.entries = entries
                if entries:
                    manifest.save(continued_path(folder, manifest))
                path.unlink()
        else:
            # These shards may stand for the whole dataset, so a last copy stays.
            for entry in manifest.entries:
                if entry.shard and is_spent(entry) and _has_its_files(entry, seen):
                    entry.shard = None
            if manifest.files != files:
                manifest.save(path)
        if manifest.files != files:
            delete_unused(folder, files - manifest.files)


def _has_its_files(entry: Entry, seen: Seen) -> bool:
    places = np.flatnonzero(np.isin(seen.rows["file"], entry.hashes_of_files))
    there = [place for place in places.tolist() if _is_in_a_file(Path(seen.paths[place]))]
    return bool(np.isin(entry.hashes_of_files, seen.rows["file"][there]).all())


def _is_in_a_file(path: Path) -> bool:
    """Return whether the path is a file's, or that of an image in a pack that exists."""
    return any(map(os.path.isfile, (path, *path.parents)))
