"""One command line as the list of runs that it stands for."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import product
from pathlib import Path

from ucl_dist.config import Config
from ucl_dist.config.presets import PRESETS, preset_layers
from ucl_dist.data.shards.manifest import shard_folder
from ucl_dist.experiments.identity import benchmark_name, experiment, scoring_keys
from ucl_dist.experiments.loading import Resolved, accept, resolve, resolve_from
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import digest

log = logging.getLogger(__name__)

MAX_RUNS = 1000  # more is likely a mistake, and takes minutes to resolve


@dataclass(frozen=True)
class Planned:
    """One cell of a sweep."""

    label: str  # its choices, as typed
    config: Config

    @property
    def name(self) -> str:
        keys = experiment(self.config)
        return f"{benchmark_name(keys)} {self.label or keys.method}"

    @cached_property
    def key(self) -> str:
        """Return a hash that two commands share if they ask for the same weights in the same place."""
        config = self.config
        data = config.data.model_dump(mode="json", exclude={"workers", "download", "split_seed", "validation"})
        places = [str(path) for path in (shard_folder(config.data), config.run_dir, config.runs_dir)]
        fork = [str(config.history.run), config.history.task] if config.history.run else []
        return digest([experiment(config), data, *places, *fork])[:16]


@dataclass(frozen=True)
class Branches:
    """The options `--from` and `--task`."""

    runs: Sequence[Path] = ()
    task: str | None = None


def expand(
    names: Sequence[str],
    overrides: Sequence[str],
    grid: Sequence[Sequence[str]],
    seeds: Sequence[str],
    branches: Branches | None = None,
    plugins: Sequence[Path] = (),
) -> list[Planned]:
    """Return a run for each way to take one choice from every axis. In a sweep, `run_dir` is the folder of all runs."""
    axes = [*grid, [f"seed={seed}" for seed in seeds]] if seeds else grid
    resolvers = _resolvers(branches or Branches(), plugins)
    count = len(resolvers) * math.prod(map(len, axes))
    if count > MAX_RUNS:
        raise UserError(f"This sweep has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
    cells = [
        (
            " ".join([*label, *choices]),
            _cell(resolver, names, overrides, axes, choices, is_sweep=bool(label or choices)),
        )
        for label, resolver in resolvers
        for choices in product(*axes)
    ]
    accept([resolved for _, resolved in cells])

    distinct: dict[str, Planned] = {}
    for label, resolved in cells:
        planned = Planned(label, resolved.config)
        first = distinct.setdefault(digest([planned.key, scoring_keys(planned.config)]), planned)
        if first is not planned:
            log.warning("'%s' is the same run as '%s', which stands for both.", label, first.label)
    return list(distinct.values())


def _resolvers(branches: Branches, plugins: Sequence[Path]) -> list[tuple[list[str], Callable[..., Resolved]]]:
    """Return a way to resolve a cell for each run that is branched from, with a label where there are several."""
    if bool(branches.runs) != (branches.task is not None):
        raise UserError("A branch needs both a run and a task: --from RUN --task N.")
    found: list[tuple[list[str], Callable[..., Resolved]]] = []
    for run in (Run(path.absolute()) for path in branches.runs):
        run.record()  # which says so if this is no run at all
        own = {"history.run": str(run.path), "history.task": run.encoder_name(branches.task or "")}
        label = [f"from {run.path.name}"] if len(branches.runs) > 1 else []
        found.append((label, partial(resolve_from, run, own=own, plugins=plugins)))
    return found or [([], partial(resolve, plugins=plugins))]


def _parts(choice: str) -> list[str]:
    return re.split(r"\+(?=[A-Za-z_./~])", choice)


@cache
def _strategies_of(choice: str) -> set[str]:
    presets = [layer.keys for part in _parts(choice) if part in PRESETS for layer in preset_layers(part)]
    of_plugins = {part for part in _parts(choice) if part.isidentifier() and part not in PRESETS}
    return {*of_plugins, *(name for keys in presets for name in keys.get("strategies", {}))}


def _left_off(axes: Sequence[Sequence[str]], choices: Sequence[str]) -> set[str]:
    """In `--grid a b`, an option of the strategy b is for the cells that chose b, and switches it on in no others."""

    return {
        name
        for axis, choice in zip(axes, choices, strict=True)
        for name in set().union(*map(_strategies_of, axis))
        if f"strategies.{name}." not in choice
    }


def _cell(
    resolver: Callable[..., Resolved],
    names: Sequence[str],
    overrides: Sequence[str],
    axes: Sequence[Sequence[str]],
    choices: Sequence[str],
    is_sweep: bool,
) -> Resolved:
    parts = [part for choice in choices for part in _parts(choice)]
    keys = [part for part in parts if "=" in part]
    presets = [part for part in parts if "=" not in part]
    try:
        resolved = resolver([*names, *presets], [*overrides, *keys], left_off=_left_off(axes, choices))
    except UserError as error:
        raise UserError(f"In the run {' '.join(choices)}:\n{error}") if choices else error from None
    config = resolved.config
    if not is_sweep or not config.run_dir or any(key.startswith("run_dir=") for key in keys):
        return resolved
    # A run's own config names its own folder, and the sweep's other runs go beside that.
    from_record = resolved.sources["run_dir"].kind == "record"
    home = config.run_dir.parent if from_record else config.run_dir
    return replace(resolved, config=config.model_copy(update={"run_dir": None, "runs_dir": home}))
