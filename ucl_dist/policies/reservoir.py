"""Reservoir sampling (Vitter, 1985)."""

import numpy as np

from ucl_dist.engine.memory import Memory, Policy
from ucl_dist.engine.step import Step


class Reservoir(Policy):
    """Every image that has arrived is equally likely to be held."""

    def keep(self, memory: Memory, step: Step) -> np.ndarray:
        kept = np.arange(min(len(memory), memory.capacity))
        late = np.arange(len(kept), len(memory))
        places = step.rng("reservoir").integers(0, memory.offered - len(memory) + late, endpoint=True)
        for slot, place in zip(late[places < len(kept)], places[places < len(kept)], strict=True):
            kept[place] = slot
        return np.sort(kept)


POLICIES = {"reservoir": Reservoir}
