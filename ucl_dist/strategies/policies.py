"""Which slots a memory keeps when a batch settles. Each policy returns them in ascending order."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ucl_dist.seeds import generator

if TYPE_CHECKING:
    from ucl_dist.engine.step import Step
    from ucl_dist.strategies.memory import Memory

SIMILARITIES = 2**24  # held at a time


def fifo(memory: Memory, step: Step) -> np.ndarray:
    return np.arange(len(memory))[-memory.capacity :]


def reservoir(memory: Memory, step: Step) -> np.ndarray:
    """Every image that has arrived is equally likely to be held."""
    kept = np.arange(min(len(memory), memory.capacity))
    late = np.arange(len(kept), len(memory))
    places = step.rng("reservoir").integers(0, memory.offered - len(memory) + late, endpoint=True)
    for slot, place in zip(late[places < len(kept)], places[places < len(kept)], strict=True):
        kept[place] = slot
    return np.sort(kept)


def per_task(memory: Memory, step: Step) -> np.ndarray:
    """A-GEM's: an equal share for each task, a uniform draw from its distinct images."""
    share = max(1, memory.capacity // step.learner.tasks)
    current = np.flatnonzero(memory.tasks == step.task)
    ids, first = np.unique(memory.ids[current], return_index=True)
    # An image's lot is a function of its id, so that meeting it again in a later epoch changes nothing.
    lots = [generator(step.learner.config.seed, "lot", id_).random() for id_ in ids]
    chosen = current[first[np.argsort(lots)[:share]]]
    return np.union1d(np.flatnonzero(memory.tasks != step.task), chosen)[-memory.capacity :]


def by_strategy(memory: Memory, step: Step) -> np.ndarray:
    """A strategy calls `memory.keep`. A batch for which none did is not admitted."""
    return np.arange(len(memory) - memory.fresh)


def similarity(memory: Memory, step: Step) -> np.ndarray:
    """Imai et al.'s and MinRed's. Items without a feature are exempt, unless too few have one."""
    excess, described = len(memory) - memory.capacity, np.flatnonzero(memory.described)
    if excess <= 0 or len(described) < 2 * excess:
        return fifo(memory, step)
    features = memory.columns["feature"] if memory.described.all() else memory.stored("feature", described)
    return np.delete(np.arange(len(memory)), described[step.decide(lambda: most_redundant(features, excess))])


def most_redundant(features: Tensor, count: int) -> list[int]:
    """Of unit `features`, oldest first, remove the older of the closest remaining pair, `count` times."""
    # Fewer than `count` items go before the last choice, so a row's `count` nearest are all that it can need.
    size, nearest = len(features), []
    rows = max(1, SIMILARITIES // size)
    for start in range(0, size - 1, rows):
        # A row looks only at newer items, so each pair is seen once. Rounding to fp32 makes equal pairs tie.
        block = (features[start : start + rows] @ features[start:].T).float().nan_to_num_()
        corner = block[:, : len(block)]
        corner.masked_fill_(torch.ones_like(corner, dtype=torch.bool).tril_(), -torch.inf)
        if block.shape[1] < count:
            block = torch.nn.functional.pad(block, (0, count - block.shape[1]), value=-torch.inf)
        values, columns = block.topk(count)
        nearest.append(torch.stack([values.double(), columns.double() + start]))
    values, columns = torch.cat(nearest, dim=1).cpu().numpy()

    heap = [(-value, row, 0) for row, value in enumerate(values[:, 0].tolist())]
    heapq.heapify(heap)
    removed: dict[int, None] = {}
    while len(removed) < count:
        _, row, nth = heapq.heappop(heap)
        if int(columns[row, nth]) not in removed:
            removed[row] = None
        else:
            heapq.heappush(heap, (-float(values[row, nth + 1]), row, nth + 1))
    return list(removed)


def psa(memory: Memory, step: Step) -> np.ndarray:
    """SCALE's part-and-select, on the backbone's features of the unaugmented images."""
    if len(memory) <= memory.capacity:
        return np.arange(len(memory))
    # Of an image that arrived twice, the newer slot stands for both.
    _, first = np.unique(memory.ids[::-1], return_index=True)
    slots = np.sort(len(memory) - 1 - first)
    points = step.embed(memory.ids[slots]).float()
    return slots[step.decide(lambda: part_and_select(points.cpu().numpy(), memory.capacity))]


def part_and_select(points: np.ndarray, count: int) -> np.ndarray:
    """Halve the cell with the largest extent until there are `count`, and keep each one's most central point.

    If there are fewer distinct points, the newest of the others fill up.
    """

    def cell(rows: np.ndarray) -> tuple[float, int, np.ndarray, np.ndarray, int]:
        low, high = points[rows].min(0).astype(float), points[rows].max(0).astype(float)
        return -(high - low).max(), rows[0], rows, (low + high) / 2, int((high - low).argmax())

    cells = [cell(np.arange(len(points)))]
    while len(cells) < count and cells[0][0] < 0:
        _, _, rows, centre, axis = heapq.heappop(cells)
        left = points[rows, axis].astype(float) < centre[axis]
        if left.all() or not left.any():  # not finite: the engine is about to stop the run
            return np.arange(len(points))[-count:]
        heapq.heappush(cells, cell(rows[left]))
        heapq.heappush(cells, cell(rows[~left]))
    # Both points of a cell of two are equally central. Rounding the distances lets the older win every time.
    chosen = [
        rows[np.square(points[rows] - centre).sum(1).astype(np.float32).argmin()] for _, _, rows, centre, _ in cells
    ]
    others = np.setdiff1d(np.arange(len(points)), chosen)[::-1]
    return np.union1d(chosen, others[: count - len(chosen)])


POLICIES: dict[str, Callable[[Memory, Step], np.ndarray]] = {
    "similarity": similarity,
    "reservoir": reservoir,
    "fifo": fifo,
    "psa": psa,
    "per_task": per_task,
    "by_strategy": by_strategy,
}
