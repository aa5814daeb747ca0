"""One row of a table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from statistics import fmean, stdev
from typing import cast

from ucl_dist.evaluation.records import ACCURACY, Keys, Results, Summary, figure_of
from ucl_dist.experiments.identity import Identity
from ucl_dist.experiments.record import Launch
from ucl_dist.experiments.runs import Run
from ucl_dist.experiments.tuning_record import Choice
from ucl_dist.reporting.published import Published


@dataclass(frozen=True)
class Scored:
    """A finished run under one scoring."""

    results: Results
    summaries: dict[str, list[Summary]]  # for each protocol, those under all its options, the preferred one first


@dataclass(eq=False)
class Group:
    """The runs that differ in nothing but the seed."""

    identity: Identity  # with the scoring, and without the seed
    dataset: str  # its folder's name
    launch: Launch = field(default_factory=lambda: Launch(size=None, changes=[]))
    first_scoring: Keys = field(default_factory=dict)  # that its first run was launched with
    seeds: list[int] = field(default_factory=list)  # the finished ones first
    runs: list[Run] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)  # for each finished seed
    benchmark: str = ""
    setting: str = ""  # where all of the benchmark's rows depart from its preset
    method: str = ""
    stem: str = ""  # the method, without its brackets
    details: dict[str, str] = field(default_factory=dict)  # what they hold, by key
    unused: set[str] = field(default_factory=set)  # the keys that its runs have no use for
    # A table shows short names, and has the other details in its notes.
    label: str = ""  # the console's name
    shared: str = ""  # the details that most of the benchmark's rows have
    variant: str = ""  # the note that stands for brackets which would be too long
    benchmark_title: str = ""
    title: str = ""
    place: int = 0  # among the rows, where a user has ordered them
    protocol: str = ""
    scores: list[Summary] = field(default_factory=list)  # the protocol's, for each finished seed
    published: Published | None = None
    choice: Choice | None = None  # if its settings were chosen on validation images

    @property
    def results(self) -> list[Results]:
        return [one.results for one in self.scored]

    @property
    def measure(self) -> str:
        return self.scores[0].get("measure", ACCURACY) if self.scores else ACCURACY

    @property
    def unfinished(self) -> int:
        return len(self.seeds) - len(self.results)

    @property
    def baseline(self) -> str:
        return "pretrained" if self.identity.is_pretrained else "untrained"

    @property
    def idle(self) -> list[str]:
        """Return the strategies that acted in none of the runs."""
        lists = [results["idle"] for results in self.results]
        return [name for name in (lists or [[]])[0] if all(name in other for other in lists)]

    @property
    def alarms(self) -> str:
        counts = Counter(results["alarm"] for results in self.results if results["alarm"])
        return ", ".join(f"{alarm}: {count} of {len(self.results)}" for alarm, count in counts.items())

    @property
    def backward_crops(self) -> float | None:
        counts = [results["backward_crops"] for results in self.results]
        return fmean(cast(list[int], counts)) if counts and None not in counts else None

    @property
    def memory(self) -> int:
        """Return how many images its replay memory can hold."""
        return self.identity["memory.capacity"] if self.identity.has_memory else 0

    @property
    def sort_key(self) -> tuple[str, bool, str]:
        """Rows are in order of name, and a method's plain row comes before its variations."""
        return self.stem, self.label != self.stem, self.method

    def with_alarms(self, text: str) -> str:
        return f"{text} [{self.alarms}]" if self.alarms else text

    def by_seed(self, key: str) -> dict[int, float]:
        """Return a figure for each seed, or nothing where it is undefined."""
        values = [figure_of(scores, key) for scores in self.scores]
        return {} if None in values else dict(zip(self.seeds, cast(list[float], values), strict=False))

    @property
    def undefined(self) -> dict[str, str]:
        return {key: reason for scores in self.scores for key, reason in scores.get("undefined", {}).items()}

    def spread(self, key: str) -> tuple[float | None, float | None]:
        """The mean and the sample deviation over seeds, or None where undefined."""
        values = list(self.by_seed(key).values())
        return fmean(values) if values else None, stdev(values) if len(values) > 1 else None


def by_benchmark(groups: Sequence[Group]) -> list[list[Group]]:
    return [list(same) for _, same in groupby(groups, lambda group: group.benchmark)]
