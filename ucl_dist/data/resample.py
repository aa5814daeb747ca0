"""Cropping, resizing and blurring many images at once, each with its own parameters.

Both are separable filters: every output line is a weighted sum of a few input lines, which is what
`embedding_bag` computes. Results are planar and transposed, [crops, 3, x, y], which saves a copy.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.data.pixels import Images, upload

Taps = tuple[Tensor, Tensor]  # for each output line, input lines and their weights: [crops, lines, taps]


def resized_crops(
    images: Images, boxes: np.ndarray, flip: np.ndarray, size: int, bicubic: bool, dtype: torch.dtype
) -> Tensor:
    """Boxes are [crops, 4]: top, left, height, width. Returns [crops, 3, x, y] in [0, 1], antialiased."""
    device = images.pixels.device
    offset, _, stride = images.layout.T
    top, left, heights, widths = boxes.T
    height, width = int(heights.max()), int(widths.max())
    corner, step, last = upload(np.stack([offset + 3 * (top * stride + left), 3 * stride, heights - 1]), device)
    # Windows have the size of the largest box. What lies outside a smaller one gets no weight.
    lines = torch.arange(height, device=device).minimum(last[:, None]) * step[:, None] + corner[:, None]
    windows = images.pixels.unfold(0, 3 * width, 1).index_select(0, lines.flatten()).to(dtype)

    down, weights = _resize_taps(heights, np.zeros_like(flip), size, bicubic, device, dtype)
    across = _resize_taps(widths, flip, size, bicubic, device, dtype)
    resized = _sum_lines(windows.view(len(boxes), height, -1), (down, weights / 255))  # [crops, y, x * 3]
    columns = resized.transpose(1, 2).contiguous()  # [crops, x * 3, y]
    planes = 3 * across[0][:, None] + torch.arange(3, device=device)[:, None, None]
    taps = planes.flatten(1, 2), across[1].repeat(1, 3, 1)
    crops = _sum_lines(columns, taps).view(len(boxes), 3, size, size)
    return crops.clamp_(0, 1) if bicubic else crops


def gaussian_blur(crops: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """[crops, 3, x, y], with reflected edges."""
    size = crops.shape[-1]
    radius = min(radius, size - 1)
    offsets = torch.arange(-radius, radius + 1, device=crops.device)
    lines = size - 1 - (size - 1 - (torch.arange(size, device=crops.device)[:, None] + offsets).abs()).abs()
    kernels = torch.softmax(-0.5 * (offsets / sigma[:, None]) ** 2, dim=1).repeat_interleave(3, dim=0)
    taps = lines.expand(len(kernels), -1, -1), kernels[:, None].expand(-1, size, -1)
    planes = crops.flatten(0, 1)
    for _ in range(2):
        planes = _sum_lines(planes, taps).transpose(1, 2).contiguous()
    return planes.view_as(crops)


def _sum_lines(planes: Tensor, taps: Taps) -> Tensor:
    """[n, lines, length] to [n, output lines, length]."""
    count, lines, length = planes.shape
    first = torch.arange(count, device=planes.device)[:, None, None] * lines
    rows, weights = (taps[0] + first).flatten(0, 1), taps[1].flatten(0, 1).contiguous()
    summed = F.embedding_bag(rows, planes.view(-1, length), per_sample_weights=weights, mode="sum")
    return summed.view(count, -1, length)


def _resize_taps(
    lengths: np.ndarray, flip: np.ndarray, size: int, bicubic: bool, device: torch.device, dtype: torch.dtype
) -> Taps:
    """Pillow's filters, which widen as they shrink an image. Crops of one length share their taps."""
    kinds, kind_of = np.unique(2 * lengths + flip, return_inverse=True)
    length, flipped = (upload(values, device)[:, None, None] for values in np.divmod(kinds, 2))
    support = 2 if bicubic else 1
    count = math.ceil(2 * support * max(1, lengths.max() / size))

    scale = length.double() / size
    widen = scale.clamp(min=1)
    place = torch.arange(size, device=device)[:, None]
    centre = (torch.where(flipped == 1, size - 1 - place, place) + 0.5) * scale
    lines = (centre - support * widen + 0.5).floor().long() + torch.arange(count, device=device)
    distance = ((lines + 0.5 - centre) / widen).abs()
    if bicubic:
        near, far = (1.5 * distance - 2.5) * distance**2 + 1, -0.5 * (distance - 1) * (distance - 2) ** 2
        weights = torch.where(distance < 1, near, far * (distance < 2))
    else:
        weights = (1 - distance).clamp(min=0)
    weights = weights * ((lines >= 0) & (lines < length))
    rows = upload(kind_of, device)
    weights = (weights / weights.sum(2, keepdim=True)).to(dtype)
    return lines.clamp(min=0).minimum(length - 1).index_select(0, rows), weights.index_select(0, rows)
