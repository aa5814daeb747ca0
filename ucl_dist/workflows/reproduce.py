"""`ucl-dist reproduce NAME`: train and score one published row, and print our figure beside the paper's."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ucl_dist.config.schema import OPERATIONAL
from ucl_dist.config.text import flatten, parse_override
from ucl_dist.engine.cpu import keep_freed_memory
from ucl_dist.evaluation.records import Scores, summaries
from ucl_dist.experiments.grid import Planned, expand
from ucl_dist.experiments.identity import OF_PROTOCOLS
from ucl_dist.experiments.runs import Run
from ucl_dist.reporting.published import Row, row_named
from ucl_dist.reporting.summary import percent, protocol_words
from ucl_dist.runtime.console import console, printable
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.signals import Signals
from ucl_dist.workflows import training
from ucl_dist.workflows.evaluate import Request, rescore, score_backbone
from ucl_dist.workflows.stored_run import MAY_CHANGE

HARMLESS = {*OPERATIONAL - {"data.classes", "data.labelled", "model.weights"}, "seed"}
OF_ANY_DATASET = ("eval.", "train.", "data.download", "data.loader", "data.workers")


@dataclass(frozen=True)
class Outcome:
    """What one seed gave."""

    scores: Scores
    stream: int | None = None  # the images that it was trained on
    has_class_list: bool = False


@dataclass(frozen=True)
class Reproduction:
    """A row's name, with the user's keys. It holds only text, so that a Slurm job can carry it."""

    name: str
    overrides: Sequence[str] = ()

    @property
    def row(self) -> Row:
        return row_named(self.name)

    def cells(self, seeds: Sequence[str]) -> list[Planned]:
        """Return the runs to train, which are ordinary runs."""
        if not self.row.table.trains:
            raise UserError(f"{self.name} trains nothing. `ucl-dist reproduce {self.row.paper}` gives its cost.")
        # Where the last encoder is scored again, the user's protocols and their options are for that alone.
        keys = [key for key in self.overrides if not (self.row.scoring and key.startswith(OF_PROTOCOLS))]
        return expand(self.row.presets, [*self.row.keys, *keys], [], seeds)

    def run(self, seeds: Sequence[str] = ()) -> list[Outcome]:
        """Do whatever is not yet done, and print the comparison."""
        keep_freed_memory(True)
        if self.row.table.trains:
            signals = Signals()
            shows = not self.row.scoring
            runs = (training.train(cell.config, signals, own_process=True, shows=shows) for cell in self.cells(seeds))
            outcomes = [self.score(run) for run in runs]
        else:
            outcomes = [self._of_backbone(keys) for keys in [[f"seed={seed}"] for seed in seeds] or [[]]]
        self.show(outcomes)
        return outcomes

    def score(self, run: Run) -> Outcome:
        """Score a finished run by the authors' protocol."""
        row = self.row
        on = row.column.scored_on
        results = run.results()
        keys = [key for key in self.overrides if key.startswith(MAY_CHANGE)]
        keys = [key for key in keys if not on or key.startswith(OF_ANY_DATASET)]
        scores = rescore(run, Request(on=on, overrides=[*row.scoring, *keys])) if row.scoring or on else results
        return Outcome(scores, sum(results["images"]["stream"]), results["class_list"])

    def request(self, keys: Sequence[str] = ()) -> Request:
        """Return what `ucl-dist eval` is asked, for a row that trains nothing."""
        return Request(on=self.row.column.scored_on, overrides=[*self.row.keys, *self.overrides, *keys])

    def _of_backbone(self, keys: Sequence[str]) -> Outcome:
        return Outcome(score_backbone(self.row.presets, self.request(keys)))

    def show(self, outcomes: Sequence[Outcome]) -> None:
        if int(os.environ.get("RANK", 0)) == 0:
            console.print(printable("\n".join(["", *self._figures(outcomes), *self._departures(outcomes[0])])))

    def _figures(self, outcomes: Sequence[Outcome]) -> list[str]:
        row = self.row
        own = [summaries(outcome.scores)[row.protocol] for outcome in outcomes]
        accuracies = _accuracies(outcomes, row.protocol)
        forgetting = [value for one in own if (value := one.get("forgetting")) is not None]
        ours = mean_and_deviation(accuracies)
        if forgetting and row.published and row.published.forgetting is not None:
            ours += f" ({percent(statistics.mean(forgetting))})"
        ours += f", from {len(own)} seeds" if len(own) > 1 else ", from one seed"
        lines = [f"{row.name}: {row.protocol} {protocol_words(row.protocol, own[0], outcomes[0].scores['split'])}"]
        lines.append(f"  This run   {ours}")
        if row.table.trains:
            lines.append(f"  Untrained  {percent(statistics.mean(one['untrained'] or 0.0 for one in own))}")
        if row.published:
            gap = statistics.mean(accuracies) - row.published.accuracy
            lines += [f"  Published  {row.figure} ({row.table.source})", f"  Difference {gap:+.2f}"]
        for name in outcomes[0].scores["protocols"]:
            if name != row.protocol:
                lines.append(f"  By {name}, this run has {mean_and_deviation(_accuracies(outcomes, name))}.")
        return lines

    def _departures(self, outcome: Outcome) -> list[str]:
        row = self.row
        images = outcome.scores["images"]
        counts = {"stream": outcome.stream or 0, "bank": images["bank"], "test": images["test"]}
        lines = [
            f"It has {counts[split]:,} {split} images, where the paper has {whole:,}."
            for split, whole in row.missing_images(counts).items()
        ]
        if outcome.has_class_list:
            lines.append("Its classes are those of a list, not the benchmark's.")
        changes = [word for word in self.overrides if word not in row.keys]
        changes = [word for word in changes if not flatten(parse_override(word)).keys() <= HARMLESS]
        if changes:
            lines.append(f"The command sets {' '.join(changes)}.")
        lines += row.departures
        return ["Known departures from the paper:", *(f"  - {line}" for line in lines)] if lines else []


def _accuracies(outcomes: Sequence[Outcome], protocol: str) -> list[float]:
    return [summaries(outcome.scores)[protocol]["accuracy"] or 0.0 for outcome in outcomes]


def mean_and_deviation(values: Sequence[float]) -> str:
    deviation = f" ± {percent(statistics.stdev(values))}" if len(values) > 1 else ""
    return percent(statistics.mean(values)) + deviation
