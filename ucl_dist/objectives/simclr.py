"""SimCLR (Chen et al., 2020)."""

from typing import Annotated, Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.presets import own_keys
from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Positive
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.heads import Head
from ucl_dist.objectives.objective import Objective


class SimCLROptions(ObjectiveOptions):
    temperature: Positive = 0.2
    """The softmax's temperature."""
    layers: Annotated[int, Field(ge=2, le=3)] = 2
    """The projector: CaSSLe's with 2 layers and no BatchNorm, or that of the equal-budget papers with 3."""


def nt_xent(z: Tensor, temperature: float) -> Tensor:
    """Each view of z, [images, 2, dim], picks its image's other view among all other views."""
    rows = F.normalize(z, dim=-1).flatten(0, 1)
    index = torch.arange(len(rows), device=z.device)
    logits = (rows @ rows.T / temperature).masked_fill(index[:, None] == index, -torch.inf)
    return F.cross_entropy(logits, index ^ 1)


class SimCLR(Objective):
    Options = SimCLROptions
    probe_rate = 1.0
    contrasts = True
    gradient_scale = 5
    weights: ClassVar = {"atd": 0.04, "si": 25}

    def __init__(self, options: SimCLROptions, learner: Learner) -> None:
        super().__init__(options, learner)
        model = learner.config.model
        if options.layers == 2:
            widths = [learner.width, model.projector_hidden or 2048, model.projector_dim or 256]
            self.projector = Head(widths, model.bn_views, norm=False)
        else:
            widths = [learner.width, *[model.projector_hidden or learner.width] * 2, model.projector_dim or 2048]
            self.projector = Head(widths, model.bn_views, bias=False, last=nn.BatchNorm1d(widths[-1], affine=False))

    @classmethod
    def title(cls, config: Config, strategies: dict[str, Any]) -> str:
        """With replay, AdamW and frozen statistics, it is our recipe for pretrained weights."""
        others = [name for name in strategies if name not in own_keys("adapt")["strategies"]]
        replays = any(one.replays for one in strategies.values())
        is_recipe = replays and config.optimizer.name == "adamw" and config.model.frozen_statistics
        return "+".join(["adapt", *others]) if cls is SimCLR and is_recipe else super().title(config, strategies)

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"simclr": nt_xent(step.embeddings, self.options.temperature)}

    def distill(self, predicted: Tensor, target: Tensor) -> Tensor:
        new, old = (F.normalize(z, dim=-1).flatten(0, 1) for z in (predicted, target))
        logits = new @ old.T / self.options.temperature
        same = torch.arange(len(new), device=new.device)
        return (F.cross_entropy(logits, same) + F.cross_entropy(logits.T, same)) / 2


OBJECTIVES = {"simclr": SimCLR}
