"""The pixels of the images in a run's memory, kept so that it can go on when their files have gone."""

import zipfile
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import check_format, replacing

FORMAT = 1


def write_memory_pixels(path: Path, images: Iterable[tuple[int, np.ndarray]]) -> None:
    """An .npz with an array for each id. The archive checks each when it is read."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in chain([("format", np.array(FORMAT))], images):
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, array, allow_pickle=False)


class MemoryPixels:
    """Threads may share it."""

    def __init__(self, path: Path | None) -> None:
        """It reads the whole file now, so that damage shows before any training."""
        self._images: dict[str, np.ndarray] = {}
        if path is None:
            return
        try:
            with np.load(path, allow_pickle=False) as file:
                check_format(path, int(file["format"]), FORMAT)
                self._images = dict(file)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise UserError(f"{path}, which holds the memory's images, is missing or damaged: {error}.") from error

    def read(self, first: int, rows: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        """As a shard does, for the part whose ids begin at `first`."""
        sides = []
        for id_, buffer in zip((first + rows).tolist(), buffers, strict=True):
            if str(id_) not in self._images:
                raise UserError("A method asks for an earlier task's image that is not in the memory, and so not kept.")
            image = self._images[str(id_)]
            buffer[: image.size] = image.ravel()
            sides.append(image.shape[:2])
        return np.array(sides)
