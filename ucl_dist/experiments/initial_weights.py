"""What starting weights bring to a config: their file, their network and their preprocessing."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from ucl_dist.config.layering import Stack, adapting_presets, stacked
from ucl_dist.config.presets import Layer
from ucl_dist.config.schema import Model
from ucl_dist.config.text import Tree, flatten
from ucl_dist.config.validation import validated
from ucl_dist.config.views import Views
from ucl_dist.experiments.encoder_files import WEIGHTS, read_encoder
from ucl_dist.experiments.identity import differences, in_words
from ucl_dist.experiments.runs import Run
from ucl_dist.models import hub
from ucl_dist.models.description import CONFIG_KEYS, Description, Network
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import file_stamp

if TYPE_CHECKING:
    from ucl_dist.experiments.registry import Registry

log = logging.getLogger(__name__)

START = ("model.backbone", "model.pretrained", "model.weights")
NORMALISATION = ("views.mean", "views.std")
PADDING = "model.args.dynamic_img_pad"


@dataclass(frozen=True)
class Weights:
    file: Path
    keys: Tree = field(default_factory=dict)  # those of the config that are recorded with them
    description: Description | None = None  # if they are a saved encoder's

    @property
    def checksum(self) -> str:
        from ucl_dist.models.weight_files import shards_of

        return _checksum(self.file, tuple(map(file_stamp, shards_of(self.file))))


@cache
def _checksum(file: Path, _stamps: tuple[str, ...]) -> str:
    from ucl_dist.models.weight_files import checksum_of

    return checksum_of(file)[:16]


def with_starting_weights(
    stack: Stack, named: Sequence[str | Layer], overrides: Sequence[str], registry: "Registry"
) -> Stack:
    """`stack` is that of `named` and `overrides`. If the run has starting weights, they are stacked again with them.

    A backbone that is a folder or a name on the hub becomes a library's network, its arguments and a file of weights.
    """
    users = {key for key, layer in stack.sources.items() if layer.is_users}
    if not users.intersection(START):
        return stack  # a run's own config has it all
    if "model.weights_checksum" in stack.sources and "model.weights_checksum" not in users:
        stack.clear("model.weights_checksum")
    spec = _spec(stack)
    is_blank = "model.pretrained" in users and not spec.pretrained
    source = spec.weights
    described: Tree = {}  # by the folder that model.backbone names
    if not _is_registered(spec.backbone, registry):
        has_others = spec.weights is not None and "model.weights" in users
        folder = hub.folder_of(spec.backbone, with_weights=not has_others and not is_blank)
        if folder:
            described = _keys_in(folder, registry)
            source = spec.weights if has_others else None if is_blank else folder
            spec = spec.model_copy(update={"backbone": described["model.backbone"], "pretrained": False})
    network = {key: value for key, value in described.items() if key.startswith("model.")}
    weights = find_weights(source, registry) if source else None
    kind = registry.backbone(spec.model_copy(update={"args": {}}))  # which may be for a network that the weights bring
    is_named = kind.names_weights and "model.pretrained" not in stack.sources
    if not (weights or spec.pretrained or is_named):
        _set_network(stack, network)
        return stack

    recorded = weights.keys if weights else kind.framing(spec)
    if "model.backbone" not in users:
        recorded = {**(_transformers_network(weights.file) if weights and not weights.description else {}), **recorded}
    elif recorded.get("model.backbone") != spec.backbone:
        recorded = {**described, **{key: value for key, value in recorded.items() if not key.startswith("model.")}}
    brought: tuple[str, ...] = (*NORMALISATION, "model.")
    if adapting_presets(named):  # a public benchmark fixes what the encoder sees
        brought += tuple(CONFIG_KEYS.values())
    keys = {key: value for key, value in recorded.items() if key.startswith(brought)}
    keys.update({"model.pretrained": weights is None, "model.weights_checksum": weights and weights.checksum})
    if weights and weights.description and weights.description.preprocessing.white:
        keys["data.least_white"] = weights.description.preprocessing.white  # brighter images raise it, and are not cut
    layer = Layer("the starting weights", "weights", keys)
    stack = stacked(named, overrides, layer)
    if network:
        stack.set({"model.pretrained": False}, layer)
    if "model.backbone" in keys:
        _set_network(stack, keys)
    if weights:
        stack.set({"model.weights": str(weights.file)}, layer)
    if weights and weights.description and "model.backbone" in keys:
        _keep_cropping(stack, weights.description.network, registry, layer)
    _normalise(stack, registry)
    return stack


def _spec(stack: Stack) -> Model:
    return validated(Model, stack.tree.get("model", {}), "model.")


def _is_registered(name: str, registry: "Registry") -> bool:
    family, slash, member = name.partition("/")
    kind = registry.backbones.get(family + slash)
    return kind is not None and member in (kind.names_weights or [member])


def _keys_in(folder: Path, registry: "Registry") -> Tree:
    """Return the network and the preprocessing that a run, an export, or another library's folder records."""
    from ucl_dist.models.weight_files import read_record

    record = read_record(folder / "config.json")
    file = folder / "model.safetensors"  # which need not exist
    if Run(folder).exists or (folder / WEIGHTS).is_file():
        keys = find_weights(folder, registry).keys
    elif "architecture" in record:
        arguments = flatten(record.get("model_args") or {}, "model.args.")
        keys = {"model.backbone": f"timm/{record['architecture']}", **arguments, **_preprocessing(file)}
    else:
        keys = {**_transformers_network(file), **_preprocessing(file)}
    if "model.backbone" not in keys:
        raise UserError(
            f"{folder} has no config.json of transformers' or timm's, so its network is unknown.\n"
            "Name the network in model.backbone, and the folder in model.weights."
        )
    return keys


def _preprocessing(file: Path) -> Tree:
    from ucl_dist.models.from_transformers import processor_of
    from ucl_dist.models.preprocessors import recorded_keys

    return recorded_keys(file, processor_of(file.parent) if _is_of_transformers(file) else None)


def _is_of_transformers(file: Path) -> bool:
    from ucl_dist.models.weight_files import record_beside

    record = record_beside(file, "config.json")
    return "model_type" in record and "architecture" not in record


def _transformers_network(file: Path) -> Tree:
    from ucl_dist.models.from_transformers import network_keys

    return network_keys(file.parent) if _is_of_transformers(file) else {}


def _set_network(stack: Stack, keys: Tree) -> None:
    """Put a recorded network in the place of its name, and of an earlier run's. The user's own arguments stay."""
    if not keys:
        return
    layer = Layer("the starting weights", "weights", keys)
    for key, source in list(stack.sources.items()):
        if key.startswith(("model.args.", "model.weights")) and source.kind == "record":
            stack.clear(key)
    users = {key for key, source in stack.sources.items() if source.is_users} - {"model.backbone"}
    stack.set({key: value for key, value in keys.items() if key.startswith("model.") and key not in users}, layer)


def _keep_cropping(stack: Stack, network: Network, registry: "Registry", layer: Layer) -> None:
    """A ViT that cropped its images to whole patches goes on doing so, where smaller views would have it pad them."""
    from ucl_dist.models.backbones import any_size_keys

    size = str(stack.value("data.size"))
    if PADDING in stack.sources or not size.isdigit():
        return
    smallest = validated(Views, stack.tree.get("views", {}), "views.").spans(int(size))[-1].size
    if smallest < int(size) and PADDING in any_size_keys(registry.backbone(network.model), network):
        stack.set({PADDING: False}, layer)


def _normalise(stack: Stack, registry: "Registry") -> None:
    """Normalise as the user says, or else as the weights record, or else as the published weights were."""
    spec = _spec(stack)
    stated = [key for key, layer in stack.sources.items() if layer.kind in ("file", "command", "weights")]
    if not set(NORMALISATION) <= set(stated):
        for key, own in zip(NORMALISATION, registry.backbone(spec).normalisation(spec) or (), strict=False):
            if key not in stated:
                stack.set({key: list(own)}, Layer(f"the published {spec.backbone}", "weights", {}))
    values = [f"{key}=[{', '.join(str(value).strip() for value in stack.value(key))}]" for key in NORMALISATION]
    sources = dict.fromkeys(stack.sources[key].name if key in stack.sources else "the default" for key in NORMALISATION)
    stack.notes.append(f"Pixels are normalised with {' and '.join(values)}, from {' and '.join(sources)}.")


def find_weights(path: Path, registry: "Registry") -> Weights:
    """`path` is a file, an export, a run, or a model's folder."""
    from ucl_dist.models.weight_files import weights_in

    if Run(path).exists:
        path = Run(path).encoder(Run(path).encoder_name("accepted"))
    if path.is_dir():
        path = weights_in(path)
    if not path.is_file():
        raise UserError(f"model.weights: there is no file {path}.")
    saved = read_encoder(path, registry)
    if saved:
        return Weights(path, config_keys(saved.description, registry), saved.description)
    return Weights(path, _preprocessing(path))


def config_keys(description: Description, registry: "Registry") -> Tree:
    """Return the keys with which a run's starting encoder gives the described one's features."""
    from ucl_dist.models.backbones import any_size_keys

    network = description.network
    keys = {**description.preprocessing.config_keys(), **network.config_keys()}
    if network.any_size and network.is_among(registry.backbones):
        keys.update(any_size_keys(registry.backbone(network.model), network))
    return keys


def note_departures(file: Path, own: Description, registry: "Registry") -> None:
    """Warn if a run's starting encoder gives other features than the saved encoder whose weights it takes."""
    saved = read_encoder(file, registry)
    if saved is None:
        return
    keys = [{PADDING: False, **config_keys(description, registry)} for description in (saved.description, own)]
    if "model.whitening" not in keys[0]:  # a new map starts as the identity
        keys[1].pop("model.whitening", None)
    lines = in_words(differences(keys[0], keys[1]))
    there = saved.description.preprocessing.white
    now = own.preprocessing.white
    if there and now and there != now:
        lines.append(f"white in deep images: {there} there, {now} now. To keep it, set data.range=[0,{there}]")
    if saved.description.methods:
        lines.append("a method had made another network of the backbone, and only the backbone is taken")
    elif saved.description.from_plugins != own.from_plugins:
        lines.append("the backbone is a plug-in's in only one of the two")
    if lines:
        log.warning("%s", "\n  ".join([f"This run starts with other features than {file} gives:", *lines]))
