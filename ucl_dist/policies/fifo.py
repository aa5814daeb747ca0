"""First in, first out."""

import numpy as np

from ucl_dist.engine.memory import Memory, Policy
from ucl_dist.engine.step import Step


class FIFO(Policy):
    """Keeps the newest images."""

    def keep(self, memory: Memory, step: Step) -> np.ndarray:
        return memory.newest()


POLICIES = {"fifo": FIFO}
