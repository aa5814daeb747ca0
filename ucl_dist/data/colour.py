"""Colour operations on planar crops, [crops, 3, pixels] in [0, 1], in place and with factors for each crop."""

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


def turn_hue_(crops: Tensor, turn: Tensor) -> None:
    """Rotate the HSV hue by `turn` of a circle, [crops, 1, 1], without a branch on the wheel's sector."""
    red, green, blue = crops.split(1, dim=1)
    low, high = crops.amin(1, keepdim=True), crops.amax(1, keepdim=True)
    chroma = high - low
    # The way from red along the wheel, in sixths, is 1 + (g + b - r - low) / chroma, towards the larger of g, b.
    hue = (green + blue).sub_(red).sub_(low).div_(chroma.clamp(min=1e-12)).add_(1).copysign_(green - blue)
    primaries = torch.arange(3, device=crops.device, dtype=crops.dtype)[:, None] / 3
    away = torch.add(turn - primaries, hue, alpha=1 / 6, out=crops)
    # A channel is full within a sixth of a turn of its primary, and off beyond a third.
    away.sub_(away.round()).abs_().clamp_(1 / 6, 1 / 3)
    torch.addcmul(high.add_(chroma), away, chroma, value=-6, out=crops)


def solarised(crops: Tensor) -> Tensor:
    return torch.minimum(crops, 1 - crops)
