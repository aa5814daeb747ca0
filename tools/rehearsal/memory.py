"""The device's tensors, as the host sees them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def on_host(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def alike(lists: list[list[Tensor]]) -> bool:
    """Whether one kernel can walk these lists of tensors side by side."""
    return all(len({(t.shape, t.stride(), t.dtype) for t in column}) == 1 for column in zip(*lists, strict=True))
