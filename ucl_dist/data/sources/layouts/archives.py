"""Datasets of image files that are still in their official zip archive."""

import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.data.sources.download import PUBLISHED
from ucl_dist.data.sources.folders import locate
from ucl_dist.runtime.console import progress
from ucl_dist.runtime.locks import locked
from ucl_dist.runtime.storage import writing


def locate_or_unzip(data: Data, is_it: Callable[[Path], object], hint: str) -> Path | None:
    """Return the unpacked dataset. If there is only the archive, it is unpacked beside itself."""
    [published] = PUBLISHED[data.dataset]
    found = locate(data.source, is_it, hint)
    holder = locate(data.source, lambda folder: (folder / published.name).is_file(), hint)
    if found or holder is None:
        return found
    archive = holder / published.name
    target = holder / archive.stem
    partial = holder / f".{archive.stem}.partial"
    with locked(holder / ".unpack.lock"), writing(target):
        if not target.exists():
            published.check(archive)
            shutil.rmtree(partial, ignore_errors=True)
            with zipfile.ZipFile(archive) as zipped, progress("Unpacking", len(zipped.filelist)) as advance:
                for member in zipped.filelist:
                    zipped.extract(member, partial)
                    advance(1)
            (partial / archive.stem).rename(target)
            shutil.rmtree(partial)
    return locate(target, is_it, hint)
