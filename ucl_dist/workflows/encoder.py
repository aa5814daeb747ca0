"""The one way from a saved encoder to a network that gives its features."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.views import Views
from ucl_dist.data.sources.decode import decode
from ucl_dist.data.sources.items import reading_image
from ucl_dist.data.views.pixels import pack
from ucl_dist.data.views.recipes import central_recipes
from ucl_dist.data.views.render import render
from ucl_dist.engine import checkpoints
from ucl_dist.engine.learner import Learner, load_weights
from ucl_dist.experiments.encoder_files import SavedEncoder, read_from_run
from ucl_dist.experiments.loading import checked
from ucl_dist.experiments.registry import TABLES, Registry
from ucl_dist.experiments.runs import Run
from ucl_dist.models import whitening
from ucl_dist.models.backbones import build_backbone, takes
from ucl_dist.models.description import Description, Methods, Preprocessing
from ucl_dist.models.weights import State, fitted, load_whole
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows.stored_run import needs_plugin

Picture = str | Path | bytes | bytearray | memoryview | Image.Image | np.ndarray


class Encoder(nn.Module):
    """A saved backbone with its preprocessing. It maps [images, 3, size, size] to [images, width]."""

    def __init__(self, backbone: nn.Module, description: Description) -> None:
        super().__init__()
        self.backbone = backbone
        self.description = description

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def preprocess(self, images: Picture | Iterable[Picture]) -> Tensor:
        """Return images as evaluation sees them, on the backbone's device.

        An image is a file's path or its bytes, a Pillow image, or an array of [height, width] or [height, width, bands]
        with red first. An array of four dimensions is a batch.
        """
        steps = self.description.preprocessing
        weight = next(self.parameters())
        is_batch = images.ndim == 4 if isinstance(images, np.ndarray) else not isinstance(images, Picture)
        arrays = [self._pixels(one) for one in cast(Iterable[Picture], images if is_batch else [images])]
        if not arrays:
            raise UserError("There are no images to preprocess.")
        packed = pack(arrays, torch.device("cpu"))
        views = Views(interpolation=steps.interpolation, mean=steps.mean, std=steps.std)
        return render(packed, central_recipes(packed, steps.crop), views, steps.size, weight.dtype).to(weight.device)

    def reading_with(self, **steps: object) -> "Encoder":
        """Return the same network, with other values for these steps of its preprocessing."""
        preprocessing = self.description.preprocessing.model_copy(update=steps)
        return Encoder(self.backbone, self.description.model_copy(update={"preprocessing": preprocessing}))

    def exported_weights(self) -> State:
        """Return the weights in float32, on the CPU."""
        state = self.backbone.state_dict()
        return {name: (x.float() if x.is_floating_point() else x).cpu().contiguous() for name, x in state.items()}

    @property
    def checksum(self) -> str:
        """Two encoders with one checksum give the same features of the same file, up to rounding."""
        weights = {name: x for name, x in self.exported_weights().items() if not name.endswith("num_batches_tracked")}
        return checkpoints.checksum(weights, self.description.model_dump(mode="json", exclude_defaults=True))

    def _pixels(self, image: Picture) -> np.ndarray:
        with reading_image(image if isinstance(image, str | Path) else f"the {type(image).__name__} object"):
            return decode(_decodable(image), self.description.preprocessing.reading)


def _decodable(image: Picture) -> bytes | Image.Image:
    if isinstance(image, str | Path):
        return Path(image).expanduser().read_bytes()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, np.ndarray):
        raise ValueError("it is no path, bytes, Pillow image or NumPy array")
    bands = image.shape[2] if image.ndim == 3 else 1
    if image.ndim not in (2, 3) or (len(image) in (1, 3) and bands > 4):
        raise ValueError(f"its shape is {list(image.shape)}, and an image is [height, width] or [height, width, bands]")
    values = image[..., 0] if image.shape[2:] == (1,) else image
    if values.dtype == np.uint8 and bands <= 4:
        return Image.fromarray(values)
    import tifffile

    # Deep values and further bands are then read exactly as a file's are.
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric="minisblack", planarconfig="contig" if bands > 1 else None)
    return file.getvalue()


def build_encoder(saved: SavedEncoder, plugins: Sequence[Path], preprocessing: Preprocessing | None = None) -> Encoder:
    """Return it on the CPU, frozen and in evaluation mode. A `preprocessing` takes the place of its own."""
    own = saved.description.preprocessing
    preprocessing = preprocessing or own
    description = saved.description.model_copy(update={"preprocessing": preprocessing})
    backbone = _blank(saved, plugins)
    load_weights(backbone, saved.weights)
    if preprocessing.size != own.size and not takes(backbone, preprocessing.size):
        network = description.network.model_copy(update={"size": preprocessing.size})
        description = description.model_copy(update={"network": network})
        backbone = _resized(replace(saved, description=description), plugins, own.size)
    return Encoder(backbone.requires_grad_(False), description).eval()


def load_from_run(run: Run, name: str, plugins: Sequence[Path], config: Config | None = None) -> Encoder:
    """Build one of a run's encoders, for images as `config` prepares them if it is given."""
    saved = read_from_run(run, name, Registry(plugins))
    white = saved.description.preprocessing.white
    return build_encoder(saved, plugins, Preprocessing.of(config, white) if config else None)


def _blank(saved: SavedEncoder, plugins: Sequence[Path]) -> nn.Module:
    """Build the described network in the precision of the saved weights, and leave those out."""
    network = saved.description.network
    methods = saved.description.methods
    registry = Registry(plugins)
    for title, name in saved.description.from_plugins:
        if not registry.plugin_of(title, name):
            raise needs_plugin(saved.run, f"This encoder is built with a plug-in's {TABLES[title][1]}, {name}.")
    if methods:
        backbone = _as_its_methods_made_it(saved, methods, plugins)
    else:
        backbone = build_backbone(registry.backbone(network.model), network)
        if network.model.whitening:
            whitening.attach(backbone, network, len(saved.weights[f"{whitening.NAME}.mean"]))
    return backbone.to(next(x.dtype for x in saved.weights.values() if x.is_floating_point())).eval()


def _as_its_methods_made_it(saved: SavedEncoder, methods: Methods, plugins: Sequence[Path]) -> nn.Module:
    """The methods start each task again, as they do when a run resumes."""
    network = saved.description.network
    tree = {**methods.sections, "model": network.model.model_dump(), "data": {"size": network.size}}
    config = checked({**tree, "plugins": list(plugins)})
    learner = Learner(config, Registry(plugins), methods.classes, methods.tasks, blank=True)
    for task in range(methods.started):
        learner.start_task(task)
    return learner.encoder


def _resized(saved: SavedEncoder, plugins: Sequence[Path], trained_size: int) -> nn.Module:
    """Build the network for another size, and resize its position embeddings as those of starting weights are."""
    network = saved.description.network
    refusal = UserError(
        f"This {network.model.backbone} was trained on images of {trained_size} px, and cannot take {network.size}.\n"
        "Leave data.size out."
    )
    try:
        backbone = _blank(saved, plugins)
        weights = fitted(saved.weights, backbone, Registry(plugins).backbone(network.model).adapted)
        load_whole(backbone, weights, network.model.backbone)
    except UserError as error:
        raise refusal from error
    if not takes(backbone, network.size):
        raise refusal
    return backbone
