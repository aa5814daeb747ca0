"""Experience replay."""

from dataclasses import replace

import numpy as np

from ucl_dist.config.methods import ReplayOptions
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import Strategy


class Replay(Strategy):
    """Each step trains on the arriving images followed by a fresh draw from the memory."""

    Options = ReplayOptions
    needs_memory = True

    def plan(self, step: Step) -> None:
        main = step.crops["main"]
        if not self.options.memory_only:
            step.crops["main"] = replace(main, ids=np.concatenate([main.ids, step.recalled.ids]))
            return
        step.memory.settle(step)
        step.crops["main"] = replace(main, ids=step.recalled.ids if step.memory.full else main.ids[:0])
