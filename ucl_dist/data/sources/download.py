"""The published files of each public dataset, and fetching them on request."""

import hashlib
import os
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from ucl_dist.config.data import Data
from ucl_dist.runtime.console import progress
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import locked
from ucl_dist.runtime.storage import clearing_partials, replacing, writing


@dataclass(frozen=True)
class PublishedFile:
    """One official file of a dataset."""

    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def check(self, path: Path) -> None:
        with path.open("rb") as file:
            if hashlib.file_digest(file, "md5").hexdigest() != self.md5:
                raise UserError(f"{path} is not the official {self.name}: its checksum differs. Fetch it again.")


def _idx(site: str, checksums: str) -> list[PublishedFile]:
    names = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in ("images-idx3", "labels-idx1")]
    return [PublishedFile(site + name, md5) for name, md5 in zip(names, checksums.split(), strict=True)]


_TORONTO = "https://www.cs.toronto.edu/~kriz/"
_HOUSE_NUMBERS = "http://ufldl.stanford.edu/housenumbers/"
PUBLISHED = {
    "cifar10": [PublishedFile(_TORONTO + "cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a")],
    "cifar100": [PublishedFile(_TORONTO + "cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85")],
    "core50": [
        PublishedFile(
            "http://bias.csr.unibo.it/maltoni/download/core50/core50_128x128.zip",
            "745f3373fed08d69343f1058ee559e13",
        )
    ],
    "tinyimagenet": [
        PublishedFile("http://cs231n.stanford.edu/tiny-imagenet-200.zip", "90528d7ca1a48142e341f4ef8d21d0de")
    ],
    "mnist": _idx(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873 d53e105ee54ea40749a09fcbcd1e9432 "
        "9fb629c4189551a2d022fa330f9573f3 ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion_mnist": _idx(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d 25c81989df183df01b3e8a0aad5dffbe "
        "bef4ecab320f06d8554ea6380940ec79 bb300cfdad3c16e7a12a480ee83cd310",
    ),
    "svhn": [
        PublishedFile(_HOUSE_NUMBERS + "train_32x32.mat", "e26dedcc434d2e4c54c9b2d4a06d8373"),
        PublishedFile(_HOUSE_NUMBERS + "test_32x32.mat", "eb5a983be6a315427106f1b164d9cef3"),
    ],
}


class MissingDataError(UserError):
    """`data.root` does not hold the dataset."""

    def __init__(self, data: Data, expected: str = "") -> None:
        lines = [f"{data.source} does not hold {data.dataset}" + (f": expected {expected}." if expected else ".")]
        if not data.source.exists():
            lines = [f"There is no folder {data.source} to read the dataset from."]
        lines.append("Point data.root at your copy.")
        if data.dataset in PUBLISHED:
            lines[-1] = "Point data.root at your copy, or add data.download=true."
            lines.append(_by_hand(data))
        super().__init__("\n".join(lines))


def _by_hand(data: Data) -> str:
    urls = "".join(f"\n  {file.url}" for file in PUBLISHED[data.dataset])
    return f"Without a network, fetch this elsewhere and put it in {data.source}:{urls}"


def download(data: Data) -> None:
    """Put the dataset's published files in its root, unless they are there."""
    if data.dataset not in PUBLISHED:
        raise UserError(f"{data.dataset} has no public download. Point data.root at your copy.")
    if "SLURM_JOB_ID" in os.environ:
        raise UserError(
            f"{data.source} does not hold {data.dataset}, and a compute job never downloads.\n"
            "On a login node, run `ucl-dist download` with the same config."
        )
    with locked(data.source / ".download.lock"), clearing_partials(data.source):
        for file in PUBLISHED[data.dataset]:
            if not (data.source / file.name).exists():
                with replacing(data.source / file.name) as partial:
                    _fetch(file, partial, data)
                    file.check(partial)


def _fetch(file: PublishedFile, target: Path, data: Data) -> None:
    try:
        with (
            urllib.request.urlopen(file.url, timeout=30) as response,
            progress(f"Downloading {file.name}", response.length) as advance,
            target.open("wb") as output,
        ):
            while block := response.read(2**20):
                with writing(target):
                    output.write(block)
                advance(len(block))
    except (OSError, HTTPException) as error:
        raise UserError(f"Cannot download {file.url}: {error}.\n{_by_hand(data)}") from error
