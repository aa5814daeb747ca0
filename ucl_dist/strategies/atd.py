"""Alternate Task Discrimination (Cheng et al., 2024)."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.schema import Options
from ucl_dist.config.section import Positive, Weight
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.strategies.distillation import Distillation
from ucl_dist.strategies.strategy import DefaultWeight, Strategy


class ATDOptions(Options):
    weight: Weight | None = None
    """Lambda, in the encoder's loss. Default: [suited to the objective](methods.md#do-the-strategies-act)."""
    scale: Positive = 10.0
    """Cosines are multiplied by this to give logits."""
    outputs: Literal["seen", "all"] = "seen"
    """One output for each task so far, or for every task from the start."""


def discrimination(features: Tensor, tasks: Tensor, prototypes: Tensor, scale: float) -> Tensor:
    """Return equation 6: the cross-entropy of a cosine classifier, summed over two views of [images, views, width].

    With another number of views it is twice their mean, so that lambda keeps its meaning.
    """
    logits = scale * F.normalize(features, dim=-1) @ F.normalize(prototypes, dim=-1).T
    return 2 * F.cross_entropy(logits.flatten(0, 1), tasks.repeat_interleave(features.shape[1]))


class ATD(Strategy):
    """The encoder steps with the discriminator frozen (equation 9), then the reverse (equation 10)."""

    Options = ATDOptions
    default_weight = DefaultWeight("atd", 0.01)
    needs_tasks = True
    needs_stream_rows = True
    order = 90
    revision = 2

    def __init__(self, options: ATDOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        self.discriminator = nn.ParameterList()  # a prototype for each output

    @classmethod
    def looks_ahead(cls, config: Config) -> str | None:
        has_all = any(isinstance(own, ATDOptions) and own.outputs == "all" for own in config.strategies.values())
        return "has an output for every task from the start" if has_all else None

    def start_task(self, learner: Learner, task: int) -> None:
        outputs = task + 1 if self.options.outputs == "seen" else learner.tasks
        while len(self.discriminator) < outputs:
            # Frozen, so that the encoder's step passes it by. Only `step.update` moves it.
            prototype = nn.Linear(learner.width, 1, bias=False).weight.data
            self.discriminator.append(nn.Parameter(prototype, requires_grad=False))

    def acts(self, step: Step) -> bool:
        return len(self.discriminator) > 1 and super().acts(step)

    def plan(self, step: Step) -> None:
        main = step.crops["main"]
        if main.blend:
            step.crops["atd_stream"] = replace(main, ids=step.arrivals, blend=None)
        if len(step.recalled.ids) > 1 and len(main.ids) == len(step.arrivals):
            step.crops["atd_replay"] = Crops(step.recalled.ids, main.views, "replay")

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"atd": self.options.weight * self._loss(step, step.features)}

    def after_step(self, step: Step) -> None:
        features = step.encode(step.learner.backbone)
        previous = None
        for other in step.learner.strategies.values():
            if isinstance(other, Distillation) and step.task:
                previous = other.teacher.features(step, self._stream(step))
        step.update(self.discriminator, lambda: self._loss(step, features, previous))

    def _loss(self, step: Step, features: dict[str, Tensor], previous: Tensor | None = None) -> Tensor:
        assert step.task is not None
        count = len(step.arrivals)
        current = np.full(len(step.arrivals), step.task)
        sets = [(features[self._stream(step)][:count], current)]
        if len(step.recalled.ids) > 1:  # equation 11. BatchNorm needs two images
            sets.append((features.get("atd_replay", features["main"][count:]), step.recalled.tasks))
        if previous is not None:  # equation 12
            sets.append((previous[:count], current))
        prototypes = torch.cat(list(self.discriminator))
        terms = [discrimination(rows, step.tensor(tasks), prototypes, self.options.scale) for rows, tasks in sets]
        return torch.stack(terms).sum()

    @staticmethod
    def _stream(step: Step) -> str:
        return "atd_stream" if "atd_stream" in step.crops else "main"


STRATEGIES = {"atd": ATD}
