"""SimSiam (Chen and He, 2021)."""

import torch.nn.functional as F
from torch import Tensor, nn

from ucl_dist.config.methods import SimSiamOptions
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective


def crossed_cosine(predictions: Tensor, targets: Tensor) -> Tensor:
    """(cos(p1, sg z2) + cos(p2, sg z1)) / 2, averaged over images. Both are [images, 2, dim]."""
    return F.cosine_similarity(predictions, targets.detach().flip(1), dim=-1).mean()


class SimSiam(Objective):
    """L = -crossed_cosine(predictor(z), z)."""

    Options = SimSiamOptions
    per_image = True

    def __init__(self, options: SimSiamOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model, two = learner.config.model, options.layers == 2
        dim = model.projector_dim or 2048
        hidden = [model.projector_hidden or (2048 if two else learner.width)] * (options.layers - 1)
        last = nn.BatchNorm1d(dim, affine=two)
        self.projector = Head([learner.width, *hidden, dim], model.bn_views, bias=two, last=last)
        self.predictor = Head([dim, model.predictor_hidden or 512, dim], model.bn_views, bias=two)

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"simsiam": -crossed_cosine(self.predictor(step.embeddings), step.embeddings)}
