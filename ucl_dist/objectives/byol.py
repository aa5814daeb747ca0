"""BYOL (Grill et al., 2020), with CaSSLe's heads."""

from typing import Literal

from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Probability
from ucl_dist.config.usage import PREDICTOR
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective
from ucl_dist.objectives.simsiam import crossed_cosine


class BYOLOptions(ObjectiveOptions):
    momentum: Probability = 0.99
    """The moving average's momentum. It rises to 1 over each task, or over an online stream."""
    scored: Literal["learner", "average"] = "learner"
    """Which of the two encoders is scored and saved."""


class BYOL(Objective):
    """L = sum over both directions of 2 - 2 cos(predictor(z), the moving average's z of the other view)."""

    Options = BYOLOptions
    per_image = True
    copies_backbone = True
    probe_rate = 3.0
    gradient_scale = 10
    reads = PREDICTOR

    def __init__(self, options: BYOLOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        dim = model.projector_dim or 256
        self.projector = Head([learner.width, model.projector_hidden or 4096, dim], model.bn_views)
        self.predictor = Head([dim, model.predictor_hidden or 4096, dim], model.bn_views)
        self.teacher = Teacher(
            self,
            follows=True,
            statistics="own" if options.scored == "average" else "learner",
            slow_backbone=learner.backbone,
            slow_projector=self.projector,
        )

    @classmethod
    def looks_ahead(cls, config: Config) -> str | None:
        return "raises its momentum over the whole of an online stream" if config.stream.mode == "online" else None

    def scored(self) -> nn.Module | None:
        return self.teacher.backbone if self.options.scored == "average" else None

    def loss(self, step: Step) -> dict[str, Tensor]:
        targets = self.teacher.embeddings(step)
        return {"byol": 4 - 4 * crossed_cosine(self.predictor(step.embeddings), targets)}

    def after_step(self, step: Step) -> None:
        self.teacher.follow(self.options.momentum, step.progress)


OBJECTIVES = {"byol": BYOL}
