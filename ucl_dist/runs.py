"""A run's identity and its folder. Nothing here imports PyTorch or a plug-in."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import yaml

from ucl_dist.config import Config
from ucl_dist.config.presets import DEFAULTS
from ucl_dist.config.schema import OPERATIONAL, Dataset
from ucl_dist.config.text import flatten
from ucl_dist.data.manifest import Manifest
from ucl_dist.errors import UserError
from ucl_dist.locks import is_locked
from ucl_dist.storage import digest, read_json, read_text, write_json, write_text

FORMAT = 1  # of run.json, results.json and metrics.jsonl
RUNS = Path("runs")

Identity = dict[str, Any]
_DEFAULTS: Identity = json.loads(json.dumps(DEFAULTS))


def experiment(config: Config) -> Identity:
    """The keys that can change a result, flat, and the source of any plug-in."""
    keys = {key: value for key, value in flatten(config.model_dump(mode="json")).items() if key not in OPERATIONAL}
    keys.pop("strategies", None)
    keys.update({f"strategies.{name}": "on" for name in config.strategies})
    return {**keys, "plug-in source": [digest(read_text(path)) for path in config.plugins]}


def identify(config: Config, manifest: Manifest, loader: str, precision: str) -> Identity:
    data = {"data fingerprint": manifest.fingerprint, "data encoding": manifest.encoding(loader)}
    return {**experiment(config), **data, "train.precision": precision}


def identity_hash(identity: Identity) -> str:
    """Keys at their default are left out, so that a release that adds a key finds its old runs."""
    return digest({key: value for key, value in identity.items() if _DEFAULTS.get(key, ...) != value})[:10]


def differences(old: Identity, new: Identity) -> dict[str, tuple[Any, Any]]:
    pairs = {key: (old.get(key, _DEFAULTS.get(key)), new.get(key, _DEFAULTS.get(key))) for key in {**old, **new}}
    return {key: pair for key, pair in sorted(pairs.items()) if pair[0] != pair[1]}


def benchmark_name(identity: Identity) -> str:
    order = {"sequential": "", "blurred": "_bl", "imbalanced": "_im", "iid": "_iid"}[identity["stream.order"]]
    return f"{identity['data.dataset']}_{'seq' if identity['stream.mode'] == 'online' else 'split'}{order}"


def method_name(identity: Identity) -> str:
    strategies = [key.split(".")[1] for key in identity if key.startswith("strategies.") and key.count(".") == 1]
    if identity["objective.name"] == "simsiam" and identity.get("strategies.replay.memory_only"):
        return "+".join(["minred", *(name for name in strategies if name != "replay")])
    return "+".join([identity["objective.name"], *strategies])


def target_name(on: str) -> str:
    """What `--on` names, however a folder's path is spelled."""
    return on if on in get_args(Dataset) else Path(on).expanduser().resolve().name


def run_name(identity: Identity) -> str:
    return f"{benchmark_name(identity)}-{method_name(identity)}-s{identity['seed']}-{identity_hash(identity)}"


@dataclass(frozen=True)
class Run:
    """A run's folder."""

    path: Path

    @classmethod
    def of(cls, config: Config, identity: Identity) -> "Run":
        return cls(config.run_dir or RUNS.absolute() / run_name(identity))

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
        if not self.exists:
            raise UserError(f"{self.path} is not a run's folder: it has no run.json.")
        return read_json(self.path / "run.json", FORMAT)

    def identity(self) -> Identity:
        return self.record()["identity"]

    def results(self) -> dict[str, Any]:
        if not self.finished:
            self.record()  # which says so if this is no run at all
            raise UserError(f"{self.path} has no results.json: the run has not finished.")
        return read_json(self.path / "results.json", FORMAT)

    def metrics(self) -> list[dict[str, Any]]:
        """The log's whole lines."""
        path = self.path / "metrics.jsonl"
        return [json.loads(line) for line in read_text(path).split("\n")[:-1]] if path.is_file() else []

    def progress(self) -> float:
        """The share of the stream that has been trained on."""
        path = self.path / "metrics.jsonl"
        if not path.is_file():
            return 0.0
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
            lines = file.read().split(b"\n")[:-1]
        return json.loads(lines[-1])["progress"] if lines else 0.0

    def check(self, identity: Identity) -> None:
        """Refuse a folder that holds another experiment, or files that a run would overwrite."""
        if not self.exists:
            ours = ("config.yaml", "metrics.jsonl", "results.json", "report.html", "checkpoints", "encoders")
            if taken := [name for name in ours if (self.path / name).exists()]:
                raise UserError(f"{self.path} is not a run's folder, and holds {taken[0]}. Name another run_dir.")
        elif changes := differences(self.identity(), identity):
            lines = [f"  {key}: {old} there, {new} now" for key, (old, new) in changes.items()]
            remedy = "Name another run_dir, or repeat the original command."
            raise UserError("\n".join([f"{self.path} holds another experiment:", *lines, remedy]))

    def begin(self, config: Config, identity: Identity, start: dict[str, Any]) -> None:
        """Note one more start, with what it runs on."""
        starts = self.record()["starts"] if self.exists else []
        write_json(self.path / "run.json", {"format": FORMAT, "identity": identity, "starts": [*starts, start]})
        tree = config.model_dump(mode="json")
        tree["data"]["root"], tree["train"]["stop_after"] = str(config.data.source), None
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
