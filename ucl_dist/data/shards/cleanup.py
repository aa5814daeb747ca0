"""What becomes of shards that a newer manifest no longer names. They may be in use, or be the last copy."""

import logging
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ucl_dist.data.shards.manifest import MANIFEST, READERS, UNFINISHED, Manifest, load_manifest
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import is_locked
from ucl_dist.runtime.storage import writing

log = logging.getLogger(__name__)


def retired(folder: Path) -> dict[Path, Manifest]:
    """List the earlier manifests, and those of runs that went on. All their shards are kept."""
    found = {
        path: load_manifest(path) for kind in ("earlier", "continued") for path in sorted(folder.glob(f"{kind}-*.json"))
    }
    return {path: manifest for path, manifest in found.items() if manifest}


def manifests_in(folder: Path) -> dict[Path, Manifest]:
    """Return every manifest of a shard folder, by its path."""
    own = {folder / name: load_manifest(folder / name) for name in (MANIFEST, UNFINISHED)}
    return {**retired(folder), **{path: manifest for path, manifest in own.items() if manifest}}


def retire(folder: Path, old: Manifest, new: Manifest) -> None:
    """Before `new` takes the place of `old`."""
    if old.files - new.files:
        path = folder / f"earlier-{old.fingerprint[:12]}.json"
        old.save(path)
        if _has_last_copies(old, new):
            log.warning(
                "Some images have left the dataset. Their shards stay, with %s, until `ucl-dist build --prune`.",
                path,
            )


def clear(folder: Path, current: Manifest, unused: set[str], asked: bool = False) -> None:
    """Delete the `unused` files and the earlier shards that nothing can need or, if `asked`, all of them.

    Only files that a manifest of ours named: the folder may hold a user's own.
    """
    in_use = is_locked(folder / READERS)
    if in_use and asked:
        raise UserError(f"A run is reading the shards in {folder}. Prune them when it has ended.")
    earlier = retired(folder)
    going = [path for path, old in earlier.items() if asked or (in_use is False and not _has_last_copies(old, current))]
    delete_unused(folder, unused.union(*(earlier[path].files for path in going)), but_for=going)
    with writing(folder):
        for path in going:
            path.unlink()
    if asked and going:
        log.info("Deleted the earlier shards in %s.", folder)


def delete_unused(folder: Path, names: set[str], but_for: Collection[Path] = ()) -> None:
    """Delete the shards that no manifest names, and leave those that are about to go."""
    manifests = [
        load_manifest(folder / MANIFEST),
        *(old for path, old in retired(folder).items() if path not in but_for),
    ]
    with writing(folder):
        for name in names.difference(*(manifest.files for manifest in manifests if manifest)):
            (folder / name).unlink(missing_ok=True)


def _has_last_copies(old: Manifest, new: Manifest) -> bool:
    still_used = new.files
    replaced = [entry for entry in old.entries if entry.shard and entry.shard.file not in still_used]
    if any(entry.hashes is None for entry in replaced):
        return True
    if not replaced:
        return False
    there = np.concatenate([new.image_hashes, *(entry.hashes_of_files for entry in new.entries)])
    return any(len(entry.rows_with(there)) < entry.count for entry in replaced)
