"""What can be known about a run on the login node, without reading its dataset through."""

import os
from pathlib import Path

from ucl_dist.config import Config
from ucl_dist.data.build import Survey, resolve_loader
from ucl_dist.data.manifest import Manifest, settings_of, shard_folder
from ucl_dist.data.outline import Outline, of_survey
from ucl_dist.data.samples import select
from ucl_dist.data.streams import Stream
from ucl_dist.errors import UserError, need
from ucl_dist.runs import RUNS, Run, experiment, identify


class Checks:
    """Lists each dataset once, however many runs of a sweep use it."""

    def __init__(self, gpus: bool) -> None:
        self._gpus = gpus
        self._manifests: dict[tuple[Path, str], Manifest | None] = {}
        self._outlines: dict[tuple[Path, str], Outline] = {}
        self._datasets: dict[Path, tuple[object, ...]] = {}

    def manifest(self, config: Config) -> Manifest | None:
        """None if shards have to be built first."""
        data, folder = config.data, shard_folder(config.data)
        dataset = (data.source, data.labelled, settings_of(data))
        if self._datasets.setdefault(folder, dataset) != dataset:
            raise UserError(f"Runs with different data would share the shards in {folder}. Leave data.shards out.")
        if (key := (folder, resolve_loader(data))) not in self._manifests:
            survey = Survey(data)
            self._manifests[key] = survey.current()
            self._outlines[key] = of_survey(survey, self._manifests[key])
            if self._manifests[key] is None:
                check_writable(folder, "data.shards")
        return self._manifests[key]

    def outline(self, config: Config) -> Outline:
        self.manifest(config)
        return self._outlines[shard_folder(config.data), resolve_loader(config.data)]

    def finished(self, config: Config) -> Run | None:
        """The run, if it is done. Raises whatever would stop it at its start."""
        train = config.train
        if train.device == "cuda" and not self._gpus:
            raise UserError("train.device=cuda, and the job has no GPU. Set --gpus-per-node.")
        for name in train.trackers:
            need(name, extra=name)
        # Which GPU a job gets, and so what `auto` precision means, is not known yet.
        gpu = self._gpus and train.device != "cpu"
        precisions = dict.fromkeys(train.resolved_precision(gpu, has_bf16) for has_bf16 in (True, False))
        named = Run(config.run_dir) if config.run_dir else None
        stored = named.identity() if named and named.exists else {}
        if stored.get("train.precision") in precisions:
            precisions = {stored["train.precision"]: None}

        manifest = self.manifest(config)
        if manifest:
            Stream(config, select(manifest, config).train)
        for precision in precisions:
            if manifest is None:
                known = {key: value for key, value in stored.items() if key.startswith("data ")}
                identity = {**experiment(config), **known, "train.precision": precision}
            else:
                identity = identify(config, manifest, resolve_loader(config.data), precision)
            run = Run.of(config, identity)
            run.check(identity)
            if manifest and run.finished:
                return run
        check_writable(config.run_dir or RUNS.absolute(), "run_dir")
        return None


def check_writable(path: Path, key: str) -> None:
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write to {path}: {existing} is not a writable folder. Set {key} to another.")
