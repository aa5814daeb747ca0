"""Decoded images by sample id on the host, from shards or from the dataset's own files."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np

from ucl_dist.data.shards.manifest import RAW_PIXELS, READERS
from ucl_dist.data.shards.memory_pixels import MemoryPixels
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.shards.slots import Slots
from ucl_dist.data.sources.catalog import Items
from ucl_dist.data.sources.decode import Reading, decode_with_levels
from ucl_dist.data.sources.items import contents
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.locks import sharing

CACHE_BYTES = 2 * 2**30  # this much stays decoded: replay draws it again


class Reader:
    """Threads may share it."""

    def __init__(self, prepared: Prepared) -> None:
        entries = prepared.manifest.entries
        self.starts = np.cumsum([0, *(entry.count for entry in entries)])
        self._parts: list[Callable[[np.ndarray, Sequence[np.ndarray]], np.ndarray]] = []
        self._largest = max(entry.largest for entry in entries)
        kept = MemoryPixels(prepared.past.kept if prepared.past else None)
        for place, entry in enumerate(entries):
            reading = prepared.manifest.reading(entry)
            if place < prepared.past_parts:
                self._parts.append(partial(_read_past, kept, prepared.past_files, int(self.starts[place]), reading))
            elif prepared.catalog:
                self._parts.append(partial(_read_direct, prepared.items(place), reading))
            else:
                from ucl_dist.data.shards.beton import Beton

                assert entry.shard is not None
                try:
                    self._parts.append(Beton(prepared.folder / entry.shard.file).read)
                except OSError as error:
                    raise _changed(error) from error

    def read(self, ids: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
        """Decode each image, [height, width, 3], into the start of its flat buffer. Return the heights and widths."""
        parts = np.searchsorted(self.starts, ids, side="right") - 1
        sides = np.empty((len(ids), 2), np.int64)
        for part in set(parts.tolist()):
            inside = np.flatnonzero(parts == part).tolist()
            try:
                sides[inside] = self._parts[part](ids[inside] - self.starts[part], [buffers[i] for i in inside])
            except OSError as error:
                raise _changed(error) from error
        return sides

    def images(self, ids: Iterable[int]) -> Iterator[np.ndarray]:
        """Yield the images, one at a time."""
        buffer = np.empty(3 * self._largest, np.uint8)
        for id_ in ids:
            [(height, width)] = self.read(np.array([id_]), [buffer])
            yield buffer[: 3 * height * width].reshape(height, width, 3).copy()


def _read_direct(items: Items, reading: Reading, rows: np.ndarray, buffers: Sequence[np.ndarray]) -> np.ndarray:
    images = (items[row] if isinstance(items, np.ndarray) else _decoded(items[row], reading) for row in rows.tolist())
    return _fill(buffers, images)


def _read_past(
    kept: MemoryPixels,
    files: dict[int, str],
    first: int,
    reading: Reading,
    rows: np.ndarray,
    buffers: Sequence[np.ndarray],
) -> np.ndarray:
    """A learned task's images come from the memory or, where that has let them go since, from their files."""
    ids = (first + rows).tolist()
    if any(id_ not in kept.ids and id_ not in files for id_ in ids):
        raise UserError("A method asks for an earlier task's image that is not in the memory, and so not kept.")
    return _fill(buffers, (kept.image(id_) if id_ in kept.ids else _decoded(files[id_], reading) for id_ in ids))


def _decoded(item: str, reading: Reading) -> np.ndarray:
    return decode_with_levels(contents(item), reading)[0]


def _fill(buffers: Sequence[np.ndarray], images: Iterable[np.ndarray]) -> np.ndarray:
    sides = []
    for image, buffer in zip(images, buffers, strict=True):
        if image.size > len(buffer):
            raise _changed("an image has grown")
        buffer[: image.size] = image.ravel()
        sides.append(image.shape[:2])
    return np.array(sides)


def _changed(cause: object) -> RunError:
    return RunError(f"The data changed while it was in use: {cause}. Repeat the command.")


class Cache:
    """Threads decode straight into its slots, and the image that was least recently asked for gives way."""

    def __init__(self, prepared: Prepared, workers: int, slots: type[Slots] = Slots) -> None:
        self._reader = Reader(prepared)
        self._open = ExitStack()
        self._open.enter_context(sharing(prepared.folder / READERS))
        largest = max(entry.largest for entry in prepared.manifest.entries)
        self.images = int(self._reader.starts[-1])
        self.slot_bytes = 3 * largest
        self.capacity = max(1, min(CACHE_BYTES // self.slot_bytes, self.images))
        self.slots = slots(self.capacity, self.slot_bytes)
        self._sides = np.empty((self.capacity, 2), np.int64)
        self._free = list(range(self.capacity))[::-1]
        self._held: OrderedDict[int, tuple[int, Future[None]]] = OrderedDict()
        self._fetched: list[int] = []
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="decode")
        self._workers = workers
        self._job = min(256, 2**20 // largest) if largest <= RAW_PIXELS else 8  # most images a thread takes at once

    def prefetch(self, ids: np.ndarray) -> None:
        """Start to read as many of `ids` as fit beside those that were last fetched."""
        wanted = list(dict.fromkeys([*self._fetched, *ids.tolist()]))[: self.capacity]
        missing = []
        for id_ in wanted:
            if id_ in self._held:
                self._held.move_to_end(id_)
            else:
                missing.append(id_)
        while len(self._free) < len(missing):
            _, (slot, job) = self._held.popitem(last=False)
            job.exception()  # waits, since it may still be writing there
            self._free.append(slot)
        share = min(self._job, len(missing) // self._workers + 1)
        for start in range(0, len(missing), share):
            batch = missing[start : start + share]
            slots = [self._free.pop() for _ in batch]
            self.slots.make_writable(slots)
            job = self._pool.submit(self._read, np.array(batch), slots)
            self._held.update((id_, (slot, job)) for id_, slot in zip(batch, slots, strict=True))

    def fetch(self, ids: np.ndarray) -> np.ndarray:
        """Return the slot, height and width of up to `capacity` distinct images, which stay until the next call."""
        self._fetched = []
        self.prefetch(ids)
        self._fetched = ids.tolist()
        slots, jobs = zip(*(self._held[id_] for id_ in self._fetched), strict=True)
        for job in set(jobs):
            job.result()
        return np.column_stack([slots, self._sides[list(slots)]])

    def drop_fetched(self) -> None:
        """They will not be asked for again."""
        self._free += [self._held.pop(id_)[0] for id_ in self._fetched]
        self._fetched = []

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._open.close()

    def _read(self, ids: np.ndarray, slots: list[int]) -> None:
        self._sides[slots] = self._reader.read(ids, [self.slots[slot] for slot in slots])
