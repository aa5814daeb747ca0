"""Finding a run from before streams were sifted, whose blank and repeated frames are part of its identity."""

from contextlib import suppress

import numpy as np

from ucl_dist.config import Config
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.shards.seen import SEEN, Seen
from ucl_dist.data.sources.arrivals import LEFT_OUT
from ucl_dist.experiments.identity import TASKS, differences, experiment
from ucl_dist.experiments.runs import RUNS, Run, find_runs
from ucl_dist.runtime.errors import UserError


def unsifted_run(config: Config, prepared: Prepared) -> Run | None:
    """Return the run that has this command's keys and took all of its files, if sifting has changed the tasks."""
    home = config.runs_dir or RUNS.absolute()
    if config.run_dir or not home.is_dir() or all(arrival.is_plain for arrival in prepared.arrivals):
        return None
    readable = [sum(getattr(one, fate) for fate in ("new", *LEFT_OUT)) - one.unreadable for one in prepared.arrivals]
    for run in find_runs([home]):
        with suppress(UserError):  # a damaged folder is not the run
            counts = [count for count, _ in run.identity()[TASKS] or []]
            if sorted(counts) == sorted(readable) and _took_these_files(run, prepared):
                changes = differences(run.identity_as_today(config), experiment(config), shared_keys_only=True)
                if not changes:
                    return run
    return None


def _took_these_files(run: Run, prepared: Prepared) -> bool:
    """A run without a copy of its manifest is known by its tasks' sizes alone."""
    manifest = run.manifest()
    if manifest is None:
        return True
    rows = (prepared.seen or Seen.load(prepared.folder / SEEN)).rows
    there = np.concatenate([rows["file"], rows["pixels"]])
    return manifest.arrivals is None and all(len(entry.rows_with(there)) == entry.count for entry in manifest.training)
