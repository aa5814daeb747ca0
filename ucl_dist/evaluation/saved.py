"""A run's saved encoders, and the data to use them on. No plug-in is imported unless the caller names it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
from torch import nn

from ucl_dist.config import Config
from ucl_dist.config.load import validated
from ucl_dist.config.presets import Layers
from ucl_dist.config.schema import Dataset
from ucl_dist.config.text import flatten, parse_override, parse_tree
from ucl_dist.data.build import Prepared, prepare
from ucl_dist.data.pixels import Pixels
from ucl_dist.data.samples import Samples, select
from ucl_dist.engine import checkpoints
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.learner import load_weights, place
from ucl_dist.engine.ranks import Ranks, cores_per_rank
from ucl_dist.errors import UserError, listing, unknown
from ucl_dist.models.progressive import Column, Progressive
from ucl_dist.registry import Registry
from ucl_dist.runs import Run
from ucl_dist.storage import read_text

log = logging.getLogger(__name__)

DATASETS = [name for name in get_args(Dataset) if name != "folder"]


def stored_config(run: Run, on: str | None = None, overrides: Sequence[str] = ()) -> Config:
    """The run's config without its methods' options. `on` replaces its data with one task of all of a dataset."""
    record, layers = run.record(), Layers()
    tree = parse_tree(read_text(run.path / "config.yaml"), str(run.path / "config.yaml"))
    layers.update({key: value for key, value in tree.items() if key not in ("objective", "strategies", "plugins")})
    layers.update({"objective.name": record["identity"]["objective.name"], "data.download": "false"})
    layers.update({"strategies": {name: {} for name in tree["strategies"]}, "memory.policy": "none"})
    layers.update(
        {
            "train.device": "auto",
            "train.precision": "fp64" if tree["train"]["precision"] == "fp64" else "fp32",
        }
    )
    if on:
        if on not in DATASETS and not Path(on).expanduser().is_dir():
            raise unknown("dataset or folder", on, DATASETS)
        place = {"dataset": on} if on in DATASETS else {"dataset": "folder", "root": on}
        layers.tree["data"] = {
            **place,
            "tasks": 1,
            "size": tree["data"]["size"],
            "max_side": tree["data"]["max_side"],
        }
    elif (loader := record["starts"][-1]["loader"]) == "direct" or record["identity"]["data encoding"] != "exact":
        layers.update({"data.loader": loader})  # the other one might give other pixels
    for override in map(parse_override, overrides):
        for key in flatten(override):
            if not key.startswith(("data.", "eval.")) and key != "train.device":
                raise UserError(
                    f"{key} cannot change after training. Here you can set data.*, eval.* and train.device."
                )
        layers.update(override)
    return validated(Config, layers.tree)


def encoder_name(run: Run, task: str | int) -> str:
    """`untrained`, or `task-NNN`."""
    tasks = sorted(int(path.stem.removeprefix("task-")) for path in (run.path / "encoders").glob("task-*.safetensors"))
    if task == "last":
        if not run.finished:
            raise UserError(
                f"{run.path} has not finished. Name a saved encoder with --task: {listing(['untrained', *tasks])}."
            )
        task = len(run.results()["knn"][run.results()["headline"]]["matrix"]) - 1
    name = f"task-{int(task):03d}" if str(task).isdecimal() else str(task)
    if name not in ["untrained", *(f"task-{saved:03d}" for saved in tasks)]:
        raise UserError(f"{run.path} has no encoder for '{task}'. It has: {listing(['untrained', *tasks], 12)}.")
    return name


def load_backbone(run: Run, name: str, plugins: Sequence[Path] = ()) -> nn.Module:
    """On the CPU, in evaluation mode."""
    config, (weights, _) = stored_config(run), checkpoints.read(run.path / "encoders" / f"{name}.safetensors")
    spec, registry = config.model.model_copy(update={"pretrained": False}), Registry(plugins)
    if "/" not in spec.backbone and spec.backbone not in ("resnet18", *registry.backbones):
        raise UserError(
            f"The backbone {spec.backbone} is a plug-in's. Loading a run runs no code, so name it: --plugin FILE."
        )
    backbone = registry.backbone(spec.backbone)(spec)
    if "pnn" in config.strategies:
        backbone = Progressive([Column(backbone, 0, spec)])
        for _ in range(max(int(key.split(".")[1]) for key in weights)):
            backbone.grow(spec)
    load_weights(backbone.to(next(iter(weights.values())).dtype), weights)
    return backbone.requires_grad_(False).eval()


@dataclass(frozen=True)
class Opened:
    """A dataset, ready for saved encoders."""

    prepared: Prepared
    samples: Samples
    encoding: Encoding

    def placed(self, backbone: nn.Module) -> nn.Module:
        place(backbone, self.encoding.ranks.device, self.encoding.ranks.dtype)
        return backbone.eval()


@contextmanager
def opened(run: Run, config: Config, own_data: bool) -> Iterator[Opened]:
    ranks = Ranks(config.train)
    prepared = ranks.once(lambda: prepare(config.data))
    samples = select(prepared.manifest, config)
    if own_data:
        _check_own_data(run, config, prepared, samples)
    with closing(Pixels(prepared, ranks.device, config.data.workers or cores_per_rank())) as pixels:
        yield Opened(prepared, samples, Encoding(config, pixels, ranks))


def _check_own_data(run: Run, config: Config, prepared: Prepared, samples: Samples) -> None:
    identity, encoding = run.identity(), prepared.manifest.encoding(prepared.loader)
    if prepared.manifest.fingerprint != identity["data fingerprint"]:
        raise UserError(
            f"{config.data.source}, read with these data keys, does not hold the images and tasks that the run had.\n"
            "Point data.root at those, or score on other data with --on."
        )
    if np.isin(samples.test, np.concatenate(select(prepared.manifest, stored_config(run)).train)).any():
        raise UserError(
            "These data keys would score images that the run trained on. Set data.validation when you train."
        )
    if encoding != identity["data encoding"]:
        log.warning(
            "The run's pixels were %s and these are %s, so scores will differ a little.",
            identity["data encoding"],
            encoding,
        )
