"""The Python interface, for notebooks and scripts. Each name is also an attribute of `ucl_dist`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.data.sources.decode import Reading, decode
from ucl_dist.data.sources.items import reading_image
from ucl_dist.data.views.pixels import pack
from ucl_dist.data.views.recipes import central_recipes
from ucl_dist.data.views.render import render
from ucl_dist.experiments import loading
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.console import show_messages
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows import continuing, embedding, training
from ucl_dist.workflows.saved import load_backbone, stored_config, stored_reading

Picture = str | Path | Image.Image


def load_config(*words: str | Path) -> Config:
    """Presets, YAML files and `key=value` overrides, as on the command line."""
    overrides = [word for word in words if isinstance(word, str) and "=" in word]
    return loading.load_config([str(word) for word in words if word not in overrides], overrides)


def train(config: Config) -> Path:
    """Train or resume in this process, and return the run's folder."""
    show_messages(True)
    return training.train(config).path


def continue_run(run: str | Path, *overrides: str, plugins: Sequence[str | Path] = ()) -> Path:
    """Train a finished run on the tasks that have arrived since, in this process."""
    show_messages(True)
    return continuing.continue_run(_run(run).path, overrides, _files(plugins)).path


def embed(
    run: str | Path,
    images: str | Path,
    out: str | Path,
    *overrides: str,
    task: int | str = "last",
    plugins: Sequence[str | Path] = (),
) -> Path:
    """Write the `features` and `paths` of a folder, a list or packs of images to an .npz."""
    source, target = _files([images, out])
    return embedding.embed(_run(run).path, source, target, task, overrides, _files(plugins), own_process=False)


def read_results(run: str | Path) -> dict[str, Any]:
    """A finished run's results.json."""
    return _run(run).results()


def read_metrics(run: str | Path) -> list[dict[str, Any]]:
    """One dict for each optimiser step so far."""
    return _run(run).metrics()


class Encoder(nn.Module):
    """A saved backbone: [images, 3, size, size] to [images, width]."""

    def __init__(self, backbone: nn.Module, config: Config, reading: Reading) -> None:
        super().__init__()
        self._reading = reading
        self.backbone = backbone
        self.config = config

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def preprocess(self, images: Picture | Iterable[Picture]) -> Tensor:
        """Image files or Pillow images as evaluation sees them, on the backbone's device."""
        config = self.config
        weight = next(self.parameters())
        arrays = [self._pixels(one) for one in ([images] if isinstance(images, Picture) else images)]
        if not arrays:
            raise UserError("There are no images to preprocess.")
        packed = pack(arrays, torch.device("cpu"))
        recipes = central_recipes(packed, config.eval.crop)
        return render(packed, recipes, config.views, config.data.size, weight.dtype).to(weight.device)

    def _pixels(self, image: Picture) -> np.ndarray:
        with reading_image(image):
            source = image if isinstance(image, Image.Image) else Path(image).expanduser().read_bytes()
            return decode(source, self._reading)


def load_encoder(run: str | Path, task: int | str = "last", plugins: Sequence[str | Path] = ()) -> Encoder:
    """The encoder after `task`, or `best` or `untrained`, frozen and in evaluation mode. A plug-in's needs its file."""
    folder = _run(run)
    config = stored_config(folder)
    backbone = load_backbone(folder, folder.encoder_name(task), _files(plugins))
    return Encoder(backbone, config, stored_reading(folder, config)).eval()


def _files(paths: Sequence[str | Path]) -> list[Path]:
    return [Path(path).expanduser() for path in paths]


def _run(path: str | Path) -> Run:
    return Run(Path(path).expanduser())
