"""timm's networks, as `timm/NAME`."""

import re
import sys
from typing import Any

from torch import nn

from ucl_dist.config.schema import Model
from ucl_dist.config.text import Tree
from ucl_dist.models.backbones import IMAGENET, Backbone, Normalisation, architecture, call_source
from ucl_dist.models.preprocessors import framing_keys
from ucl_dist.models.weight_files import State, read_tensors
from ucl_dist.runtime.errors import UserError, need, unknown

# Words in the name or the keys of a checkpoint whose method trains with ImageNet's normalisation.
SELF_SUPERVISED = re.compile(r"(?<![a-z])(dino|mae(?![a-z])|moco|ibot|teacher|student|momentum|decoder_pred)")


def _check(spec: Model) -> None:
    need("timm", extra="timm")
    import timm

    if not timm.is_model(architecture(spec)):
        raise unknown("timm model", architecture(spec), timm.list_models())
    _published(spec)


def _published(spec: Model) -> Any:
    import timm

    try:
        return timm.models.get_pretrained_cfg(architecture(spec))
    except RuntimeError as error:  # a tag that the architecture does not have
        raise UserError(f"model.backbone={spec.backbone}: {error}") from error


def _size_arguments(spec: Model, size: int) -> dict[str, object]:
    published = _published(spec)
    is_needed = published and published.fixed_input_size and tuple(published.input_size[1:]) != (size, size)
    return {"img_size": size} if is_needed else {}


def any_size_arguments(spec: Model) -> dict[str, object]:
    """ViTs then resize their position embeddings for each input."""
    import timm

    is_vit = timm.models.is_model_in_modules(architecture(spec), ["vision_transformer", "deit", "eva"])
    return {"dynamic_img_size": True, "dynamic_img_pad": True} if is_vit else {}


def _normalisation(spec: Model) -> Normalisation:
    """Return that of the named tag. An architecture's tags may differ, and a file need not be of the default one."""
    import timm

    published = _published(spec)
    own = (tuple(published.mean), tuple(published.std)) if published else IMAGENET
    if own == IMAGENET or not spec.weights or "." in architecture(spec):
        return own
    if SELF_SUPERVISED.search(" ".join([spec.weights.name.lower(), *read_tensors(spec.weights)])):
        return IMAGENET
    tags = timm.list_pretrained(f"{architecture(spec)}.*")
    others = [tag for tag in tags if tuple(timm.models.get_pretrained_cfg(tag).mean) == IMAGENET[0]]
    if others:
        raise UserError(
            f"{spec.weights} does not record its normalisation, and {spec.backbone} is published with more than one.\n"
            f"For ImageNet's, as DINO, MAE and DeiT have it, set model.backbone=timm/{others[0]}. For a mean of "
            f"{own[0][0]:g}, set model.backbone={spec.backbone}.{published.tag}. Or set views.mean and views.std."
        )
    return own


def _framing(spec: Model) -> Tree:
    published = _published(spec)
    return framing_keys(published.to_dict()) if published else {}


def _crops_to_whole_patches(spec: Model) -> bool:
    """timm crops an image to whole patches at one size, but refuses to at any size unless it forgets its own."""
    return spec.args.get("dynamic_img_size", False) and spec.args.get("dynamic_img_pad") is False


def build(spec: Model) -> nn.Module:
    """Build it without its classifier. It has dropout and stochastic depth only if an argument asks for either."""
    import timm

    net = timm.create_model(architecture(spec), pretrained=spec.pretrained, **{"num_classes": 0, **spec.args})
    for module in [] if any("drop" in name for name in spec.args) else net.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in ("drop_prob", "drop_rate"):
            if hasattr(module, name):
                setattr(module, name, 0.0)
    if _crops_to_whole_patches(spec):
        net.patch_embed.img_size = None
    return net


def adapted(state: State, net: nn.Module) -> State:
    """Adapt weights as timm does: the authors' names become timm's, and position embeddings take the size."""
    return sys.modules[type(net).__module__].checkpoint_filter_fn(state, net)


def source(spec: Model) -> list[str]:
    call = call_source("timm.create_model", architecture(spec), {"num_classes": 0, **spec.args})
    return ["import timm", "", call, *["model.patch_embed.img_size = None"] * _crops_to_whole_patches(spec)]


BACKBONES = {
    "timm/": Backbone(
        build,
        reads=("model.args",),
        check=_check,
        source=source,
        size_arguments=_size_arguments,
        any_size_arguments=any_size_arguments,
        normalisation=_normalisation,
        adapted=adapted,
        framing=_framing,
    )
}
