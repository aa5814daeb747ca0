"""CUDA's kernels that the CPU lacks or has in another form. They are written from their formulas."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten


def cudnn_batch_norm(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *aten.native_batch_norm(x, *rest), x.new_empty(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(x: Tensor, gradient: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *weight_and_statistics, eps, _ = rest
    return aten.native_batch_norm_backward(gradient, x, *weight_and_statistics, True, eps, [True] * 3)


def batch_norm_update_stats(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return aten.batch_norm_update_stats(_accumulating(x), *rest)


def batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    mean, variance = batch_norm_update_stats(x, None, None, 0.0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    _: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    count = counts.sum()
    mean = counts @ means / count
    variance = counts @ (invstds**-2 - eps + (means - mean) ** 2) / count
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * count / (count - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, _: float
) -> Tensor:
    mean, invstd, weight, bias = _by_channel(x, mean, invstd, weight, bias)
    y = (x - mean) * invstd
    y = y if weight is None else y * weight
    return torch.empty_like(x).copy_(y if bias is None else y + bias)


def batch_norm_backward_reduce(
    dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, ...]:
    _check_same_layout(dy, x)
    others = [0, *range(2, x.ndim)]
    centred = x - _by_channel(x, mean, invstd, weight)[0]
    sum_dy = _accumulating(dy).sum(others)
    sum_dy_xmu = (dy * centred).sum(others)
    if weight is None:
        return sum_dy, sum_dy_xmu, sum_dy.new_empty(0), sum_dy.new_empty(0)
    return sum_dy, sum_dy_xmu, sum_dy_xmu * invstd, sum_dy.clone()


def batch_norm_backward_elemt(dy: Tensor, x: Tensor, *rest: Any) -> Tensor:
    _check_same_layout(dy, x)
    *statistics, counts = rest
    if counts.dtype != torch.int32:
        raise RuntimeError(f"expected scalar type Int but found {counts.dtype}")
    mean, invstd, weight, sum_dy, sum_dy_xmu = _by_channel(x, *statistics)
    dx = (dy - (sum_dy + (x - mean) * invstd**2 * sum_dy_xmu) / counts.sum()) * invstd
    return torch.empty_like(x).copy_(dx if weight is None else dx * weight)


def _accumulating(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _by_channel(x: Tensor, *vectors: Tensor | None) -> list[Any]:
    """The real kernels read these through bare pointers of the accumulation type."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    if any(v is not None and (v.dtype != dtype or v.shape != x.shape[1:2] or v.stride() != (1,)) for v in vectors):
        raise RuntimeError(f"BatchNorm's vectors must be dense, one number a channel, and of {dtype}")
    return [v if v is None else v.view(-1, *[1] * (x.ndim - 2)) for v in vectors]


def _check_same_layout(dy: Tensor, x: Tensor) -> None:
    """The real kernels would give wrong numbers without a word."""
    layouts = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    dense = any(dy.is_contiguous(memory_format=one) and x.is_contiguous(memory_format=one) for one in layouts)
    if dy.dtype != x.dtype or not dense:
        raise RuntimeError("BatchNorm's input and gradient must be dense, with one type and one layout")


def channel_shuffle(x: Tensor, groups: int) -> Tensor:
    """On CUDA it is a view, a permutation and a copy."""
    return x.view(len(x), groups, x.shape[1] // groups, -1).transpose(1, 2).reshape(x.shape)


STAND_INS: dict[OpOverload, Callable[..., Any]] = {
    aten.cudnn_batch_norm.default: cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: cudnn_batch_norm_backward,
    aten.batch_norm_update_stats.default: batch_norm_update_stats,
    aten.batch_norm_stats.default: batch_norm_stats,
    aten.batch_norm_gather_stats_with_counts.default: batch_norm_gather_stats_with_counts,
    aten.batch_norm_elemt.default: batch_norm_elemt,
    aten.batch_norm_backward_reduce.default: batch_norm_backward_reduce,
    aten.batch_norm_backward_elemt.default: batch_norm_backward_elemt,
    aten.channel_shuffle.default: channel_shuffle,
}
