"""Projected Functional Regularisation (Gomez-Villa et al., 2022)."""

import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config.schema import Options
from ucl_dist.config.section import Weight
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.models.heads import Head
from ucl_dist.strategies.strategy import DefaultWeight, Strategy


class PFROptions(Options):
    weight: Weight | None = None
    """The paper's lambda. Default: the objective's."""


class PFR(Strategy):
    """From the second task on, L = -cos(predictor(features), the last task's features), before any projector."""

    Options = PFROptions
    default_weight = DefaultWeight("pfr", 0.25)
    needs_tasks = True
    copies_backbone = True
    order = 86

    def start_task(self, learner: Learner, task: int) -> None:
        if task == 1:
            self.predictor = Head(
                [learner.width, max(1, learner.width // 2), learner.width], learner.config.model.bn_views
            )
        if task > 0:
            self.teacher = Teacher(self, old_backbone=learner.backbone)

    def acts(self, step: Step) -> bool:
        return bool(step.task) and super().acts(step)

    def loss(self, step: Step) -> dict[str, Tensor]:
        if not step.task:
            return {}
        old = self.teacher.features(step)
        cosines = F.cosine_similarity(self.predictor(step.features["main"]), old, dim=-1)
        return {"pfr": -self.options.weight * cosines.mean()}


STRATEGIES = {"pfr": PFR}
