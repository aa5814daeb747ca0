"""A folder for each class, with or without splits."""

import logging
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import ByClass, check_classes
from ucl_dist.data.sources.copies import without_copies
from ucl_dist.data.sources.folders import (
    TEST,
    TRAIN,
    VALIDATION,
    class_images,
    entries,
    images_in,
    split_folder,
    subfolders,
)
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.seeds import generator

log = logging.getLogger(__name__)

DATE = re.compile(r"(19|20)\d\d[-_.]([QW]\d|[01]\d)", re.I)  # a folder named so is a task, and no class


def class_folders(root: Path, data: Data, only: Sequence[str] | None = None) -> tuple[ByClass, ByClass]:
    """Training and test images by class. Without a test split, a seeded share of each class is held out."""
    train_folder = split_folder(root, TRAIN)
    if train_folder is None:
        nested = [path for path in subfolders(root).values() if split_folder(path, TRAIN)]
        if nested:
            raise UserError(f"{listing(nested)}: each is a dataset with its own splits. Point at one of them.")
        if only is None:
            _check_no_split_among_classes(root)
        return hold_out(_in_name_order(root, only), data)

    known = TRAIN + VALIDATION + TEST
    others = [name for name in subfolders(root) if name.lower() not in known]
    if others:
        # Beside a second split these are annotations and the like. Alone, `train` may be a class.
        if not subfolders(train_folder):
            return hold_out(_in_name_order(root, only), data)
        if not split_folder(root, TEST) and not split_folder(root, VALIDATION):
            raise UserError(
                f"{root} holds {train_folder.name} and {listing(others)}. If one is the test split, "
                f"name it `test`. If none is, point at {train_folder}."
            )
    train = _in_name_order(train_folder, only)
    splits = [path for path in (split_folder(root, TEST), split_folder(root, VALIDATION)) if path]
    if not splits:
        return hold_out(train, data)
    # A competition's `test` folder has no labels, and then `val` is the one to score on.
    test_folder = next((path for path in splits if subfolders(path).keys() & train.keys()), splits[0])
    if not subfolders(test_folder):
        raise UserError(f"{test_folder} holds no class folders. Put each class's images in a folder of its own.")
    # A rare class may have no test image.
    test = {name: images_in(path) for name, path in subfolders(test_folder).items() if only is None or name in only}
    check_classes(train, train, [*train, *(name for name in test if test[name] and name not in train)])
    return train, test


def _check_no_split_among_classes(root: Path) -> None:
    """A folder such as `seg_test` that holds the same folders as its neighbour, or its neighbours' names."""
    folders = subfolders(root)
    for name, path in folders.items():
        if re.search(r"train|test|val", name, re.I):
            inside = subfolders(path).keys() - {name}
            beside = {inner for other in folders.values() if other != path for inner in subfolders(other)}
            if inside & folders.keys() or len(inside & beside) > 1:
                raise UserError(
                    f"{path} looks like a split and not a class: it holds {listing(sorted(inside))}.\n"
                    "Name the splits `train` and `test`, or, if it is a class, list the classes in data.classes=FILE."
                )


def _in_name_order(split: Path, only: Sequence[str] | None) -> dict[str, list[str]]:
    images = class_images(split, only)
    return {name: images[name] for name in subfolders(split) if name in images}


def inner(root: Path) -> Path:
    """Past folders that only wrap the dataset."""
    while len(subfolders(root)) == 1 and not split_folder(root, TRAIN):
        [child] = subfolders(root).values()
        folders, images = entries(child)
        if DATE.match(child.name):
            break
        if not folders or len(images) > len(folders) or child.resolve() in (root.resolve(), *root.resolve().parents):
            break
        root = child
    return root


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
