"""What starting weights bring to a config: their file, their network and their normalisation."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from ucl_dist.config.layering import Stack, adapting_presets, stacked
from ucl_dist.config.presets import Layer
from ucl_dist.config.schema import Model
from ucl_dist.config.text import Tree
from ucl_dist.config.validation import validated
from ucl_dist.experiments.encoder_files import read_encoder
from ucl_dist.experiments.identity import differences, in_words
from ucl_dist.experiments.runs import Run
from ucl_dist.models.description import CONFIG_KEYS, Description
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.storage import file_digest, file_stamp, read_text

if TYPE_CHECKING:
    from ucl_dist.experiments.registry import Registry

log = logging.getLogger(__name__)

START = ("model.backbone", "model.pretrained", "model.weights")
NORMALISATION = ("views.mean", "views.std")
BESIDE = ("preprocessing.json", "preprocessor_config.json", "config.json")  # ours, and the Hugging Face hub's


@dataclass(frozen=True)
class Weights:
    file: Path
    keys: Tree = field(default_factory=dict)  # those of the config that are recorded with them

    @property
    def checksum(self) -> str:
        return _checksum(self.file, file_stamp(self.file))


@cache
def _checksum(file: Path, _stamp: str) -> str:
    return file_digest(file)[:16]


def with_starting_weights(
    stack: Stack, named: Sequence[str | Layer], overrides: Sequence[str], registry: "Registry"
) -> Stack:
    """`stack` is that of `named` and `overrides`. If the run has starting weights, they are stacked again with them."""
    chosen = [stack.sources[key] for key in START if key in stack.sources]
    if not any(layer.is_users for layer in chosen):
        return stack  # a run's own config has it all
    if "model.weights_checksum" in stack.sources and not stack.sources["model.weights_checksum"].is_users:
        stack.clear("model.weights_checksum")
    spec = _spec(stack)
    weights = find_weights(spec.weights, registry) if spec.weights else None
    is_named = registry.backbone(spec).names_weights and "model.pretrained" not in stack.sources
    if not (weights or spec.pretrained or is_named):
        return stack

    keys: Tree = {"model.pretrained": weights is None, "model.weights_checksum": weights and weights.checksum}
    if weights:
        keeps_network = "model.backbone" in stack.sources and stack.sources["model.backbone"].is_users
        others = keeps_network and weights.keys.get("model.backbone") != spec.backbone
        brought: tuple[str, ...] = (*NORMALISATION, *(() if others else ("model.",)))
        if adapting_presets(named):  # a public benchmark fixes what the encoder sees
            brought += tuple(CONFIG_KEYS.values())
        keys.update((key, value) for key, value in weights.keys.items() if key.startswith(brought))
    layer = Layer("the starting weights", "weights", keys)
    stack = stacked(named, overrides, layer)
    if weights:
        stack.set({"model.weights": str(weights.file)}, layer)
    _normalise(stack, registry)
    return stack


def _spec(stack: Stack) -> Model:
    return validated(Model, stack.tree.get("model", {}), "model.")


def _normalise(stack: Stack, registry: "Registry") -> None:
    """As the user says, or else as the weights record, or else as the architecture's published weights were."""
    spec = _spec(stack)
    published = registry.backbone(spec).normalisation(spec)
    for key, own in zip(NORMALISATION, published or (), strict=False):
        if key not in stack.sources or stack.sources[key].kind not in ("file", "command", "weights"):
            stack.set({key: list(own)}, Layer(f"the published {spec.backbone}", "weights", {}))
    values = [f"{key}=[{', '.join(str(value).strip() for value in stack.value(key))}]" for key in NORMALISATION]
    sources = dict.fromkeys(stack.sources[key].name if key in stack.sources else "the default" for key in NORMALISATION)
    stack.notes.append(f"Pixels are normalised with {' and '.join(values)}, from {' and '.join(sources)}.")


def find_weights(path: Path, registry: "Registry") -> Weights:
    """`path` is a file, an export, a run, or a folder with one safetensors file."""
    if Run(path).exists:
        path = Run(path).encoder(Run(path).encoder_name("last"))
    if path.is_dir():
        files = sorted(path.glob("*.safetensors"))
        if len(files) != 1:
            raise UserError(f"model.weights={path} is no run or export. Name one file. It has: {listing(files)}.")
        [path] = files
    if not path.is_file():
        raise UserError(f"model.weights: there is no file {path}.")
    saved = read_encoder(path, registry)
    if saved:
        return Weights(path, config_keys(saved.description, registry))
    records = [_metadata(path)]
    if path.stem in ("backbone", "model", "pytorch_model"):  # any other file may lie beside another model's records
        records += [_json(path.with_name(name)) for name in BESIDE]
    return Weights(path, next(filter(None, map(_recorded, records)), {}))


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
    lines = in_words(differences(config_keys(saved.description, registry), config_keys(own, registry)))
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


def _recorded(record: dict[str, Any]) -> Tree:
    record = record.get("pretrained_cfg", record)
    mean, std = (record.get(name, record.get(f"image_{name}")) for name in ("mean", "std"))
    if not mean or not std:
        return {}
    keys = {"views.mean": mean, "views.std": std}
    if "max_side" in record:  # an export of format 1
        keys.update({"data.size": record["size"], "eval.crop": record["crop"]})
    return keys


def _metadata(path: Path) -> dict[str, Any]:
    if path.suffix != ".safetensors":
        return {}
    try:
        with safe_open(path, "numpy") as file:
            texts = file.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}.") from error
    return {name: texts[name].strip("[]()").split(",") for name in ("mean", "std") if name in texts}


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path))) if path.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path}, which may hold the weights' normalisation, is not valid JSON.") from error
