"""Slots that a GPU reads by itself, so that the host never copies a decoded pixel."""

import numpy as np
import torch
from torch import Tensor

from ucl_dist.data.shards.slots import Slots

BLOCK_BYTES = 2**26  # pinned at a time. PyTorch rounds each request up to a power of two


class PinnedSlots(Slots):
    """A block of slots is pinned when the first of them is used.

    Only the thread that owns the cache calls CUDA. A call from a decoding thread could break a graph's capture.
    """

    def __init__(self, count: int, size: int) -> None:
        self._size = size
        self._per_block = max(1, min(count, BLOCK_BYTES // size))
        self._blocks: list[Tensor] = []
        self._rows: list[np.ndarray] = []
        self._copied: dict[int, torch.cuda.Event] = {}  # for a slot, the end of the last copy out of it

    def __getitem__(self, slot: int) -> np.ndarray:
        return self._rows[slot]

    def make_writable(self, slots: list[int]) -> None:
        """Wait until the device has read what they held. It has as a rule, since they are the least recently used."""
        while len(self._rows) <= max(slots):
            self._blocks.append(torch.empty(self._per_block * self._size, dtype=torch.uint8, pin_memory=True))
            self._rows.extend(self._blocks[-1].numpy().reshape(self._per_block, self._size))
        for event in {self._copied.pop(slot) for slot in slots if slot in self._copied}:
            if not event.query():
                event.synchronize()

    def send(self, slots: np.ndarray, sizes: np.ndarray, target: Tensor) -> np.ndarray:
        """Queue copies of the first `sizes` bytes of distinct slots into `target`. Returns their offsets there."""
        order = np.argsort(slots)
        slots = slots[order]
        sizes = sizes[order]
        offsets = np.cumsum(sizes) - sizes
        blocks, rows = np.divmod(slots, self._per_block)
        # An image that fills its slot goes in one copy with the next slot's.
        is_joined = (np.diff(slots) == 1) & (sizes[:-1] == self._size) & (rows[1:] > 0)
        firsts = np.flatnonzero(~np.append(False, is_joined))
        lengths = np.add.reduceat(sizes, firsts).tolist()
        sources = np.column_stack([blocks[firsts], rows[firsts] * self._size, lengths]).tolist()
        for piece, (block, start, length) in zip(target[: sum(lengths)].split(lengths), sources, strict=True):
            piece.copy_(self._blocks[block][start : start + length], non_blocking=True)
        event = torch.cuda.Event()
        event.record()
        self._copied.update(dict.fromkeys(slots.tolist(), event))
        return offsets[np.argsort(order)]
