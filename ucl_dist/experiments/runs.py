"""A run's folder. Nothing here imports PyTorch or runs a plug-in."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ucl_dist.config import Config
from ucl_dist.config.schema import Data
from ucl_dist.config.text import Tree, parse_tree
from ucl_dist.data.sources import layouts
from ucl_dist.experiments import migrations
from ucl_dist.experiments.identity import Identity, differences, experiment, identity_hash
from ucl_dist.experiments.plugins import Plugin
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import is_locked
from ucl_dist.runtime.storage import read_json, read_text, write_json, write_text, writing

FORMAT = 2  # of run.json, results.json and metrics.jsonl
EVALUATION_FORMAT = 1
RUNS = Path("runs")

Results = dict[str, Any]


def target_name(on: str) -> str:
    """What `--on` names, however a folder's path is spelled."""
    return on if on in layouts.built_in() else Path(on).expanduser().resolve().name


@dataclass(frozen=True)
class Run:
    """Reads and writes the files of one run. It holds no state of its own."""

    path: Path

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def finished(self) -> bool:
        return (self.path / "results.json").is_file()

    @property
    def state(self) -> str:
        if self.finished:
            return "finished"
        locked = is_locked(self.lock)
        if locked:
            return "running"
        if (self.path / "error.txt").exists():
            return "failed"
        return "unknown" if locked is None else "stopped"

    def record(self) -> dict[str, Any]:
        """run.json: the identity, the scoring that the run began with, its plug-ins' copies and its starts."""
        if not self.exists:
            raise UserError(f"{self.path} is not a run's folder: it has no run.json.")
        stored = read_json(self.path / "run.json", FORMAT)
        return stored if stored["format"] == FORMAT else migrations.record(stored, self._written_config())

    def identity(self) -> Identity:
        return self.record()["identity"]

    def identity_as_today(self, config: Config) -> Identity:
        """For comparing with `experiment(config)`."""
        return migrations.as_today(self.record(), config, experiment(config), None)

    def data_as_read(self, data: Data) -> Data:
        """`data`, to be read as it was when this run began."""
        data = data.model_copy()
        data._keeps_copies = self.record().get("keeps_copies", False)
        return data

    def config_tree(self) -> Tree:
        """config.yaml, with this folder's place and its copies of plug-ins in the place of paths that may have gone."""
        tree = migrations.config_tree(self._written_config())
        tree["run_dir"] = None
        tree["runs_dir"] = tree.get("runs_dir") and str(self.path.parent)
        copies = self.record()["plugins"]
        if copies:
            tree["plugins"] = [str(self.path / copy) for copy in copies]
        return tree

    def _written_config(self) -> Tree:
        path = self.path / "config.yaml"
        return parse_tree(read_text(path), str(path)) if path.is_file() else {}

    def results(self) -> Results:
        """Under the scoring that was last asked for."""
        if not self.finished:
            self.record()  # which says so if this is no run at all
            raise UserError(f"{self.path} has no results.json: the run has not finished.")
        stored = read_json(self.path / "results.json", FORMAT)
        return stored if stored["format"] == FORMAT else migrations.results(stored, self.record())

    def all_results(self) -> list[Results]:
        """Under every scoring, the last one first."""
        found = [self.results()]
        for path in sorted((self.path / "scores").glob("*.json")):
            kept = read_json(path, FORMAT)
            if differences(kept["scoring"], found[0]["scoring"]):
                found.append(kept)
        return found

    def results_under(self, scoring: Identity) -> Results | None:
        scoring = migrations.marked(scoring, self.record())
        return next((one for one in self.all_results() if not differences(one["scoring"], scoring)), None)

    def write_results(self, results: Results) -> None:
        """Those of another scoring are kept beside them."""
        earlier = self.results() if self.finished else results
        if differences(earlier["scoring"], results["scoring"]):
            write_json(self.path / "scores" / f"{identity_hash(earlier['scoring'])}.json", earlier)
        write_json(self.path / "results.json", results)

    def metrics(self) -> list[dict[str, Any]]:
        """The log's whole lines."""
        path = self.path / "metrics.jsonl"
        return [json.loads(line) for line in read_text(path).split("\n")[:-1]] if path.is_file() else []

    def last_line(self) -> dict[str, Any] | None:
        """Of the log."""
        path = self.path / "metrics.jsonl"
        if not path.is_file():
            return None
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
            lines = file.read().split(b"\n")[:-1]
        return json.loads(lines[-1]) if lines else None

    def progress(self) -> float:
        """The share of the stream that has been trained on."""
        line = self.last_line()
        return line["progress"] if line else 0.0

    def begin(self, config: Config, identity: Identity, scoring: Identity, start: dict[str, Any] | None) -> None:
        """Record what the run is, and one more `start` with what it runs on. Scoring a finished run is none."""
        new: dict[str, Any] = {"id": identity_hash(identity), "scoring": scoring, "starts": []}
        record = self.record() if self.exists else new
        copies = [Plugin(path).copy_into(self.path / "plugins") for path in config.plugins]
        record.update(format=FORMAT, identity=migrations.marked_identity(identity, record))
        record["plugins"] = [str(copy.relative_to(self.path)) for copy in copies]
        if start:
            record["starts"].append(start)
            with writing(self.path):
                (self.path / "checkpoints").mkdir(parents=True, exist_ok=True)
        write_json(self.path / "run.json", record)

        tree = config.model_dump(mode="json")
        tree["data"]["root"] = str(config.data.source)
        tree["train"]["stop_after"] = None
        write_text(self.path / "config.yaml", yaml.safe_dump(tree, sort_keys=False, allow_unicode=True))
        (self.path / "error.txt").unlink(missing_ok=True)


def find_runs(paths: list[Path]) -> list[Run]:
    """The runs that are named, and those at any depth in folders that are."""
    runs: dict[Path, Run] = {}
    for path in paths:
        if not path.is_dir():
            raise UserError(f"There is no folder {path}.")
        for marker in sorted(path.rglob("run.json")):
            runs.setdefault(marker.parent.resolve(), Run(marker.parent))
    return list(runs.values())
