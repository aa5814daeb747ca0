"""Ours, for pretrained weights: SimCLR's loss on the encoder's own features, with the map in place of a projector."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Positive
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective
from ucl_dist.objectives.simclr import SimCLR, nt_xent


class AdaptOptions(ObjectiveOptions):
    temperature: Positive = 0.2
    """The softmax's temperature."""


class NoHead(Head):
    """A projector without layers. A random one's first gradients would undo what the backbone knows."""

    def __init__(self, width: int) -> None:
        nn.Module.__init__(self)
        self.layers = nn.Sequential()
        self.bn_views = None
        self.width = width

    def forward(self, features: Tensor) -> Tensor:
        return features


class Adapt(Objective):
    Options = AdaptOptions
    probe_rate = SimCLR.probe_rate
    contrasts = True
    weights: ClassVar = SimCLR.weights
    reads = ()
    distill = SimCLR.distill

    def __init__(self, options: AdaptOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        self.projector = NoHead(learner.width)

    @classmethod
    def title(cls, config: Config, strategies: dict[str, Any]) -> str:
        """Replay is part of the recipe. Without steps, only the map is left."""
        name = "whiten" if config.update.enabled and not config.update.steps else config.objective.name
        return "+".join([name, *(strategy for strategy in strategies if strategy != "replay")])

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"adapt": nt_xent(step.embeddings, self.options.temperature)}


OBJECTIVES = {"adapt": Adapt}
