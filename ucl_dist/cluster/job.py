"""What each task of a Slurm job runs."""

import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import submitit

from ucl_dist.cluster.queue import outcome_file, read_outcome, work_name
from ucl_dist.cluster.tasks import meet, slurm_ranks
from ucl_dist.config import Config
from ucl_dist.experiments.history import data_after_fork
from ucl_dist.experiments.lookup import check_data
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.console import printable
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.processes import as_rank
from ucl_dist.runtime.signals import InterruptedRunError
from ucl_dist.runtime.storage import file_stamp

T = TypeVar("T")

IDLE_STARTS = 2  # in a row that save nothing new, before a job stops requeueing itself


@dataclass
class Job:
    """The work of one Slurm job, or of one run in a `Pack`. Submitit pickles it, and calls it in each task."""

    configs: list[str]  # of one run under each of its scorings. As JSON, so that the pickle holds only text
    folder: str
    build: bool = False
    idle_starts: int = 0
    continued: tuple[str, dict[str, Any]] | None = None  # in place of configs: a run, and the fields of a continuation
    scored: tuple[str, dict[str, Any]] | None = None  # or a run, and the fields of a request to score it
    reproduced: tuple[str, list[str], list[str]] | None = None  # a published row, the user's keys, and any seeds
    place: int | None = None  # in its pack
    # Whether this start has saved anything. It is set as the work goes, and a requeued job does not inherit it.
    has_advanced: Callable[[], bool] = field(default=bool, init=False)

    @property
    def name(self) -> str:
        return work_name(submitit.JobEnvironment().job_id, self.place)

    def outcome(self) -> tuple[int, str] | None:
        return read_outcome(Path(self.folder), self.name)

    def note(self, status: int, message: str) -> None:
        """Leave the outcome. The first one stays."""
        with suppress(OSError), outcome_file(Path(self.folder), self.name).open("x") as file:
            file.write(f"{status}\n{printable(message)}")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Tell Submitit what to requeue. The run has saved itself already, and resumes by being repeated."""
        return submitit.helpers.DelayedSubmission(self.next_start())

    def next_start(self) -> "Job":
        """Refuse work that gets nowhere."""
        idle_starts = 0 if self.has_advanced() else self.idle_starts + 1
        if idle_starts >= IDLE_STARTS:
            work = "Building one shard" if self.build else "Starting, or one evaluation,"
            raise UserError(
                f"{work} may take longer than the job's time limit: {idle_starts} starts in a row saved nothing new.\n"
                "Submit it again, with a longer --time unless it was preempted. What was saved before is kept."
            )
        return replace(self, idle_starts=idle_starts)

    def __call__(self) -> None:
        os.environ.update(slurm_ranks())
        status = as_rank(self._work)
        if status:
            raise SystemExit(status)

    def _work(self) -> None:
        from ucl_dist.data.shards.build import finished_parts, prepare
        from ucl_dist.experiments.loading import checked
        from ucl_dist.workflows.continuing import Continuation, continue_run
        from ucl_dist.workflows.training import train

        environment = submitit.JobEnvironment()
        try:
            if environment.global_rank == 0:
                outcome_file(Path(self.folder), self.name).unlink(missing_ok=True)
            meet(Path(self.folder))
            configs = [checked(json.loads(text)) for text in self.configs]
            if self.build:
                data = data_after_fork(configs[0])
                before = finished_parts(data)
                self.has_advanced = lambda: finished_parts(data) != before
                prepare(data, before_replacing=partial(check_data, configs[0]))
            elif self.continued:
                run, fields = self.continued
                asked = Continuation(**{**fields, "plugins": [*map(Path, fields["plugins"])]})
                self._train(partial(continue_run, Path(run), asked), environment)
            elif self.scored:
                self._score(*self.scored)
            elif self.reproduced:
                self._reproduce(configs, environment, *self.reproduced)
            else:
                for config in configs:
                    self._train(partial(train, config, data_checked=True), environment)
        except InterruptedRunError:
            raise
        except Exception as error:
            message = str(error) if isinstance(error, RunError) else repr(error)
            self.note(getattr(error, "status", 1), f"Rank {environment.global_rank}: {message}")
            raise
        if environment.global_rank == 0:
            self.note(0, "")

    def _score(self, path: str, fields: dict[str, Any]) -> None:
        """Score a run. Submitit's own handler requeues it, and the one probe that takes long has kept its state."""
        from ucl_dist.workflows.evaluate import Request, rescore

        self._watch_scores(Run(Path(path)))
        rescore(Run(Path(path)), Request(**{**fields, "plugins": [*map(Path, fields["plugins"])]}))

    def _watch_scores(self, run: Run) -> None:
        def saved() -> set[str]:
            return {file_stamp(file) for file in run.store.glob("[!.]*")}

        before = saved()
        self.has_advanced = lambda: saved() != before

    def _reproduce(
        self, configs: list[Config], environment: submitit.JobEnvironment, name: str, keys: list[str], seeds: list[str]
    ) -> None:
        """Without configs, the row scores a published backbone."""
        from ucl_dist.workflows.reproduce import Reproduction
        from ucl_dist.workflows.training import train

        asked = Reproduction(name, keys)
        if not configs:
            asked.run(seeds)
        for config in configs:
            run = self._train(partial(train, config, data_checked=True), environment)
            self._watch_scores(run)
            asked.show([asked.score(run)])

    def _train(self, train: Callable[..., T], environment: submitit.JobEnvironment) -> T:
        try:
            return train(own_process=True)
        except InterruptedRunError as stop:
            if stop.signal != signal.SIGUSR2:
                raise
            if environment.global_rank > 0:
                os._exit(0)  # a failure here would end the job before it is requeued
            advanced = stop.advanced
            self.has_advanced = lambda: advanced
            print(f"Saved at step {stop.steps}; requeueing.", flush=True)
            signal.raise_signal(signal.SIGUSR2)  # now to the handler of Submitit, or of a pack, which exits
            raise
