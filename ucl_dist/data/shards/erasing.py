"""Taking images out of a shard folder, which may hold the last copies of other images."""

import base64
import logging
import re
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from ucl_dist.data.shards.cleanup import manifests_in
from ucl_dist.data.shards.manifest import Entry
from ucl_dist.data.shards.scan import write_shard
from ucl_dist.runtime.errors import listing
from ucl_dist.runtime.storage import digest, writing

log = logging.getLogger(__name__)

OUR_FILES = re.compile(r"(train|bank|test)-\d{3,}-[0-9a-f]{12}\.beton|\..*\.[0-9a-f]{8}\.partial")


def held_in_shards(folder: Path, hashes: np.ndarray) -> set[int]:
    """Return the pixels' hashes of those images with these hashes that the folder's shards hold."""
    entries = [entry for manifest in manifests_in(folder).values() for entry in manifest.entries if entry.shard]
    return {pixels for entry in entries for pixels in entry.image_hashes[entry.rows_with(hashes)].tolist()}


def erase(folder: Path, hashes: np.ndarray) -> None:
    """Write each shard anew without the images that have these hashes. The caller holds the folder's lock.

    What killed builds left goes too, since nothing tells which images it holds.
    """
    named = set()
    for path, manifest in manifests_in(folder).items():
        entries = [_without(entry, hashes, folder, manifest.settings) for entry in manifest.entries]
        if entries != manifest.entries:
            manifest.entries = entries
            manifest.save(path)
        named |= manifest.files
        unknown = [folder / entry.shard.file for entry in entries if entry.shard and entry.hashes is None]
        if unknown:
            log.warning("These shards have no record of their images, so delete them yourself: %s.", listing(unknown))
    with writing(folder):
        for file in folder.iterdir():
            if OUR_FILES.fullmatch(file.name) and file.name not in named:
                file.unlink()


def _without(entry: Entry, hashes: np.ndarray, folder: Path, settings: dict[str, Any]) -> Entry:
    erased = entry.rows_with(hashes)
    if entry.shard is None or not len(erased):
        return entry
    if len(erased) == entry.count or not entry.shard.is_whole(folder):
        return replace(entry, shard=None)
    from ucl_dist.data.shards.beton import Beton

    rows = np.delete(np.arange(entry.count), erased)
    labels = entry.labels[rows]
    rest = replace(
        entry,
        stamp="",  # of no files, so that the part is built again wherever they are
        content=digest([entry.content, erased.tolist()]),
        runs=[(label, len(list(run))) for label, run in groupby(labels.tolist())],
        hashes=base64.b64encode(entry.image_hashes[rows].tobytes()).decode(),
        file_hashes=entry.file_hashes and base64.b64encode(entry.hashes_of_files[rows].tobytes()).decode(),
    )
    images = Beton(folder / entry.shard.file).encoded(rows)
    rest.shard = write_shard(folder, rest, images, settings["max_side"], settings["jpeg_quality"])
    return rest
