"""Experience replay."""

from dataclasses import replace

import numpy as np

from ucl_dist import config
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import Strategy


class Replay(Strategy):
    """Each step trains on the arriving images followed by a fresh draw from the memory."""

    class Options(config.Options):
        memory_only: bool = False
        """MinRed's loop: a batch enters the memory first, and steps draw from the memory alone once it is full."""

    needs_memory = True

    def plan(self, step: Step) -> None:
        main = step.crops["main"]
        if not self.options.memory_only:
            step.crops["main"] = replace(main, ids=np.concatenate([main.ids, step.recalled.ids]))
            return
        step.memory.settle(step)
        step.crops["main"] = replace(main, ids=step.recalled.ids if step.memory.full else main.ids[:0])
