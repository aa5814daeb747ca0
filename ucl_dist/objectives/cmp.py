"""Continual MultiPatches (Cignoni et al., 2025), for SimSiam and for BYOL."""

from typing import Any, ClassVar, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.section import Probability
from ucl_dist.config.usage import PREDICTOR
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.models.heads import Head
from ucl_dist.objectives.multi_crop import MultiCropOptions, total_coding_rate
from ucl_dist.objectives.objective import Objective


class CMP(Objective):
    """L = -weight * mean cos(predictor(z), sg mean over views of z) - tcr_weight * total_coding_rate(z)."""

    Options: ClassVar[type[MultiCropOptions]] = MultiCropOptions
    views = (2, None)
    gradient_scale = 200
    weights: ClassVar = {"alignment": 200}
    reads = PREDICTOR
    builds_on = "simsiam"

    def __init__(self, options: MultiCropOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        hidden = model.projector_hidden or learner.width
        dim = model.projector_dim or 2048
        last = nn.BatchNorm1d(dim, affine=False)
        self.projector = Head([learner.width, hidden, hidden, dim], model.bn_views, bias=False, last=last)
        self.predictor = Head([dim, model.predictor_hidden or 512, dim], model.bn_views, bias=False)

    @classmethod
    def title(cls, config: Config, strategies: dict[str, Any]) -> str:
        return (
            "+".join([cls.builds_on, "cmp", *strategies])
            if cls in OBJECTIVES.values()
            else super().title(config, strategies)
        )

    def invariance(self, step: Step) -> Tensor:
        return -self._agreement(step, step.embeddings)

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {
            "cmp": self.options.weight * self.invariance(step),
            "tcr": -self.options.tcr_weight * total_coding_rate(step.embeddings, self.options.epsilon),
        }

    def _agreement(self, step: Step, targets: Tensor) -> Tensor:
        return F.cosine_similarity(
            self.predictor(step.embeddings), targets.detach().mean(1, keepdim=True), dim=-1
        ).mean()


class AveragedOptions(MultiCropOptions):
    momentum: Probability = 0.99
    """The moving average's momentum."""
    scored: Literal["learner", "average"] = "average"
    """Which of the two encoders is scored and saved."""


class AveragedCMP(CMP):
    """The target is a moving average's, and the first term is weight * (2 - 2 cos)."""

    Options = AveragedOptions
    copies_backbone = True
    builds_on = "byol"

    def __init__(self, options: AveragedOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        self.teacher = Teacher(
            self, follows=True, statistics="own", slow_backbone=learner.backbone, slow_projector=self.projector
        )

    def scored(self) -> nn.Module | None:
        return self.teacher.backbone if self.options.scored == "average" else None

    def invariance(self, step: Step) -> Tensor:
        return 2 - 2 * self._agreement(step, self.teacher.embeddings(step))

    def after_step(self, step: Step) -> None:
        self.teacher.follow(self.options.momentum)


OBJECTIVES = {"cmp": CMP, "cmp_byol": AveragedCMP}
