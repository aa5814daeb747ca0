"""One command line as the list of runs that it stands for."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from ucl_dist.config import Config, load_config
from ucl_dist.data.manifest import origin_of
from ucl_dist.errors import UserError
from ucl_dist.runs import benchmark_name, experiment, method_name, run_name
from ucl_dist.storage import digest

MAX_RUNS = 1000  # Slurm's usual limit for an array


@dataclass(frozen=True)
class Planned:
    label: str  # its choices, as typed
    config: Config

    @property
    def name(self) -> str:
        keys = experiment(self.config)
        return f"{benchmark_name(keys)} {self.label or method_name(keys)}"

    @property
    def key(self) -> str:
        """The same for two commands that ask for the same run."""
        data = self.config.data
        places = [str(path) for path in (data.source, data.labelled, data.classes, data.shards, self.config.run_dir)]
        return digest([experiment(self.config), places, data.loader])[:16]


def expand(
    names: Sequence[str], overrides: Sequence[str], grid: Sequence[Sequence[str]], seeds: Sequence[str]
) -> list[Planned]:
    """A run for each way to take one choice from every axis. In a sweep, `run_dir` is the folder of all runs."""
    axes = [*grid, *([[f"seed={seed}" for seed in seeds]] if seeds else [])]
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise UserError(f"This sweep has {count:,} runs, and the limit is {MAX_RUNS:,}. Split it.")
    planned: dict[str, Planned] = {}
    for choices in product(*axes):
        parts = [part for choice in choices for part in re.split(r"\+(?=[A-Za-z_./~])", choice)]
        keys = [part for part in parts if "=" in part]
        try:
            config = load_config([*names, *(part for part in parts if "=" not in part)], [*overrides, *keys])
        except UserError as error:
            raise UserError(f"In the run {' '.join(choices)}:\n{error}") if choices else error from None
        if axes and config.run_dir and not any(key.startswith("run_dir=") for key in keys):
            config = config.model_copy(update={"run_dir": config.run_dir / _folder_name(config)})
        run = Planned(" ".join(choices), config)
        planned.setdefault(run.key, run)
    return list(planned.values())


def _folder_name(config: Config) -> str:
    """Known before the data has been read. The dataset's place stands in for its fingerprint."""
    return run_name({**experiment(config), "data": [origin_of(config.data), str(config.data.classes)]})
