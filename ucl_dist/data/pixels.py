"""Pixels by sample id, from shards or from the dataset's own files, on the training device."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ucl_dist.data.build import Prepared, without_skipped
from ucl_dist.data.catalog import Items
from ucl_dist.data.decode import decode
from ucl_dist.data.manifest import RAW_PIXELS
from ucl_dist.errors import RunError

RESIDENT_BYTES = 2**30  # a dataset up to this size stays on the device once it has been read
CACHE_BYTES = 2 * 2**30  # of a larger one, this much stays decoded on the host: replay draws it again


@dataclass(frozen=True)
class Images:
    """Images of any sizes in one flat buffer, which extends a row's length past the last of them."""

    pixels: Tensor  # uint8; each image is [height, width, 3]
    layout: np.ndarray  # int64 [images, 3]: offset, height, width

    def __getitem__(self, rows: np.ndarray | slice) -> "Images":
        return Images(self.pixels, self.layout[rows])


def upload(array: np.ndarray, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    tensor = torch.tensor(array, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def pack(arrays: list[np.ndarray], device: torch.device) -> Images:
    sides = np.array([array.shape[:2] for array in arrays], np.int64)
    ends = np.cumsum(3 * sides.prod(1))
    size, slack = int(ends[-1]), 3 * int(sides[:, 1].max())
    buffer = torch.empty(size + slack, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.concatenate(arrays, axis=None, out=buffer.numpy()[:size])
    return Images(buffer.to(device, non_blocking=True), np.column_stack([[0, *ends[:-1]], sides]))


class Reader:
    """Decoded images by id. Threads may share it."""

    def __init__(self, prepared: Prepared) -> None:
        entries = prepared.manifest.entries
        self.starts = np.cumsum([0, *(sum(count for _, count in entry.runs) for entry in entries)])
        self._parts: list[Callable[[np.ndarray], list[np.ndarray]]] = []
        for place, entry in enumerate(entries):
            if prepared.catalog:
                items = without_skipped(prepared.catalog.parts[place], entry).items
                self._parts.append(partial(_read_direct, items, prepared.manifest.settings["max_side"]))
            else:
                from ucl_dist.data.beton import Beton

                assert entry.shard is not None
                self._parts.append(Beton(prepared.folder / entry.shard.file).read)

    def read(self, ids: np.ndarray) -> list[np.ndarray]:
        parts = np.searchsorted(self.starts, ids, side="right") - 1
        images: dict[int, np.ndarray] = {}
        for part in set(parts.tolist()):
            inside = ids[parts == part]
            try:
                images.update(zip(inside.tolist(), self._parts[part](inside - self.starts[part]), strict=True))
            except OSError as error:
                raise RunError(f"The data changed while it was in use: {error}. Repeat the command.") from error
        return [images[id_] for id_ in ids.tolist()]


def _read_direct(items: Items, max_side: int, rows: np.ndarray) -> list[np.ndarray]:
    if isinstance(items, np.ndarray):
        return list(items[rows])
    return [decode(Path(items[row]).read_bytes(), max_side) for row in rows]


class Pixels:
    """Reads ahead in threads, and keeps what it has decoded within a fixed budget."""

    def __init__(self, prepared: Prepared, device: torch.device, workers: int) -> None:
        entries = prepared.manifest.entries
        size, largest = 3 * sum(entry.pixels for entry in entries), max(entry.largest for entry in entries)
        self._reader, self._device = Reader(prepared), device
        self._pool = ThreadPoolExecutor(workers, thread_name_prefix="decode")
        self._job = 256 if largest <= RAW_PIXELS else 4  # images that a thread reads at a time
        self._decoded: OrderedDict[int, tuple[Future[list[np.ndarray]], int]] = OrderedDict()
        self._capacity = CACHE_BYTES // (3 * largest)
        self._resident: Images | None = None
        if size <= RESIDENT_BYTES:
            slack = 3 * prepared.manifest.settings["max_side"] + 3 * largest
            buffer = torch.empty(size + slack, dtype=torch.uint8, device=device)
            self._resident = Images(buffer, np.full((self._reader.starts[-1], 3), -1))
        self._used = 0

    def prefetch(self, ids: np.ndarray) -> None:
        """Start to read what `get` will soon be asked for."""
        missing = []
        for id_ in dict.fromkeys(self._absent(ids).tolist()):
            if id_ in self._decoded:
                self._decoded.move_to_end(id_)
            else:
                missing.append(id_)
        for start in range(0, len(missing), self._job):
            batch = missing[start : start + self._job]
            job = self._pool.submit(self._reader.read, np.array(batch))
            self._decoded.update((id_, (job, place)) for place, id_ in enumerate(batch))

    def get(self, ids: np.ndarray) -> Images:
        """The images of `ids`, in that order. An id that repeats is read once."""
        if self._resident is None:
            unique, rows = np.unique(ids, return_inverse=True)
            return self._pack(unique)[rows]
        if len(absent := np.unique(self._absent(ids))):
            new = self._pack(absent)
            size = 3 * int(new.layout[:, 1:].prod(1).sum())
            self._resident.pixels[self._used : self._used + size] = new.pixels[:size]
            self._resident.layout[absent] = new.layout + np.array([self._used, 0, 0])
            self._used += size
            for id_ in absent.tolist():
                self._decoded.pop(id_, None)
        return self._resident[ids]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _absent(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._resident is None else ids[self._resident.layout[ids, 0] < 0]

    def _pack(self, ids: np.ndarray) -> Images:
        self.prefetch(ids)
        jobs = [self._decoded[id_] for id_ in ids.tolist()]
        while len(self._decoded) > self._capacity:
            self._decoded.popitem(last=False)
        return pack([job.result()[place] for job, place in jobs], self._device)
