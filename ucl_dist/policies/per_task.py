"""A-GEM's memory (Chaudhry et al., 2019)."""

import numpy as np

from ucl_dist.config import Config
from ucl_dist.engine.memory import Memory, Policy
from ucl_dist.engine.step import Step
from ucl_dist.runtime.seeds import generator


class PerTask(Policy):
    """An equal share for each task, drawn evenly from its distinct images. Only earlier tasks are replayed."""

    needs_tasks = True

    @classmethod
    def looks_ahead(cls, config: Config) -> str | None:
        return "divides the memory by the number of tasks"

    def keep(self, memory: Memory, step: Step) -> np.ndarray:
        share = max(1, memory.capacity // step.learner.tasks)
        current = np.flatnonzero(memory.tasks == step.task)
        ids, first = np.unique(memory.ids[current], return_index=True)
        # An image's lot is a function of its id, so that meeting it again in a later epoch changes nothing.
        lots = [generator(step.learner.config.seed, "lot", id_).random() for id_ in ids]
        chosen = current[first[np.argsort(lots)[:share]]]
        return np.union1d(np.flatnonzero(memory.tasks != step.task), chosen)[-memory.capacity :]

    def drawable(self, memory: Memory, slots: np.ndarray, step: Step) -> np.ndarray:
        return slots[memory.tasks[slots] != step.task]

    def expected(self, capacity: int, arrived: int, sizes: list[int], task: int) -> int:
        share = max(1, capacity // len(sizes))
        return min(capacity, sum(min(share, size) for size in sizes[:task]))


POLICIES = {"per_task": PerTask}
