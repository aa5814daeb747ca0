"""The supervised baseline: one linear head over all classes, unmasked."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective


class Supervised(Objective):
    """Cross-entropy on every view. Its embeddings are the logits."""

    views = (1, None)
    supervised = True
    per_image = True
    weights: ClassVar = {"atd": 0.05, "si": 4}
    reads = ()

    def __init__(self, options: ObjectiveOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        self.projector = Head([learner.width, learner.classes], bn_views=None)

    @classmethod
    def looks_ahead(cls, config: Config) -> str | None:
        return "has an output for each class of all tasks"

    def loss(self, step: Step) -> dict[str, Tensor]:
        logits = step.embeddings
        labels = step.labels(step.crops["main"].ids).repeat_interleave(logits.shape[1])
        return {"supervised": F.cross_entropy(logits.flatten(0, 1), labels)}


OBJECTIVES = {"supervised": Supervised}
