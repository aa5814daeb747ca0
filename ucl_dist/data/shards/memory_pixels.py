"""The pixels of the images in a run's memory, kept so that it can go on when their files have gone."""

import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import numpy as np

from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import check_format, replacing

FORMAT = 1
LEVEL = 1  # of deflate. On photographs, level 6 takes longer and saves no more


def write_memory_pixels(path: Path, images: Iterable[tuple[int, np.ndarray]]) -> None:
    """Write a compressed .npz with an array for each id. The archive checks each when it is read."""
    with replacing(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=LEVEL) as file:
        for name, array in chain([("format", np.array(FORMAT))], images):
            with file.open(f"{name}.npy", "w") as member:
                np.save(member, array, allow_pickle=False)


class MemoryPixels:
    """It reads an image only when that is asked for. Threads may share it."""

    def __init__(self, path: Path | None) -> None:
        """Without such a file, it holds no image."""
        self._path = path
        self.ids: set[int] = set()
        if path and path.exists():
            with self._reading():
                self._archive = zipfile.ZipFile(path)
                check_format(path, int(self._array("format")), FORMAT)
                self.ids = {int(name.removesuffix(".npy")) for name in self._archive.namelist() if name != "format.npy"}

    def image(self, id_: int) -> np.ndarray:
        with self._reading():
            return self._array(str(id_))

    def _array(self, name: str) -> np.ndarray:
        return np.load(io.BytesIO(self._archive.read(f"{name}.npy")), allow_pickle=False)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise UserError(
                f"{self._path}, which holds the memory's images, is damaged: {error}.\n"
                "Restore it, or remove it: the memory then keeps the images whose files are still there."
            ) from error
