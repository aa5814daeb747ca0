"""Progressive neural networks (Rusu et al., 2016)."""

from typing import Any

from ucl_dist.config import Config, Options
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.progressive import Column, Progressive
from ucl_dist.strategies.strategy import Strategy


class PNN(Strategy):
    """Each task trains a new column, and is scored by it ever after."""

    needs_tasks = True
    grows_backbone = True
    order = 20

    def __init__(self, options: Options, learner: Learner) -> None:
        super().__init__(options, learner)
        learner.backbone = Progressive([Column(learner.backbone, 0, learner.config.model)])

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        if config.model.backbone != "resnet18":
            return "its columns are built from model.backbone=resnet18"
        if (config.model.norm, config.model.activation) != ("batch", "relu"):
            return "its lateral connections have BatchNorm and ReLU, and so must its columns"
        return super().refusal(config, objective)

    def acts(self, step: Step) -> bool:
        return bool(step.task)

    def start_task(self, learner: Learner, task: int) -> None:
        assert isinstance(learner.backbone, Progressive)
        if task > 0:
            learner.backbone.grow(learner.config.model)


STRATEGIES = {"pnn": PNN}
