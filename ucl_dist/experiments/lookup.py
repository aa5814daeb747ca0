"""Which folder a command's run is in: the one that has its identity, wherever the data lies and whatever its name."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from ucl_dist.config import Config
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.shards.status import resolve_loader
from ucl_dist.evaluation.records import Keys
from ucl_dist.experiments import migrations
from ucl_dist.experiments.history import identity_of
from ucl_dist.experiments.identity import (
    ENCODING,
    GATE,
    LINEAGE,
    NAMES,
    TASKS,
    Identity,
    differences,
    experiment,
    in_words,
    run_name,
    scoring_of,
)
from ucl_dist.experiments.record import Record
from ucl_dist.experiments.runs import RUNS, Run
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import file_stamp

CLOSE = 3  # differences, up to which a run is worth a mention
OURS = ("config.yaml", "metrics.jsonl", "results.json", "report.html", "checkpoints", "encoders")


@dataclass(frozen=True)
class Found:
    run: Run
    precision: str
    note: str | None = None  # what sets a new run apart from a close one, or what a finished one cannot do any more


def find(config: Config, identity: Identity, scoring: Keys, precisions: Collection[str] = ()) -> Found:
    """A run in one of the other `precisions` is the same run too. Refuses a `run_dir` that holds another."""
    own = identity["train.precision"]
    home = config.runs_dir or RUNS.absolute()
    candidates = [Run(config.run_dir)] if config.run_dir else _runs_in(home)
    compared = []
    for run in candidates:
        record = _record(run, strict=config.run_dir is not None)
        if record and (config.run_dir or _is_alike(record["identity"], identity)):
            stored = migrations.as_today(record, config, identity, scoring)
            if config.run_dir and not config.history.run:  # only a branch's first command knows its lineage
                stored = stored.without(LINEAGE)
            precision = stored.precision if stored.precision in precisions else own
            compared.append((differences(stored, {**identity, "train.precision": precision}), precision, run))
    if not compared:
        return Found(Run(config.run_dir) if config.run_dir else _new_run(home, identity), own)

    changes, precision, run = min(compared, key=lambda one: (len(one[0]), one[1] != own))
    if not changes:
        return Found(run, precision, _too_late_for_curves(run, config))
    if config.run_dir:
        raise _another_experiment(run, changes)
    lines = in_words(changes)
    note = "\n  ".join([f"This is a new run. It differs from {run.path}:", *lines]) if len(lines) <= CLOSE else None
    hint = _hint_to_continue(run, changes)
    return Found(_new_run(home, identity), own, "\n".join(filter(None, [note, hint])) or None)


def _too_late_for_curves(run: Run, config: Config) -> str | None:
    """Say so if a finished run lacks the evaluations that `eval.every_steps` asks for."""
    every = config.eval.every_steps
    if not every or not run.finished:
        return None
    results = run.results()
    if set(range(every, results["steps"], every)) <= {one["step"] for one in results["evaluations"]}:
        return None
    return (
        f"eval.every_steps={every} adds nothing: this run has finished, and saved no encoders inside its tasks.\n"
        "To get those points, train it again under another run_dir."
    )


def _new_run(home: Path, identity: Identity) -> Run:
    """A run that has been continued still has the name of what it began as."""
    name = run_name(identity)
    runs = (Run(home / (name if number == 1 else f"{name}-{number}")) for number in count(1))
    return next(run for run in runs if not run.exists)


def check_keys(config: Config) -> None:
    """Refuse a `run_dir` that holds another experiment, as far as that shows without reading the data."""
    if config.run_dir and _record(Run(config.run_dir), strict=True):
        run = Run(config.run_dir)
        changes = differences(run.identity_as_today(config), experiment(config), shared_keys_only=True)
        if changes:
            raise _another_experiment(run, changes)


def check_data(config: Config, manifest: Manifest) -> None:
    """The same once the data has been read, and before its shards replace those that the run there was trained on."""
    if config.run_dir and _record(Run(config.run_dir), strict=True):
        loader = resolve_loader(config.data)
        precision = Run(config.run_dir).identity()["train.precision"]
        find(config, identity_of(config, manifest, loader, precision), scoring_of(config, manifest, loader))


def _runs_in(home: Path) -> list[Run]:
    """List the runs near the top of a folder. Each run of a sweep looks, and runs hold many files."""
    patterns = ("run.json", "*/run.json", "*/*/run.json")
    return [Run(marker.parent) for pattern in patterns for marker in sorted(home.glob(pattern))]


def _is_alike(stored: Identity, identity: Identity) -> bool:
    """Return whether they are worth comparing. A run.json that lacks these is not ours."""
    keys = ("seed", "data.dataset", "stream.mode", "objective.name")
    return all(stored.get(key) == identity[key] for key in keys)


def _record(run: Run, strict: bool) -> Record | None:
    """Return the record, or None if there is no run yet.

    Unless `strict`, it is also None if the folder is damaged or someone else's.
    """
    try:
        if run.exists:
            return _cached_record(run.path, file_stamp(run.path / "run.json"))
        taken = [name for name in OURS if (run.path / name).exists()]
        if taken:
            raise UserError(f"{run.path} is not a run's folder, and holds {taken[0]}. Name another run_dir.")
    except (UserError, KeyError):
        if strict:
            raise
    return None


@lru_cache(maxsize=8192)
def _cached_record(path: Path, _stamp: str) -> Record:
    """Each run of a sweep looks through the same folders."""
    return Run(path).record()


def _another_experiment(run: Run, changes: dict[str, tuple[Any, Any]]) -> UserError:
    lines = [f"  {line}" for line in in_words(changes)]
    remedy = _hint_to_continue(run, changes) or "Name another run_dir, or repeat the original command."
    return UserError("\n".join([f"{run.path} holds another experiment:", *lines, remedy]))


def _hint_to_continue(run: Run, changes: dict[str, tuple[Any, Any]]) -> str | None:
    """If the stream has moved on: it has further tasks, or is one whose earlier tasks may have been deleted."""
    if TASKS not in changes or not changes.keys() <= {TASKS, NAMES, ENCODING, GATE} or not run.finished:
        return None
    old, new = changes[TASKS]
    if not old or not (new[: len(old)] == old or run.past(may_grow=False)):
        return None
    return f"To go on with the new tasks alone: ucl-dist continue {shlex.quote(str(run.path))}"
