"""A backbone's blocks, found from its structure alone, so that only the last of them need train."""

from collections import defaultdict

from torch import nn

STACKS = (nn.Sequential, nn.ModuleList)


def blocks(network: nn.Module) -> list[nn.Module]:
    """Return the units that the network repeats, such as residual or transformer blocks, in order.

    They are the most numerous kind of module in its stacks that holds half of its weights. In a network with no such
    kind, they are its convolutions and linear layers.
    """
    stacked = {item for stack in network.modules() if isinstance(stack, STACKS) for item in stack}
    kinds = defaultdict[type, list[nn.Module]](list)
    for module in network.modules():
        if module in stacked and not isinstance(module, STACKS) and any(True for _ in module.children()):
            kinds[type(module)].append(module)
    large = [alike for alike in kinds.values() if 2 * sum(map(_size, alike)) >= _size(network)]
    layers: list[nn.Module] = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    return max(large, key=len, default=layers)


def freeze_all_but_last(network: nn.Module, count: int) -> None:
    """Freeze all that comes before the last `count` blocks. A network with fewer blocks trains whole."""
    found = blocks(network)
    if count > len(found):
        return
    for module in network.modules():
        if module is found[-count]:
            return
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
