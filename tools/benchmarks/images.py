"""The images that everything is measured on, and datasets that are made of them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import sized
from ucl_dist.data.sources.decode import Reading, decode
from ucl_dist.data.sources.folders import images_in
from ucl_dist.data.sources.layouts.generated import textures

DISTINCT = sized(200, 40)  # images; a larger dataset links to them again, under ids of their own
# The stored size of the dataset that each input size stands for: CIFAR, CORe50, ImageNet.
STORED = {32: ((32, 32), "png"), 128: ((128, 128), "png"), 224: ((500, 375), "jpg")}


def write_images(source: Path | None, work: Path) -> None:
    """The distinct images in each stored size, from the photographs in `source` or generated."""
    if source:
        paths = images_in(source)
        chosen = np.resize(paths[:: max(1, len(paths) // DISTINCT)], DISTINCT)
        arrays = [decode(Path(path).read_bytes(), Reading(512)) for path in chosen]
    else:
        arrays = list(np.concatenate([*textures("bench", DISTINCT // 8, side=128).values()]))

    def write(stored: int) -> None:
        files = files_of(work, stored)
        files[0].parent.mkdir(parents=True)
        for array, file in zip(arrays, files, strict=True):
            Image.fromarray(array).resize(STORED[stored][0], Image.Resampling.BICUBIC).save(file, quality=90)

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, STORED))


def files_of(work: Path, stored: int) -> list[Path]:
    return [work / "files" / str(stored) / f"{i}.{STORED[stored][1]}" for i in range(DISTINCT)]


@dataclass(frozen=True)
class Dataset:
    """Class folders under `train` and `test`. No test image copies a training image, or it would not be scored."""

    stored: int
    train: int
    test: int
    classes: int
    is_distinct: bool = False  # whether each image is a crop of its own, as a linear probe needs

    def root(self, work: Path) -> Path:
        """It is laid out when it is first asked for."""
        root = work / "datasets" / "-".join(map(str, vars(self).values()))
        if not root.exists():
            files = files_of(work, self.stored)
            held_out = DISTINCT // 5
            for split, count, own in (("train", self.train, files[held_out:]), ("test", self.test, files[:held_out])):
                place = partial(self._crop, work, split) if self.is_distinct else partial(_link, own)
                for i in range(count):
                    path = root / split / f"{i % self.classes:04}" / f"{i:06}{files[0].suffix}"
                    path.parent.mkdir(parents=True, exist_ok=True)
                    place(i, path)
        return root

    def keys(self, work: Path) -> list[str]:
        root = self.root(work)
        return ["data.dataset=folder", f"data.root={root}", f"data.shards={work / 'shards' / root.name}"]

    def _crop(self, work: Path, split: str, number: int, path: Path) -> None:
        """A class consists of the crops of one image."""
        rng = np.random.default_rng([number, split == "test"])
        side = rng.uniform(24, 64)
        left, top = rng.uniform(0, 128 - side, 2)
        image = _opened(work, number % self.classes % DISTINCT)
        image.resize(STORED[self.stored][0], box=(left, top, left + side, top + side)).save(path)


@cache
def _opened(work: Path, number: int) -> Image.Image:
    return Image.open(files_of(work, 128)[number]).convert("RGB")


def _link(files: list[Path], number: int, path: Path) -> None:
    path.symlink_to(files[number % len(files)])
