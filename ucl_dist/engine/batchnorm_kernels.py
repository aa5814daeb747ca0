"""BatchNorm in four kernels, between which statistics can be summed over ranks or over parts of a batch.

A GPU has a fused kernel for each, those of PyTorch's SyncBatchNorm. A CPU and the compiler get the same
arithmetic from ordinary operators. `x` is [rows, channels, ...], and every vector is [channels].
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

MOST_VALUES = 2**31 - 2  # beyond 32-bit indices, PyTorch falls back to a kernel that leaves most of a GPU idle


class GradientSums(NamedTuple):
    """Over some rows, with dy the gradient of the layer's output."""

    dy: Tensor
    dy_centred: Tensor  # of dy * (x - mean)
    weight: Tensor  # the parameters' gradients
    bias: Tensor


def is_fused(x: Tensor) -> bool:
    return x.is_cuda and not torch.compiler.is_compiling()


def is_too_large(x: Tensor) -> bool:
    return is_fused(x) and x.numel() > MOST_VALUES


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, in at least fp32."""
    if not is_fused(x):
        x = x.to(torch.promote_types(x.dtype, torch.float32))
    if torch.compiler.is_compiling():
        variance, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
        return mean, variance
    return torch.batch_norm_update_stats(x, None, None, 0.0)


def normalised(x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if is_fused(x):
        return torch.batch_norm_elemt(x, weight, bias, mean, invstd, 0.0)
    return _affine(x, mean, invstd * weight, bias)


def gradient_sums(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor) -> GradientSums:
    if is_fused(x):
        return GradientSums(*torch.batch_norm_backward_reduce(dy, x, mean, invstd, weight, True, True, True))
    wanted = [False, True, True]
    _, to_weight, to_bias = torch.ops.aten.native_batch_norm_backward(
        dy, x, weight, None, None, mean, invstd, True, 0.0, wanted
    )
    return GradientSums(to_bias, to_weight / invstd, to_weight, to_bias)


def input_gradient(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor, sums: Tensor, count: int
) -> Tensor:
    """`sums` holds `GradientSums.dy` and `dy_centred` over the whole group, which has `count` values a channel."""
    if is_fused(x) and count < 2**31:
        return torch.batch_norm_backward_elemt(dy, x, mean, invstd, weight, sums[0], sums[1], _int32(count, x.device))
    scale = invstd * weight
    mean_dy, mean_dy_centred = sums / count
    through_statistics = _affine(x, mean, -scale * invstd * invstd * mean_dy_centred, -scale * mean_dy)
    return through_statistics.addcmul_(dy, _by_channel(scale, x))


def dense(tensor: Tensor, like: Tensor) -> Tensor:
    """Take the layout of `like`. The fused kernels walk a gradient as they walk the input, and do not check."""
    channels_last = like.ndim == 4 and like.stride(1) == 1
    return tensor.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def _affine(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """(x - mean) * scale + shift, in one pass and in the type of `x`."""
    if torch.compiler.is_compiling():
        # Not x - mean: the backward pass has that too, and the compiler would store it for both, in fp32.
        offset = -mean * scale if shift is None else shift - mean * scale
        return (x * _by_channel(scale, x) + _by_channel(offset, x)).to(x.dtype)
    return torch.native_batch_norm(x, scale, shift, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


@cache
def _int32(count: int, device: torch.device) -> Tensor:
    """The result is kept for good, since a CUDA graph may read it."""
    return torch.full((1,), count, dtype=torch.int32, device=device)
