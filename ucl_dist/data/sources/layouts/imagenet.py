"""ImageNet-1k, ImageNet-100 and Tiny-ImageNet: classes named by wnid, and validation images often flat."""

import csv
import io
import re
import tarfile
from collections.abc import Sequence
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import ByClass, Catalog, Layout, checked_list, class_incremental, data_incremental
from ucl_dist.data.sources.download import MissingDataError
from ucl_dist.data.sources.folders import (
    TEST,
    TRAIN,
    VALIDATION,
    class_images,
    images_in,
    locate,
    split_folder,
    subfolders,
)
from ucl_dist.data.sources.layouts.archives import locate_or_unzip
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.storage import read_text

WNID = re.compile(r"\bn\d{8}\b")
# Tian et al.'s CMC classes. Line t is task t of Imai et al.
CMC = WNID.findall(read_text(Path(__file__).with_name("imagenet100_tasks.txt")))
DEVKIT = "ILSVRC2012_devkit_t12"


def read_imagenet(data: Data) -> Catalog:
    hint = r"imagenet100(?!\d).*|" if data.dataset == "imagenet100" else ""
    root = locate(data.source, _has_train, hint + r"imagenet(1k|1000|2012)?|ilsvrc(?!.*devkit).*|data|clsloc")
    if root is None:
        raise MissingDataError(data, "train/ with one folder for each wnid, and val/. Unpack any tar files")
    present = _wnids(root)
    order = listed_wnids(data) or (CMC if data.dataset == "imagenet100" else present)
    if data.classes is None and data.dataset == "imagenet1k" and len(present) != 1000:
        raise UserError(f"{root} holds {len(present)} classes, not 1,000. To use a subset, set data.classes=FILE.")
    missing = sorted(set(order) - set(present))
    if data.classes is None and missing:
        raise UserError(
            f"{root} lacks {len(missing)} of the 100 CMC classes, such as {listing(missing, 3)}.\n"
            "Four different subsets go by the name ImageNet-100, and their results do not compare.\n"
            "To use this copy's classes, list their wnids in a file, in stream order, and set data.classes=FILE:\n"
            f"  ls {_train(root)} > classes.txt"
        )
    return _catalog(root, order, data, tasks=10)


def read_tiny_imagenet(data: Data) -> Catalog:
    root = locate_or_unzip(data, _has_train, hint="tinyimagenet.*")
    if root is None:
        raise MissingDataError(data, "tiny-imagenet-200 with train/ and val/")
    present = _wnids(root)
    if data.classes is None and len(present) != 200:
        raise UserError(f"{root} holds {len(present)} classes, not 200. To use a subset, set data.classes=FILE.")
    return _catalog(root, listed_wnids(data) or present[:100], data, tasks=20)


def _has_train(folder: Path) -> bool:
    return split_folder(folder, TRAIN) is not None


def _train(root: Path) -> Path:
    return split_folder(root, TRAIN) or root


def _wnids(root: Path) -> list[str]:
    found = [name for name in subfolders(_train(root)) if WNID.fullmatch(name)]
    if not found:
        raise UserError(f"{_train(root)} has no folders named by wnid, such as n01440764. Unpack any tar files.")
    return found


def listed_wnids(data: Data) -> list[str] | None:
    if data.classes is None:
        return None
    text = re.sub("#.*", "", read_text(data.classes))
    bad = re.findall(r"\b(?!n\d{8}\b)[nN]?\d{6,}\b", text)
    if bad:
        raise UserError(f"{data.classes} names {listing(bad)}, which is no wnid such as n01440764.")
    return checked_list(WNID.findall(text), data)


def _catalog(root: Path, order: Sequence[str], data: Data, tasks: int) -> Catalog:
    names = sorted(order)
    train = class_images(_train(root), names)
    test = _validation(root, names)
    if data.task_by == "random":
        return data_incremental(train, test, data)
    return class_incremental(train, test, data, order, tasks)


def _validation(root: Path, names: list[str]) -> ByClass:
    folder = split_folder(root, VALIDATION) or split_folder(root, TEST)
    if folder is None:
        raise UserError(f"{root} has no val/ folder to score on.")
    if any(WNID.fullmatch(name) for name in subfolders(folder)):
        return class_images(folder, names)
    table, wnid_of = _labels(folder)
    paths = {Path(path).stem: path for path in images_in(folder)}
    unlabelled = [stem for stem in paths if stem not in wnid_of]
    if unlabelled:
        raise UserError(f"{table} has no label for {listing(unlabelled)} in {folder}.")
    test: dict[str, list[str]] = {name: [] for name in names}
    for stem, path in paths.items():
        test.get(wnid_of[stem], []).append(path)
    return test


def _labels(folder: Path) -> tuple[Path, dict[str, str]]:
    """Return the table that labels a flat folder, and its wnid for each image's stem."""
    for place in (folder, *folder.parents[:4]):  # Kaggle's table is four levels up
        for table in (place / "val_annotations.txt", place / "LOC_val_solution.csv"):
            if table.is_file():
                return table, _from_table(table)
        for devkit in (place / DEVKIT, place / f"{DEVKIT}.tar.gz"):
            if devkit.exists():
                return devkit, _from_devkit(devkit)
    raise UserError(
        f"{folder} has no class folders, and nothing labels its images.\n"
        f"Put LOC_val_solution.csv or {DEVKIT}.tar.gz in {folder.parent} (for Tiny-ImageNet, val_annotations.txt)."
    )


def _from_table(table: Path) -> dict[str, str]:
    """Rows start with an image's name and its wnid. Rows without a wnid are headers or blank."""
    rows = csv.reader(re.sub(r"[;\t]", ",", read_text(table)).splitlines())
    labels: dict[str, str] = {}
    for row in rows:
        wnid = WNID.search(" ".join(row[1:]))
        if wnid:
            stem = Path(row[0].strip()).stem
            if labels.setdefault(stem, wnid[0]) != wnid[0]:
                raise UserError(f"{table} gives {stem} two labels.")
    return labels


def _from_devkit(devkit: Path) -> dict[str, str]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    def member(name: str) -> bytes:
        if devkit.is_dir():
            return (devkit / "data" / name).read_bytes()
        with tarfile.open(devkit) as tar:
            return (tar.extractfile(f"{DEVKIT}/data/{name}") or io.BytesIO()).read()

    try:
        synsets = loadmat(io.BytesIO(member("meta.mat")), squeeze_me=True)["synsets"]
        wnid_of = {int(synset[0]): str(synset[1]) for synset in synsets}
        ids = member("ILSVRC2012_validation_ground_truth.txt").decode("utf-8-sig").split()
        return {f"ILSVRC2012_val_{i:08d}": wnid_of[int(id_)] for i, id_ in enumerate(ids, start=1)}
    except (OSError, EOFError, KeyError, ValueError, MatReadError, tarfile.TarError) as error:
        raise UserError(f"{devkit} is incomplete or damaged: {error}. Fetch it again.") from error


DATASETS = {
    name: Layout(read, reads=("data.root",), official=True, offers=("task_by=random",))
    for name, read in {
        "imagenet100": read_imagenet,
        "imagenet1k": read_imagenet,
        "tinyimagenet": read_tiny_imagenet,
    }.items()
}
