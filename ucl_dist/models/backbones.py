"""Backbones by name, and the check that one will give the same features on any number of processes."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ucl_dist.config.schema import Model
from ucl_dist.errors import UserError, need, unknown

Factory = Callable[[Model], nn.Module]
AUXILIARY = ("aux1", "aux2", "AuxLogits", "aux_logits", "transform_input")  # of GoogLeNet and Inception


def factory(name: str, plugged_in: Mapping[str, Factory]) -> Factory:
    library, _, architecture = name.partition("/")
    if library == "torchvision":
        from torchvision.models import list_models

        if architecture not in list_models():
            raise unknown("torchvision model", architecture, list_models())
        return _torchvision
    if library == "timm":
        need("timm", extra="timm")
        import timm

        if not timm.is_model(architecture):
            raise unknown("timm model", architecture, timm.list_models())
        return _timm
    known = {"resnet18": _resnet, **plugged_in}
    if name not in known:
        others = f"Other networks are named as in torchvision/{name} or timm/{name}."
        raise UserError(f"{unknown('backbone', name, known)} {others}")
    return known[name]


def _resnet(spec: Model) -> nn.Module:
    from ucl_dist.models.resnet import ResNet

    return ResNet(spec)


def _torchvision(spec: Model) -> nn.Module:
    """Without its last linear layer, auxiliary heads, dropout and stochastic depth."""
    from torchvision.models import get_model
    from torchvision.ops import StochasticDepth

    net = get_model(spec.backbone.partition("/")[2], weights="DEFAULT" if spec.pretrained else None)
    for name in AUXILIARY:
        if hasattr(net, name):
            setattr(net, name, None)
    for module in net.modules():
        if isinstance(module, nn.Dropout | StochasticDepth):
            module.p = 0.0
    if last := last_linear(net):
        net.set_submodule(last, nn.Identity())
    return net


def last_linear(net: nn.Module) -> str | None:
    return next((name for name, module in reversed([*net.named_modules()]) if isinstance(module, nn.Linear)), None)


def _timm(spec: Model) -> nn.Module:
    import timm

    return timm.create_model(spec.backbone.partition("/")[2], pretrained=spec.pretrained, num_classes=0)


def build_backbone(make: Factory, spec: Model) -> nn.Module:
    try:
        return make(spec)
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
        one, other = trial(torch.cat([a, b])), trial(torch.cat([a, c]))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(f"The backbone {name} cannot take images of data.size={size}: {error}") from error
    if not isinstance(one, torch.Tensor) or one.ndim != 2:
        raise UserError(f"The backbone {name} must return one tensor of features, [images, width].")
    if not torch.equal(state, torch.get_rng_state()):
        raise UserError(f"The backbone {name} uses dropout or other randomness, which would depend on the rank.")
    if not torch.allclose(one[0], other[0], rtol=1e-4, atol=1e-6):
        raise UserError(f"The backbone {name} mixes images by other means than BatchNorm, so it cannot be split.")
    return one.shape[1]
