"""Cropping, resizing and blurring many images at once, each with its own parameters.

Both are separable filters: every output line is a weighted sum of a few input lines, which is what
`embedding_bag` computes. Results are planar and transposed, [crops, 3, x, y], which saves a copy.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.data.views.pixels import Images, upload

Taps = tuple[Tensor, Tensor]  # for each output line, input lines and their weights: [crops, lines, taps]


class Resizer:
    """Antialiased crops of `size`, a slice at a time. Boxes are [crops, 4]: top, left, height, width."""

    def __init__(
        self, images: Images, boxes: np.ndarray, flip: np.ndarray, size: int, bicubic: bool, dtype: torch.dtype
    ) -> None:
        self._pixels = images.pixels
        self._boxes = boxes
        self._size = size
        self._bicubic = bicubic
        device = images.pixels.device
        offset, _, stride = images.layout.T
        top, left, heights, widths = boxes.T
        # Crops of one length and direction share their taps, whichever the axis.
        kinds, kind_of = np.unique(np.append(2 * heights, 2 * widths + flip), return_inverse=True)
        self._lines, weights = _resize_taps(*np.divmod(kinds, 2), size, bicubic, device)
        self._weights = weights.to(dtype)
        places = [offset + 3 * (top * stride + left), 3 * stride, heights - 1, *np.split(kind_of, 2)]
        self._places = upload(np.stack(places), device)
        self._channels = torch.arange(3, device=device)[:, None, None]

    def __getitem__(self, rows: slice) -> Tensor:
        """Return [crops, 3, x, y] in [0, 1]."""
        height, width = self._boxes[rows, 2:].max(0).tolist()
        corner, step, last, down, across = self._places[:, rows]
        # Windows have the size of the largest box. What lies outside a smaller one gets no weight.
        starts = torch.arange(height, device=last.device).minimum(last[:, None]) * step[:, None] + corner[:, None]
        windows = self._pixels.unfold(0, 3 * width, 1).index_select(0, starts.flatten()).to(self._weights.dtype)

        lines, weights = self._taps(down, height)
        resized = _sum_lines(windows.view(len(corner), height, -1), (lines, weights / 255))  # [crops, y, x * 3]
        lines, weights = self._taps(across, width)
        planes = self._channels.add(lines[:, None], alpha=3).flatten(1, 2)
        crops = _sum_lines(_transposed(resized), (planes, weights.repeat(1, 3, 1))).unflatten(1, (3, self._size))
        return crops.clamp_(0, 1) if self._bicubic else crops

    def _taps(self, kinds: Tensor, longest: int) -> Taps:
        count = _tap_count(longest, self._size, self._bicubic)
        return self._lines.index_select(0, kinds)[..., :count], self._weights.index_select(0, kinds)[..., :count]


def gaussian_blur(crops: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blur [crops, 3, x, y], with reflected edges."""
    size = crops.shape[-1]
    radius = min(radius, size - 1)
    offsets = torch.arange(-radius, radius + 1, device=crops.device)
    lines = size - 1 - (size - 1 - (torch.arange(size, device=crops.device)[:, None] + offsets).abs()).abs()
    kernels = torch.softmax(-0.5 * (offsets / sigma[:, None]) ** 2, dim=1).repeat_interleave(3, dim=0)
    taps = lines.expand(len(kernels), -1, -1), kernels[:, None].expand(-1, size, -1)
    planes = crops.flatten(0, 1)
    for _ in range(2):
        planes = _transposed(_sum_lines(planes, taps))
    return planes.view_as(crops)


def _sum_lines(planes: Tensor, taps: Taps) -> Tensor:
    """Resample [n, lines, length] to [n, output lines, length]."""
    count, lines, length = planes.shape
    first = torch.arange(count, device=planes.device)[:, None, None] * lines
    rows = (taps[0] + first).flatten(0, 1)
    weights = taps[1].flatten(0, 1).contiguous()
    summed = F.embedding_bag(rows, planes.view(-1, length), per_sample_weights=weights, mode="sum")
    return summed.view(count, -1, length)


def _transposed(planes: Tensor) -> Tensor:
    """Swap the last two of three axes. A shuffle of channels is the one batched transpose that uses SIMD."""
    count, lines, length = planes.shape
    channels = planes.view(count, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(channels, lines).view(count, length, lines)


def _tap_count(length: int, size: int, bicubic: bool) -> int:
    return math.ceil((4 if bicubic else 2) * max(1, length / size))


def _resize_taps(lengths: np.ndarray, flip: np.ndarray, size: int, bicubic: bool, device: torch.device) -> Taps:
    """Follow Pillow's filters, which widen as they shrink an image."""
    length, flipped = upload(np.stack([lengths, flip]), device)[..., None, None]
    support = 2 if bicubic else 1
    count = _tap_count(lengths.max(), size, bicubic)

    scale = length.double() / size
    widen = scale.clamp(min=1)
    place = torch.arange(size, device=device)[:, None]
    centre = (torch.where(flipped == 1, size - 1 - place, place) + 0.5) * scale
    lines = (centre - support * widen + 0.5).floor().long() + torch.arange(count, device=device)
    distance = ((lines + 0.5 - centre) / widen).abs()
    if bicubic:
        near = (1.5 * distance - 2.5) * distance**2 + 1
        far = -0.5 * (distance - 1) * (distance - 2) ** 2
        weights = torch.where(distance < 1, near, far * (distance < 2))
    else:
        weights = (1 - distance).clamp(min=0)
    weights = weights * ((lines >= 0) & (lines < length))
    return lines.clamp(min=0).minimum(length - 1), weights / weights.sum(2, keepdim=True)
