"""The device's tensors, as the host sees them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


def tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, tree)
    return found


def mapped(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """For a kernel's arguments or results. PyTorch's general pytrees would take longer than most kernels."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, list):
        return [mapped(function, item) for item in tree]
    if isinstance(tree, tuple):
        return tuple(mapped(function, item) for item in tree)
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return tree


def on_host(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def alike(lists: list[list[Tensor]]) -> bool:
    """Whether one kernel can walk these lists of tensors side by side."""
    return all(len({(t.shape, t.stride(), t.dtype) for t in field}) == 1 for field in zip(*lists, strict=True))
