"""What a backbone is, and the check that one will give the same features on any number of processes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ucl_dist.config.schema import Model
from ucl_dist.runtime.errors import UserError


@dataclass(frozen=True)
class Backbone:
    """A kind of network. A plain function stands for one with these defaults."""

    build: Callable[[Model], nn.Module]  # from [crops, 3, size, size] to [crops, width]
    reads: tuple[str, ...] | None = None  # as a method's
    check: Callable[[Model], None] = lambda _: None  # raises a UserError for a section that it cannot build
    source: Callable[[Model], list[str]] | None = None  # lines that build it as `model` without ucl-dist, for `export`
    revision: int = 1


def structure(network: nn.Module) -> list[tuple[str, type]]:
    """Changes when a method replaces the network, or any of its layers by another kind."""
    return [(name, type(module)) for name, module in network.named_modules()]


def build_backbone(backbone: Backbone, spec: Model) -> nn.Module:
    try:
        return backbone.build(spec)
    except (OSError, RuntimeError) as error:
        if not spec.pretrained:
            raise
        raise UserError(
            f"Cannot load the pretrained weights of {spec.backbone}: {error}\n"
            "Load them once on a machine with a network and the same home folder, which caches them."
        ) from error


@torch.no_grad()
def feature_width(backbone: nn.Module, name: str, size: int) -> int:
    """Refuses a backbone that is random, or that mixes images in any way but BatchNorm."""
    trial = copy.deepcopy(backbone).train()
    for module in trial.modules():
        if isinstance(module, _BatchNorm):
            if module.momentum is None or not module.track_running_stats:
                raise UserError(f"The backbone {name} has BatchNorm without a momentum or running statistics.")
            module.eval()
    a, b, c = torch.randn(3, 1, 3, size, size)
    state = torch.get_rng_state()
    try:
        one = trial(torch.cat([a, b]))
        other = trial(torch.cat([a, c]))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"The backbone {name} cannot take images of data.size={size}: {error}") from error
    if not isinstance(one, torch.Tensor) or one.ndim != 2:
        raise UserError(f"The backbone {name} must return one tensor of features, [images, width].")
    if not torch.equal(state, torch.get_rng_state()):
        raise UserError(f"The backbone {name} uses dropout or other randomness, which would depend on the rank.")
    if not torch.allclose(one[0], other[0], rtol=1e-4, atol=1e-6):
        raise UserError(f"The backbone {name} mixes images by other means than BatchNorm, so it cannot be split.")
    return one.shape[1]
