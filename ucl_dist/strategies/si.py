"""Synaptic Intelligence (Zenke et al., 2017), in the form of Madaan et al.'s corrected code."""

import torch
from torch import Tensor, nn

from ucl_dist.config.schema import Options
from ucl_dist.config.section import Positive, Weight
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import DefaultWeight, Strategy


class SIOptions(Options):
    weight: Weight | None = None
    """The penalty's weight: the paper's c. Default: [suited to the objective](methods.md#do-the-strategies-act)."""
    damping: Positive = 1.0
    """Added to a weight's squared movement: the paper's xi."""
    rate: Positive = 0.03
    """A step adds this times the squared, clipped gradient to a weight's contribution."""


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _weights(backbone: nn.Module) -> list[Tensor]:
    return [parameter for parameter in backbone.parameters() if parameter.requires_grad]


class SI(Strategy):
    """weight * sum of importance * (theta - theta at the last task's end)^2, over the backbone.

    Each weight's pull is clipped to 1, beyond which its penalty grows in a straight line. A stiffer one would diverge.
    """

    Options = SIOptions
    default_weight = DefaultWeight("si", 100, power=-1)
    needs_tasks = True
    copies_backbone = True
    order = 80
    revision = 2
    anchor: Tensor
    importance: Tensor
    contribution: Tensor

    def __init__(self, options: SIOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        self.register_buffer("anchor", _flat(_weights(learner.backbone)).detach())
        self.register_buffer("importance", torch.zeros_like(self.anchor))
        self.register_buffer("contribution", torch.zeros_like(self.anchor))

    def acts(self, step: Step) -> bool:
        return bool(step.task) and super().acts(step)

    def loss(self, step: Step) -> dict[str, Tensor]:
        moved = _flat(_weights(step.learner.backbone)) - self.anchor
        stiffness = 2 * self.options.weight * self.importance
        pull = (stiffness * moved.detach()).clamp(-1, 1)
        return {"si": (pull * moved - pull.square() / (2 * stiffness).clamp(min=1e-30)).sum()}

    def adjust_gradients(self, step: Step) -> None:
        gradient = _flat([w.grad for w in _weights(step.learner.backbone) if w.grad is not None]).clamp_(-1, 1)
        self.contribution.addcmul_(gradient, gradient, value=self.options.rate)

    def end_task(self, learner: Learner, task: int) -> None:
        weights = _flat(_weights(learner.backbone)).detach()
        self.importance += self.contribution / ((weights - self.anchor).square() + self.options.damping)
        self.anchor.copy_(weights)
        self.contribution.zero_()


STRATEGIES = {"si": SI}
