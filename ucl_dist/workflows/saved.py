"""A run's saved encoders, and the data to use them on. No plug-in is imported unless the caller names it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from ucl_dist.config import Config
from ucl_dist.config.layering import Stack
from ucl_dist.config.presets import Layer
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.config.text import flatten, parse_override
from ucl_dist.config.validation import validated
from ucl_dist.data.samples import Samples, select
from ucl_dist.data.shards.build import Prepared, prepare
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.views.pixels import Pixels
from ucl_dist.engine import checkpoints
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.learner import Learner, load_weights, place
from ucl_dist.engine.ranks import Ranks, cores_per_rank
from ucl_dist.experiments import migrations
from ucl_dist.experiments.identity import ENCODING, FINGERPRINT, JOINT, data_of, superseded
from ucl_dist.experiments.loading import checked
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.errors import UserError, listing, unknown

log = logging.getLogger(__name__)

COMMAND = Layer("the command line", "command", {})


def stored_config(
    run: Run, on: str | None = None, overrides: Sequence[str] = (), plugins: Sequence[Path] = ()
) -> Config:
    """The run's config without its methods. `on` replaces its data with one task of all of a dataset."""
    record = run.record()
    tree = run.config_tree()
    registry = Registry(plugins)
    stack = Stack()
    identity = record["identity"]
    stack.set({key: value for key, value in tree.items() if key not in ("objective", "strategies", "plugins")}, COMMAND)
    for_scoring = {
        "objective.name": identity["objective.name"],
        "memory.policy": "none",
        "data.download": "false",
        "train.device": "auto",
        "train.precision": "fp64" if identity["train.precision"] == "fp64" else "fp32",
    }
    if identity[JOINT]:
        for_scoring["stream.order"] = "iid"
    stack.set(for_scoring, COMMAND)
    loader = record["starts"][-1]["loader"]
    if on:
        names = [name for name in registry.datasets if name != DEFAULTS["data.dataset"]]
        if on not in names and not Path(on).expanduser().is_dir():
            raise unknown("dataset or folder", on, names)
        place = {"dataset": on} if on in names else {"root": on}
        stack.tree["data"] = {**place, "tasks": 1, "size": tree["data"]["size"], "max_side": tree["data"]["max_side"]}
    elif loader == "direct" or record["scoring"][ENCODING] != "exact":
        stack.set({"data.loader": loader}, COMMAND)  # the other one might give other pixels
    for override in map(parse_override, overrides):
        for key in flatten(override):
            if not key.startswith(("data.", "eval.")) and key != "train.device":
                raise UserError(
                    f"{key} cannot change after training. Here you can set data.*, eval.* and train.device."
                )
        stack.set(override, COMMAND)
    config = validated(Config, stack.tree)
    data = config.data if on else run.data_as_read(config.data)
    if data.dataset in registry.datasets:  # a plug-in's is asked for only when it is to be read
        data = registry.with_layout(data)
    return config.model_copy(update={"data": data})


def note_revisions(run: Run) -> None:
    marks = superseded(run.identity())
    if marks:
        log.warning("%s was trained with %s, which has been corrected since.", run.path, listing(marks))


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
    weights, state = checkpoints.read(run.path / "encoders" / f"{name}.safetensors")
    spec = stored_config(run).model.model_copy(update={"pretrained": False})
    registry = Registry(plugins)
    if "/" not in spec.backbone and spec.backbone not in registry.backbones:
        raise _needs_plugin(run, f"The backbone {spec.backbone} is a plug-in's.")
    backbone = registry.backbone(spec).build(spec)
    if state.get("replaced") or not weights.keys() <= backbone.state_dict().keys():
        backbone = _as_its_methods_made_it(run, name, state, plugins)
    load_weights(backbone.to(next(iter(weights.values())).dtype), weights)
    return backbone.requires_grad_(False).eval()


def _as_its_methods_made_it(run: Run, name: str, state: dict[str, Any], plugins: Sequence[Path]) -> nn.Module:
    """The methods start each task again, as they do when a run resumes."""
    tree = run.config_tree()
    registry = Registry(plugins)
    methods = {*registry.objectives, *registry.strategies}
    if not {tree["objective"]["name"], *tree["strategies"]} <= methods:
        raise _needs_plugin(run, "A method has replaced this run's backbone, and some of its methods are a plug-in's.")
    tree["model"]["pretrained"] = False
    # The dataset does not shape a network, and may be another plug-in's.
    tree["data"] = {"size": tree["data"]["size"]}
    if tree["memory"]["policy"] not in ("none", *registry.policies):
        raise _needs_plugin(run, "A method has replaced this run's backbone, and its memory policy is a plug-in's.")
    config = checked({**tree, "plugins": list(plugins)})
    started = int(name.removeprefix("task-")) + 1 if name != "untrained" and config.knows_tasks else 0
    learner = Learner(config, registry, state.get("classes", 2), state.get("tasks", max(1, started)))
    for task in range(started):
        learner.start_task(task)
    return learner.backbone


def _needs_plugin(run: Run, reason: str) -> UserError:
    copies = [run.path / copy for copy in run.record()["plugins"]]
    where = f"\nThe run keeps a copy, which you may read first: {listing(copies)}" if copies else ""
    return UserError(f"{reason} Loading a run runs no code, so name it: --plugin FILE.{where}")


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
    if config.data._layout is None:
        raise _needs_plugin(run, f"The dataset {config.data.dataset} is a plug-in's.")
    ranks = Ranks(config.train)

    def check(manifest: Manifest) -> None:
        if own_data:
            _check_training_images(run, config, manifest)

    prepared = ranks.on_main(lambda: prepare(config.data, before_replacing=check))
    check(prepared.manifest)
    samples = select(prepared.manifest, config, migrations.drawing(run.record() if own_data else {}))
    if own_data:
        _check_scored_images(run, prepared, samples)
    with closing(Pixels(prepared, ranks.device, config.data.workers or cores_per_rank())) as pixels:
        yield Opened(prepared, samples, Encoding(config, pixels, ranks))


def _check_training_images(run: Run, config: Config, manifest: Manifest) -> None:
    record = run.record()
    identity = record["identity"]
    same = all(identity.get(key) == value for key, value in data_of(identity, manifest).items())
    if not same and record["scoring"][FINGERPRINT] != manifest.fingerprint:
        raise UserError(
            f"{config.data.source}, read with these data keys, does not hold the images and tasks that the run had.\n"
            "Point data.root at those, or score on other data with --on."
        )


def _check_scored_images(run: Run, prepared: Prepared, samples: Samples) -> None:
    record = run.record()
    trained_on = select(prepared.manifest, stored_config(run), migrations.drawing(record)).train
    if np.isin(samples.test, np.concatenate(trained_on)).any():
        raise UserError(
            "These data keys would score images that the run trained on. Set data.validation when you train."
        )
    own = run.results()["scoring"] if run.finished else record["scoring"]
    if prepared.manifest.fingerprint != own[FINGERPRINT]:
        log.warning("The images that are scored have changed since the run's own results.")
    encoding = prepared.manifest.encoding(prepared.loader)
    if encoding != own[ENCODING]:
        log.warning(
            "The run's pixels were %s and these are %s, so scores will differ a little.", own[ENCODING], encoding
        )
