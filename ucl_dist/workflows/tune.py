"""`ucl-dist tune`: each method's best cell on validation images, as runs on the test split."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from ucl_dist.config import Config
from ucl_dist.config.schema import DEFAULTS, OPERATIONAL
from ucl_dist.experiments.grid import Planned
from ucl_dist.experiments.identity import CODE, Identity, benchmark_name, differences, experiment, in_words
from ucl_dist.experiments.loading import checked
from ucl_dist.experiments.runs import Run, find_runs, folders_below
from ucl_dist.experiments.stored_keys import stored_stack
from ucl_dist.experiments.sweep_record import FOLDER, SweepRecord
from ucl_dist.experiments.tuning_record import Choice, write_choices
from ucl_dist.reporting.comparison import compare
from ucl_dist.reporting.groups import Group
from ucl_dist.runtime.errors import UserError, listing, unknown
from ucl_dist.workflows.stored_run import needs_plugin

log = logging.getLogger(__name__)

TUNED = "tuned"
MAY_CHANGE = (*sorted(OPERATIONAL - {"run_dir", "runs_dir", "plugins"}), "eval.", "train.precision")


@dataclass(frozen=True)
class Tuning:
    """The options of `ucl-dist tune`."""

    sweep: Path
    out: Path | None = None
    protocol: str | None = None
    apart: Sequence[str] = ()  # keys whose values make methods of their own
    seeds: Sequence[str] = ()
    overrides: Sequence[str] = ()
    plugins: Sequence[Path] = ()

    @property
    def home(self) -> Path:
        return (self.out or self.sweep / TUNED).absolute()


def winners(tuning: Tuning, queued: Sequence[Identity] = (), record: bool = True) -> list[Planned]:
    """The runs to do. No score of the test split is looked at. `queued` are the experiments that Slurm still has."""
    _check_that_all_began(tuning.sweep)
    planned = []
    choices = []
    for family in _families(tuning):
        if any(one.get("data.validation") and _is_alike(one, family[0].identity) for one in queued):
            raise UserError(f"Cells of {family[0].identity.method} are still in Slurm's queue. Wait for them.")
        cells = _candidates(family)
        best = max(cells, key=lambda cell: cell.spread("accuracy")[0] or 0)
        differing = {key for cell in family for key in differences(best.identity, cell.identity)}
        varied = sorted(key for key in differing if " " not in key and best.identity.get(key) != "on")
        label = " ".join(
            [best.identity.method, *(f"{key}={best.identity.get(key)}" for key in (*tuning.apart, *varied))]
        )
        score = best.spread("accuracy")[0]
        log.info("%s: %s is the best of %d, at %.2f (%s).", best.benchmark, label, len(family), score, best.protocol)
        configs = [
            _on_the_test_split(best.runs[0], seed, tuning) for seed in tuning.seeds or map(str, sorted(best.seeds))
        ]
        planned += [Planned(f"{label} seed={config.seed}", config) for config in configs]
        how = len(family), len(best.seeds), best.protocol.split()[0], best.identity["data.validation"]
        choices.append(Choice(experiment(configs[0]), varied, *how))
    if record:
        write_choices(tuning.home, choices)
    return planned


def _check_that_all_began(sweep: Path) -> None:
    for path in (path for folder in folders_below([sweep]) if folder.name == FOLDER for path in folder.glob("*.json")):
        record = SweepRecord(path)
        runs = [run for run in map(record.run_of, record.cells()) if run and run.exists]
        waiting = [cell.label for cell in record.cells() if cell.run is None and cell.error is None]
        if waiting and any(run.record()["scoring"]["data.validation"] for run in runs):
            raise UserError(
                f"{listing(waiting)} never began. Repeat the sweep's command or, to do without, remove {path}."
            )


def _is_alike(one: Identity, other: Identity) -> bool:
    return (benchmark_name(one), one.method) == (benchmark_name(other), other.method)


def _families(tuning: Tuning) -> list[list[Group]]:
    """Return the cells of each method on each benchmark."""
    runs = find_runs([tuning.sweep])
    cells = compare(runs, tuning.protocol, validation_only=True) if runs else []
    if not cells:
        raise UserError(
            f"{tuning.sweep} holds no run that was scored on validation images.\n"
            "Train the sweep with data.validation=0.1, so that the test split plays no part in the choice."
        )
    keys = {*DEFAULTS, *(key for cell in cells for key in cell.identity)}
    for key in set(tuning.apart) - keys:
        raise unknown("key", key, keys)
    for one, other in combinations(cells, 2):
        scoring = [key for key in differences(one.identity, other.identity) if key.startswith("eval.")]
        if scoring and _is_alike(one.identity, other.identity):
            raise UserError(
                f"Cells of {one.identity.method} were scored with different {listing(scoring)}. Make those alike."
            )
    families = defaultdict(list)
    for cell in cells:
        apart = str([cell.identity.get(key) for key in tuning.apart])
        families[cell.benchmark, cell.identity.method, apart].append(cell)
    return list(families.values())


def _candidates(family: list[Group]) -> list[Group]:
    """A cell in which a run failed is out.

    The others must have the same seeds, or luck would pick among them.
    """
    failed = [cell for cell in family if any(run.state == "failed" for run in cell.runs)]
    for cell in failed:
        log.warning("Passed over %s, in which a run failed.", cell.method)
    cells = [cell for cell in family if cell not in failed]
    if not cells:
        raise UserError(f"Every cell of {family[0].identity.method} has a run that failed.")
    seeds = {seed for cell in cells for seed in cell.seeds}
    for cell in cells:
        missing = sorted(seeds - set(cell.seeds[: len(cell.results)]))
        if missing:
            raise UserError(
                f"{cell.benchmark}, {cell.method}: seed {listing(missing)} has not finished. Finish the sweep first."
            )
        if not cell.scores:
            raise UserError(f"{cell.benchmark}, {cell.method} has no score to choose by: {cell.protocol}.")
    return cells


def _on_the_test_split(run: Run, seed: str, tuning: Tuning) -> Config:
    if run.identity().lineage:
        raise UserError(
            f"The best cell, {run.path}, is a branch. Branch a run on the test split with its keys instead."
        )
    if run.record()["plugins"] and not tuning.plugins:
        raise needs_plugin(run, "This sweep has plug-ins.")
    own = {"seed": seed, "data.validation": None, "run_dir": None, "runs_dir": str(tuning.home)}
    plugins = [str(path) for path in tuning.plugins]
    config = checked(stored_stack(run, {**own, "plugins": plugins}, tuning.overrides, MAY_CHANGE).tree)
    changes = differences(run.identity_as_today(config), experiment(config), shared_keys_only=True)
    edited = {key: pair for key, pair in changes.items() if key.startswith(CODE)}
    if edited:
        raise UserError(f"{run.path} was tuned with other code: {'; '.join(in_words(edited))}. Run the sweep again.")
    return config
