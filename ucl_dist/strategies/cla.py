"""Continual Latent Alignment (Cignoni et al., 2025): replay, with the replayed images held to earlier embeddings."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.config.schema import Options
from ucl_dist.config.section import Probability, Weight
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.models.heads import Head
from ucl_dist.strategies.strategy import DefaultWeight, Replaying


class AlignmentOptions(Options):
    omega: Weight | None = None
    """The weight of the alignment. At 0 this is plain replay. Default: the objective's."""


class Alignment(Replaying):
    """L = -omega * mean cos(aligner(z), target), over the replayed views. A subclass gives the targets."""

    Options: ClassVar[type[AlignmentOptions]] = AlignmentOptions
    default_weight = DefaultWeight("alignment", 1, power=0, option="omega")
    order = 45
    reads = ("model.predictor_hidden",)

    def __init__(self, options: AlignmentOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        dim = learner.objective.projector.width
        self.aligner = Head([dim, learner.config.model.predictor_hidden or 512, dim], bn_views=None, bias=False)

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        if objective.supervised:
            return "it aligns a self-supervised projector, and the objective has none"
        return super().refusal(config, objective)

    def loss(self, step: Step) -> dict[str, Tensor]:
        if not self.acts(step):
            return {}
        aligned = self.aligner(step.embeddings[len(step.arrivals) :])
        return {"alignment": -self.options.omega * F.cosine_similarity(aligned, self.targets(step), dim=-1).mean()}

    def targets(self, step: Step) -> Tensor:
        raise NotImplementedError


class AverageOptions(AlignmentOptions):
    momentum: Probability = 0.999
    """The moving average's momentum."""


class ToAverage(Alignment):
    """The target is a moving average's embedding of the same view."""

    Options = AverageOptions
    copies_backbone = True

    def __init__(self, options: AverageOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        projector = learner.objective.projector
        self.teacher = Teacher(
            self, follows=True, statistics="copied", slow_backbone=learner.backbone, slow_projector=projector
        )

    def targets(self, step: Step) -> Tensor:
        _, projector = self.teacher.networks
        return projector(self.teacher.features(step)[len(step.arrivals) :])

    def after_step(self, step: Step) -> None:
        self.teacher.follow(self.options.momentum)


class ToStored(Alignment):
    """The target lies beside the image: its views' mean on arrival, moved halfway to the new mean at each replay."""

    stores_features = True

    def loss(self, step: Step) -> dict[str, Tensor]:
        step.memory.store("cla", step.embeddings[: len(step.arrivals)].mean(1))
        return super().loss(step)

    def targets(self, step: Step) -> Tensor:
        return step.memory.stored("cla", step.recalled.slots)[:, None]

    def after_step(self, step: Step) -> None:
        now = step.embeddings[len(step.arrivals) :].mean(1)
        step.memory.fields["cla"][step.tensor(step.recalled.slots)] = (self.targets(step)[:, 0] + now) / 2


STRATEGIES = {"cla_e": ToAverage, "cla_r": ToStored}
