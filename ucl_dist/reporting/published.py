"""The published figures that we carry. Each file in `papers` is one table, of methods by datasets."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from ucl_dist.config.section import Section
from ucl_dist.config.text import parse_tree
from ucl_dist.evaluation.records import Keys, Results
from ucl_dist.experiments.identity import (
    ENCODING,
    FINGERPRINT,
    IMAGES,
    OF_PROTOCOLS,
    SCORER,
    TASKS,
    Identity,
    benchmark_name,
    differences,
    experiment,
    scoring_keys,
    seeded,
)
from ucl_dist.experiments.loading import resolve
from ucl_dist.experiments.registry import Registry
from ucl_dist.runtime.errors import unknown
from ucl_dist.runtime.storage import read_text

PAPERS = Path(__file__).with_name("papers")
MEASURED = Path(__file__).with_name("measured.yaml")
# What may differ from a row's config in a run that still has the paper's settings.
FREE = {"train.precision", TASKS, ENCODING, FINGERPRINT, IMAGES, SCORER, *OF_PROTOCOLS}


class Settings(Section):
    """What a table, one of its datasets or one of its methods adds to a row."""

    words: tuple[str, ...] = ()  # presets and key=value. A method without any has the presets of its name
    departures: tuple[str, ...] = ()  # names of the table's notes
    protocol: str | None = None
    scoring: tuple[str, ...] = ()  # keys with which the last encoder is scored again, as by `ucl-dist eval`


class Dataset(Settings):
    images: dict[str, int]  # in the `stream`, the `bank` or the `test` split, when the whole dataset is there
    scored_on: str | None = None  # as `--on`
    similar: str | None = None  # another protocol, beside which reports also show the figure


class Method(Settings):
    published: tuple[str, ...] = ()  # for each dataset in turn: ACCURACY, with ± DEVIATION or (FORGETTING)


class Table(Settings):
    source: str
    trains: bool = True  # otherwise a published backbone is scored
    notes: dict[str, str]
    datasets: dict[str, Dataset]
    methods: dict[str, Method]


class Measured(Section):
    """What `ucl-dist reproduce` gave us at full size."""

    accuracies: tuple[float, ...]  # one for each seed
    words: tuple[str, ...] = ()  # the keys that were added to the command


@dataclass(frozen=True)
class Published:
    accuracy: float
    forgetting: float | None
    note: str  # the source, and how our protocol is known to differ


@dataclass(frozen=True)
class Row:
    """One figure of a paper, with the command that gives it."""

    paper: str
    method: str
    dataset: str

    @property
    def name(self) -> str:
        return f"{self.paper}_{self.method}_{self.dataset}".replace("+", "_")

    @property
    def table(self) -> Table:
        return tables()[self.paper]

    @property
    def column(self) -> Dataset:
        return self.table.datasets[self.dataset]

    @property
    def _line(self) -> Method:
        return self.table.methods[self.method]

    @property
    def _words(self) -> list[str]:
        return [*self.column.words, *(self._line.words or self.method.split("+")), *self.table.words]

    @property
    def presets(self) -> list[str]:
        return [word for word in self._words if "=" not in word]

    @property
    def keys(self) -> list[str]:
        return [word for word in self._words if "=" in word]

    @property
    def scoring(self) -> list[str]:
        return [*self.table.scoring, *self.column.scoring]

    @property
    def protocol(self) -> str:
        return self.column.protocol or str(self.table.protocol)

    @property
    def departures(self) -> list[str]:
        return [self.table.notes[name] for one in (self._line, self.column, self.table) for name in one.departures]

    @property
    def figure(self) -> str | None:
        """Return the figure as the paper prints it. Our own method has a row, and no figure."""
        return dict(zip(self.table.datasets, self._line.published, strict=False)).get(self.dataset)

    @property
    def published(self) -> Published | None:
        found = re.fullmatch(r"([\d.]+)(?: ± [\d.]+| \(([\d.]+)\))?", self.figure or "")
        note = " ".join([f"{self.table.source}.", *self.departures]).removesuffix(".")
        return found and Published(float(found[1]), float(found[2]) if found[2] else None, note)

    @property
    def measured(self) -> Measured | None:
        return _measured().get(self.name)

    def missing_images(self, counts: Mapping[str, int]) -> dict[str, int]:
        """Return the whole dataset's count for each split of which there is another number in `counts`."""
        return {split: whole for split, whole in self.column.images.items() if counts.get(split, whole) != whole}

    @cached_property
    def _scored_run(self) -> tuple[Keys, Keys | None]:
        """Return the keys of the row's run with its final scoring, and the setting of its protocol."""
        config = resolve(self.presets, [*self.keys, *self.scoring]).config
        protocol = Registry(()).protocols(config).get(self.protocol)
        return {**experiment(config), **scoring_keys(config)}, protocol.setting if protocol else None

    def is_run(self, identity: Identity, setting: Keys | None) -> bool:
        """Return whether a run has this row's settings. `identity` also holds the scoring."""
        keys, own = self._scored_run
        changed = {key for key in differences(keys, identity) if not key.startswith("eval.options.")}
        return changed <= FREE | seeded(identity) and (not setting or setting == own)


@cache
def tables() -> dict[str, Table]:
    return {path.stem: Table(**parse_tree(read_text(path), path.name)) for path in sorted(PAPERS.glob("*.yaml"))}


@cache
def _measured() -> dict[str, Measured]:
    return {name: Measured(**entry) for name, entry in parse_tree(read_text(MEASURED), MEASURED.name).items()}


@cache
def rows() -> dict[str, Row]:
    def of(paper: str, table: Table) -> Iterator[Row]:
        for name, method in table.methods.items():
            datasets = list(table.datasets)[: len(method.published) or None]
            yield from (Row(paper, name, dataset) for dataset in datasets)

    return {row.name: row for paper, table in tables().items() for row in of(paper, table)}


def row_named(name: str) -> Row:
    if name not in rows():
        raise unknown("published figure", name, rows())
    return rows()[name]


def published_for(identity: Identity, results: Results, protocol: str, setting: Keys | None = None) -> Published | None:
    """Return the figure of the row that a run reproduces on its own data. `identity` also holds the scoring."""
    counts = {"stream": sum(results["images"]["stream"]), "test": results["images"]["test"]}
    for row in rows().values():
        column = row.column
        is_alike = column.words[:1] == (benchmark_name(identity),) and protocol in (row.protocol, column.similar)
        if is_alike and not results["class_list"] and not row.missing_images(counts) and row.is_run(identity, setting):
            figure = row.published
            if figure and protocol != row.protocol:
                return Published(figure.accuracy, figure.forgetting, f"{figure.note}. Their probe is {row.protocol}")
            return figure
    return None
