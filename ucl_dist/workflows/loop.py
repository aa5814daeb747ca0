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

from ucl_dist.data.streams import Iteration
from ucl_dist.engine import checkpoints
from ucl_dist.engine.trainer import Outcome, Trainer
from ucl_dist.evaluation.records import Evaluation, Keys
from ucl_dist.evaluation.scorer import Subject
from ucl_dist.experiments import migrations
from ucl_dist.experiments.history import Fork
from ucl_dist.experiments.identity import FINGERPRINT, LINEAGE, differences, identity_hash
from ucl_dist.experiments.record import FORMAT
from ucl_dist.experiments.runs import START, Run, encoder_of
from ucl_dist.models.description import white_of
from ucl_dist.runtime.console import watchdog
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.signals import InterruptedRunError, Signals
from ucl_dist.runtime.storage import Pace, write_json, writing
from ucl_dist.workflows.assembly import Assembly
from ucl_dist.workflows.baseline import baseline
from ucl_dist.workflows.branching import check_encoder, take_over
from ucl_dist.workflows.journal import Journal
from ucl_dist.workflows.scoring import Scoring
from ucl_dist.workflows.update import Update, Verdict

log = logging.getLogger(__name__)

FEW_TASKS = 10  # the end of each is saved. Later ones may be many and short, and are saved as the time allows


@dataclass
class Position:
    """How far a run has come. With the trainer's state, this is a checkpoint."""

    scoring: Keys  # of the evaluations
    scored: str = ""  # a hash of the images that they scored
    idle: list[str] = field(default_factory=list)  # the strategies that have not acted yet
    iterations: int = 0
    steps: int = 0
    crops: int = 0
    backward_crops: int | None = 0  # None where an earlier release took side gradients, and did not count them
    seconds: float = 0.0  # in the loop, over all starts
    evaluations: list[Evaluation] = field(default_factory=list)
    verdicts: list[Verdict | None] = field(default_factory=list)  # one for each task up to the last that was checked

    @property
    def rows(self) -> int:
        """Count the tasks that are done, each of which has a row of the accuracy matrix."""
        return sum(evaluation["row"] is not None for evaluation in self.evaluations)


def handle_missing_checkpoints(run: Run) -> None:
    """A log without a checkpoint is of a run that ended before its first one, or whose checkpoints have gone.

    The first starts again, with its log set aside. The second is refused.
    """
    last = run.last_line()
    folder = run.checkpoints.folder
    if not run.exists or any(folder.glob("*.safetensors")):
        return
    if run.record()["origin"]:
        raise UserError(f"{run.path} has no checkpoint. Put them back, or repeat the command that branched it.")
    if last is None:
        return
    # A checkpoint follows each task's encoder.
    first_encoder = run.encoder(encoder_of(0))
    past_a_task = first_encoder.exists() and last["step"] > checkpoints.read(first_encoder)[1]["steps"]
    if past_a_task or (run.record()["marks_its_start"] and not folder.exists()):
        raise UserError(
            f"{run.path} has logged {last['step']:,} steps, and its checkpoints are missing.\n"
            f"Put them back in {folder} to go on, or name another run_dir to start again."
        )
    log.warning("%s has no checkpoint of its first %d steps, so it starts again.", run.path, last["step"])
    with writing(run.path):
        run.log.replace(run.path / "metrics-before-restart.jsonl")


class Loop:
    """Starts from the run's newest checkpoint, or else from its fork. Listeners get each step and each evaluation."""

    def __init__(
        self,
        assembly: Assembly,
        trainer: Trainer,
        run: Run,
        on_step: Callable[[dict[str, Any]], None],
        on_score: Callable[[Evaluation], None],
        signals: Signals | None = None,
    ) -> None:
        self.trainer = trainer
        self.stream = assembly.stream
        self.samples = assembly.samples
        self.run = run
        self.config = assembly.config
        self.ranks = trainer.ranks
        self.scoring = Scoring(trainer.encoding, assembly.prepared, self.samples, run.store, self._poll)
        self.position = Position(assembly.scoring, self.samples.scored)
        self._assembly = assembly
        self._keys = assembly.identity.without("data ", LINEAGE)
        self._on_score = on_score
        self._pace = Pace()
        self._signals = signals or Signals()
        self._update = Update(trainer, self.samples, run, self._poll)
        self._start: Subject | None = None
        self._moved_on: Callable[[], None] = lambda: None  # tells the watchdog, while there is one
        stored = self.ranks.on_main(run.checkpoints.newest)
        if stored:
            self._resume(stored)
        elif assembly.fork:
            self._branch(assembly.fork)
        self._journal = Journal(run.log if self.ranks.is_main else None, self.position.steps, on_step)
        self._saved = self._resumed_at = self._place
        self._saved_at = time.monotonic()
        if assembly.fork and not stored:
            self._save(even_if_unmoved=True)

    def _resume(self, stored: checkpoints.Stored) -> None:
        tensors, state = stored
        self.position = Position(**self.ranks.on_main(lambda: migrations.position(state, self.run.record())))
        self._start_tasks_again()
        self.trainer.load_state_dict(tensors)
        self.trainer.idle = self.position.idle
        self._drop_what_is_gone()

    def _branch(self, fork: Fork) -> None:
        """Take the state at the fork, which is the same task's end in this run's stream."""
        tensors, stored, then = self.ranks.on_main(fork.state)
        self.position = position = Position(**{**stored, "iterations": self.stream.ends[fork.tasks - 1]})
        started = self._start_tasks_again()
        fresh = take_over(self.trainer, tensors, then, self._keys, started, position.steps)
        if self._update.is_active:
            self.ranks.on_main(partial(check_encoder, self.trainer, fork.run.encoder(encoder_of(fork.tasks - 1))))
        self.trainer.idle = [name for name in self.config.strategies if name in (*position.idle, *fresh)]
        self._drop_what_is_gone()

    def _start_tasks_again(self) -> int:
        """Let the methods add the modules that they had, and return the number of tasks that had started."""
        done = self.position.iterations
        started = self.stream.at(done - 1).task + 1 if self.config.knows_tasks and done else 0
        for task in range(started):
            self.trainer.start_task(task)
        return started

    def _drop_what_is_gone(self) -> None:
        """Take out of the memory the images that have been erased, or whose pixels are no longer kept."""
        memory = self.trainer.memory
        is_there = self._assembly.prepared.at_hand(memory.ids)
        if not is_there.all():
            log.info("The memory loses %d images whose pixels are no longer kept.", np.count_nonzero(~is_there))
            arriving = np.count_nonzero(is_there[len(memory) - memory.fresh :])
            memory.keep(np.flatnonzero(is_there))
            memory.fresh = int(arriving)  # an update may have stopped within a batch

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
        """Take one iteration of the stream."""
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
        """If the scoring has changed since the checkpoint, put the scores so far aside and take them again."""
        position = self.position
        old = position.scoring
        new = self._assembly.scoring
        changes = differences(old, new)
        # A new task changes the dataset's fingerprint, and not the images that are scored.
        is_same = not changes or (changes.keys() == {FINGERPRINT} and position.scored == self.samples.scored)
        if position.evaluations and not is_same:
            earlier = {"format": FORMAT, "scoring": old, "evaluations": position.evaluations}
            path = self.run.path / "scores" / "unfinished" / f"{identity_hash(old)}.json"
            self.ranks.on_main(lambda: write_json(path, earlier))
            position.evaluations = self.scoring.again(self.run, position.evaluations, old, new)
        position.scored = self.samples.scored
        position.scoring = new
        if not is_same:
            self._save(even_if_unmoved=True)

    def _evaluate_what_is_due(self) -> None:
        position = self.position
        every = self.config.eval.every_steps
        if not position.evaluations:
            self._evaluate(baseline(self.trainer.learner.encoder, self.trainer.encoding, self.samples), START, seen=0)
            if self._update.is_active:
                self._save()
        for row in range(position.rows, self.stream.rows_due(position.iterations)):
            if self._update.is_active and len(position.verdicts) <= row:
                self._decide(row)
            self._evaluate(self.trainer.learner.encoder, encoder_of(row), seen=row + 1)
            [is_cheap] = self.ranks.all_max([self.ranks.is_main and self._pace.is_due])
            if row < FEW_TASKS or is_cheap or self._update.is_active:
                self._save()
        if every and position.steps % every == 0 and position.steps > position.evaluations[-1]["step"]:
            self._evaluate(self.trainer.learner.encoder, None, seen=self.stream.at(position.iterations - 1).task + 1)

    def _decide(self, task: int) -> None:
        """Accept or reject what a task has done to the encoder."""
        verdicts = self.position.verdicts
        before, _ = self.ranks.on_main(partial(self.run.checkpoints.after, task))
        verdict = self._update.end(task, before, [one for one in verdicts if one])
        verdicts += [*[None] * (task - len(verdicts)), verdict]
        self._drop_what_is_gone()

    def _evaluate(self, network: nn.Module, name: str | None, seen: int) -> None:
        """Save the encoder if it has a name, and score it."""
        self._journal.flush()
        position = self.position
        samples = self.samples
        subject = Subject(lambda: network, None)
        if name:
            self._keep_encoder(network, name, seen)
            subject = self.scoring.saved(self.run, name, network)
        self._start = self._start or self.scoring.saved(self.run, START)
        measured = self.scoring.score(subject, self._start, seen)
        held = self.trainer.memory.ids
        groups = samples.labels[held] if samples.labelled else samples.tasks[held]
        memory = np.bincount(groups, minlength=len(samples.classes if samples.labelled else samples.train))
        evaluation: Evaluation = {
            "step": position.steps,
            "crops": position.crops,
            "backward_crops": position.backward_crops,
            "row": seen - 1 if name and seen else None,
            **measured,
            "memory": memory.tolist(),
        }
        position.evaluations.append(evaluation)
        self._journal.restart_clock()
        self._on_score(evaluation)

    def _keep_encoder(self, network: nn.Module, name: str, seen: int) -> None:
        white = white_of(self._assembly.prepared.manifest)
        description = self.trainer.learner.description(white, seen if self.config.knows_tasks else 0)
        state = {"steps": self.position.steps, "description": description.model_dump(mode="json")}
        self.ranks.on_main(lambda: checkpoints.write_encoder(self.run.encoder(name), network.state_dict(), state))

    def _poll(self) -> None:
        """Between steps and between an evaluation's chunks, ranks agree on whether to save and to stop."""
        overdue = time.monotonic() - self._saved_at >= 60 * self.config.train.checkpoint_minutes
        signal, save = self.ranks.all_max([self._signals.received, overdue])
        self._moved_on()
        if signal or save:
            self._save()
        if signal:
            raise InterruptedRunError(signal, self.position.steps, advanced=self._saved != self._resumed_at)

    @property
    def _place(self) -> tuple[int, int, int]:
        return self.position.iterations, len(self.position.evaluations), len(self.position.verdicts)

    @property
    def _tasks_done(self) -> int | None:
        """Return their number if the run is at a task's end or at its start, and nothing has happened since."""
        position = self.position
        rows = position.rows
        is_at_end = position.iterations == (0, *self.stream.ends)[rows] and len(position.verdicts) <= rows
        return rows if position.evaluations and is_at_end and (rows or self._update.is_active) else None

    def _save(self, even_if_unmoved: bool = False) -> None:
        self._journal.flush()
        position = self.position
        if self._saved == self._place and not even_if_unmoved:
            return
        position.idle = self.trainer.idle
        position.seconds += time.monotonic() - self._saved_at
        self._saved_at = time.monotonic()

        def save() -> None:
            self._journal.sync()
            state = {"steps": position.steps, "position": vars(position), "keys": self._keys}
            self.run.checkpoints.save(self.trainer.state_dict(), state, self._tasks_done, self._assembly.first_serial)
            self.run.checkpoints.prune(self.config.history.keep_gib)

        with self._pace.saving():
            self.ranks.on_main(save)
        self._saved = self._place
        self._journal.restart_clock()
