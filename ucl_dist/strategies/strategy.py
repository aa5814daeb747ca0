"""The interface of a strategy: anything that is added to an objective against forgetting."""

from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ucl_dist.config import Config
from ucl_dist.engine.hooks import Hooks
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step


class DefaultWeight(NamedTuple):
    """An option that is left at None becomes `usual` times the objective's `gradient_scale` to the `power`."""

    term: str  # its name in an objective's `weights`
    usual: float  # beside SimSiam
    power: int = 1
    option: str = "weight"


class Strategy(Hooks):
    """A subclass overrides any of the hooks, and says here what it needs."""

    needs_tasks: ClassVar[bool] = False  # task ids or boundaries
    needs_memory: ClassVar[bool] = False
    default_weight: ClassVar[DefaultWeight | None] = None
    order: ClassVar[int] = 100  # strategies' hooks run from the lowest to the highest, however a config names them

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        if cls.needs_tasks and not config.knows_tasks:
            setting = "joint training has none" if config.joint else "an online stream hides them"
            return f"it needs task boundaries, and {setting}"
        if cls.needs_memory and config.memory.policy == "none":
            return "it needs a memory: set memory.policy"
        return None

    @classmethod
    def change_backbone(cls, options: Any, learner: Learner) -> None:
        """Change or replace `learner.backbone` once, before any method is built and so before any copies it."""


class Replaying(Strategy):
    """One that trains on the arriving images followed by the step's draw from the memory, and works on both."""

    needs_memory = True
    needs_stream_rows = True
    replays = True

    def plan(self, step: Step) -> None:
        main = step.crops["main"]
        step.crops["main"] = replace(main, ids=np.concatenate([main.ids, step.recalled.ids]))

    def acts(self, step: Step) -> bool:
        return len(step.recalled.ids) > 0
