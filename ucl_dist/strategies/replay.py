"""Experience replay."""

from dataclasses import replace

import numpy as np

from ucl_dist.config.schema import Options
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.runtime.errors import UserError
from ucl_dist.strategies.strategy import Strategy


class ReplayOptions(Options):
    memory_only: bool = False
    """MinRed's loop: a batch enters the memory first, and steps draw from the memory alone once it is full."""


class Replay(Strategy):
    """Each step trains on the arriving images followed by a fresh draw from the memory."""

    Options = ReplayOptions
    needs_memory = True
    order = 40
    replays = True

    def check_stream(self, learner: Learner, images: int) -> None:
        if self.options.memory_only and images < learner.config.memory.capacity:
            raise UserError(f"Steps begin once the memory is full, and {images} images never fill memory.capacity.")

    def acts(self, step: Step) -> bool:
        return len(step.recalled.ids) > 0

    def plan(self, step: Step) -> None:
        main = step.crops["main"]
        if not self.options.memory_only:
            step.crops["main"] = replace(main, ids=np.concatenate([main.ids, step.recalled.ids]))
            return
        step.memory.prune(step)
        step.crops["main"] = replace(main, ids=step.recalled.ids if step.memory.full else main.ids[:0])


STRATEGIES = {"replay": Replay}
