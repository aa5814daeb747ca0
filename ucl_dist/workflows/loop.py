"""The training loop: steps along the stream, evaluations, checkpoints and stopping."""

import logging
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from ucl_dist.data.samples import Samples
from ucl_dist.data.streams import Iteration, Stream
from ucl_dist.engine import checkpoints
from ucl_dist.engine.trainer import Outcome, Trainer
from ucl_dist.experiments import migrations
from ucl_dist.experiments.identity import FINGERPRINT, Identity, differences, identity_hash
from ucl_dist.experiments.runs import FORMAT, START, Run, encoder_of
from ucl_dist.runtime.console import watchdog
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.signals import InterruptedRunError, Signals
from ucl_dist.runtime.storage import Pace, write_json, writing
from ucl_dist.workflows.baseline import baseline
from ucl_dist.workflows.journal import Journal
from ucl_dist.workflows.scoring import evaluate, say_why, scored_again
from ucl_dist.workflows.update import Update, Verdict

log = logging.getLogger(__name__)

FEW_TASKS = 10  # the end of each is saved. Later ones may be many and short, and are saved as the time allows


@dataclass
class Position:
    """How far a run has come. With the trainer's state, this is a checkpoint."""

    scoring: Identity  # of the evaluations
    scored: str = ""  # a hash of the images that they scored
    idle: list[str] = field(default_factory=list)  # the strategies that have not acted yet
    iterations: int = 0
    steps: int = 0
    crops: int = 0
    backward_crops: int | None = 0  # None where an earlier release took side gradients, and did not count them
    seconds: float = 0.0  # in the loop, over all starts
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)  # one for each task, if updates are checked

    @property
    def rows(self) -> int:
        """Of the accuracy matrix."""
        return sum(evaluation["row"] is not None for evaluation in self.evaluations)


Listener = Callable[[dict[str, Any]], None]


def handle_missing_checkpoints(run: Run) -> None:
    """A log without a checkpoint is of a run that ended before its first one, or whose checkpoints have gone.

    The first starts again, with its log set aside. The second is refused.
    """
    last = run.last_line()
    folder = run.path / "checkpoints"
    if last is None or any(folder.glob("*.safetensors")):
        return
    # A checkpoint follows each task's encoder, and from format 2 on a run begins by making the folder.
    first_encoder = run.encoder(encoder_of(0))
    past_a_task = first_encoder.exists() and last["step"] > checkpoints.read(first_encoder)[1]["steps"]
    if past_a_task or not (folder.exists() or "began_in_format" in run.record()):
        raise UserError(
            f"{run.path} has logged {last['step']:,} steps, and its checkpoints are missing.\n"
            f"Put them back in {folder} to go on, or name another run_dir to start again."
        )
    log.warning("%s has no checkpoint of its first %d steps, so it starts again.", run.path, last["step"])
    with writing(run.path):
        (run.path / "metrics.jsonl").replace(run.path / "metrics-before-restart.jsonl")


class Loop:
    """Starts from the run's newest checkpoint. Listeners get each line of the log, and each evaluation."""

    def __init__(
        self,
        trainer: Trainer,
        stream: Stream,
        samples: Samples,
        run: Run,
        scoring: Identity,
        on_step: Listener,
        on_score: Listener,
        signals: Signals | None = None,
        gone: int = 0,
        white: int | None = None,
    ) -> None:
        """The images of the first `gone` tasks are not at hand. `white` is that of the dataset's deep images."""
        self._white = white
        self._gone = gone
        self._pace = Pace()
        self.trainer = trainer
        self.stream = stream
        self.samples = samples
        self.run = run
        self.config = trainer.learner.config
        self.ranks = trainer.ranks
        self._on_score = on_score
        self.position = Position(scoring, samples.scored)
        self._signals = signals or Signals()
        self._checkpoints = checkpoints.Checkpoints(run.path / "checkpoints")
        stored = self.ranks.on_main(self._checkpoints.newest)
        if stored:
            tensors, state = stored
            self.position = Position(**self.ranks.on_main(lambda: migrations.position(state, run.record())))
            if self.config.knows_tasks and self.position.iterations:
                for task in range(stream.at(self.position.iterations - 1).task + 1):
                    trainer.start_task(task)
            trainer.load_state_dict(tensors)
            trainer.idle = self.position.idle
        self._journal = Journal(
            run.path / "metrics.jsonl" if self.ranks.is_main else None, self.position.steps, on_step
        )
        self._saved = self.position.iterations, len(self.position.evaluations)
        self._saved_at = time.monotonic()
        self._resumed_at = self._saved
        self._scoring = scoring
        self._update = Update(trainer, samples, run, self._poll)

    def train(self) -> bool:
        """Go on to the stream's end, which returns True, or to `train.stop_after`."""
        position = self.position
        stop_after = self.config.train.stop_after
        with self._signals, watchdog(self._whereabouts) as self._moved_on:
            try:
                self._follow_the_scoring()
                while True:
                    self._evaluate_what_is_due()
                    ended = position.iterations == self.stream.iterations
                    if ended or (stop_after is not None and position.steps >= stop_after):
                        self._save()
                        return ended
                    self._poll()
                    self.advance()
            except Exception:
                self._journal.flush()  # a loss that was not finite is the cause of whatever followed it
                raise

    def advance(self) -> None:
        """One iteration of the stream."""
        stream = self.stream
        position = self.position
        iteration = stream.at(position.iterations)
        upcoming = stream.at(min(position.iterations + self.config.stream.repeats, stream.iterations - 1)).ids
        if self._update.is_active and position.iterations in (0, *stream.ends):
            self._update.begin(iteration.task)
        before = self.trainer.backward_crops
        self.trainer.step(iteration, upcoming, partial(self._record, iteration))
        if position.backward_crops is not None:
            position.backward_crops += self.trainer.backward_crops - before
        position.iterations += 1

    def _whereabouts(self) -> str:
        where = f"rank {self.ranks.rank} on {platform.node()} has been in the work after step {self.position.steps}."
        if self.trainer.compiled:
            where += " Compiling can take minutes."
        if self.ranks.size > 1:
            where += " It may be waiting for another rank: one that has frozen does not print this line."
        return where

    def _record(self, iteration: Iteration, outcome: Outcome) -> None:
        position = self.position
        position.steps += 1
        position.crops += outcome.crops
        line = {"step": position.steps, "task": iteration.task, "crops": outcome.crops, "lr": outcome.lr}
        line["progress"] = (position.iterations + 1) / self.stream.iterations
        self._journal.add({**line, "overflowed": True} if outcome.overflowed else line, outcome)

    def _follow_the_scoring(self) -> None:
        """If it has changed since the checkpoint, the scores so far are put aside and taken again."""
        position = self.position
        changes = differences(position.scoring, self._scoring)
        scored = self.samples.scored
        # A new task changes the dataset's fingerprint, and not the images that are scored.
        if not changes or (changes.keys() == {FINGERPRINT} and position.scored == scored):
            position.scoring = self._scoring
            return
        say_why(position.scoring, self._scoring)
        earlier = {"format": FORMAT, "scoring": position.scoring, "evaluations": position.evaluations}
        path = self.run.path / "scores" / "unfinished" / f"{identity_hash(position.scoring)}.json"
        self.ranks.on_main(lambda: write_json(path, earlier))
        encoding = self.trainer.encoding
        if position.evaluations:
            position.evaluations = scored_again(position.evaluations, self.run, encoding, self.samples, self._gone)
        position.scored = scored
        position.scoring = self._scoring
        self._save(even_if_unmoved=True)

    def _evaluate_what_is_due(self) -> None:
        position = self.position
        every = self.config.eval.every_steps
        backbone = self.trainer.learner.encoder
        if not position.evaluations:
            start = baseline(backbone, self.trainer.encoding, self.samples)
            self._keep_encoder(start, START, seen=0)
            self._on_score(self._evaluate(start, row=None, seen=0))
            if self._update.is_active:
                self._save(even_if_unmoved=True, tasks=0)
        for row in range(position.rows, self.stream.rows_due(position.iterations)):
            if self._update.is_active and len(position.verdicts) == row:
                before, _ = self.ranks.on_main(partial(self._checkpoints.after, row))
                position.verdicts.append(self._update.end(row, before))
            self._keep_encoder(backbone, encoder_of(row), seen=row + 1)
            self._on_score(self._evaluate(backbone, row, seen=row + 1))
            [is_cheap] = self.ranks.all_max([self.ranks.is_main and self._pace.is_due])
            if self._update.is_active:
                self._save(even_if_unmoved=True, tasks=row + 1)
            elif row < FEW_TASKS or is_cheap:
                self._save()
        if every and position.steps % every == 0 and position.steps > position.evaluations[-1]["step"]:
            self._on_score(self._evaluate(backbone, row=None, seen=self.stream.at(position.iterations - 1).task + 1))

    def _evaluate(self, backbone: nn.Module, row: int | None, seen: int) -> dict[str, Any]:
        self._journal.flush()
        position = self.position
        samples = self.samples
        scores = evaluate(backbone, self.run, self.trainer.encoding, samples, seen, self._poll)
        held = self.trainer.memory.ids
        # The memory by class or, where training images have no labels, by task.
        groups = samples.labels[held] if samples.labelled else samples.tasks[held]
        memory = np.bincount(groups, minlength=len(samples.classes if samples.labelled else samples.train)).tolist()
        work = {"step": position.steps, "crops": position.crops, "backward_crops": position.backward_crops}
        position.evaluations.append({**work, "row": row, **scores, "memory": memory})
        self._journal.restart_clock()
        return position.evaluations[-1]

    def _keep_encoder(self, backbone: nn.Module, name: str, seen: int) -> None:
        self._journal.flush()
        description = self.trainer.learner.description(self._white, seen if self.config.knows_tasks else 0)
        state = {"steps": self.position.steps, "description": description.model_dump(mode="json")}
        self.ranks.on_main(lambda: checkpoints.write_encoder(self.run.encoder(name), backbone.state_dict(), state))

    def _poll(self) -> None:
        """Between steps and between an evaluation's chunks, ranks agree on whether to save and to stop."""
        overdue = time.monotonic() - self._saved_at >= 60 * self.config.train.checkpoint_minutes
        signal, save = self.ranks.all_max([self._signals.received, overdue])
        self._moved_on()
        if signal or save:
            self._save()
        if signal:
            raise InterruptedRunError(signal, self.position.steps, advanced=self._saved != self._resumed_at)

    def _save(self, even_if_unmoved: bool = False, tasks: int | None = None) -> None:
        self._journal.flush()
        position = self.position
        if self._saved == (position.iterations, len(position.evaluations)) and not even_if_unmoved:
            return
        position.idle = self.trainer.idle
        position.seconds += time.monotonic() - self._saved_at
        self._saved_at = time.monotonic()

        def save() -> None:
            self._journal.sync()
            self._checkpoints.save(
                self.trainer.state_dict(), {"steps": position.steps, "position": vars(position)}, tasks
            )

        with self._pace.saving():
            self.ranks.on_main(save)
        self._saved = position.iterations, len(position.evaluations)
        self._journal.restart_clock()
