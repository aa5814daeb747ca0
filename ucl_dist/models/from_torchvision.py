"""torchvision's networks, as `torchvision/NAME`."""

import torchvision
from torch import nn
from torchvision.models import SqueezeNet
from torchvision.models.vision_transformer import interpolate_embeddings
from torchvision.ops import StochasticDepth

from ucl_dist.config.schema import Model
from ucl_dist.config.text import Tree
from ucl_dist.models.backbones import IMAGENET, Backbone, Normalisation, architecture, call_source
from ucl_dist.models.preprocessors import framing_keys
from ucl_dist.models.weights import State, load_whole
from ucl_dist.runtime.errors import unknown

AUXILIARY = ("aux1", "aux2", "AuxLogits", "aux_logits", "transform_input")  # of GoogLeNet and Inception


def _check(spec: Model) -> None:
    names = torchvision.models.list_models(torchvision.models)
    if architecture(spec) not in names:
        raise unknown("torchvision model", architecture(spec), names)


def _size_arguments(spec: Model, size: int) -> dict[str, object]:
    if architecture(spec).startswith("vit_"):
        return {"image_size": size}
    return {"input_size": [size, size]} if architecture(spec).startswith("maxvit_") else {}


def _published(spec: Model) -> torchvision.models.WeightsEnum:
    return torchvision.models.get_model_weights(architecture(spec)).DEFAULT


def _normalisation(spec: Model) -> Normalisation:
    # What their `transform_input` turns ImageNet's normalisation into.
    if architecture(spec) in ("googlenet", "inception_v3"):
        return (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
    steps = _published(spec).transforms()
    return (tuple(steps.mean), tuple(steps.std)) if hasattr(steps, "mean") else IMAGENET


def _framing(spec: Model) -> Tree:
    steps = _published(spec).transforms()
    crop = steps.crop_size[0] / steps.resize_size[0]
    return framing_keys({"input_size": steps.crop_size, "crop_pct": crop, "interpolation": steps.interpolation.value})


def _build(spec: Model) -> nn.Module:
    """Build it without classifier or auxiliary heads, and with dropout only if an argument asks."""
    resized = spec.pretrained and "image_size" in spec.args  # the builder would put the published size back
    weights = _published(spec) if spec.pretrained and not resized else None
    net = torchvision.models.get_model(architecture(spec), weights=weights, **spec.args)
    for kind, argument in (nn.Dropout, "dropout"), (StochasticDepth, "stochastic_depth_prob"):
        for module in net.modules():
            if isinstance(module, kind) and argument not in spec.args:
                module.p = 0.0
    _remove_heads(net, spec)
    if resized:
        load_whole(net, _adapted(_published(spec).get_state_dict(check_hash=True), net), spec.backbone)
    return net


def _adapted(state: State, net: nn.Module) -> State:
    """Return a ViT's position embeddings, at its size."""
    return interpolate_embeddings(net.image_size, net.patch_size, state)


def _remove_heads(net: nn.Module, spec: Model) -> list[str]:
    """Return lines of source that do the same to `model`."""
    lines = []
    for name in AUXILIARY:
        if hasattr(net, name):
            setattr(net, name, None)
            lines.append(f"model.{name} = None")
    head = [name for name, module in net.named_modules() if isinstance(module, nn.Linear)][-1:]
    if isinstance(net, SqueezeNet) and "num_classes" not in spec.args:
        head = ["classifier.1"]  # a convolution
    for name in head:
        net.set_submodule(name, nn.Identity())
        lines.append(f"model.set_submodule({name!r}, torch.nn.Identity())")
    return lines


def _source(spec: Model) -> list[str]:
    net = torchvision.models.get_model(architecture(spec), **spec.args)
    return [call_source("torchvision.models.get_model", architecture(spec), spec.args), *_remove_heads(net, spec)]


BACKBONES = {
    "torchvision/": Backbone(
        _build,
        reads=("model.args",),
        check=_check,
        source=_source,
        size_arguments=_size_arguments,
        normalisation=_normalisation,
        adapted=_adapted,
        framing=_framing,
    )
}
