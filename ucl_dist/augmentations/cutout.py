"""Cutout (DeVries and Taylor, 2017)."""

import torch
from torch import Tensor

from ucl_dist.config.section import Count, Share
from ucl_dist.config.views import Views
from ucl_dist.data.views.augmentation import Augmentation
from ucl_dist.data.views.draws import Draws


class Cutout(Augmentation):
    """Paints squares in the mean colour. Any pixel may be a square's centre, so a square may reach past the edge."""

    side: Share = 0.5
    """A square's side, as a share of the crop's."""
    holes: Count = 1
    """Squares in each crop."""

    def __call__(self, crops: Tensor, draws: Draws, views: Views) -> Tensor:
        size = crops.shape[-1]
        half = round(self.side * size) // 2
        centres = (draws.uniform("centres", self.holes, 2, 1) * size).floor()
        offsets = torch.arange(size, device=crops.device) - centres
        rows, columns = ((offsets >= -half) & (offsets < half)).unbind(2)  # each is [crops, holes, size]
        is_cut = (rows[..., :, None] & columns[..., None, :]).any(1, keepdim=True)
        return torch.where(is_cut, self.per_channel(views.mean, crops), crops)


AUGMENTATIONS = {"cutout": Cutout}
