"""Barlow Twins (Zbontar et al., 2021)."""

from typing import ClassVar, Literal

from torch import Tensor, nn

from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Positive, Weight
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective


class BarlowTwinsOptions(ObjectiveOptions):
    off_diagonal: Weight = 0.005
    """The weight of the redundancy term."""
    scale: Positive = 1.0
    """The factor on the whole loss, and on its distillation."""
    form: Literal["madaan", "cassle"] = "madaan"
    """Whose code to follow. CaSSLe's projector has three layers and no last BatchNorm, and its variances are biased."""


def barlow_twins(a: Tensor, b: Tensor, off_diagonal: float, correction: int = 1, epsilon: float = 0) -> Tensor:
    """Return sum_i (1 - C_ii)^2 + off_diagonal * sum_{i != j} C_ij^2, C the cross-correlation of [images, dim]."""
    # The floor keeps a collapsed dimension finite.
    a, b = ((z - z.mean(0)) / (z.var(0, correction=correction) + epsilon).clamp(min=1e-12).sqrt() for z in (a, b))
    correlation = a.T @ b / len(a)
    diagonal = correlation.diagonal()
    return (1 - diagonal).square().sum() + off_diagonal * (correlation.square().sum() - diagonal.square().sum())


class BarlowTwins(Objective):
    Options = BarlowTwinsOptions
    probe_rate = 0.1
    gradient_scale = 1000
    weights: ClassVar = {"alignment": 1000, "atd": 50, "si": 0.01}

    def __init__(self, options: BarlowTwinsOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        hidden = model.projector_hidden or 2048
        dim = model.projector_dim or 2048
        if options.form == "cassle":
            self.projector = Head([learner.width, hidden, hidden, dim], model.bn_views)
        else:
            self.projector = Head([learner.width, hidden, dim], model.bn_views, last=nn.BatchNorm1d(dim))

    @classmethod
    def weight_of(cls, term: str, usual: float, power: int, options: BarlowTwinsOptions) -> float:
        """A weight that falls with the scale is SI's, whose importance grows with the loss by itself."""
        return super().weight_of(term, usual, power, options) * (1 if power < 0 else options.scale)

    def loss(self, step: Step) -> dict[str, Tensor]:
        z = step.embeddings
        return {"barlow": self._between(z[:, 0], z[:, 1], correction=int(self.options.form == "madaan"))}

    def distill(self, predicted: Tensor, target: Tensor) -> Tensor:
        first, second = (self._between(predicted[:, view], target[:, view], correction=0) for view in (0, 1))
        return (first + second) / 2

    def _between(self, a: Tensor, b: Tensor, correction: int) -> Tensor:
        epsilon = 1e-5 if self.options.form == "cassle" else 0  # it standardises by BatchNorm
        return self.options.scale * barlow_twins(a, b, self.options.off_diagonal, correction, epsilon)


OBJECTIVES = {"barlow": BarlowTwins}
