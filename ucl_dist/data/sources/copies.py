"""Holding out test images, so that no copy of one stays among the training images."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import ByClass
from ucl_dist.data.sources.items import Packed, contents
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.seeds import generator

log = logging.getLogger(__name__)


def hold_out(images: dict[str, list[str]], data: Data) -> tuple[ByClass, ByClass]:
    """A seeded share of each class becomes the test split."""
    if not data._keeps_copies:
        distinct = {name: without_copies(paths) for name, paths in images.items()}
        copies = sorted(set(chain(*images.values())).difference(*distinct.values()))
        if copies:
            log.warning("Left out %d copies of other images in their class: %s.", len(copies), listing(copies, 2))
        images = distinct
    single = [name for name, paths in images.items() if len(paths) < 2]
    if single:
        raise UserError(f"The class {listing(single)} has one image, and needs one each to train and to test.")
    train = {}
    test = {}
    for name, paths in images.items():
        count = min(max(1, round(data.hold_out * len(paths))), len(paths) - 1)
        held = set(generator(data.split_seed, f"hold out {name}").permutation(len(paths))[:count].tolist())
        train[name] = [path for i, path in enumerate(paths) if i not in held]
        test[name] = [path for i, path in enumerate(paths) if i in held]
    return train, test


def without_copies(paths: list[str]) -> list[str]:
    """Of equal files, the one with the shortest path stays: copies get longer names, such as `a (1).jpg`."""
    groups = [paths]
    # Each test costs more than the last, and few files are left for it.
    for test in (_size, _middle, _digest):
        groups = [alike for group in groups for alike in _alike(group, test)]
    copies = {path for group in groups for path in sorted(group, key=_length)[1:]}
    return [path for path in paths if path not in copies]


def _alike(paths: list[str], test: Callable[[str], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for path in paths:
        with suppress(OSError, ValueError):  # the file stays, and reading it as an image names the cause
            groups[test(path)].append(path)
    return [group for key, group in groups.items() if key and len(group) > 1]


def _length(path: str) -> int:
    return len(path.rpartition("/")[2] if isinstance(path, Packed) else path)


def _size(path: str) -> Hashable:
    return path.likeness() if isinstance(path, Packed) else Path(path).stat().st_size


def _middle(path: str) -> Hashable:
    if isinstance(path, Packed):
        return path.likeness()
    with Path(path).open("rb") as file:
        file.seek(Path(path).stat().st_size // 2)
        return file.read(256)


def _digest(path: str) -> bytes:
    return hashlib.sha256(contents(path)).digest()
