"""Ours, for pretrained weights: SimCLR's loss on the encoder's own features, with the map in place of a projector."""

from typing import Any, ClassVar

from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Positive
from ucl_dist.engine.step import Step
from ucl_dist.objectives.objective import Objective
from ucl_dist.objectives.simclr import SimCLR, nt_xent


class AdaptOptions(ObjectiveOptions):
    temperature: Positive = 0.2
    """The softmax's temperature."""


class Adapt(Objective):
    """It has no projector, since a random one's first gradients would undo what the backbone knows."""

    Options = AdaptOptions
    probe_rate = SimCLR.probe_rate
    contrasts = True
    gradient_scale = SimCLR.gradient_scale
    weights: ClassVar = SimCLR.weights
    reads = ()
    distill = SimCLR.distill

    @classmethod
    def title(cls, config: Config, strategies: dict[str, Any]) -> str:
        """Replay is part of the recipe. Without steps, only the map is left."""
        name = "whiten" if config.update.enabled and not config.update.steps else config.objective.name
        return "+".join([name, *(strategy for strategy in strategies if strategy != "replay")])

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"adapt": nt_xent(step.embeddings, self.options.temperature)}


OBJECTIVES = {"adapt": Adapt}
