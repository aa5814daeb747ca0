"""`ucl-dist forget`: some images' pixels leave a run and its shards, and the run never learns them again."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ucl_dist.config.data import Data
from ucl_dist.data.shards.erasing import erase, held_in_shards
from ucl_dist.data.shards.examining import examine, stamped
from ucl_dist.data.shards.manifest import READERS, Manifest, load_manifest, shard_folder
from ucl_dist.data.shards.memory_pixels import MemoryPixels, write_memory_pixels
from ucl_dist.data.shards.seen import SEEN, Seen, holds_any
from ucl_dist.data.sources.every_image import every_image
from ucl_dist.experiments.history import Stage
from ucl_dist.experiments.runs import BusyError, Run
from ucl_dist.runtime.console import printable
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.locks import is_locked, locked
from ucl_dist.runtime.storage import writing
from ucl_dist.workflows.stored_run import stored_config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Forgotten:
    """Counts of distinct images."""

    images: int
    learned: int
    """Those that were in one of the run's tasks."""
    from_memory: int
    from_shards: int


def forget(run: Run, files: Sequence[Path]) -> Forgotten:
    """Remove these images' pixels from all that the run and its shards keep. Trained weights are not unlearned.

    A path may be an image, a folder, a list or a pack. It stands for what it holds now, and for all that the run has
    seen there, so it may have been deleted. Copies under other names go too. After a failure, repeat the call.
    """
    run = Run(run.path.absolute())
    run.record()  # which says so if this is no run
    with run.claimed(), ExitStack() as locks:
        Stage.of(run).commit()  # if the last update was killed in the midst of that
        manifest = run.manifest()
        if not run.finished or manifest is None:
            raise UserError(
                f"{run.path} still needs its images. First: ucl-dist train -c {run.path / 'config.yaml'}\n"
                "Or delete the run and its shards."
            )
        data = stored_config(run).data
        own = Seen.load(run.path / SEEN)
        folders = _shard_folders(own, data)
        seen = own
        for folder in folders:
            locks.enter_context(locked(folder / ".lock"))
            seen = Seen.load(folder / SEEN).with_files_of(seen)
        named = _named(files, seen, data)
        hashes = _hashes(named, seen)
        in_shards: set[int] = set()
        for folder in folders:
            held = held_in_shards(folder, hashes)
            if held and is_locked(folder / READERS):
                raise BusyError(f"A run is reading the shards in {folder}. Repeat the command when it has ended.")
            in_shards |= held

        # The record comes first, so that no kill leaves an image that is half erased and may be learned.
        replace(own.with_files_of(named), forgotten=np.union1d(own.forgotten, hashes)).save(run.path / SEEN)
        in_memory = _erase_from_memories(run, hashes)
        for folder in folders:
            erase(folder, hashes)

    images = np.unique(np.where(named.rows["pixels"], named.rows["pixels"], named.rows["file"]))
    learned = {one for entry in manifest.training for one in entry.image_hashes[entry.rows_with(hashes)].tolist()}
    forgotten = Forgotten(len(images), len(learned), len(in_memory), len(in_shards))
    _tell(forgotten, manifest, hashes, seen.with_files_of(named))
    return forgotten


def _shard_folders(own: Seen, data: Data) -> list[Path]:
    """A run of an earlier release has no record of them, and may have changed one key that names them."""
    ever = [shard_folder(data.model_copy(update={"skip_unreadable": skips})) for skips in (False, True)]
    return sorted({folder.resolve() for folder in (*ever, *map(Path, own.shard_folders)) if folder.is_dir()})


def _named(files: Sequence[Path], seen: Seen, data: Data) -> Seen:
    """Return the images that these paths hold, and those that they have held."""
    if not files:
        raise UserError("Name the images to forget.")
    paths = [Path(file).expanduser().absolute() for file in files]
    items = [list(every_image(path, data)) if path.exists() else [] for path in paths]
    present = stamped([item for own in items for item in own], data)
    for _ in examine([item for own in items for item in own], present, np.arange(len(present.rows)), data):
        pass

    # The run has recorded real folders, and a file's own name even if that is a link.
    spellings = [{os.path.realpath(path), str(Path(os.path.realpath(path.parent), path.name))} for path in paths]
    wanted = set(present.paths).union(*spellings)
    met = [wanted.intersection(_and_folders_of(path)) for path in seen.paths]
    past = seen.only(np.array([bool(some) for some in met], bool) & (seen.rows["file"] != 0))
    recorded = set().union(*met)

    unknown = [path for path, own, names in zip(paths, items, spellings, strict=True) if not (own or names & recorded)]
    unknown += [path for path in present.paths[present.rows["file"] == 0] if path not in recorded]
    if unknown:
        raise UserError(
            f"No image can be read at {listing(unknown)}, and the run has no record of one. Nothing was forgotten.\n"
            "Name the path that it had in the run's data, or any copy of it."
        )
    return past.with_files_of(present.only(present.rows["file"] != 0))


def _and_folders_of(path: str) -> list[str]:
    return [path, *(path[:end] for end, letter in enumerate(path) if letter == os.sep)]


def _hashes(named: Seen, seen: Seen) -> np.ndarray:
    """Return the hashes of their pixels, and those of all files that are known to have these pixels."""
    pixels = np.setdiff1d(named.rows["pixels"], np.zeros(1, "<u8"))
    copies = seen.rows["file"][np.isin(seen.rows["pixels"], pixels)]
    return np.unique(np.concatenate([pixels, named.rows["file"], copies]))


def _erase_from_memories(run: Run, hashes: np.ndarray) -> set[int]:
    """Return the pixels' hashes of the images that a memory held. An update that was stopped has one of its own."""
    erased: set[int] = set()
    name = run.memory_pixels.name
    with writing(run.path):
        for partial in run.path.rglob(f".{name}.*.partial"):
            partial.unlink()
    for path in sorted(run.path.rglob(name)):
        manifest = load_manifest(Run(path.parent).data)
        kept = MemoryPixels(path)
        ids = kept.ids.intersection(manifest.ids_with(hashes) if manifest else [])
        if manifest and ids:
            write_memory_pixels(path, ((id_, kept.image(id_)) for id_ in sorted(kept.ids - ids)))
            erased.update(manifest.image_hashes[sorted(ids)].tolist())
    return erased


def _tell(forgotten: Forgotten, manifest: Manifest, hashes: np.ndarray, seen: Seen) -> None:
    images = "1 image" if forgotten.images == 1 else f"{forgotten.images:,} images"
    lines = [
        f"Forgot {images}: {forgotten.learned:,} had been learned, {forgotten.from_memory:,} left the memory, and "
        f"{forgotten.from_shards:,} left the shards.",
        "Trained weights are not unlearned. Encoders, exports and embeddings stay as they are.",
    ]
    labelled = [entry for entry in manifest.entries if entry.split != "train" or manifest.has_labelled_stream]
    if any(len(entry.rows_with(hashes)) for entry in labelled):
        lines.append("Some are in the labelled set. Delete them there, or they will be read and put in shards again.")
    else:
        lines.append("The run keeps their hashes and paths, so that it never learns them again.")
    left = list(filter(os.path.isfile, dict.fromkeys(seen.paths[holds_any(seen.rows, hashes)])))
    if left:
        lines.append(f"Your own files are not deleted: {listing(left)}.")
    log.info("%s", printable("\n".join(lines)))
