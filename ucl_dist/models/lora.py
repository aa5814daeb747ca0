"""Low-rank adapters (Hu et al., 2022): a layer's weight is W + scale B A, of which only A and B are trained.

An adapted layer keeps its kind and its tensors' names. Its attribute `weight` gives the sum, so a network that reads
the weight and never calls the layer is adapted too.
"""

import copy
import math
from functools import cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
State = dict[str, Tensor]

WEIGHTS: dict[type, str] = {nn.Linear: "weight", nn.Conv2d: "weight", nn.MultiheadAttention: "in_proj_weight"}
ADAPTER = ("lora_a", "lora_b", "lora_scale")


def weight_name(layer: nn.Module) -> str | None:
    """Return the name of the layer's trained matrix or kernel, if it has one that can be adapted."""
    name = next((name for kind, name in WEIGHTS.items() if isinstance(layer, kind)), "")
    weight = layer._parameters.get(name)
    return name if weight is not None and weight.requires_grad else None


def adapt(layer: Any, name: str, rank: int, scale: float) -> None:
    """B starts at zero, so the layer computes what it did."""
    weight = getattr(layer, name).requires_grad_(False)
    layer.lora_a = nn.Parameter(nn.init.kaiming_uniform_(weight.new_empty(rank, weight[0].numel()), math.sqrt(5)))
    layer.lora_b = nn.Parameter(weight.new_zeros(len(weight), rank))
    layer.register_buffer("lora_scale", weight.new_full([1], scale))
    layer.__class__ = _adapted(layer.__class__, name)


@torch.no_grad()
def merged(network: M) -> M:
    """Return a copy with plain layers that compute the same, or the network itself if it has no adapter."""
    if not any(hasattr(layer, "lora_of") for layer in network.modules()):
        return network
    network = copy.deepcopy(network)
    layers: list[Any] = [layer for layer in network.modules() if hasattr(layer, "lora_of")]
    for layer in layers:
        layer._parameters[layer.lora_of].copy_(getattr(layer, layer.lora_of))
        layer.__class__ = layer.__class__.__base__
        for name in ADAPTER:
            delattr(layer, name)
    return network


def carried_over(stored: State, own: State) -> State:
    """Return the `stored` state for a network with other adapters or none, whose own state is `own`."""
    state = dict(stored)
    for prefix in [key.removesuffix("lora_a") for key in stored if key.endswith("lora_a")]:
        a, _, scale = keys = [prefix + name for name in ADAPTER]
        if a not in own or own[a].shape != stored[a].shape or not own[scale].cpu().equal(stored[scale].cpu()):
            weight = next(prefix + name for name in WEIGHTS.values() if prefix + name in stored)
            state[weight] = _sum(stored[weight], *map(state.pop, keys))
    return {**{key: tensor for key, tensor in own.items() if key.endswith(ADAPTER)}, **state}


def _sum(weight: Tensor, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return weight + (scale * (b @ a)).view(weight.shape)


def _linear(layer: Any, x: Tensor) -> Tensor:
    """Go through A and then B, which spares the gradient of the whole matrix."""
    change = F.linear(F.linear(x, layer.lora_a), layer.lora_scale * layer.lora_b)
    return F.linear(x, layer._parameters["weight"], layer.bias) + change


@cache
def _adapted(kind: type, name: str) -> type:
    weight = property(lambda layer: _sum(layer._parameters[name], layer.lora_a, layer.lora_b, layer.lora_scale))
    members = {name: weight, "lora_of": name, "__module__": kind.__module__}
    return type(f"LoRA{kind.__name__}", (kind,), {**members, "forward": _linear} if kind is nn.Linear else members)
