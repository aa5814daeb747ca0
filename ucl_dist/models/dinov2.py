"""DINOv2 (Oquab et al., 2023) by its names on the Hugging Face hub: timm's network, with the hub's weights.

Every other name on the hub is built by transformers. These three need only timm.
"""

import logging
import math
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from ucl_dist.config.schema import Model
from ucl_dist.models import from_timm
from ucl_dist.models.backbones import IMAGENET, Backbone, architecture
from ucl_dist.models.description import Description
from ucl_dist.models.preprocessors import write_preprocessor
from ucl_dist.models.weights import State, load_whole, read_tensors
from ucl_dist.runtime.errors import need, unknown
from ucl_dist.runtime.storage import write_json

log = logging.getLogger(__name__)

IN_TIMM = {f"dinov2-{size}": f"timm/vit_{size}_patch14_dinov2" for size in ("small", "base", "large")}
FRAMING = {"data.size": 224, "eval.crop": 0.875, "views.interpolation": "bicubic"}
RENAMED = {  # from the hub's names to timm's, and back
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.cls_token": "cls_token",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "layernorm.": "norm.",
    "attention.output.dense": "attn.proj",
    "layer_scale1.lambda1": "ls1.gamma",
    "layer_scale2.lambda1": "ls2.gamma",
}
JOINED = ("attention.attention.query", "attention.attention.key", "attention.attention.value")  # in timm's attn.qkv
SAME_NETWORK = re.compile(r"img_size|depth|dynamic_img_.*|.*drop.*")  # the arguments that transformers' can follow


def _check(spec: Model) -> None:
    if architecture(spec) not in IN_TIMM:
        raise unknown("backbone", spec.backbone, [f"facebook/{name}" for name in IN_TIMM])
    need("timm", extra="timm")


def _in_timm(spec: Model) -> Model:
    return spec.without_weights().model_copy(update={"backbone": IN_TIMM[architecture(spec)]})


def _build(spec: Model) -> nn.Module:
    net = from_timm.build(_in_timm(spec))
    if spec.pretrained:
        from huggingface_hub import hf_hub_download

        state = read_tensors(Path(hf_hub_download(spec.backbone, "model.safetensors")))
        load_whole(net, _adapted(state, net), spec.backbone)
    return net


def _adapted(state: State, net: Any) -> State:
    for hubs, timms in RENAMED.items():
        state = {key.replace(hubs, timms): tensor for key, tensor in state.items()}
    for key in [key for key in state if JOINED[0] in key]:
        three = [state.pop(key.replace(JOINED[0], name)) for name in JOINED]
        state[key.replace(JOINED[0], "attn.qkv")] = torch.cat(three)
    # As the published model resizes them for each input.
    first, rest = state["pos_embed"].tensor_split([1], dim=1)
    grid = rest.unflatten(1, [math.isqrt(rest.shape[1])] * 2).permute(0, 3, 1, 2)
    resized = F.interpolate(grid, net.patch_embed.grid_size, mode="bicubic").flatten(2).mT
    return {**state, "pos_embed": torch.cat([first, resized], dim=1)}


def _write_for_transformers(net: Any, description: Description, folder: Path) -> None:
    size = description.preprocessing.size
    patch = net.patch_embed.patch_size[0]
    pads = net.patch_embed.dynamic_img_pad and size % patch
    if pads or size != description.network.size or not all(map(SAME_NETWORK.fullmatch, description.network.model.args)):
        log.warning("transformers has no DINOv2 with these model.args, size or padding. Load it with load.py.")
        return
    state = {key: tensor.float().cpu() for key, tensor in net.state_dict().items() if not key.startswith("whitening.")}
    for key in [key for key in state if "attn.qkv" in key]:
        state.update(zip((key.replace("attn.qkv", name) for name in JOINED), state.pop(key).chunk(3), strict=True))
    for hubs, timms in RENAMED.items():
        state = {key.replace(timms, hubs): tensor.contiguous().clone() for key, tensor in state.items()}
    state["embeddings.mask_token"] = torch.zeros(1, net.embed_dim)
    safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": "dinov2",
        "architectures": ["Dinov2Model"],
        "hidden_size": net.embed_dim,
        "num_hidden_layers": len(net.blocks),
        "num_attention_heads": net.blocks[0].attn.num_heads,
        "image_size": size,
        "patch_size": patch,
    }
    write_json(folder / "config.json", config)
    write_preprocessor(folder, description.preprocessing)


BACKBONES = {
    "facebook/": Backbone(
        _build,
        reads=("model.args",),
        check=_check,
        source=lambda spec: from_timm.source(_in_timm(spec)),
        size_arguments=lambda _, size: {"img_size": size},
        any_size_arguments=lambda spec: from_timm.any_size_arguments(_in_timm(spec)),
        normalisation=lambda _: IMAGENET,
        adapted=_adapted,
        framing=lambda _: FRAMING,
        names_weights=tuple(IN_TIMM),
        write_for_library=_write_for_transformers,
    )
}
