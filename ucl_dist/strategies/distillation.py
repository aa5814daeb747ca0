"""What CaSSLe and its successors share: the last task's network, and a predictor of its embeddings."""

from typing import Any, ClassVar

from torch import Tensor

from ucl_dist import config
from ucl_dist.config.schema import Options
from ucl_dist.config.section import Weight
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.models.heads import Head
from ucl_dist.strategies.strategy import Strategy


class DistillationOptions(Options):
    weight: Weight = 1.0
    """The weight of all that it adds to the loss."""


class Distillation(Strategy):
    """From the second task on. A subclass defines `terms`."""

    Options: ClassVar[type[DistillationOptions]] = DistillationOptions
    needs_tasks = True
    copies_backbone = True
    distils = True
    excludes: ClassVar = {"distils": "it and {} both distil the last task's embeddings, so drop one"}
    order = 85
    reads = ("model.projector_hidden",)

    @classmethod
    def refusal(cls, config: config.Config, objective: Any) -> str | None:
        if objective.supervised:
            return "it distils a self-supervised projector, and the objective has none"
        return super().refusal(config, objective)

    def start_task(self, learner: Learner, task: int) -> None:
        if task == 1:
            model = learner.config.model
            dim = learner.objective.projector.width
            self.predictor = Head([dim, min(2048, model.projector_hidden or 2048), dim], model.bn_views)
        if task > 0:
            self.teacher = Teacher(self, old_backbone=learner.backbone, old_projector=learner.objective.projector)

    def acts(self, step: Step) -> bool:
        return bool(step.task) and super().acts(step)

    def loss(self, step: Step) -> dict[str, Tensor]:
        if not step.task:
            return {}
        old = self.teacher.embeddings(step)
        terms = self.terms(step, self.predictor(step.embeddings), old)
        return {name: self.options.weight * term for name, term in terms.items()}

    def terms(self, step: Step, predicted: Tensor, old: Tensor) -> dict[str, Tensor]:
        """Both are of the main crops: [images, views, dim]."""
        raise NotImplementedError
