"""LeJEPA (Balestriero and LeCun, 2025)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Count, Probability
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective

KNOTS = 17
REACH = 3.0  # the frequencies beyond it have almost no weight


class LeJEPAOptions(ObjectiveOptions):
    share: Probability = 0.02
    """SIGReg's part in the loss: the paper's lambda."""
    directions: Count = 256
    """The random directions along which SIGReg tests, drawn anew at each step."""


def epps_pulley(x: Tensor) -> Tensor:
    """Return n * the integral of |mean_i exp(i t x_i) - g(t)|^2 g(t) dt, g(t) = exp(-t^2 / 2), for x of [n, ...]."""
    t = torch.linspace(0, REACH, KNOTS, dtype=x.dtype, device=x.device)
    gaussian = (-t.square() / 2).exp()
    angles = x[..., None] * t
    distance = (angles.cos().mean(0) - gaussian).square() + angles.sin().mean(0).square()
    return 2 * len(x) * torch.trapezoid(distance * gaussian, dx=REACH / (KNOTS - 1))  # the integrand is even


class LeJEPA(Objective):
    """L = (1 - share) * MSE(z, the mean of its image's views) + share * SIGReg.

    SIGReg tests whether each view's embeddings are standard normal along random directions.
    """

    Options = LeJEPAOptions
    views = (2, None)

    def __init__(self, options: LeJEPAOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        hidden = model.projector_hidden or 2048
        self.projector = Head([learner.width, hidden, hidden, model.projector_dim or 16], model.bn_views)

    def loss(self, step: Step) -> dict[str, Tensor]:
        z = step.embeddings
        directions = step.tensor(step.rng("sigreg").normal(size=(z.shape[-1], self.options.directions))).to(z.dtype)
        return {
            "invariance": (1 - self.options.share) * z.var(1, correction=0).mean(),
            "sigreg": self.options.share * epps_pulley(z @ F.normalize(directions, dim=0)).mean(),
        }

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        return F.mse_loss(a, b)


OBJECTIVES = {"lejepa": LeJEPA}
