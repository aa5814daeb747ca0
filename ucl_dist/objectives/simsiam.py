"""SimSiam (Chen and He, 2021)."""

from typing import Annotated, Any

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.usage import PREDICTOR
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective


class SimSiamOptions(ObjectiveOptions):
    layers: Annotated[int, Field(ge=2, le=3)] = 2
    """The projector: Madaan et al.'s with 2 layers, or MinRed's with 3."""


def crossed_cosine(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return (cos(p1, sg z2) + cos(p2, sg z1)) / 2, averaged over images. Both are [images, 2, dim]."""
    return F.cosine_similarity(predictions, targets.detach().flip(1), dim=-1).mean()


class SimSiam(Objective):
    """L = -crossed_cosine(predictor(z), z)."""

    Options = SimSiamOptions
    per_image = True
    reads = PREDICTOR

    def __init__(self, options: SimSiamOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        two = options.layers == 2
        dim = model.projector_dim or 2048
        hidden = [model.projector_hidden or (2048 if two else learner.width)] * (options.layers - 1)
        last = nn.BatchNorm1d(dim, affine=two)
        self.projector = Head([learner.width, *hidden, dim], model.bn_views, bias=two, last=last)
        self.predictor = Head([dim, model.predictor_hidden or 512, dim], model.bn_views, bias=two)

    @classmethod
    def title(cls, config: Config, strategies: dict[str, Any]) -> str:
        """Trained on the memory alone, it is known as MinRed."""
        others = [name for name in strategies if not getattr(config.strategies[name], "memory_only", False)]
        is_minred = cls is SimSiam and len(others) < len(strategies)
        return "+".join(["minred", *others]) if is_minred else super().title(config, strategies)

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"simsiam": -crossed_cosine(self.predictor(step.embeddings), step.embeddings)}


OBJECTIVES = {"simsiam": SimSiam}
