"""MNIST, Fashion-MNIST and SVHN: the small sets that encoders are transferred to."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import ByClass, Catalog, Layout, by_label, class_incremental, class_list
from ucl_dist.data.sources.download import MissingDataError
from ucl_dist.data.sources.folders import locate
from ucl_dist.runtime.errors import UserError

DIGITS = [str(digit) for digit in range(10)]
GARMENTS = [
    "T-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
]
FIRST_LABELS = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3, 1, 4], "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]}


def read_mnist(data: Data) -> Catalog:
    """Read IDX files, gzipped or not. Images are padded to 32 x 32, as in Madaan et al.'s transfer protocol."""
    hint = data.dataset.replace("_", "") + "|raw"
    root = locate(data.source, lambda folder: _idx_file(folder, "train-images"), hint)

    def read(name: str, dimensions: int) -> np.ndarray:
        path = _idx_file(root, name) if root else None
        if path is None:
            raise MissingDataError(data, f"{name}-idx{dimensions}-ubyte.gz")
        try:
            content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            shape = np.frombuffer(content, ">i4", dimensions, offset=4)
            return np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise UserError(f"{path} is damaged or cut short: {error}. Fetch it again.") from error

    def split(prefix: str) -> ByClass:
        images = read(f"{prefix}-images", 3)
        labels = read(f"{prefix}-labels", 1)
        if prefix == "train":
            _check_which(labels, data, root)
        padded = np.pad(images, ((0, 0), (2, 2), (2, 2)))[..., None].repeat(3, axis=3)
        return _checked(padded, labels, DIGITS if data.dataset == "mnist" else GARMENTS, f"{root}/{prefix}-*")

    return class_incremental(split("train"), split("t10k"), data, class_list(data))


def _check_which(labels: np.ndarray, data: Data, root: Path | None) -> None:
    """Several datasets use MNIST's file names."""
    found = next((name for name, first in FIRST_LABELS.items() if labels[: len(first)].tolist() == first), None)
    if found != data.dataset and (found or len(labels) == 60_000):
        raise UserError(f"{root} holds {found or 'another dataset'}, not {data.dataset}. Give each its own data.root.")


def _idx_file(folder: Path, name: str) -> Path | None:
    paths = [*folder.glob(f"{name}[-.]idx?-ubyte"), *folder.glob(f"{name}[-.]idx?-ubyte.gz")]
    return next((path for path in paths if path.is_file()), None)


def read_svhn(data: Data) -> Catalog:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    root = locate(data.source, lambda folder: (folder / "train_32x32.mat").is_file(), hint="svhn.*")

    def split(name: str) -> ByClass:
        if root is None or not (root / name).is_file():
            raise MissingDataError(data, name)
        try:
            content = loadmat(root / name)
            images = content["X"].transpose(3, 0, 1, 2)
            labels = content["y"].ravel().astype(int)
        except (OSError, KeyError, ValueError, MatReadError, zlib.error) as error:
            raise UserError(f"{root / name} is damaged or cut short: {error}. Fetch it again.") from error
        return _checked(images, np.where(labels == 10, 0, labels), DIGITS, str(root / name))

    return class_incremental(split("train_32x32.mat"), split("test_32x32.mat"), data, class_list(data))


def _checked(images: np.ndarray, labels: np.ndarray, names: list[str], origin: str) -> ByClass:
    if images.dtype != np.uint8 or len(images) != len(labels) or not np.isin(labels, range(len(names))).all():
        raise UserError(f"The images and labels of {origin} do not belong together. Fetch them again.")
    return by_label(images, labels, names)


DATASETS = {
    "mnist": Layout(read_mnist, reads=("data.root",), official=True),
    "fashion_mnist": Layout(read_mnist, reads=("data.root",), official=True),
    "svhn": Layout(read_svhn, reads=("data.root",), official=True),
}
