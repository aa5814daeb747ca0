"""Pruning the most redundant images, as Imai et al. and MinRed do."""

import heapq
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.data.views.pixels import upload
from ucl_dist.engine.memory import Memory, Policy
from ucl_dist.engine.readback import Readback
from ucl_dist.engine.step import Step

SIMILARITIES = 2**24  # held at a time


class Similarity(Policy):
    """Drops the older of the two images whose projections are most alike, until the rest fit."""

    reads = ("memory.momentum", "memory.views")

    _search: "Search | None" = None  # begun by `foresee`, for this step's `keep`

    def foresee(self, memory: Memory, step: Step) -> None:
        self.describe(memory, step.crops["main"].ids, step.embeddings)
        self._search = _start_search(memory) if step.last_repeat else None

    def keep(self, memory: Memory, step: Step) -> np.ndarray:
        begun, self._search = self._search, None
        search = begun if begun and begun.ids is memory.ids else _start_search(memory)
        if search is None:
            return memory.newest()
        redundant = step.decide(lambda: _closest_first(search.nearest.wait()))
        return np.delete(np.arange(len(memory)), search.slots[redundant])

    @staticmethod
    def describe(memory: Memory, ids: np.ndarray, embeddings: Tensor) -> None:
        """Average each trained image's mean projection into its feature."""
        held, places = memory.slots_of(ids)
        slots, rows = upload(np.stack([held, places]), embeddings.device)
        views = embeddings.detach()[:, : memory.spec.views]
        mean = F.normalize(F.normalize(views, dim=-1).mean(1), dim=-1)
        features = memory.field("feature", mean)
        # A slot without a feature holds zeros, and so takes the mean itself.
        features[slots] = F.normalize(torch.lerp(mean[rows], features[slots], memory.spec.momentum), dim=-1)
        memory.described[held] = True


class Search(NamedTuple):
    """For the images to drop from some `slots` of the memory, as it was when it had these `ids`."""

    ids: np.ndarray
    slots: np.ndarray
    nearest: Readback


def _start_search(memory: Memory) -> Search | None:
    excess = len(memory) - memory.capacity
    described = np.flatnonzero(memory.described)
    # An image that has not been trained on has no feature, and stays. If too few have one, the oldest go.
    if excess <= 0 or len(described) < 2 * excess:
        return None
    features = memory.fields["feature"] if memory.described.all() else memory.stored("feature", described)
    return Search(memory.ids, described, Readback(_nearest(features, excess)))


def most_redundant(features: Tensor, count: int) -> list[int]:
    """Of unit `features`, oldest first, remove the older of the closest remaining pair, `count` times."""
    return _closest_first(_nearest(features, count).cpu())


def _nearest(features: Tensor, count: int) -> Tensor:
    """Return each item's largest similarities to newer ones, and how many places newer those are: [2, items, count]."""
    # Fewer than `count` items go before the last choice, so a row's `count` nearest are all that it can need.
    size = len(features)
    nearest = []
    rows = max(1, SIMILARITIES // size)
    for start in range(0, size - 1, rows):
        # A row looks only at newer items, so each pair is seen once. Rounding to fp32 makes equal pairs tie.
        block = (features[start : start + rows] @ features[start:].T).float().nan_to_num_()
        corner = block[:, : len(block)]
        corner.masked_fill_(torch.ones_like(corner, dtype=torch.bool).tril_(), -torch.inf)
        if block.shape[1] < count:
            block = torch.nn.functional.pad(block, (0, count - block.shape[1]), value=-torch.inf)
        values, columns = block.topk(count)
        ahead = columns - torch.arange(len(block), device=block.device)[:, None]
        nearest.append(torch.stack([values.double(), ahead.double()]))
    return torch.cat(nearest, dim=1)


def _closest_first(nearest: Tensor) -> list[int]:
    values, ahead = nearest.numpy()
    count = values.shape[1]
    heap = [(-value, row, 0) for row, value in enumerate(values[:, 0].tolist())]
    heapq.heapify(heap)
    removed: dict[int, None] = {}
    while len(removed) < count:
        _, row, nth = heapq.heappop(heap)
        if row + int(ahead[row, nth]) not in removed:
            removed[row] = None
        else:
            heapq.heappush(heap, (-float(values[row, nth + 1]), row, nth + 1))
    return list(removed)


POLICIES = {"similarity": Similarity}
