"""Runs gathered into groups that differ in nothing but the seed."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

from ucl_dist.experiments.identity import (
    CODE,
    FINGERPRINT,
    NAMES,
    TASKS,
    Identity,
    benchmark_name,
    differences,
    method_name,
    superseded,
)
from ucl_dist.experiments.migrations import SUBSETS
from ucl_dist.experiments.runs import EVALUATION_FORMAT, Run, target_name
from ucl_dist.reporting.published import Published, published_for
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import read_json

log = logging.getLogger(__name__)

# Groups stand side by side only if they agree on these: the data, the scoring, and the size of the job.
SETTING = (
    *("data", "eval.", "scored on", "model.backbone", "model.stem", "model.width", "model.blocks"),
    *("stream.mode", "stream.order", "stream.per_task", "stream.blur", "stream.short", "stream.shuffle"),
)


@dataclass
class Group:
    """One row of a table: the runs that differ in nothing but the seed."""

    identity: Identity  # without the seed
    benchmark: str = ""
    method: str = ""
    protocol: str = ""
    scores: list[dict[str, Any]] = field(default_factory=list)  # the protocol's, for each finished seed
    seeds: list[int] = field(default_factory=list)
    unfinished: int = 0
    published: Published | None = None
    dataset: str = ""  # its folder's name

    def spread(self, key: str) -> tuple[float | None, float | None]:
        """The mean and the sample deviation over seeds, or None where undefined."""
        values = [scores.get(key) for scores in self.scores]
        defined = [value for value in values if value is not None]
        if not defined or len(defined) < len(values):
            return None, None
        return fmean(defined), stdev(defined) if len(defined) > 1 else None


def compare(runs: Sequence[Run], protocol: str | None = None, on: str | None = None) -> list[Group]:
    """With `on`, the scores are those that `ucl-dist eval --on` left for each run's last encoder."""
    groups: list[Group] = []
    on = on and target_name(on)
    entries = [(run, *entry) for run in runs for entry in _scored(run, on)]
    for run, identity, results in sorted(entries, key=lambda entry: entry[2] is None):
        seed = identity.pop("seed")
        alike = (group for group in groups if method_name(group.identity) == method_name(identity))
        group = next((group for group in alike if not differences(group.identity, identity)), None)
        if group is None:
            group = Group(identity, dataset=run.record()["starts"][0]["dataset"])
            groups.append(group)
        if seed in group.seeds:
            log.warning("Left out %s: another folder holds the same run.", run.path)
            continue
        group.seeds.append(seed)
        if results is None:
            group.unfinished += 1
            continue
        name = protocol or results["headline"]
        knn = results["knn"][name]
        if knn:
            group.protocol = f"{name} kNN, k={knn['k']}, T={knn['temperature']}, {results['split']}"
            group.scores.append(knn)
            group.published = None if on else published_for(identity, results, name)
        else:
            group.protocol = f"{name} is undefined"
    if not groups:
        raise UserError(
            f"No run here has been scored with `ucl-dist eval --on {on}`." if on else "There are no runs here."
        )
    _name(groups)
    return sorted(groups, key=lambda group: (group.benchmark, group.method))


def _scored(run: Run, on: str | None) -> Iterator[tuple[Identity, dict[str, Any] | None]]:
    """Each score of a run, with all that it depends on. The fingerprint of the whole dataset stands for the tasks."""
    record = run.record()
    identity = {key: value for key, value in record["identity"].items() if key not in (TASKS, NAMES)}
    if on is None:
        for own in run.all_results() if run.finished else [None]:
            yield {**identity, **(own or record)["scoring"]}, own
        return
    identity[FINGERPRINT] = record["scoring"][FINGERPRINT]
    found = [read_json(path, EVALUATION_FORMAT) for path in sorted((run.path / "evaluations").glob("*.json"))]
    for results in {str(one["settings"]): one for one in found if one["on"] == on and one["last"]}.values():
        settings = {f"scored on {key}": value for key, value in results["settings"].items()}
        yield {**identity, **settings, "scored on": on}, results


def _name(groups: list[Group]) -> None:
    """Names, with whichever keys tell apart the groups that would share one."""

    def tell_apart(base: Callable[[Group], Any], counts: Callable[[str], bool]) -> dict[int, str]:
        families = defaultdict(list)
        for group in groups:
            families[base(group)].append(group)
        suffixes = {}
        for family in families.values():
            keys = {key for other in family for key in differences(family[0].identity, other.identity) if counts(key)}
            for group in family:
                words = [_word(group, key) for key in sorted(keys)]
                suffixes[id(group)] = f" ({', '.join(words)})" if words else ""
        return suffixes

    suffixes = tell_apart(lambda group: benchmark_name(group.identity), lambda key: key.startswith(SETTING))
    for group in groups:
        target = f" to {group.identity['scored on']}" if "scored on" in group.identity else ""
        group.benchmark = benchmark_name(group.identity) + target + suffixes[id(group)]
    for group in groups:
        marks = superseded(group.identity)
        group.method = method_name(group.identity) + (f" [superseded: {', '.join(marks)}]" if marks else "")
    suffixes = tell_apart(lambda group: (group.benchmark, group.method), lambda key: True)
    for group in groups:
        group.method += suffixes[id(group)]


def _word(group: Group, key: str) -> str:
    value: Any = group.identity.get(key)
    if key == SUBSETS:
        return f"subsets {value or 'drawn by class'}"
    if key == FINGERPRINT:
        return f"data {group.dataset} {value[:8]}"
    if key.endswith("fingerprint"):
        value = value[:8]
    elif key.startswith(CODE) and value:
        return f"{key.rpartition(' ')[2]} {value[:15]}"
    return f"{key}={value}"
