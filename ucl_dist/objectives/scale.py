"""SCALE (Yu et al., 2023): contrast with pseudo-positives, and a loss against forgetting the last batch."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Positive, Probability, Weight
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective


class SCALEOptions(ObjectiveOptions):
    temperature: Positive = 0.1
    """The contrast's temperature."""
    threshold: Probability | None = None
    """Where between the mean and the largest similarity positives begin. Default: 0.1, or 0.3 if i.i.d."""
    forgetting: Weight = 0.15
    """The forgetting loss as a share of the contrast on the first step, which fixes its weight."""


def _others(similarity: Tensor) -> Tensor:
    """Leave out the diagonal, for a softmax."""
    own = torch.eye(similarity.shape[-1], dtype=torch.bool, device=similarity.device)
    return similarity.masked_fill(own, torch.finfo(similarity.dtype).min)


@torch.no_grad()
def pseudo_positives(features: Tensor, stream: int, threshold: float) -> Tensor:
    """Mark each image with itself, and the pairs among the first `stream` that are unusually alike."""
    count = len(features)
    unit = F.normalize(features, dim=-1)
    affinity = _others(20 * torch.einsum("iad,jbd->abij", unit, unit))  # -(2 - 2 cos) / 0.1, up to a constant
    alike = ((affinity.softmax(-1) + affinity.softmax(-2)) / 2).mean((0, 1))
    mean = alike.sum() / (count * (count - 1))
    index = torch.arange(count, device=features.device)
    both_new = (index < stream)[:, None] & (index < stream)
    return (alike > mean + threshold * (alike.max() - mean)) & both_new | (index[:, None] == index)


def pseudo_contrast(z: Tensor, positives: Tensor, stream: int, temperature: float) -> Tensor:
    """Return the supervised contrast of unit z [images, 2, dim]. Only the first `stream` images are anchors."""
    rows = z.flatten(0, 1)
    log_chance = _others(rows @ rows.T / temperature).log_softmax(1)
    wanted = positives.repeat_interleave(2, 0).repeat_interleave(2, 1).fill_diagonal_(False)
    per_anchor = -torch.where(wanted, log_chance, 0).sum(1) / wanted.sum(1)
    return temperature / 0.07 * per_anchor[: 2 * stream].mean()


def forgetting(z: Tensor, past: Tensor) -> Tensor:
    """Take the cross-entropy from past similarities between images to present ones. Both are unit [images, dim]."""
    target = _others(past @ past.T / 0.01).softmax(1).detach()
    return -(target * _others(z @ z.T / 0.1).log_softmax(1)).sum(1).mean()


class SCALE(Objective):
    Options = SCALEOptions
    copies_backbone = True
    gradient_scale = 5
    weights: ClassVar = {"atd": 0.06, "si": 3}
    weight: Tensor

    def __init__(self, options: SCALEOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        widths = [learner.width, model.projector_hidden or learner.width, model.projector_dim or 128]
        self.projector = Head(widths, model.bn_views, norm=False)
        self.teacher = Teacher(self, follows=True, past=learner.backbone)
        self.threshold = (0.3 if learner.config.joint else 0.1) if options.threshold is None else options.threshold
        self.register_buffer("weight", torch.zeros(()))

    def plan(self, step: Step) -> None:
        if step.repeat == 0:
            self.teacher.catch_up()

    def loss(self, step: Step) -> dict[str, Tensor]:
        z = F.normalize(step.embeddings, dim=-1)
        stream = len(step.arrivals)
        positives = step.agreed(pseudo_positives(step.features["main"], stream, self.threshold))
        contrast = pseudo_contrast(z, positives, stream, self.options.temperature)
        past = self.projector(step.encode(self.teacher.backbone, ["main"], batch_statistics=False)["main"][:, :1])
        drift = forgetting(z[:, 0], F.normalize(past[:, 0], dim=-1))
        # Two images have no similarities to forget, so the weight waits for a step with more.
        first = (self.weight == 0) & (drift > 0)
        self.weight = torch.where(first, self.options.forgetting * contrast / drift, self.weight).detach()
        return {"contrast": contrast, "forgetting": self.weight * drift}


OBJECTIVES = {"scale": SCALE}
