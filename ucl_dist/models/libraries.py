"""The networks of torchvision and timm, as `torchvision/NAME` and `timm/NAME`."""

import torchvision
from torch import nn
from torchvision.ops import StochasticDepth

from ucl_dist.config.schema import Model
from ucl_dist.models.backbones import Backbone
from ucl_dist.runtime.errors import need, unknown

AUXILIARY = ("aux1", "aux2", "AuxLogits", "aux_logits", "transform_input")  # of GoogLeNet and Inception


def _architecture(spec: Model) -> str:
    return spec.backbone.partition("/")[2]


def _check_torchvision(spec: Model) -> None:
    if _architecture(spec) not in torchvision.models.list_models():
        raise unknown("torchvision model", _architecture(spec), torchvision.models.list_models())


def _from_torchvision(spec: Model) -> nn.Module:
    """Without its last linear layer, auxiliary heads, dropout and stochastic depth."""
    net = torchvision.models.get_model(_architecture(spec), weights="DEFAULT" if spec.pretrained else None)
    for module in net.modules():
        if isinstance(module, nn.Dropout | StochasticDepth):
            module.p = 0.0
    _remove_heads(net)
    return net


def _remove_heads(net: nn.Module) -> list[str]:
    """Returns lines of source that do the same to `model`."""
    lines = []
    for name in AUXILIARY:
        if hasattr(net, name):
            setattr(net, name, None)
            lines.append(f"model.{name} = None")
    linear = [name for name, module in net.named_modules() if isinstance(module, nn.Linear)]
    if linear:
        net.set_submodule(linear[-1], nn.Identity())
        lines.append(f"model.set_submodule({linear[-1]!r}, torch.nn.Identity())")
    return lines


def _torchvision_source(spec: Model) -> list[str]:
    net = torchvision.models.get_model(_architecture(spec))
    return [f"model = torchvision.models.get_model({_architecture(spec)!r})", *_remove_heads(net)]


def _check_timm(spec: Model) -> None:
    need("timm", extra="timm")
    import timm

    if not timm.is_model(_architecture(spec)):
        raise unknown("timm model", _architecture(spec), timm.list_models())


def _from_timm(spec: Model) -> nn.Module:
    import timm

    return timm.create_model(_architecture(spec), pretrained=spec.pretrained, num_classes=0)


def _timm_source(spec: Model) -> list[str]:
    return ["import timm", "", f"model = timm.create_model({_architecture(spec)!r}, num_classes=0)"]


BACKBONES = {
    "torchvision/": Backbone(_from_torchvision, reads=(), check=_check_torchvision, source=_torchvision_source),
    "timm/": Backbone(_from_timm, reads=(), check=_check_timm, source=_timm_source),
}
