"""No policy of the memory's own."""

import numpy as np

from ucl_dist.engine.memory import Memory, Policy
from ucl_dist.engine.step import Step


class ByStrategy(Policy):
    """Leaves the choice to a strategy, which calls `memory.keep`. Otherwise the new batch is dropped."""

    needs_filling = True

    def keep(self, memory: Memory, step: Step) -> np.ndarray:
        return np.arange(len(memory) - memory.fresh)


POLICIES = {"by_strategy": ByStrategy}
