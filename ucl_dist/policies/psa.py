"""SCALE's part-and-select (Yu et al., 2023)."""

import heapq

import numpy as np

from ucl_dist.engine.memory import Memory, Policy
from ucl_dist.engine.step import Step


class PartAndSelect(Policy):
    """Keeps images that are spread evenly over the backbone's features, without augmentation."""

    reads = ("eval.crop",)

    def keep(self, memory: Memory, step: Step) -> np.ndarray:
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
        low = points[rows].min(0).astype(float)
        high = points[rows].max(0).astype(float)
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


POLICIES = {"psa": PartAndSelect}
