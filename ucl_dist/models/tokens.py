"""A vision transformer's patches and tokens, for objectives that mask its input or take a loss on each token."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ucl_dist.runtime.errors import UserError

# By a network's class: the layer whose output has just got its positions, and the layer that gives the last tokens.
# These are timm's, torchvision's and transformers'. Positions that enter in each block would not follow a mask.
LAYERS = {
    "VisionTransformer": [("patch_drop", "norm"), ("encoder.dropout", "encoder.ln")],
    "ViTModel": [("embeddings", "layernorm")],
    "Dinov2Model": [("embeddings", "layernorm")],
    "Dinov2WithRegistersModel": [("embeddings", "layernorm")],
}


class Tokens:
    """Reaches into a ViT for the length of one call, and leaves the network as it is."""

    def __init__(self, backbone: nn.Module) -> None:
        self._backbone = backbone
        network, self._first, self._last = _layers(backbone)
        embedding = next(layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        self.patch = embedding.stride[0]  # its side in pixels
        self.width = embedding.out_channels
        if embedding.kernel_size != (self.patch, self.patch):
            raise UserError("This ViT's tokens are not of separate square patches, so they cannot be masked.")

    def patches(self, crops: Tensor) -> Tensor:
        """Cut [crops, 3, size, size] into [crops, patches, pixels x 3], row by row as the tokens are."""
        cut = crops.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        return cut.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)

    def __call__(self, crops: Tensor, keep: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the features, and the last tokens as [crops, tokens, width]. Class and register tokens come first.

        With `keep`, [crops, kept], the network sees only the patches that have those numbers, in that order.
        """
        count = (crops.shape[-1] // self.patch) ** 2
        last: list[Tensor] = []

        def mask(_: nn.Module, __: Any, tokens: Tensor) -> Tensor | None:
            if keep is None:
                return None
            others = tokens.shape[1] - count
            return torch.cat([tokens[:, :others], picked(tokens[:, others:], keep)], 1)

        with ExitStack() as hooks:
            hooks.enter_context(self._first.register_forward_hook(mask))
            hooks.enter_context(self._last.register_forward_hook(lambda _, __, tokens: last.append(tokens)))
            return self._backbone(crops), last[0]


def picked(rows: Tensor, numbers: Tensor) -> Tensor:
    """Return each crop's `rows`, [crops, count, width], that have its `numbers`, [crops, picked]."""
    return rows.gather(1, numbers[..., None].expand(-1, -1, rows.shape[-1]))


def _layers(backbone: nn.Module) -> tuple[nn.Module, nn.Module, nn.Module]:
    for network in backbone.modules():
        for first, last in LAYERS.get(type(network).__name__, ()):
            if hasattr(network, first.partition(".")[0]):
                return network, network.get_submodule(first), network.get_submodule(last)
    raise UserError(
        "The objective works on a ViT's tokens, and the backbone is no plain ViT of timm, torchvision or "
        "transformers.\nName one, as in model.backbone=timm/vit_small_patch16_224."
    )
