"""LoRA (Hu et al., 2022)."""

import re
from typing import Annotated

from pydantic import AfterValidator

from ucl_dist.config.schema import Options, regular_expression
from ucl_dist.config.section import Count, Positive
from ucl_dist.engine.learner import Learner
from ucl_dist.models import lora
from ucl_dist.runtime.errors import UserError
from ucl_dist.strategies.strategy import Strategy


class LoRAOptions(Options):
    rank: Count = 8
    """The rank of each adapter."""
    alpha: Positive = 8.0
    """An adapter's product is multiplied by this over the rank."""
    layers: Annotated[str, AfterValidator(regular_expression)] | None = None
    """A regular expression, such as `qkv`, for the names of the layers to adapt. Default: all that have a matrix."""


class LoRA(Strategy):
    """The backbone is frozen, and its linear layers and convolutions get adapters. A saved encoder has them merged."""

    Options = LoRAOptions
    copies_backbone = True
    order = 5

    @classmethod
    def change_backbone(cls, options: LoRAOptions, learner: Learner) -> None:
        layers = [layer for name, layer in learner.backbone.named_modules() if re.search(options.layers or "", name)]
        weights = {layer: name for layer in layers if (name := lora.weight_name(layer))}
        if not weights:
            raise UserError("Cannot use lora: no trained linear layer or convolution has a name that it looks for.")
        learner.backbone.requires_grad_(False)
        for layer, name in weights.items():
            lora.adapt(layer, name, options.rank, options.alpha / options.rank)


STRATEGIES = {"lora": LoRA}
