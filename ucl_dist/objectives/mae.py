"""Masked autoencoders (He et al., 2022)."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.schema import ObjectiveOptions
from ucl_dist.config.section import Count
from ucl_dist.data.views.draws import Draws
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.models.tokens import Tokens, picked
from ucl_dist.objectives.objective import Objective
from ucl_dist.runtime.errors import UserError

HEAD_WIDTH = 32


class MAEOptions(ObjectiveOptions):
    masked: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """The share of a crop's patches that the encoder does not see."""
    depth: Count = 8
    """The decoder's blocks. Its width is `model.projector_hidden`, a multiple of 32 that is 512 by default."""
    normalised: bool = True
    """Whether each patch's pixels are standardised before they are predicted."""


def positions(side: int, width: int) -> Tensor:
    """Return [side * side, width]: sines and cosines of each patch's column, and then of its row."""
    angles = torch.arange(side).double()[:, None] * 1e4 ** -(torch.arange(width // 4).double() / (width // 4))
    waves = torch.cat([angles.sin(), angles.cos()], 1).float()
    return torch.cat([waves.repeat(side, 1), waves.repeat_interleave(side, 0)], 1)


class MAE(Objective):
    """L = the mean squared error of the masked patches' pixels, which a decoder predicts from the others' tokens."""

    Options = MAEOptions
    views = (1, None)
    per_image = True
    reads = ("model.projector_hidden",)
    positions: Tensor

    def __init__(self, options: MAEOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        tokens = Tokens(learner.backbone)
        size = learner.config.data.size
        width = learner.config.model.projector_hidden or 512
        self.seen = int((size // tokens.patch) ** 2 * (1 - options.masked))
        if size % tokens.patch or not self.seen:
            raise UserError(f"Cannot use MAE: data.size={size} must be whole patches of {tokens.patch}, some unmasked.")
        self.embed = nn.Linear(tokens.width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.register_buffer("positions", positions(size // tokens.patch, width), persistent=False)
        self.blocks = nn.Sequential(*(_block(width) for _ in range(options.depth)))
        self.predict = nn.Sequential(nn.LayerNorm(width, 1e-6), nn.Linear(width, 3 * tokens.patch**2))
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        if config.views.spans(config.data.size)[-1].size < config.data.size:
            return "its decoder takes views of one size"
        if (config.model.projector_hidden or 512) % HEAD_WIDTH:
            return f"its decoder's width, model.projector_hidden, must be a multiple of {HEAD_WIDTH}"
        return super().refusal(config, objective)

    def encode(self, backbone: nn.Module, crops: Tensor, draws: Draws) -> tuple[Tensor, dict[str, Tensor]]:
        tokens = Tokens(backbone)
        order = draws.permutation("mask", len(self.positions))
        features, latent = tokens(crops, keep=order[:, : self.seen])
        # Attention ignores the order of its tokens, so they stay shuffled, with the masked ones last.
        leading, seen = self.embed(latent).tensor_split([-self.seen], dim=1)
        masked = order[:, self.seen :]
        inputs = [leading, seen + self.positions[order[:, : self.seen]], self.mask_token + self.positions[masked]]
        predicted = self.predict(self.blocks(torch.cat(inputs, 1))[:, -masked.shape[1] :])
        target = picked(tokens.patches(crops), masked).to(self.positions.dtype)
        if self.options.normalised:
            target = (target - target.mean(-1, keepdim=True)) / (target.var(-1, keepdim=True) + 1e-6).sqrt()
        return features, {"error": (predicted - target).square().mean((1, 2))}

    def loss(self, step: Step) -> dict[str, Tensor]:
        return {"mae": step.per_crop["error"].mean()}


def _block(width: int) -> nn.Module:
    return nn.TransformerEncoderLayer(
        width, width // HEAD_WIDTH, 4 * width, 0.0, "gelu", 1e-6, batch_first=True, norm_first=True
    )


OBJECTIVES = {"mae": MAE}
