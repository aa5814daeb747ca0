"""Pseudo-Negative Regularisation (Cha et al., 2024)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.config.section import Weight
from ucl_dist.engine.step import Step
from ucl_dist.strategies.distillation import Distillation, DistillationOptions


class PNROptions(DistillationOptions):
    negative: Weight = 0.5
    """The weight of the push from the other view's old embedding. SimCLR has none, and takes negatives instead."""


def with_pseudo_negatives(z: Tensor, predicted: Tensor, old: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Two terms for [images, 2, dim]: InfoNCE from each prediction to its old embedding, and what old embeddings add
    to SimCLR's loss as negatives. No sum holds a view's own embedding, old or new."""
    z, predicted, old = (F.normalize(one, dim=-1).flatten(0, 1) for one in (z, predicted, old))
    own = torch.eye(len(z), dtype=torch.bool, device=z.device)

    def log_sum(anchors: Tensor, *others: Tensor) -> Tensor:
        logits = [(anchors @ other.T / temperature).masked_fill(own, -torch.inf) for other in others]
        return torch.cat(logits, 1).logsumexp(1).mean()

    distillation = log_sum(predicted, old, z) - (predicted * old).sum(1).mean() / temperature
    return distillation, log_sum(z, z, old) - log_sum(z, z)


class PNR(Distillation):
    """CaSSLe, with each prediction also pushed away from the old embedding of the image's other view."""

    Options = PNROptions

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        reason = super().refusal(config, objective)
        return reason or (None if config.views.count == 2 else "it needs each view's one other view: views.count=2")

    def terms(self, step: Step, predicted: Tensor, old: Tensor) -> dict[str, Tensor]:
        objective = step.learner.objective
        if objective.contrasts:
            pull, push = with_pseudo_negatives(step.embeddings, predicted, old, objective.options.temperature)
        else:
            pull = objective.distill(predicted, old)
            push = -self.options.negative * objective.distance(predicted, old.flip(1))
        return {"pnr": pull, "pnr_negatives": push}


STRATEGIES = {"pnr": PNR}
