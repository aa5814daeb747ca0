"""An encoder's description: all that leads from an image file to its features, except the weights.

It is saved with the weights, and every encoder is built from it. Nothing here imports PyTorch.
"""

from collections.abc import Collection
from typing import Literal, Self

from ucl_dist.config import Config
from ucl_dist.config.schema import Model
from ucl_dist.config.section import Section
from ucl_dist.config.text import Tree, flatten
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.sources.decode import Reading

# These keys of `model` decide how a network is started or trained. All the others decide what it computes.
TRAINING_KEYS = {
    *("pretrained", "weights", "weights_prefix", "weights_checksum", "zero_residual"),
    *("bn_views", "frozen_statistics", "trained_blocks", "projector_hidden", "projector_dim", "predictor_hidden"),
}
# The config key that each field of `Preprocessing` comes from. Only `white` has none, since the data decides it.
CONFIG_KEYS = {
    **{name: f"data.{name}" for name in ("max_side", "keep_panoramas", "range", "bands", "size")},
    **{name: f"views.{name}" for name in ("interpolation", "mean", "std")},
    "crop": "eval.crop",
}
METHOD_SECTIONS = ("seed", "paper", "stream", "views", "objective", "strategies", "memory", "optimizer")

Part = tuple[str, str]  # a table of the registry, and a name in it


class Network(Section):
    """What a backbone is built from."""

    model: Model
    size: int
    """The side of the images that it is built for."""
    any_size: bool = False
    """Whether it must also take the smaller views of a method such as DINO."""

    @classmethod
    def of(cls, config: Config, blank: bool) -> Self:
        """Return the config's network. A `blank` one is built without the starting weights."""
        size = config.data.size
        model = config.model
        if blank:
            model = model.without_weights().model_copy(update={"weights_prefix": None, "weights_checksum": None})
        return cls(model=model, size=size, any_size=config.views.spans(size)[-1].size < size)

    def is_among(self, backbones: Collection[str]) -> bool:
        """Return whether it can be built from these kinds, or needs a plug-in. A family's name ends in a slash."""
        return "".join(self.model.backbone.partition("/")[:2]) in backbones

    def config_keys(self) -> Tree:
        """Return the keys of the `model` section that decide what the network computes.

        A network without a map says nothing of one, since a new map changes no feature.
        """
        left_out = TRAINING_KEYS if self.model.whitening else {*TRAINING_KEYS, "whitening"}
        return flatten(self.model.model_dump(mode="json", exclude=left_out), "model.")


class Preprocessing(Section):
    """How an image file becomes the network's input. The fields are in the order in which they act."""

    range: tuple[float, float] | None = None
    bands: tuple[int, ...] | None = None
    white: int | None = None
    max_side: int
    keep_panoramas: bool = False
    crop: float
    size: int
    interpolation: Literal["bilinear", "bicubic"]
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @classmethod
    def of(cls, config: Config, white: int | None) -> Self:
        values = flatten(config.model_dump())
        return cls(white=white, **{name: values[key] for name, key in CONFIG_KEYS.items()})

    @property
    def reading(self) -> Reading:
        return Reading(self.max_side, self.range, self.bands, self.white, self.keep_panoramas)

    def config_keys(self) -> Tree:
        """Return its keys. An encoder that shrank panoramas does not ask that of a run which starts from it."""
        values = self.model_dump(mode="json")
        return {key: values[name] for name, key in CONFIG_KEYS.items() if values[name] is not False}


class Methods(Section):
    """The methods that made another network of the backbone, as PNN does, and how far they had come."""

    sections: Tree
    """Their sections of the config."""
    classes: int
    tasks: int
    started: int
    """The number of tasks that they had started."""

    @classmethod
    def of(cls, tree: Tree, classes: int, tasks: int, started: int) -> Self:
        sections = {name: tree[name] for name in METHOD_SECTIONS if name in tree}
        return cls(sections=sections, classes=classes, tasks=tasks, started=started)


class Description(Section):
    preprocessing: Preprocessing
    network: Network
    methods: Methods | None = None
    from_plugins: tuple[Part, ...] = ()
    """The parts of the network that plug-ins defined. A built-in part of the same name must not stand in for one."""

    @classmethod
    def of(cls, config: Config, white: int | None, from_plugins: list[Part], methods: Methods | None = None) -> Self:
        """`from_plugins` are all such parts of the run. Its methods count only if they changed the network."""
        return cls(
            preprocessing=Preprocessing.of(config, white),
            network=Network.of(config, blank=True),
            methods=methods,
            from_plugins=tuple(sorted(part for part in from_plugins if methods or part[0] == "BACKBONES")),
        )


def white_of(manifest: Manifest) -> int | None:
    """Return the value of white in a dataset's images of more than 8 bits, or None if it has no such image."""
    return manifest.white if manifest.is_deep else None
