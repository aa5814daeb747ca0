"""Colour operations on planar crops in [0, 1], in place and with factors for each crop."""

import numpy as np
import torch
from torch import Tensor

from ucl_dist.config.views import Views
from ucl_dist.data.views.pixels import upload
from ucl_dist.data.views.recipes import HUE, Recipes

LUMA = (0.2989, 0.587, 0.114)


class Colouring:
    """For recipes that are sorted by `hue_place`. Each call takes the crops of some `rows`, [crops, 3, x, y]."""

    def __init__(self, recipes: Recipes, views: Views, device: torch.device, dtype: torch.dtype) -> None:
        self._recipes = recipes
        self._bounds = np.searchsorted(recipes.hue_place, range(5))
        self._blends = upload(recipes.blends.transpose(1, 2, 0)[..., None, None], device, dtype)
        self._offsets = upload(hue_offsets(recipes.amount[:, HUE])[..., None], device, dtype)
        self._scale, self._shift = upload(normalisation(views)[..., None, None], device, dtype)

    def before_blur(self, crops: Tensor, rows: slice) -> Tensor:
        """Apply jitter and grayscale."""
        bounds = (self._bounds - rows.start).clip(0, len(crops)).tolist()
        planes = crops.flatten(2)
        for place in range(4):
            start = bounds[place]
            stop = bounds[place + 1]
            if start < stop:
                _turn_hue_(planes[start:stop], self._offsets[rows][start:stop])
            if place < 3 and bounds[4]:
                _blend_(planes[: bounds[4]], *self._blends[place, :, rows.start : rows.start + bounds[4]])
        some = chosen(self._recipes.grayscale[rows], crops.device)
        if some is not None:
            crops[some] = _luma(crops[some])
        return crops

    def after_blur(self, crops: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
        """Solarise and normalise, to [crops, y, x, 3]."""
        some = chosen(self._recipes.solarise[rows], crops.device)
        if some is not None:
            crops[some] = solarised(crops[some])
        count, _, width, height = crops.shape
        pixels = crops.new_empty(count, height, width, 3, dtype=dtype)
        return pixels.copy_(crops.mul_(self._scale).add_(self._shift).permute(0, 3, 2, 1))


def chosen(mask: np.ndarray, device: torch.device) -> Tensor | slice | None:
    """Return an index for the rows of `mask`, if it has any."""
    rows = np.flatnonzero(mask)
    if len(rows) == 0:
        return None
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else upload(rows, device)


def normalisation(views: Views) -> np.ndarray:
    """Return each channel's scale, and its shift: [2, 3]."""
    return np.array([(1, 1, 1), np.negative(views.mean)]) / views.std


def _luma(crops: Tensor) -> Tensor:
    red, green, blue = crops.split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _blend_(crops: Tensor, factor: Tensor, to_gray: Tensor, to_mean: Tensor) -> None:
    """factor * x + to_gray * gray + to_mean * mean(gray), clamped. Each factor is [crops, 1, 1]."""
    gray = _luma(crops)
    mean = gray.mean(2, keepdim=True)
    rest = torch.addcmul(mean * to_mean, gray, to_gray, out=gray)
    torch.addcmul(rest, crops, factor, out=crops).clamp_(0, 1)


def hue_offsets(turns: np.ndarray) -> np.ndarray:
    """For turns of the hue in circles: the short way from each primary to the turned red, in sixths. [crops, 3]."""
    return (6 * turns[:, None] - [0, 2, 4] + 3) % 6 - 3


def _turn_hue_(crops: Tensor, offsets: Tensor) -> None:
    """Rotate the HSV hue by `hue_offsets`, with no division and no branch on the wheel's sector."""
    red, green, blue = crops.split(1, dim=1)
    low = torch.minimum(green, blue).clamp_(max=red)
    high = torch.maximum(green, blue).clamp_(min=red)
    chroma = high - low
    side = green - blue
    # On a wheel that is six chromas round, the way from red is g + b - r - low + chroma, towards the larger of g, b.
    way = torch.copysign(green.add_(blue).sub_(red).sub_(low).add_(chroma), side, out=side)
    # A channel is `low` within one chroma of the point opposite its primary, and `high` beyond two.
    from_opposite = torch.addcmul(way, offsets, chroma, out=crops).abs_().sub_(chroma, alpha=3).abs_()
    from_opposite.add_(torch.sub(low, chroma, out=way)).clamp_(low, high)


def solarised(crops: Tensor) -> Tensor:
    return torch.minimum(crops, 1 - crops)
