"""An export's folder. Its record tells our files from a user's, and this encoder's from another's."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ucl_dist.experiments.encoder_files import EXPORT_FORMAT, RECORD, SCRIPT, WEIGHTS
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import locked
from ucl_dist.runtime.storage import clearing_partials, file_digest, read_json, write_json, writing

log = logging.getLogger(__name__)

FIRST_LINE = '"""`load_model()(preprocess(image)[None])` gives the features of'
STAGE = ".exporting"
LOCK = ".lock"


@contextmanager
def replacing_export(folder: Path, record: dict[str, Any]) -> Iterator[Path]:
    """Yield a hidden folder to write the files to. The earlier export stays whole until all of them are written.

    What another encoder's export left is then deleted. A file of the user's is never replaced.
    """
    stage = folder / STAGE
    with (
        locked(stage / LOCK, refusal=f"Another process is exporting to {folder}."),
        clearing_partials(folder),
        writing(folder),
    ):
        _commit(stage, folder)  # of an export that was killed
        try:
            yield stage
            files = {path.name: file_digest(path) for path in stage.iterdir() if path.name != LOCK}
            earlier, ours = _earlier_export(folder)
            for name in files:
                if (folder / name).exists() and name not in ours:
                    raise UserError(f"{folder / name} is not as an export left it. Move it, or name another --out.")
            kept = ours if earlier.get("checksum") == record["checksum"] else {}
            files = dict(sorted({**kept, **files}.items()))
            write_json(stage / RECORD, {"format": EXPORT_FORMAT, **record, "files": files})
        finally:
            _commit(stage, folder)
            shutil.rmtree(stage, ignore_errors=True)


def _commit(stage: Path, folder: Path) -> None:
    """Move a whole export into place, and delete an unfinished one.

    Its record is written last and moves last, so this can be repeated from any point.
    """
    staged = [path for path in sorted(stage.iterdir()) if path.name not in (LOCK, RECORD)]
    if not (stage / RECORD).exists():
        for path in staged:
            path.unlink()
        return
    stale = _earlier_export(folder)[1].keys() - read_json(stage / RECORD, EXPORT_FORMAT)["files"].keys()
    for name in sorted(stale):
        log.info("Removing %s, which is of another encoder.", folder / name)
        (folder / name).unlink()
    for path in (*staged, stage / RECORD):
        path.replace(folder / path.name)


def _earlier_export(folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Return its record, and the hashes of those of its files that are still as it left them."""
    record = read_json(folder / RECORD, EXPORT_FORMAT) if (folder / RECORD).exists() else {}
    if record.get("format") == 1:  # which did not list its files
        files = [*folder.glob(WEIGHTS), *folder.glob("embeddings*.npz")]
        files += [path for path in folder.glob(SCRIPT) if path.read_bytes().startswith(FIRST_LINE.encode())]
        return record, {path.name: file_digest(path) for path in files}
    listed = record.get("files", {})
    present = {path.name: file_digest(path) for path in folder.iterdir() if path.name in listed and path.is_file()}
    return record, {name: digest for name, digest in present.items() if digest == listed[name]}
