"""Alternate Task Discrimination (Cheng et al., 2024)."""

from dataclasses import replace
from typing import Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ucl_dist.config.schema import Options, Positive, Weight
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import Strategy


class ATDOptions(Options):
    weight: Weight = 0.01
    """The paper's lambda."""
    scale: Positive = 10.0
    """Cosines are multiplied by this to give logits."""
    outputs: Literal["seen", "all"] = "seen"
    """One output for each task so far, or for every task from the start."""


def discrimination(features: Tensor, tasks: Tensor, prototypes: Tensor, scale: float) -> Tensor:
    """Equation 6: the cross-entropy of a cosine classifier, summed over two views of [images, views, width].

    With another number of views it is twice their mean, so that lambda keeps its meaning.
    """
    logits = scale * F.normalize(features, dim=-1) @ F.normalize(prototypes, dim=-1).T
    return 2 * F.cross_entropy(logits.flatten(0, 1), tasks.repeat_interleave(features.shape[1]))


class ATD(Strategy):
    """The encoder steps with the discriminator frozen (equation 9), then the reverse (equation 10)."""

    Options = ATDOptions
    needs_tasks = True
    needs_stream_rows = True
    order = 90
    reads = ()
    leaves_projector_alone = True
    initial: Tensor

    def __init__(self, options: ATDOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        # Frozen, so that the encoder's step passes it by. Only `step.update` moves it.
        self.discriminator = nn.Linear(learner.width, learner.tasks, bias=False).requires_grad_(False)
        self.register_buffer("initial", self.discriminator.weight.clone(), persistent=False)

    def start_task(self, learner: Learner, task: int) -> None:
        # Weight decay has shrunk the row while it waited, and a cosine's gradient grows as its row shrinks.
        if self.options.outputs == "seen":
            self.discriminator.weight[task] = self.initial[task]

    def plan(self, step: Step) -> None:
        main = step.crops["main"]
        if main.blend:
            step.crops["atd_stream"] = replace(main, ids=step.arrivals, blend=None)
        if len(step.recalled.ids) and len(main.ids) == len(step.arrivals):
            step.crops["atd_replay"] = Crops(step.recalled.ids, main.views, "replay")

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"atd": self._loss(step, step.features)}

    def after_step(self, step: Step) -> None:
        features = step.encode(step.learner.backbone)
        previous = None
        for other in step.learner.strategies.values():
            teacher = cast(Strategy, other).teacher()
            if teacher is not None:
                name = self._stream(step)
                previous = step.encode(teacher, [name])[name]
        step.update(self.discriminator, lambda: self._loss(step, features, previous))

    def _loss(self, step: Step, features: dict[str, Tensor], previous: Tensor | None = None) -> Tensor:
        assert step.task is not None
        count = len(step.arrivals)
        current = np.full(len(step.arrivals), step.task)
        sets = [(features[self._stream(step)][:count], current)]
        if len(step.recalled.ids):  # equation 11
            sets.append((features.get("atd_replay", features["main"][count:]), step.recalled.tasks))
        if previous is not None:  # equation 12
            sets.append((previous[:count], current))
        prototypes = self.discriminator.weight[: step.task + 1 if self.options.outputs == "seen" else None]
        terms = [discrimination(rows, step.tensor(tasks), prototypes, self.options.scale) for rows, tasks in sets]
        return self.options.weight * torch.stack(terms).sum()

    @staticmethod
    def _stream(step: Step) -> str:
        return "atd_stream" if "atd_stream" in step.crops else "main"


STRATEGIES = {"atd": ATD}
