"""One command line as the list of runs that it stands for."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product

from ucl_dist.config import Config
from ucl_dist.config.presets import PRESETS, preset_layers
from ucl_dist.data.shards.manifest import shard_folder
from ucl_dist.experiments.identity import benchmark_name, experiment, method_name, scoring_keys
from ucl_dist.experiments.loading import Resolved, accept, resolve
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import digest

log = logging.getLogger(__name__)

MAX_RUNS = 1000  # Slurm's usual limit for an array


@dataclass(frozen=True)
class Planned:
    """One cell of a sweep."""

    label: str  # its choices, as typed
    config: Config

    @property
    def name(self) -> str:
        keys = experiment(self.config)
        return f"{benchmark_name(keys)} {self.label or method_name(keys)}"

    @cached_property
    def key(self) -> str:
        """The same for two commands that ask for the same weights in the same place, however they score them."""
        config = self.config
        data = config.data.model_dump(mode="json", exclude={"workers", "download", "split_seed", "validation"})
        return digest(
            [experiment(config), data, str(shard_folder(config.data)), str(config.run_dir), str(config.runs_dir)]
        )[:16]


def expand(
    names: Sequence[str], overrides: Sequence[str], grid: Sequence[Sequence[str]], seeds: Sequence[str]
) -> list[Planned]:
    """A run for each way to take one choice from every axis. In a sweep, `run_dir` is the folder of all runs."""
    axes = [*grid, [f"seed={seed}" for seed in seeds]] if seeds else grid
    count = math.prod(map(len, axes))
    if count > MAX_RUNS:
        raise UserError(f"This sweep has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
    cells = [(" ".join(choices), _cell(names, overrides, axes, choices)) for choices in product(*axes)]
    accept([resolved for _, resolved in cells])

    distinct: dict[str, Planned] = {}
    for label, resolved in cells:
        planned = Planned(label, resolved.config)
        first = distinct.setdefault(digest([planned.key, scoring_keys(planned.config)]), planned)
        if first is not planned:
            log.warning("'%s' is the same run as '%s', which stands for both.", label, first.label)
    return list(distinct.values())


def _parts(choice: str) -> list[str]:
    return re.split(r"\+(?=[A-Za-z_./~])", choice)


@cache
def _strategies_of(choice: str) -> set[str]:
    presets = [layer.keys for part in _parts(choice) if part in PRESETS for layer in preset_layers(part)]
    return {name for keys in presets for name in keys.get("strategies", {})}


def _left_off(axes: Sequence[Sequence[str]], choices: Sequence[str]) -> set[str]:
    """In `--grid a b`, an option of the strategy b is for the cells that chose b, and switches it on in no others."""

    return {
        name
        for axis, choice in zip(axes, choices, strict=True)
        for name in set().union(*map(_strategies_of, axis))
        if f"strategies.{name}." not in choice
    }


def _cell(
    names: Sequence[str], overrides: Sequence[str], axes: Sequence[Sequence[str]], choices: Sequence[str]
) -> Resolved:
    parts = [part for choice in choices for part in _parts(choice)]
    keys = [part for part in parts if "=" in part]
    presets = [part for part in parts if "=" not in part]
    try:
        resolved = resolve([*names, *presets], [*overrides, *keys], _left_off(axes, choices))
    except UserError as error:
        raise UserError(f"In the run {' '.join(choices)}:\n{error}") if choices else error from None
    config = resolved.config
    if not choices or not config.run_dir or any(key.startswith("run_dir=") for key in keys):
        return resolved
    # A run's own config names its own folder, and the sweep's other runs go beside that.
    from_record = resolved.sources["run_dir"].kind == "record"
    home = config.run_dir.parent if from_record else config.run_dir
    return replace(resolved, config=config.model_copy(update={"run_dir": None, "runs_dir": home}))
