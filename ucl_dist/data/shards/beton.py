"""Writing and reading `.beton` files, with FFCV's own writer, reader and decoder.

`DatasetWriter.from_indexed_dataset` hangs for ever when a worker raises, and `ffcv.Loader` has no random
access, so this drives the classes beneath them. The files are ordinary ones, with the fields `image`
and `label`.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from ucl_dist.data.shards.manifest import RAW_PIXELS
from ucl_dist.runtime.errors import RunError, UserError

try:
    # Importing FFCV would leave PyTorch one thread, and setting the count back breaks MKL's batched LU.
    # It would also take seconds to compile a Numba dict of two entries, which only plain Python reads.
    with patch("torch.set_num_threads"), patch("numba.typed.Dict", dict):
        from ffcv.fields import IntField, RGBImageField
        from ffcv.libffcv import imdecode
        from ffcv.reader import Reader
        from ffcv.writer import MIN_PAGE_SIZE, DatasetWriter
except (ImportError, OSError) as error:
    raise UserError(
        f"FFCV is installed, and does not load: {error}. Reinstall it, or use data.loader=direct."
    ) from error

JPEG = 0  # FFCV's code for the mode of an image


class Encoded(NamedTuple):
    """An image as a shard holds it."""

    record: np.ndarray  # FFCV's, with the mode and the size, and as yet no offset
    content: np.ndarray


def encode(image: np.ndarray, quality: int) -> Encoded:
    """This is most of the work of writing, and many threads may do it for one shard."""
    field = RGBImageField("jpg" if image.size > 3 * RAW_PIXELS else "raw", jpeg_quality=quality)
    record = np.zeros(1, field.metadata_type)
    buffers = []

    def allocate(size: int) -> tuple[int, np.ndarray]:
        buffers.append(np.empty(size, np.uint8))
        return 0, buffers[-1]

    field.encode(record, image, allocate)
    return Encoded(record, *buffers)


def write_beton(path: Path, images: Iterable[Encoded], labels: np.ndarray) -> None:
    """Write a shard. FFCV's own allocator pads the header and the last images to whole pages of 8 MiB.

    Its loader needs only that no image crosses the end of a page, so this pads nothing else. The page doubles
    until the largest image fits, which adds no such end.
    """
    page = MIN_PAGE_SIZE
    writer = DatasetWriter(str(path), {"image": RGBImageField(), "label": IntField()}, page_size=page)
    writer.num_samples = len(labels)
    writer.prepare()
    writer.metadata_sm.unlink()  # no other process attaches, and a killed build then leaves nothing behind
    try:
        metadata = np.zeros(len(labels), writer.metadata_type)
        metadata["f1"] = labels
        records = metadata["f0"]
        allocations = []
        end = int(writer.data_region_start)
        with path.open("r+b") as file:
            for row, (record, content) in zip(range(len(labels)), images, strict=True):
                page = max(page, 1 << len(content).bit_length())
                left = -end % page
                offset = end + (left if len(content) > left else 0)
                end = offset + len(content)
                file.seek(offset)
                file.write(content.data)
                records[row : row + 1] = record
                allocations.append((row, offset, len(content)))
        records["data_ptr"] = [offset for _, offset, _ in allocations]
        writer.metadata_sm.buf[: metadata.nbytes] = metadata.tobytes()
        writer.header["page_size"] = page
        writer.finalize(allocations)
    finally:
        writer.metadata_sm.close()


class Beton:
    """Random access to one shard. Threads may share it, and it keeps no file open."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._version = _version(path.stat())
        reader = Reader(self._path)
        self._images = reader.metadata["f0"]
        self._sizes = reader.alloc_table["size"]  # one allocation a sample, in order

    def may_hold_shrunk_panoramas(self, max_side: int) -> bool:
        """Return whether an image of 2:1 or more is as long as `max_side` allows."""
        shorter, longer = np.sort([self._images["height"], self._images["width"]], axis=0)
        return bool(((longer >= max_side) & (shorter <= (max_side + 1) // 2)).any())

    def encoded(self, rows: np.ndarray) -> Iterator[Encoded]:
        """Yield images as they are stored, so that another shard can take them without loss."""
        with open(self._path, "rb", buffering=0) as file:  # noqa: PTH123
            for row in rows.tolist():
                content = os.pread(file.fileno(), self._sizes[row], self._images["data_ptr"][row])
                yield Encoded(self._images[row : row + 1], np.frombuffer(content, np.uint8))

    def read(self, rows: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        """Decode each image, [height, width, 3], into the start of its flat buffer. Return the heights and widths."""
        records = self._images[rows]
        encoded = []
        with open(self._path, "rb", buffering=0) as file:  # noqa: PTH123
            descriptor = file.fileno()
            for record, size, buffer in zip(records.tolist(), self._sizes[rows].tolist(), buffers, strict=True):
                mode, width, height, offset = record
                if 3 * height * width > len(buffer):
                    raise RunError(f"{self._path} holds a larger image than its manifest says. Remove both.")
                if mode == JPEG:
                    encoded.append((os.pread(descriptor, size, offset), buffer, height, width))
                else:
                    os.preadv(descriptor, [buffer[:size].data], offset)
            # The native decoder trusts its input, so it gets only bytes of the file that was verified.
            if _version(os.fstat(descriptor)) != self._version:
                raise RunError(f"{self._path} changed while it was in use. Repeat the command.")
        for content, buffer, height, width in encoded:
            if imdecode(np.frombuffer(content, np.uint8), buffer, height, width, height, width) != 0:
                raise RunError(f"{self._path} holds a damaged image. Remove it, and it will be built again.")
        return np.column_stack([records["height"], records["width"]])


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
