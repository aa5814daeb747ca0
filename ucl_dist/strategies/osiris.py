"""Osiris (Zhang et al., 2024): a second head keeps the stream apart from the memory, and holds on to the past."""

import copy
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.config.schema import Options
from ucl_dist.config.section import Weight
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.strategies.strategy import Strategy


class OsirisOptions(Options):
    weight: Weight = 0.5
    """The weight of each of its two terms."""


def info_nce(anchors: Tensor, positives: Tensor, negatives: Tensor, temperature: float, same_images: bool) -> Tensor:
    """Take unit [images, 2, dim]. Where the negatives are of the `same_images`, an anchor's own image is none."""
    against = torch.einsum("ivd,jwd->ivjw", anchors, negatives)
    if same_images:
        own = torch.eye(len(anchors), dtype=torch.bool, device=anchors.device)
        against = against.masked_fill(own[:, None, :, None], -torch.inf)
    logits = torch.cat([(anchors * positives).sum(-1, keepdim=True), against.flatten(2)], -1) / temperature
    return -logits.log_softmax(-1)[..., 0].mean()


class OsirisR(Strategy):
    """Each side's views pick their other view among the other side's, and the memory's also among their own."""

    Options: ClassVar[type[Options]] = OsirisOptions
    needs_memory = True
    keeps_memory_apart = True
    excludes: ClassVar = dict.fromkeys(
        ("keeps_memory_apart", "replays", "mixes_images"),
        "it keeps the memory's images apart from the stream's, so drop {}",
    )
    order = 60

    def __init__(self, options: OsirisOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        self.temperature = learner.objective.options.temperature
        if not learner.config.knows_tasks:
            self.head = copy.deepcopy(learner.objective.projector)

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        return super().refusal(config, objective) if objective.contrasts else "it adds to SimCLR's loss, and no other"

    def start_task(self, learner: Learner, task: int) -> None:
        if task == 1:
            self.head = copy.deepcopy(learner.objective.projector)

    def plan(self, step: Step) -> None:
        if step.task != 0 and len(step.recalled.ids) > 1:
            step.crops["osiris"] = Crops(step.recalled.ids, step.crops["main"].views, "osiris")

    def acts(self, step: Step) -> bool:
        return "osiris" in step.crops and super().acts(step)

    def loss(self, step: Step) -> dict[str, Tensor]:
        if "osiris" not in step.crops:
            return {}
        new, stored = (self.embedded(step.features[name]) for name in ("main", "osiris"))
        cross = [info_nce(a, a.flip(1), b, self.temperature, False) for a, b in ((new, stored), (stored, new))]
        terms = {"osiris_cross": (cross[0] + cross[1]) / 2, "osiris_past": self.past(step, new, stored)}
        return {name: self.options.weight * term for name, term in terms.items()}

    def embedded(self, features: Tensor) -> Tensor:
        return F.normalize(self.head(features), dim=-1)

    def past(self, step: Step, new: Tensor, stored: Tensor) -> Tensor:
        return info_nce(stored, stored.flip(1), stored, self.temperature, True)


class OsirisD(OsirisR):
    """The past is held by distillation: a view picks itself among the last task's features, and they pick it."""

    needs_tasks = True
    copies_backbone = True

    def start_task(self, learner: Learner, task: int) -> None:
        super().start_task(learner, task)
        if task > 0:
            self.teacher = Teacher(self, old_backbone=learner.backbone)

    def past(self, step: Step, new: Tensor, stored: Tensor) -> Tensor:
        old = self.embedded(self.teacher.features(step))
        return (info_nce(new, old, old, self.temperature, True) + info_nce(old, new, new, self.temperature, True)) / 2


STRATEGIES = {"osiris_r": OsirisR, "osiris_d": OsirisD}
