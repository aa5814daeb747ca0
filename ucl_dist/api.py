"""The Python interface, for notebooks and scripts. Each name is also an attribute of `ucl_dist`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ucl_dist import config as _config
from ucl_dist import training
from ucl_dist.config import Config
from ucl_dist.data.decode import as_seen, decode
from ucl_dist.data.pixels import pack
from ucl_dist.data.recipes import central_recipes
from ucl_dist.data.views import render
from ucl_dist.errors import UserError
from ucl_dist.evaluation.saved import encoder_name, load_backbone, stored_config
from ucl_dist.reporting.console import show_messages
from ucl_dist.runs import Run

Picture = str | Path | Image.Image


def load_config(*words: str | Path) -> Config:
    """Presets, YAML files and `key=value` overrides, as on the command line."""
    overrides = [word for word in words if isinstance(word, str) and "=" in word]
    return _config.load_config([str(word) for word in words if word not in overrides], overrides)


def train(config: Config) -> Path:
    """Train or resume in this process, and return the run's folder."""
    show_messages(True)
    return training.train(config).path


def read_results(run: str | Path) -> dict[str, Any]:
    """A finished run's results.json."""
    return Run(Path(run)).results()


def read_metrics(run: str | Path) -> list[dict[str, Any]]:
    """One dict for each optimiser step so far."""
    return Run(Path(run)).metrics()


class Encoder(nn.Module):
    """A saved backbone: [images, 3, size, size] to [images, width]."""

    def __init__(self, backbone: nn.Module, config: Config) -> None:
        super().__init__()
        self.backbone, self.config = backbone, config

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def preprocess(self, images: Picture | Iterable[Picture]) -> Tensor:
        """Image files or Pillow images as evaluation sees them, on the backbone's device."""
        config, weight = self.config, next(self.parameters())
        arrays = [
            np.asarray(as_seen(one, config.data.max_side))
            if isinstance(one, Image.Image)
            else decode(Path(one).read_bytes(), config.data.max_side)
            for one in ([images] if isinstance(images, Picture) else images)
        ]
        if not arrays:
            raise UserError("There are no images to preprocess.")
        packed = pack(arrays, torch.device("cpu"))
        recipes = central_recipes(packed, config.eval.crop)
        return render(packed, recipes, config.views, config.data.size, weight.dtype).to(weight.device)


def load_encoder(run: str | Path, task: int | str = "last", plugins: Sequence[str | Path] = ()) -> Encoder:
    """The encoder after `task`, or `untrained`, frozen and in evaluation mode. A plug-in's needs its file."""
    folder = Run(Path(run))
    config = stored_config(folder)
    return Encoder(load_backbone(folder, encoder_name(folder, task), [*map(Path, plugins)]), config).eval()
