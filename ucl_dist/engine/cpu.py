"""What training and scoring on a CPU need."""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_USUAL_TRIM_THRESHOLD = 128 * 1024
_USUAL_MMAP_MAX = 65536


def keep_freed_memory(keep: bool) -> None:
    """glibc hands every large tensor back to the kernel, and each step then faults the same pages in again.

    Keeping them makes small networks a quarter faster. The gaps in the heap cost memory, so a run that
    is short of it does without.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0 if keep else _USUAL_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else _USUAL_TRIM_THRESHOLD)


def avoid_narrow_strides(conv: nn.Conv2d) -> None:
    """Subsample before a strided 1 x 1 convolution of few channels, which computes the same.

    With channels-last input narrower than a vector register, oneDNN's kernel for its weight gradient
    gives wrong values and writes past its buffer (seen in PyTorch 2.14).
    """
    if conv.kernel_size == (1, 1) and conv.stride != (1, 1) and conv.padding == (0, 0) and conv.in_channels < 16:
        down, across = conv.stride

        def subsample(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0][:, :, ::down, ::across]

        conv.stride = (1, 1)
        conv.register_forward_pre_hook(subsample)


def avoid_single_columns(conv: nn.Conv2d) -> None:
    """Give a strided convolution a column of zeros beside an input one pixel wide, which computes the same.

    In bf16, oneDNN's weight gradient for such an input has arbitrary values (seen in PyTorch 2.14, with AVX-512).
    A ResNet with ImageNet's stem comes to one pixel on crops of 16.
    """
    centred = conv.padding_mode == "zeros" and conv.padding[1] == (conv.kernel_size[1] - 1) * conv.dilation[1] / 2
    if centred and conv.stride[1] > 1 and _widen not in conv._forward_pre_hooks.values():
        conv.register_forward_pre_hook(_widen)


def _widen(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return F.pad(inputs[0], (0, 1)) if inputs[0].shape[-1] == 1 else inputs[0]


class LinearAsConvolution(TorchFunctionMode):
    """Within it, a linear layer over an image's tokens runs as a 1 x 1 convolution, which computes the same.

    In fp32, PyTorch gives a linear layer to MKL and a convolution to oneDNN. On AMD's processors MKL is much slower.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_linear if func is F.linear else func)(*args, **(kwargs or {}))


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if input.dim() < 3 or weight.dim() != 2 or not input.numel():
        return F.linear(input, weight, bias)
    column = input.flatten(1, -2).unsqueeze(2).permute(0, 3, 1, 2)  # channels-last, so nothing is copied
    output = F.conv2d(column, weight[:, :, None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1).contiguous()
