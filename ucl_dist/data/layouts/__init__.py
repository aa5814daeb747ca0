"""Datasets as they are downloaded. Each layout turns `data.root` into a catalog."""

from collections.abc import Callable

from ucl_dist.config.schema import Data
from ucl_dist.data.catalog import Catalog
from ucl_dist.data.download import MissingDataError, download
from ucl_dist.data.layouts.cifar import read_cifar
from ucl_dist.data.layouts.core50 import read_core50
from ucl_dist.data.layouts.digits import read_mnist, read_svhn
from ucl_dist.data.layouts.folder import read_folder
from ucl_dist.data.layouts.generated import read_generated
from ucl_dist.data.layouts.imagenet import read_imagenet, read_tiny_imagenet
from ucl_dist.errors import UserError

LAYOUTS: dict[str, Callable[[Data], Catalog]] = {
    "folder": read_folder,
    "cifar10": read_cifar,
    "cifar100": read_cifar,
    "imagenet100": read_imagenet,
    "imagenet1k": read_imagenet,
    "core50": read_core50,
    "tinyimagenet": read_tiny_imagenet,
    "mnist": read_mnist,
    "fashion_mnist": read_mnist,
    "svhn": read_svhn,
    "generated": read_generated,
}


def read_catalog(data: Data) -> Catalog:
    try:
        return _read(data)
    except MissingDataError:
        if not data.download:
            raise
    download(data)
    return _read(data)


def _read(data: Data) -> Catalog:
    if data.dataset != "generated" and not data.source.is_dir():
        if data.source.exists():
            raise UserError(f"data.root names a folder, and {data.source} is a file. Name the folder it is in.")
        raise MissingDataError(data)
    return LAYOUTS[data.dataset](data)
