"""Averaging with the last task's weights, as in WiSE-FT (Wortsman et al., 2022) and CoMA (Marouf et al., 2024)."""

import torch
from torch import Tensor, nn

from ucl_dist.config.schema import Options
from ucl_dist.config.section import Probability
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.lora import ADAPTER
from ucl_dist.strategies.strategy import Strategy


class MergeOptions(Options):
    share: Probability = 0.5
    """The part that the last task's weights have in the average."""


def _averaged(learner: Learner) -> dict[Tensor, Tensor]:
    """Return each stored weight and running statistic of the backbone and the objective, with its value in a pass.

    The two differ under LoRA, where the average of two adapters is not that of their products.
    """
    layers: list[nn.Module] = [*learner.backbone.modules(), *learner.objective.modules()]
    return {
        stored: getattr(layer, name).detach()
        for layer in layers
        for name, stored in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
        if name not in ADAPTER and (isinstance(stored, nn.Parameter) or name in ("running_mean", "running_var"))
    }


class Merge(Strategy):
    """From the second task on, a task ends with share * theta_last + (1 - share) * theta. The next starts there."""

    Options = MergeOptions
    needs_tasks = True
    copies_backbone = True
    order = 75  # before SI takes its anchor
    last: Tensor

    def start_task(self, learner: Learner, task: int) -> None:
        if task > 0:
            self.register_buffer("last", torch.cat([value.flatten() for value in _averaged(learner).values()]))

    def acts(self, step: Step) -> bool:
        return bool(step.task) and self.options.share > 0

    def end_task(self, learner: Learner, task: int) -> None:
        if task > 0:
            now = _averaged(learner)
            earlier = self.last.split([value.numel() for value in now.values()])
            for (stored, value), last in zip(now.items(), earlier, strict=True):
                stored.add_(last.view(value.shape) - value, alpha=self.options.share)


STRATEGIES = {"merge": Merge}
