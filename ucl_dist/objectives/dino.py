"""DINO (Caron et al., 2021)."""

from typing import Annotated, Any, ClassVar, Literal, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Positive, Probability
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective

CENTRE_RATE = 0.1


class DINOOptions(ObjectiveOptions):
    prototypes: Annotated[int, Field(ge=2)] | None = None
    """The outputs of the last layer. Default: the square of the projector's width, which is the paper's 65,536."""
    student_temperature: Positive = 0.1
    """Of the student's softmax."""
    teacher_temperature: Positive = 0.04
    """Of the teacher's."""
    momentum: Probability = 0.996
    """The teacher's. It rises to 1 over each task. Online it stays, so that the stream can go on."""
    frozen_steps: Annotated[int, Field(ge=0)] = 1000
    """The prototypes stay as they are for a run's first steps."""
    scored: Literal["learner", "average"] = "average"
    """Which of the two encoders is scored and saved: the student, or the teacher."""


def self_distillation(student: Tensor, teacher: Tensor) -> Tensor:
    """Take the cross-entropy from the teacher's two views to all others. Logits are [images, views, outputs]."""
    entropies = -torch.einsum("itk,isk->ts", teacher.softmax(-1), student.log_softmax(-1)) / len(student)
    return (entropies.sum() - entropies.diagonal().sum()) / (entropies.numel() - 2)


class DINO(Objective):
    """The first two views are global. Embeddings are the bottleneck's, and logits their cosines with the prototypes."""

    Options = DINOOptions
    views = (2, None)
    copies_backbone = True
    gradient_scale = 5
    weights: ClassVar = {"atd": 0.04, "si": 25}
    centre: Tensor
    steps: Tensor

    def __init__(self, options: DINOOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        hidden = model.projector_hidden or 2048
        dim = model.projector_dim or 256
        self.projector = Head([learner.width, hidden, hidden, dim], model.bn_views, norm=False, activation=nn.GELU)
        deviation = (
            0.02 * (2048 / hidden) ** 0.5
        )  # the paper's, and one at which a narrower head's output does not vanish
        for name, weight in self.projector.named_parameters():
            nn.init.trunc_normal_(weight, std=deviation) if name.endswith("weight") else nn.init.zeros_(weight)
        self.prototypes = nn.Linear(dim, options.prototypes or dim**2, bias=False)
        self.teacher = nn.ModuleList()
        networks = {"0": learner.backbone, "1": self.projector, "2": self.prototypes}
        self.average = Teacher(self.teacher, True, "own", **networks)
        self.register_buffer("centre", torch.zeros(self.prototypes.out_features))
        self.register_buffer("steps", torch.tensor(0))

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        if any(
            span.size < config.data.size and span.numbers.start < 2 for span in config.views.spans(config.data.size)
        ):
            return "its first two views are global, and must have the full size"
        return super().refusal(config, objective)

    def scored(self) -> nn.Module | None:
        return self.average.backbone if self.options.scored == "average" else None

    def loss(self, step: Step) -> dict[str, Tensor]:
        _, projector, prototypes = self.average.networks
        targets = _cosines(projector(self.average.features(step, largest_only=True)[:, :2]), prototypes)
        step.notes["dino"] = targets.mean((0, 1))
        student = _cosines(step.embeddings, self.prototypes) / self.options.student_temperature
        return {"dino": self_distillation(student, (targets - self.centre) / self.options.teacher_temperature)}

    def adjust_gradients(self, step: Step) -> None:
        cast(Tensor, self.prototypes.weight.grad).mul_(self.steps >= self.options.frozen_steps)

    def after_step(self, step: Step) -> None:
        is_offline = step.learner.config.stream.mode == "offline"
        self.average.follow(self.options.momentum, step.progress if is_offline else 0)
        self.centre.lerp_(step.notes["dino"], CENTRE_RATE)
        self.steps += 1


def _cosines(embeddings: Tensor, prototypes: nn.Module) -> Tensor:
    return F.normalize(embeddings, dim=-1) @ F.normalize(prototypes.get_parameter("weight"), dim=-1).T


OBJECTIVES = {"dino": DINO}
