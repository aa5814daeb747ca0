"""An objective's own pass over crops, which each rank runs on its rows in the place of the backbone."""

from typing import Any

import torch
from torch import Tensor, nn

from ucl_dist.data.views.draws import Draws
from ucl_dist.runtime.errors import UserError


class CropPass(nn.Module):
    """Maps crops to [crops, width + values]: the features, and then the numbers that `objective.encode` names."""

    def __init__(self, backbone: nn.Module, objective: Any) -> None:
        super().__init__()
        self.backbone = backbone
        self.objective = objective
        self.names: list[str] = []

    def forward(self, crops: Tensor, keys: Tensor | None = None) -> Tensor:
        """A trial has no `keys`, and gives all crops the same draws."""
        keys = torch.zeros(len(crops), dtype=torch.int64, device=crops.device) if keys is None else keys
        features, values = self.objective.encode(self.backbone, crops, Draws(keys, "objective"))
        if any(value.shape != (len(crops),) for value in values.values()):
            raise UserError("An objective's `encode` must give one number for each crop under each name.")
        self.names = list(values)
        dtype = torch.promote_types(features.dtype, torch.float32)
        return torch.cat([features.to(dtype), *(value.to(dtype)[:, None] for value in values.values())], 1)
