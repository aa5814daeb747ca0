"""A transformers model as a network from pixels to features. An export's load.py holds a copy of this file."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import StochasticDepth


class Features(nn.Module):
    """Maps [images, 3, size, size] to [images, width], at any size.

    Its state dict has the names of transformers' files, which stay the same when a release renames the layers.
    """

    def __init__(self, kind: str, arguments: dict[str, Any]) -> None:
        import transformers

        super().__init__()
        model = getattr(transformers, kind)
        self.model = model(model.config_class(**arguments))
        if hasattr(getattr(self.model, "pooler", None), "dense"):  # a head, which most checkpoints lack
            self.model.pooler = None
        for name, module in list(self.model.named_modules()):
            if type(module).__name__.endswith("DropPath"):
                self.model.set_submodule(name, StochasticDepth(module.drop_prob or 0.0, "row"))
            if isinstance(getattr(module, "mask_token", None), nn.Parameter):  # it would get no gradient
                module.register_buffer("mask_token", module._parameters.pop("mask_token").detach())
        self.inputs = set(inspect.signature(self.model.forward).parameters)
        self.register_state_dict_post_hook(_name_as_in_files)
        self.register_load_state_dict_pre_hook(_name_as_in_memory)

    def forward(self, pixels: Tensor) -> Tensor:
        options: dict[str, Any] = {}
        if "interpolate_pos_encoding" in self.inputs:
            options["interpolate_pos_encoding"] = True
        if "noise" in self.inputs:  # by which MAE would shuffle the patches
            patches = (pixels.shape[-1] // self.model.config.patch_size) ** 2
            options["noise"] = torch.arange(patches, device=pixels.device).expand(len(pixels), -1)
        outputs = self.model(pixel_values=pixels, **options)
        for name in ("image_embeds", "pooler_output"):
            if outputs.get(name) is not None:
                return outputs[name].flatten(1)
        hidden = outputs.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if hasattr(self.model.embeddings, "cls_token") else hidden.mean(1)

    def in_file_layout(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        return dict(revert_weight_conversion(self.model, state))


def _name_as_in_files(network: Features, state: dict[str, Tensor], prefix: str, _: object) -> None:
    inner = f"{prefix}model."
    own = {key.removeprefix(inner): state.pop(key) for key in list(state) if key.startswith(inner)}
    state.update((prefix + key, tensor) for key, tensor in network.in_file_layout(own).items())


def _name_as_in_memory(network: Features, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Undo the renaming. A file's tensor may join several of the model's, so each is first marked with its number."""
    own = network.model.state_dict()
    names = list(own)
    marks = {name: torch.full(own[name].shape[:1], number) for number, name in enumerate(names)}
    taken = {}
    for key, numbers in network.in_file_layout(marks).items():
        if prefix + key in state:
            tensor = state.pop(prefix + key)
            parts = numbers.unique().tolist()
            taken.update({names[part]: tensor[numbers == part] if len(parts) > 1 else tensor for part in parts})
    state.update((f"{prefix}model.{name}", tensor) for name, tensor in taken.items())
