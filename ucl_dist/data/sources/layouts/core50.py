"""CORe50's official tree, s<recording>/o<object>/, with each clip's frames in temporal order."""

import re
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import Catalog, Layout, check_classes, class_incremental, class_list, make_part
from ucl_dist.data.sources.download import MissingDataError
from ucl_dist.data.sources.folders import images_in, subfolders
from ucl_dist.data.sources.layouts.archives import locate_or_unzip
from ucl_dist.runtime.errors import UserError, listing

TEST_RECORDINGS = (3, 7, 10)
CATEGORIES = [
    *("plug adapter", "mobile phone", "scissors", "light bulb", "can"),
    *("glasses", "ball", "marker", "cup", "remote control"),
]


def read_core50(data: Data) -> Catalog:
    root = locate_or_unzip(data, lambda folder: _numbered(folder, "s"), hint="core50.*")
    if root is None:
        raise MissingDataError(data, "core50_128x128 with the folders s1 to s11")
    names = CATEGORIES if data.label_by == "category" else [f"o{number}" for number in range(1, 51)]
    recordings: dict[int, dict[str, list[str]]] = {}
    for recording, folder in _numbered(root, "s").items():
        recordings[recording] = {name: [] for name in names}
        for number, clip in _numbered(folder, "o").items():
            if not 1 <= number <= 50:
                raise UserError(f"{clip} is none of CORe50's objects, o1 to o50.")
            recordings[recording][names[(number - 1) * len(names) // 50]] += images_in(clip)

    training = {r: frames for r, frames in recordings.items() if r not in TEST_RECORDINGS}
    testing = {r: frames for r, frames in recordings.items() if r in TEST_RECORDINGS}
    train, test = (
        {name: [path for frames in split.values() for path in frames[name]] for name in names}
        for split in (training, testing)
    )
    if data.task_by == "class":
        return class_incremental(train, test, data, class_list(data))

    check_classes(train, test, names)
    empty = [f"s{r}" for r, frames in training.items() if not any(frames.values())]
    if empty:
        raise UserError(f"There are no images in {listing(empty)} of {root}.")
    parts = [
        make_part("train", task, list(enumerate(frames.values()))) for task, frames in enumerate(training.values())
    ]
    return Catalog(names, [*parts, make_part("test", 0, list(enumerate(test.values())))], tasks_own_classes=False)


def _numbered(folder: Path, letter: str) -> dict[int, Path]:
    return {int(name[1:]): path for name, path in subfolders(folder).items() if re.fullmatch(rf"{letter}\d+", name)}


DATASETS = {
    "core50": Layout(
        read_core50, reads=("data.root",), official=True, offers=("task_by=recording", "label_by=category")
    )
}
