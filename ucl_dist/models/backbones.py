"""What a backbone is, and the check that one will give the same features on any number of processes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ucl_dist.config.schema import Model
from ucl_dist.config.text import Tree, flatten
from ucl_dist.models.description import Description, Network
from ucl_dist.models.dropout import KeyedDropout
from ucl_dist.models.weight_files import State, checksum_of
from ucl_dist.models.weights import load_file
from ucl_dist.runtime.errors import UserError

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and the deviation of RGB values in [0, 1]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Backbone:
    """A kind of network. A plain function stands for one with these defaults."""

    build: Callable[[Model], nn.Module]  # from [crops, 3, size, size] to [crops, width]
    reads: tuple[str, ...] | None = None  # as a method's
    check: Callable[[Model], None] = lambda _: None  # raises a UserError for a section that it cannot build
    source: Callable[[Model], list[str]] | None = None  # lines that build it as `model` without ucl-dist, for `export`
    size_arguments: Callable[[Model, int], dict[str, object]] = lambda *_: {}  # the `args` that an input size needs
    any_size_arguments: Callable[[Model], dict[str, object]] = lambda _: {}  # and those that smaller views need
    normalisation: Callable[[Model], Normalisation | None] = lambda _: None  # of its published weights
    adapted: Callable[[State, Any], State] = lambda state, _: state  # weights of another naming or size, for a network
    framing: Callable[[Model], Tree] = lambda _: {}  # their size, crop and interpolation, as config keys
    names_weights: tuple[str, ...] = ()  # a family's only members, if each stands for its published weights
    # Adds the files from which the network's own library loads it to an export's folder.
    write_for_library: Callable[[Any, Description, Path], None] = lambda *_: None
    revision: int = 1

    def spec_of(self, network: Network) -> Model:
        """Return the network's `model` section with all the arguments that it is built with. The user's own win."""
        spec = network.model
        for_views = self.any_size_arguments(spec) if network.any_size else {}
        return spec.model_copy(update={"args": {**self.size_arguments(spec, network.size), **for_views, **spec.args}})


def architecture(spec: Model) -> str:
    """Return the name within a family such as `timm/`."""
    return spec.backbone.partition("/")[2]


def call_source(function: str, name: str, arguments: dict[str, Any]) -> str:
    return f"model = {function}({name!r}, **{arguments!r})"


def structure(network: nn.Module) -> list[tuple[str, type]]:
    """Return what changes when a method replaces the network, or any of its layers by another kind."""
    return [(name, type(module)) for name, module in network.named_modules()]


def batch_norms(network: nn.Module) -> list[_BatchNorm]:
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm)]


def build_backbone(backbone: Backbone, described: Network) -> nn.Module:
    """Build the network, with any starting weights that it names. Training and all loading go through this."""
    spec = described.model
    size = described.size
    try:
        network = backbone.build(backbone.spec_of(described))
    except (OSError, RuntimeError, TypeError, ValueError, AssertionError) as error:
        if spec.pretrained and isinstance(error, OSError | RuntimeError):
            raise UserError(
                f"Cannot load the pretrained weights of {spec.backbone} at data.size={size}: {error}\n"
                "Without a network, load them once on a machine that has one and the same home folder."
            ) from error
        raise UserError(f"Cannot build {spec.backbone} with data.size={size} and model.args: {error!r}") from error
    if spec.weights:
        if not spec.weights.is_file() or not checksum_of(spec.weights).startswith(spec.weights_checksum or ""):
            raise UserError(f"{spec.weights} has gone, or is not the file with model.weights_checksum.")
        load_file(network, spec.weights, spec.weights_prefix, backbone.adapted)
    return network


@torch.no_grad()
def takes(network: nn.Module, size: int) -> bool:
    """Return whether a network in evaluation mode runs on images of that size."""
    try:
        network(torch.zeros(1, 3, size, size, dtype=next(network.parameters()).dtype))
    except (RuntimeError, AssertionError, ValueError):
        return False
    return True


@torch.no_grad()
def any_size_keys(backbone: Backbone, network: Network) -> dict[str, object]:
    """Return the keys that smaller views need, if they change the features of full-sized images too.

    They do in a ViT whose patch does not divide the size: it then pads an image, which it would otherwise crop.
    """
    spec = network.model
    arguments = {name: value for name, value in backbone.any_size_arguments(spec).items() if name not in spec.args}
    if not arguments:
        return {}
    with torch.random.fork_rng([]):
        image = torch.randn(1, 3, network.size, network.size)
        fixed = build_backbone(backbone, network.model_copy(update={"any_size": False})).eval()
        flexible = build_backbone(backbone, network.model_copy(update={"any_size": True})).eval()
    flexible.load_state_dict(fixed.state_dict())
    are_alike = takes(fixed, network.size) and fixed(image).equal(flexible(image))
    return {} if are_alike else flatten(arguments, "model.args.")


class Trial(NamedTuple):
    width: int  # of the features
    has_dropout: bool


@torch.no_grad()
def check_backbone(backbone: nn.Module, name: str, size: int) -> Trial:
    """Refuse a backbone that is random in any way but dropout, or that mixes images in any way but BatchNorm."""
    trial = copy.deepcopy(backbone).train()
    for module in trial.modules():
        if isinstance(module, _BatchNorm):
            if module.momentum is None or not module.track_running_stats:
                raise UserError(f"The backbone {name} has BatchNorm without a momentum or running statistics.")
            module.eval()
    a, b, c = torch.randn(3, 1, 3, size, size)
    state = torch.get_rng_state()
    try:
        with KeyedDropout(None) as switched_off:
            one = trial(torch.cat([a, b]))
            other = trial(torch.cat([a, c]))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"The backbone {name} cannot take images of {size} px, by data.size or views.groups: {error}"
        ) from error
    if not isinstance(one, torch.Tensor) or one.ndim != 2:
        raise UserError(f"The backbone {name} must return one tensor of features, [images, width].")
    if not torch.equal(state, torch.get_rng_state()):
        raise UserError(
            f"The backbone {name} is random by other means than dropout and stochastic depth, such as "
            f"dropout inside fused attention. That would depend on the rank."
        )
    if not torch.allclose(one[0], other[0], rtol=1e-4, atol=1e-6):
        raise UserError(f"The backbone {name} mixes images by other means than BatchNorm, so it cannot be split.")
    if switched_off.calls and not _drops_by_row(trial, a, b):
        raise UserError(f"The backbone {name} has dropout on tensors whose first dimension is not the images.")
    return Trial(one.shape[1], switched_off.calls > 0)


def _drops_by_row(network: nn.Module, a: torch.Tensor, b: torch.Tensor) -> bool:
    outputs = []
    for images, rows in ([a, b], [0, 1]), ([b, a], [1, 0]):
        with torch.random.fork_rng([]), KeyedDropout(torch.tensor(rows)):
            outputs.append(network(torch.cat(images))[rows])
    return torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-5)
