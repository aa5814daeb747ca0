"""Pixels by sample id, on the training device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.shards.reading import Cache
from ucl_dist.data.shards.slots import Slots
from ucl_dist.data.views.pinned import PinnedSlots

RESIDENT_BYTES = 2**30  # a dataset up to this size stays on the device once it has been read


def resident_bytes(manifest: Manifest) -> int:
    """Return what a dataset takes on the device."""
    size = 3 * sum(entry.pixels for entry in manifest.entries)
    return size if size <= RESIDENT_BYTES else 0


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
    size = int(ends[-1])
    slack = 3 * int(sides[:, 1].max())
    buffer = torch.empty(size + slack, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.concatenate(arrays, axis=None, out=buffer.numpy()[:size])
    return Images(buffer.to(device, non_blocking=True), np.column_stack([[0, *ends[:-1]], sides]))


class Pixels:
    """Reads ahead in threads, and keeps what it has decoded within a fixed budget."""

    def __init__(self, prepared: Prepared, device: torch.device, workers: int) -> None:
        size = resident_bytes(prepared.manifest)
        self._cache = Cache(prepared, workers, PinnedSlots if device.type == "cuda" and not size else Slots)
        self._device = device
        self._resident: Images | None = None
        if size:
            buffer = torch.empty(size + self._cache.slot_bytes, dtype=torch.uint8, device=device)
            self._resident = Images(buffer, np.full((self._cache.images, 3), -1))
        self._used = 0

    def prefetch(self, ids: np.ndarray) -> None:
        """Start to read what `get` will soon be asked for."""
        self._cache.prefetch(self._absent(ids))

    def hold(self, ids: np.ndarray) -> None:
        """Prefetch images of which some will be asked for, unless they would crowd others out."""
        if len(ids) <= self._cache.capacity // 2:
            self.prefetch(ids)

    def get(self, ids: np.ndarray) -> Images:
        """Return the images of `ids`, in that order, to be used before the next call.

        An id that repeats is read once.
        """
        if self._resident is None:
            unique, rows = np.unique(ids, return_inverse=True)
            return self._streamed(unique)[rows]
        for absent in self._pieces(np.unique(self._absent(ids))):
            new = pack(self._arrays(absent), self._device)
            self._cache.drop_fetched()
            size = 3 * int(new.layout[:, 1:].prod(1).sum())
            self._resident.pixels[self._used : self._used + size] = new.pixels[:size]
            self._resident.layout[absent] = new.layout + np.array([self._used, 0, 0])
            self._used += size
        return self._resident[ids]

    def close(self) -> None:
        self._cache.close()

    def _absent(self, ids: np.ndarray) -> np.ndarray:
        return ids if self._resident is None else ids[self._resident.layout[ids, 0] < 0]

    def _streamed(self, ids: np.ndarray) -> Images:
        cache = self._cache
        if len(ids) > cache.capacity:
            return pack([array.copy() for piece in self._pieces(ids) for array in self._arrays(piece)], self._device)
        places = cache.fetch(ids)
        if not isinstance(cache.slots, PinnedSlots):
            return Images(torch.from_numpy(cache.slots.bytes).flatten(), places * [cache.slot_bytes, 1, 1])
        slots, heights, widths = places.T
        sizes = 3 * heights * widths
        buffer = torch.empty(sizes.sum() + 3 * widths.max(), dtype=torch.uint8, device=self._device)
        return Images(buffer, np.column_stack([cache.slots.send(slots, sizes, buffer), heights, widths]))

    def _pieces(self, ids: np.ndarray) -> list[np.ndarray]:
        return [ids[start : start + self._cache.capacity] for start in range(0, len(ids), self._cache.capacity)]

    def _arrays(self, ids: np.ndarray) -> list[np.ndarray]:
        slots = self._cache.slots
        places = self._cache.fetch(ids).tolist()
        return [np.ndarray((height, width, 3), np.uint8, slots[slot]) for slot, height, width in places]
