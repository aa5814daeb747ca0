"""CIFAR-10 and CIFAR-100: the official Python or binary files, packed or not, or class folders."""

import tarfile
import tempfile
from pathlib import Path
from typing import IO, cast

import numpy as np

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import ByClass, Catalog, Layout, by_label, class_incremental, class_list, from_tasks
from ucl_dist.data.sources.download import PUBLISHED, MissingDataError, PublishedFile
from ucl_dist.data.sources.folders import TEST, TRAIN, VALIDATION, class_images, locate, split_folder
from ucl_dist.runtime.errors import UserError, listing

SUPERCLASSES = [
    line.split()
    for line in """
    beaver dolphin otter seal whale
    aquarium_fish flatfish ray shark trout
    orchid poppy rose sunflower tulip
    bottle bowl can cup plate
    apple mushroom orange pear sweet_pepper
    clock keyboard lamp telephone television
    bed chair couch table wardrobe
    bee beetle butterfly caterpillar cockroach
    bear leopard lion tiger wolf
    bridge castle house road skyscraper
    cloud forest mountain plain sea
    camel cattle chimpanzee elephant kangaroo
    fox porcupine possum raccoon skunk
    crab lobster snail spider worm
    baby boy girl man woman
    crocodile dinosaur lizard snake turtle
    hamster mouse rabbit shrew squirrel
    maple_tree oak_tree palm_tree pine_tree willow_tree
    bicycle bus motorcycle pickup_truck train
    lawn_mower rocket streetcar tank tractor
    """.strip().splitlines()
]
NAMES = {
    "cifar10": ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"],
    "cifar100": sorted(name for names in SUPERCLASSES for name in names),
}
# The binary form: its folder, its training files, its test file, and the label bytes of a record.
BINARY = {
    "cifar10": ("cifar-10-batches-bin", [f"data_batch_{i}.bin" for i in range(1, 6)], "test_batch.bin", 1),
    "cifar100": ("cifar-100-binary", ["train.bin"], "test.bin", 2),
}
PYTHON = {"cifar10": ("cifar-10-batches-py", "batches.meta"), "cifar100": ("cifar-100-python", "meta")}
BINARY_ARCHIVES = {
    "cifar10": PublishedFile("cifar-10-binary.tar.gz", "c32a1d4ab5d03f1284b67883e8d87530"),
    "cifar100": PublishedFile("cifar-100-binary.tar.gz", "03b5dce01913d631647c71ecec9e9cb8"),
}


def read_cifar(data: Data) -> Catalog:
    train, test = _read(data.source, data)
    if data.task_by == "superclass":
        return from_tasks(train, test, SUPERCLASSES)
    return class_incremental(train, test, data, class_list(data))


def _read(root: Path, data: Data) -> tuple[ByClass, ByClass]:
    archives = [*PUBLISHED[data.dataset], BINARY_ARCHIVES[data.dataset]]
    binary_folder, _, test_file, _ = BINARY[data.dataset]
    python_folder, meta_file = PYTHON[data.dataset]
    marks = [python_folder, binary_folder, meta_file, test_file, *(archive.name for archive in archives)]
    found = locate(
        root,
        lambda folder: split_folder(folder, TRAIN) or any((folder / mark).exists() for mark in marks),
        hint=rf"{data.dataset}(?!\d).*",
    )
    if found is None:
        raise MissingDataError(data, f"{archives[0].name}, its contents, or train/ and test/ with class folders")
    if split_folder(found, TRAIN):
        return _from_folders(found, data)
    for folder in (found / python_folder, found / binary_folder, found):
        if (folder / meta_file).is_file():
            return _from_pickles(folder, data)
        if (folder / test_file).is_file():
            return _from_records(folder, data)
    for archive in archives:
        if (found / archive.name).is_file():
            archive.check(found / archive.name)
            with tempfile.TemporaryDirectory() as unpacked, tarfile.open(found / archive.name) as tar:
                for member in filter(tarfile.TarInfo.isfile, tar):
                    Path(unpacked, Path(member.name).name).write_bytes(cast(IO[bytes], tar.extractfile(member)).read())
                return _read(Path(unpacked), data)
    raise MissingDataError(data, f"{meta_file} or {test_file} among the unpacked files")


def _from_folders(root: Path, data: Data) -> tuple[ByClass, ByClass]:
    scored = split_folder(root, TEST) or split_folder(root, VALIDATION)
    if scored is None:
        raise UserError(f"{root} has no test/ folder. {data.dataset} is scored on its official test split.")
    train, test = class_images(split_folder(root, TRAIN) or root), class_images(scored)
    names = NAMES[data.dataset]
    # Folders go by the official names or by label. Any other name could put a class in the wrong task.
    official = {name: name for name in names} | {str(label): name for label, name in enumerate(names)}
    folders = {official.get(str(int(f)) if f.isdecimal() else f.lower().replace(" ", "_")): f for f in train}
    missing = [name for name in names if name not in folders]
    if missing:
        raise UserError(
            f"{root} has no folder for the {data.dataset} class {listing(missing)}.\n"
            "Use the official names or the label numbers. For other images, use -c folder_seq or folder_split."
        )
    extra = set(train) - {folders[name] for name in names}
    if extra:
        raise UserError(f"{root} has the folder {listing(sorted(extra))}, which is no class of {data.dataset}.")
    return {name: train[folders[name]] for name in names}, {name: test.get(folders[name], []) for name in names}


def _from_pickles(folder: Path, data: Data) -> tuple[ByClass, ByClass]:
    from torchvision import datasets

    reader = datasets.CIFAR10 if data.dataset == "cifar10" else datasets.CIFAR100
    here = type("CIFAR", (reader,), {"base_folder": folder.name})
    try:
        # torchvision checks each file against its official checksum before it unpickles any.
        train, test = (here(folder.parent, train=flag) for flag in (True, False))
    except RuntimeError as error:
        raise UserError(
            f"The files in {folder} are incomplete or not the official ones. They are pickles, which can run "
            "code, so only those with the official checksum are read. Fetch them again."
        ) from error
    names = NAMES[data.dataset]
    return by_label(train.data, train.targets, names), by_label(test.data, test.targets, names)


def _from_records(folder: Path, data: Data) -> tuple[ByClass, ByClass]:
    _, train_files, test_file, label_bytes = BINARY[data.dataset]
    names = NAMES[data.dataset]

    def records(name: str, count: int) -> np.ndarray:
        size = count * (label_bytes + 3072)
        if not (folder / name).is_file() or (folder / name).stat().st_size != size:
            raise UserError(f"{folder / name} is missing or cut short: it should have {size:,} bytes.")
        return np.fromfile(folder / name, np.uint8).reshape(count, -1)

    def images(rows: np.ndarray) -> ByClass:
        if rows[:, label_bytes - 1].max() >= len(names):
            raise UserError(f"The files in {folder} are damaged: a label is out of range.")
        planes = rows[:, label_bytes:].reshape(-1, 3, 32, 32)
        return by_label(planes.transpose(0, 2, 3, 1), rows[:, label_bytes - 1], names)

    train = np.concatenate([records(name, 50_000 // len(train_files)) for name in train_files])
    return images(train), images(records(test_file, 10_000))


DATASETS = {
    "cifar10": Layout(read_cifar, reads=("data.root",), official=True),
    "cifar100": Layout(read_cifar, reads=("data.root",), official=True, offers=("task_by=superclass",)),
}
