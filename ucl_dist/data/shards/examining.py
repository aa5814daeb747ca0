"""Finding out what a stream's files hold: first from their stamps, and only then by reading them."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from PIL import Image

from ucl_dist.config.data import Data
from ucl_dist.data.shards.manifest import STAT_BATCH, STAT_THREADS, reading_of, white_for
from ucl_dist.data.shards.scan import BATCH, pixel_hash
from ucl_dist.data.shards.seen import BLANK, PICTURE, ROW, UNOPENED, UNREADABLE, Seen
from ucl_dist.data.shards.spool import Read, Spool, stamp_of
from ucl_dist.data.sources.decode import DEEPEST, Levels, decode_with_levels
from ucl_dist.data.sources.items import Packed, contents, why_unreadable
from ucl_dist.data.sources.threads import ahead
from ucl_dist.runtime.errors import RunError
from ucl_dist.runtime.limits import cores
from ucl_dist.runtime.storage import file_stamp

BLANK_BLOCK = 4  # pixels a side that are averaged, so that a sensor's noise does not count as a picture
BLANK_SPAN = 5  # of 255: the most that a blank frame's blocks differ in any colour


def is_blank(image: np.ndarray) -> bool:
    """Return whether a frame is of one colour, but for noise. One bright pixel makes it a picture."""
    blocks = Image.fromarray(image).reduce(int(np.clip(min(image.shape[:2]) // 8, 1, BLANK_BLOCK)))
    return bool(np.ptp(blocks.getextrema(), axis=1).max() <= BLANK_SPAN)


def stamped(items: Sequence[str], data: Data) -> Seen:
    """Return the files' real paths and stamps, without opening any. Each counts as a picture like no other."""
    real_folder = cache(os.path.realpath)
    pack_stamp = cache(file_stamp)
    reading = _hash(repr(reading_of(data)))

    def stamp(item: str) -> tuple[str, tuple[int, ...]]:
        file = item.file if isinstance(item, Packed) else item
        folder, name = os.path.split(file)
        path = real_folder(folder) + os.sep + name + item[len(file) :]
        try:
            status = pack_stamp(file) if isinstance(item, Packed) else file_stamp(file)
        except OSError:
            status = "unreadable"  # reading it names the cause
        mark = _hash(f"{path}:{status}:{reading}")
        return path, (mark, _hash(path), reading, mark, mark, PICTURE)

    def stamp_batch(start: int) -> list[tuple[str, tuple[int, ...]]]:
        return [stamp(item) for item in items[start : start + STAT_BATCH]]

    with ThreadPoolExecutor(STAT_THREADS) as pool:
        found = [pair for batch in pool.map(stamp_batch, range(0, len(items), STAT_BATCH)) for pair in batch]
    return Seen(np.array([row for _, row in found], ROW), np.array([path for path, _ in found], object))


def examine(
    items: Sequence[str],
    files: Seen,
    places: np.ndarray,
    data: Data,
    known: np.ndarray | None = None,
    spool: Spool | None = None,
) -> Iterator[int]:
    """Read the items at these places, complete their rows in `files`, and yield how many more are done, in order.

    A file that has the bytes of one of the `known` rows is not decoded.
    """
    twins = np.empty(0, ROW) if known is None else np.sort(known[known["kind"] <= BLANK], order="file")
    twins_files = twins["file"].copy()

    def read(place: int) -> tuple[int, int, int]:
        item = items[place]
        file = 0
        try:
            stamp = stamp_of(item)
            content = contents(item)
            checksum = hashlib.sha256(content).digest()
            file = _number(checksum)
            twin = np.searchsorted(twins_files, np.uint64(file))
            if twin < len(twins) and int(twins_files[twin]) == file:
                return file, twins["pixels"][twin], twins["kind"][twin]
            image, levels = _picture(content, data)
        except (MemoryError, RunError):
            raise
        except Exception as error:  # decoders raise errors of many types
            files.reasons[files.paths[place]] = why_unreadable(error)
            return file, 0, UNREADABLE if file else UNOPENED
        pixels = pixel_hash(image)
        if is_blank(image):
            return file, _number(pixels), BLANK
        if spool is not None and not levels.peak:
            spool.put(item, stamp, image, Read(None, image.shape[:2], checksum, pixels, levels))
        return file, _number(pixels), PICTURE

    def read_batch(batch: np.ndarray) -> int:
        files.rows[["file", "pixels", "kind"]][batch] = [read(place) for place in batch.tolist()]
        return len(batch)

    workers = data.workers or cores()
    with ThreadPoolExecutor(workers) as pool:
        jobs = (pool.submit(read_batch, places[start : start + BATCH]) for start in range(0, len(places), BATCH))
        for job in ahead(jobs, 2 * workers):
            yield job.result()


def _picture(content: bytes, data: Data) -> tuple[np.ndarray, Levels]:
    """An image of more than 8 bits is read at its own depth, since the stream's may rise later."""
    image, levels = decode_with_levels(content, reading_of(data))
    white = white_for(levels.peak) if levels.peak else DEEPEST
    return (image, levels) if white == DEEPEST else decode_with_levels(content, reading_of(data, white))


def _hash(text: str) -> int:
    return _number(hashlib.sha256(ascii(text).encode()).digest())


def _number(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little")
