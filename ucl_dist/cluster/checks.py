"""What can be known about a run on the login node, without reading its dataset through."""

import logging
import os
from pathlib import Path

from ucl_dist.config import Config
from ucl_dist.data.samples import select
from ucl_dist.data.shards.manifest import Manifest, settings_of, shard_folder
from ucl_dist.data.shards.size_estimate import Outline, of_status
from ucl_dist.data.shards.status import ShardStatus, resolve_loader
from ucl_dist.data.streams import Stream
from ucl_dist.evaluation.records import Results
from ucl_dist.experiments.history import Fork, data_after_fork, identity_of
from ucl_dist.experiments.identity import scoring_of
from ucl_dist.experiments.lookup import check_keys, find
from ucl_dist.experiments.runs import RUNS, Run
from ucl_dist.runtime.errors import UserError, need

log = logging.getLogger(__name__)


class Checks:
    """Lists each dataset once, however many runs of a sweep use it."""

    def __init__(self, gpus: bool) -> None:
        self._gpus = gpus
        self._manifests: dict[tuple[Path, str], Manifest | None] = {}
        self._outlines: dict[tuple[Path, str], Outline] = {}
        self._datasets: dict[Path, tuple[object, ...]] = {}

    def manifest(self, config: Config) -> Manifest | None:
        """Return the dataset's manifest, or None if shards have to be built first."""
        data = data_after_fork(config)
        folder = shard_folder(config.data)
        dataset = (data.source, data.labelled, settings_of(data))
        if self._datasets.setdefault(folder, dataset) != dataset:
            raise UserError(f"Runs with different data would share the shards in {folder}. Leave data.shards out.")
        key = (folder, resolve_loader(data))
        if key not in self._manifests:
            status = ShardStatus(data)
            self._manifests[key] = status.current()
            self._outlines[key] = of_status(status, self._manifests[key])
            if self._manifests[key] is None:
                status.check_hold_out()
                check_writable(folder, "data.shards")
        return self._manifests[key]

    def outline(self, config: Config) -> Outline:
        self.manifest(config)
        return self._outlines[shard_folder(config.data), resolve_loader(config.data)]

    def finished(self, config: Config) -> tuple[Run, Results] | None:
        """The run and its results, if it is done and scored as asked. Raises whatever would stop it at its start."""
        train = config.train
        if train.device == "cuda" and not self._gpus:
            raise UserError("train.device=cuda, and the job has no GPU. Set --gpus-per-node.")
        for name in train.trackers:
            need(name, extra=name)
        # Which GPU a job gets, and so what `auto` precision means, is not known yet.
        precisions = train.possible_precisions(gpu=self._gpus and train.device != "cpu")
        check_keys(config)
        manifest = self.manifest(config)
        if manifest:
            Stream(config, select(manifest, config).train, has_labels=bool(manifest.classes))
            loader = resolve_loader(config.data)
            scoring = scoring_of(config, manifest, loader)
            found = find(config, identity_of(config, manifest, loader, min(precisions)), scoring, precisions)
            if found.note:
                log.info("%s", found.note)
            results = found.run.results_under(scoring) if found.run.finished else None
            if results:
                return found.run, results
        fork = Fork.of(config)
        if fork:
            fork.check(config)
            fork.state()
        check_writable(config.run_dir or config.runs_dir or RUNS.absolute(), "run_dir")
        return None


def check_writable(path: Path, key: str) -> None:
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"Cannot write to {path}: {existing} is not a writable folder. Set {key} to another.")
