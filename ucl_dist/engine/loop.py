"""The training loop: steps along the stream, evaluations, checkpoints and stopping."""

import platform
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ucl_dist.data.samples import Samples
from ucl_dist.data.streams import Stream, Tick
from ucl_dist.engine import checkpoints
from ucl_dist.engine.journal import Journal
from ucl_dist.engine.signals import InterruptedRunError, Signals
from ucl_dist.engine.trainer import Outcome, Trainer
from ucl_dist.evaluation.protocols import score
from ucl_dist.reporting.console import not_in_silence
from ucl_dist.runs import Run


@dataclass
class Position:
    """How far a run has come. With the trainer's state, this is a checkpoint."""

    ticks: int = 0
    steps: int = 0
    crops: int = 0
    seconds: float = 0.0  # in the loop, over all starts
    evaluations: list[dict[str, Any]] = field(default_factory=list)

    @property
    def rows(self) -> int:
        """Of the accuracy matrix."""
        return sum(evaluation["row"] is not None for evaluation in self.evaluations)


Listener = Callable[[dict[str, Any]], None]


class Loop:
    """Starts from the run's newest checkpoint. Listeners get each line of the log, and each evaluation."""

    def __init__(
        self,
        trainer: Trainer,
        stream: Stream,
        samples: Samples,
        run: Run,
        on_step: Listener,
        on_score: Listener,
        signals: Signals | None = None,
    ) -> None:
        self.trainer, self.stream, self.samples, self.run = trainer, stream, samples, run
        self.config, self.ranks, self._on_score = trainer.learner.config, trainer.ranks, on_score
        self.position, self._signals = Position(), signals or Signals()
        self._checkpoints = checkpoints.Checkpoints(run.path / "checkpoints")
        if stored := self.ranks.once(self._checkpoints.newest):
            tensors, state = stored
            self.position = Position(**state["position"])
            if self.config.knows_tasks and self.position.ticks:
                for task in range(stream.at(self.position.ticks - 1).task + 1):
                    trainer.start_task(task)
            trainer.load_state_dict(tensors)
        self._journal = Journal(
            run.path / "metrics.jsonl" if self.ranks.is_main else None, self.position.steps, on_step
        )
        self._saved = self.position.ticks, len(self.position.evaluations)
        self._saved_at = time.monotonic()
        self._resumed_at = self._saved

    def train(self) -> bool:
        """Go on to the stream's end, which returns True, or to `train.stop_after`."""
        position, stop_after = self.position, self.config.train.stop_after
        with self._signals, not_in_silence(self._whereabouts) as self._moved_on:
            try:
                while True:
                    self._evaluate_what_is_due()
                    ended = position.ticks == self.stream.ticks
                    if ended or (stop_after is not None and position.steps >= stop_after):
                        self._save()
                        return ended
                    self._poll()
                    self.advance()
            except Exception:
                self._journal.flush()  # a loss that was not finite is the cause of whatever followed it
                raise

    def advance(self) -> None:
        """One tick of the stream."""
        stream, position = self.stream, self.position
        tick = stream.at(position.ticks)
        upcoming = stream.at(min(position.ticks + self.config.stream.repeats, stream.ticks - 1)).ids
        self.trainer.step(tick, upcoming, partial(self._record, tick))
        position.ticks += 1

    def _whereabouts(self) -> str:
        where = f"rank {self.ranks.rank} on {platform.node()} has been in the work after step {self.position.steps}."
        if self.trainer.compiled:
            where += " Compiling can take minutes."
        if self.ranks.size > 1:
            where += " It may be waiting for another rank: one that has frozen does not print this line."
        return where

    def _record(self, tick: Tick, outcome: Outcome) -> None:
        position = self.position
        position.steps += 1
        position.crops += outcome.crops
        line = {"step": position.steps, "task": tick.task, "crops": outcome.crops, "lr": outcome.lr}
        line["progress"] = (position.ticks + 1) / self.stream.ticks
        self._journal.add({**line, "overflowed": True} if outcome.overflowed else line, outcome)

    def _evaluate_what_is_due(self) -> None:
        position, every = self.position, self.config.eval.every_steps
        if not position.evaluations:
            self._keep_encoder("untrained")
            self._on_score(self._evaluate(row=None, seen=0))
        while (row := position.rows) < self.stream.rows_due(position.ticks):
            self._keep_encoder(f"task-{row:03d}")
            self._on_score(self._evaluate(row, seen=row + 1))
            self._save()
        if every and position.steps % every == 0 and position.steps > position.evaluations[-1]["step"]:
            self._on_score(self._evaluate(row=None, seen=self.stream.at(position.ticks - 1).task + 1))

    def _evaluate(self, row: int | None, seen: int) -> dict[str, Any]:
        self._journal.flush()
        position, samples = self.position, self.samples
        scores = score(self.trainer.learner.backbone, self.trainer.encoding, samples, seen, self._poll)
        held = self.trainer.memory.ids
        # The memory by class or, where training images have no labels, by task.
        groups = samples.labels[held] if samples.labelled else samples.tasks[held]
        memory = np.bincount(groups, minlength=len(samples.classes if samples.labelled else samples.train)).tolist()
        position.evaluations.append(
            {"step": position.steps, "crops": position.crops, "row": row, **scores, "memory": memory}
        )
        self._journal.restart_clock()
        return position.evaluations[-1]

    def _keep_encoder(self, name: str) -> None:
        self._journal.flush()
        weights, path = (
            self.trainer.learner.backbone.state_dict(),
            self.run.path / "encoders" / f"{name}.safetensors",
        )
        self.ranks.once(lambda: checkpoints.write(path, checkpoints.serialise(weights, {"steps": self.position.steps})))

    def _poll(self) -> None:
        """Between steps and between an evaluation's chunks, ranks agree on whether to save and to stop."""
        overdue = time.monotonic() - self._saved_at >= 60 * self.config.train.checkpoint_minutes
        signal, save = self.ranks.highest([self._signals.received, overdue])
        self._moved_on()
        if signal or save:
            self._save()
        if signal:
            raise InterruptedRunError(signal, self.position.steps, advanced=self._saved != self._resumed_at)

    def _save(self) -> None:
        self._journal.flush()
        position = self.position
        if self._saved == (position.ticks, len(position.evaluations)):
            return
        position.seconds += time.monotonic() - self._saved_at
        self._saved_at = time.monotonic()

        def save() -> None:
            self._journal.sync()
            self._checkpoints.save(self.trainer.state_dict(), {"steps": position.steps, "position": asdict(position)})

        self.ranks.once(save)
        self._saved = position.ticks, len(position.evaluations)
        self._journal.restart_clock()
