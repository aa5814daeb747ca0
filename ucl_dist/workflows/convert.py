"""`ucl-dist convert`: stored embeddings in another of the run's spaces, in bounded memory and with no images."""

import logging
import math
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from ucl_dist.experiments.runs import START, Run
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import check_format, clearing_partials, replacing
from ucl_dist.workflows.encoder import load_from_run
from ucl_dist.workflows.index_maps import UNDONE, Route, route, undone_file
from ucl_dist.workflows.npz_writer import FORMAT, write_array, write_notes

log = logging.getLogger(__name__)

FEATURES = ("features.npy", "train_features.npy", "test_features.npy")  # of `embed`, and of `export --embeddings`
ROWS = 4096  # at a time


def convert(path: Path, source: Path, out: Path, task: str | int = "accepted", plugins: Sequence[Path] = ()) -> Path:
    """The file's checksum tells which of the run's encoders made it. All but its features is copied."""
    if out.suffix != ".npz":
        raise UserError(f"--out {out}: end the name in .npz.")
    run = Run(path)
    target = run.encoder_name(task)
    with _reading(source) as old:
        origin = _origin(run, old, source, plugins)
        way = route(run, origin, target)
        checksum = load_from_run(run, target, plugins).checksum
        notes = {"encoder": target, "checksum": checksum, "mapped_from": _note(old, "mapped_from") or origin}
        with clearing_partials(out.parent, out.name), replacing(out) as partial, zipfile.ZipFile(partial, "w") as new:
            for name in old.namelist():
                with old.open(name) as member:
                    if name in FEATURES:
                        _write_mapped(new, name.removesuffix(".npy"), member, way)
                    elif name.removesuffix(".npy") not in notes:
                        with new.open(name, "w", force_zip64=True) as copy:
                            shutil.copyfileobj(member, copy)
            write_notes(new, notes)
    log.info("Wrote %s: the embeddings of %s, in the space of %s.", out, origin, target)
    return out


@contextmanager
def _reading(source: Path) -> Iterator[zipfile.ZipFile]:
    if not source.is_file():
        raise UserError(f"There is no file {source} to convert.")
    try:
        with zipfile.ZipFile(source) as archive:
            yield archive
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise UserError(f"{source} is damaged, or is not an .npz of `ucl-dist embed`: {error}.") from error


def _note(archive: zipfile.ZipFile, name: str) -> object:
    if f"{name}.npy" not in archive.namelist():
        return None
    with archive.open(f"{name}.npy") as member:
        return np.lib.format.read_array(member, allow_pickle=False).item()


def _origin(run: Run, archive: zipfile.ZipFile, source: Path, plugins: Sequence[Path]) -> str:
    """Return the name of the run's encoder that has the file's checksum. The one that the file names is tried first."""
    checksum = _note(archive, "checksum")
    if checksum is None or not set(FEATURES) & set(archive.namelist()):
        raise UserError(f"{source} needs `features` and their encoder's `checksum`, as `ucl-dist embed` writes them.")
    check_format(source, _note(archive, "format") or FORMAT, FORMAT)
    named = _note(archive, "encoder")
    names = [*sorted((file.stem for file in run.encoder(START).parent.glob("task-*.safetensors")), reverse=True), START]
    for name in sorted(names, key=lambda name: name != named):
        if load_from_run(run, name, plugins).checksum == checksum:
            return name
    if str(checksum).isalnum() and undone_file(run, str(checksum)).exists():
        return f"{UNDONE}{checksum}"
    raise UserError(
        f"No encoder of {run.path} made {source}. It is of another run, or of other preprocessing.\n"
        "Embed the images again."
    )


def _write_mapped(archive: zipfile.ZipFile, name: str, member: IO[bytes], way: Route) -> None:
    version = np.lib.format.read_magic(member)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, is_by_column, dtype = read_header(member)
    if len(shape) != 2 or is_by_column or dtype.kind != "f" or (way.affine and shape[1] != len(way.affine.matrix)):
        raise ValueError(f"`{name}` is not a row of the encoder's features for each image")

    def pieces() -> Iterator[bytes]:
        for start in range(0, shape[0], ROWS):
            rows = (min(ROWS, shape[0] - start), shape[1])
            yield way(np.frombuffer(member.read(math.prod(rows) * dtype.itemsize), dtype).reshape(rows)).tobytes()

    write_array(archive, name, dtype.str, shape, pieces())
