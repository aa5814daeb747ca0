"""Colour operations on planar crops, [crops, 3, pixels] in [0, 1], in place and with factors for each crop."""

import numpy as np
import torch
from torch import Tensor

LUMA = (0.2989, 0.587, 0.114)


def luma(crops: Tensor) -> Tensor:
    """[crops, 1, pixels]."""
    red, green, blue = crops.split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def blend_(crops: Tensor, factor: Tensor, to_gray: Tensor, to_mean: Tensor) -> None:
    """factor * x + to_gray * gray + to_mean * mean(gray), clamped. Each factor is [crops, 1, 1].

    Brightness, saturation and contrast are all of this form, so one pass applies a different one to each crop.
    """
    gray = luma(crops)
    mean = gray.mean(2, keepdim=True)
    torch.addcmul(gray.mul_(to_gray).add_(mean * to_mean), crops, factor, out=crops).clamp_(0, 1)


def hue_offsets(turns: np.ndarray) -> np.ndarray:
    """For turns of the hue in circles: the short way from each primary to the turned red, in sixths. [crops, 3, 1]."""
    return ((6 * turns[:, None] - [0, 2, 4] + 3) % 6 - 3)[..., None]


def turn_hue_(crops: Tensor, offsets: Tensor) -> None:
    """Rotate the HSV hue by `hue_offsets`, with no division and no branch on the wheel's sector."""
    red, green, blue = crops.split(1, dim=1)
    low, high = torch.minimum(green, blue).clamp_(max=red), torch.maximum(green, blue).clamp_(min=red)
    chroma, side = high - low, green - blue
    # On a wheel that is six chromas round, the way from red is g + b - r - low + chroma, towards the larger of g, b.
    way = torch.copysign(green.add_(blue).sub_(red).sub_(low).add_(chroma), side, out=side)
    # A channel is `low` within one chroma of the point opposite its primary, and `high` beyond two.
    from_opposite = torch.addcmul(way, offsets, chroma, out=crops).abs_().sub_(chroma, alpha=3).abs_()
    from_opposite.add_(torch.sub(low, chroma, out=way)).clamp_(low, high)


def solarised(crops: Tensor) -> Tensor:
    return torch.minimum(crops, 1 - crops)
