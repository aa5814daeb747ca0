"""VICReg (Bardes et al., 2022), with CaSSLe's projector."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Weight
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective


class VICRegOptions(ObjectiveOptions):
    invariance: Weight = 25.0
    """The weight of the distance between views."""
    variance: Weight = 25.0
    """The weight of the hinge on each dimension's deviation, summed over both views."""
    covariance: Weight = 1.0
    """The weight of the covariances between dimensions."""


class VICReg(Objective):
    """MSE between the views, plus for each view mean relu(1 - std) and the squared covariances over dim."""

    Options = VICRegOptions
    gradient_scale = 200
    weights: ClassVar = {"alignment": 25}

    def __init__(self, options: VICRegOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        hidden = model.projector_hidden or 2048
        self.projector = Head([learner.width, hidden, hidden, model.projector_dim or 2048], model.bn_views)

    def loss(self, step: Step) -> dict[str, Tensor]:
        z = step.embeddings.transpose(0, 1)  # [2, images, dim]
        centred = z - z.mean(1, keepdim=True)
        covariance = centred.mT @ centred / (z.shape[1] - 1)
        variance = covariance.diagonal(dim1=1, dim2=2)
        between = (covariance.square().sum() - variance.square().sum()) / z.shape[2]
        return {
            "invariance": self.options.invariance * F.mse_loss(z[0], z[1]),
            "variance": self.options.variance * (1 - (variance + 1e-4).sqrt()).relu().mean(1).sum(),
            "covariance": self.options.covariance * between,
        }

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        return F.mse_loss(a, b)

    def distill(self, predicted: Tensor, target: Tensor) -> Tensor:
        return self.options.invariance * self.distance(predicted, target)


OBJECTIVES = {"vicreg": VICReg}
