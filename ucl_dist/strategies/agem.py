"""Averaged Gradient Episodic Memory (Chaudhry et al., 2019)."""

import torch
from torch import Tensor

from ucl_dist.engine.crops import Crops
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import Strategy


def _dot(a: list[Tensor], b: list[Tensor]) -> Tensor:
    return torch.stack([(x * y).sum() for x, y in zip(a, b, strict=True)]).sum()


class AGEM(Strategy):
    """Where the gradient g opposes the gradient r of a batch from the memory, use g - (g.r / r.r) r."""

    needs_memory = True
    order = 70

    def acts(self, step: Step) -> bool:
        return len(step.recalled.ids) > 1

    def adjust_gradients(self, step: Step) -> None:
        if not self.acts(step):
            return
        reference = step.gradient(Crops(step.recalled.ids, step.crops["main"].views, "agem"))
        gradient = step.learner.gradients()
        opposed = _dot(gradient, reference).clamp(max=0) / _dot(reference, reference).clamp(min=1e-30)
        for g, r in zip(gradient, reference, strict=True):
            g -= opposed * r


STRATEGIES = {"agem": AGEM}
