"""The interface of a stream's order, and the built-in orders."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ucl_dist.config import Config
from ucl_dist.config.section import Section
from ucl_dist.config.traits import Traits
from ucl_dist.data.frames import Frames


@dataclass(frozen=True)
class Known:
    """What an order may go by."""

    config: Config
    rng: Callable[..., np.random.Generator]  # takes a purpose and any integers. Each epoch has other numbers
    labels: np.ndarray  # by id, and -1 where there are none
    frames: Frames


class Order(Section, Traits):
    """A subclass's fields are its options, under `stream.options`."""

    def arrange(self, tasks: list[np.ndarray], known: Known) -> np.ndarray:
        """Return all these ids in their order of arrival: those of all tasks online, and of one for each epoch offline.

        Each task has been shuffled already, unless `stream.shuffle` is off.
        """
        return np.concatenate(tasks)

    @classmethod
    def looks_ahead(cls, config: Config) -> str | None:
        return "may mix a task with the next" if config.stream.mode == "online" and not config.update.enabled else None


class Blurred(Order):
    """SCALE's procedure: mirror images about a boundary swap, less often the further out they are."""

    def arrange(self, tasks: list[np.ndarray], known: Known) -> np.ndarray:
        for task, (earlier, later) in enumerate(pairwise(tasks)):
            width = int(known.config.stream.blur * min(len(earlier), len(later)))
            chance = np.linspace(0.5, 0.05, width, endpoint=False)
            swap = np.flatnonzero(known.rng("blur", task).random(width) < chance)
            earlier[-1 - swap], later[swap] = later[swap], earlier[-1 - swap]
        return np.concatenate(tasks)


# The keys of an imbalanced and of an i.i.d. stream decide what its tasks hold, and those then follow each other.
ORDERS = {"sequential": Order, "blurred": Blurred, "imbalanced": Order, "iid": Order}
