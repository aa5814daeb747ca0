"""What each task of a Slurm job runs."""

import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import submitit

from ucl_dist.cluster.queue import outcome_file
from ucl_dist.cluster.tasks import meet, slurm_ranks
from ucl_dist.config import Config
from ucl_dist.engine.signals import InterruptedRunError
from ucl_dist.errors import RunError, UserError
from ucl_dist.processes import as_rank
from ucl_dist.reporting.console import printable

IDLE_STARTS = 2  # in a row that save nothing new, before a job stops requeueing itself


@dataclass
class Job:
    config: str  # as JSON, so that the pickle holds nothing but text
    folder: str
    build: bool = False
    idle_starts: int = 0
    # Whether this start has saved anything. It is set as the work goes, and a requeued job does not inherit it.
    has_advanced: Callable[[], bool] = field(default=bool, init=False)

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Submitit asks what to requeue. The run has saved itself already, and resumes by being repeated."""
        idle_starts = 0 if self.has_advanced() else self.idle_starts + 1
        if idle_starts >= IDLE_STARTS:
            work = "Building one shard" if self.build else "Starting, or one evaluation,"
            raise UserError(
                f"{work} may take longer than the job's time limit: {idle_starts} starts in a row saved nothing new.\n"
                "Submit it again, with a longer --time unless it was preempted. What was saved before is kept."
            )
        return submitit.helpers.DelayedSubmission(replace(self, idle_starts=idle_starts))

    def __call__(self) -> None:
        os.environ.update(slurm_ranks())
        if status := as_rank(self._work):
            raise SystemExit(status)

    def _work(self) -> None:
        from ucl_dist.config.load import checked
        from ucl_dist.data.build import finished_parts, prepare

        environment = submitit.JobEnvironment()
        try:
            if environment.global_rank == 0:
                outcome_file(Path(self.folder), environment.job_id).unlink(missing_ok=True)
            meet(Path(self.folder))
            config = checked(json.loads(self.config))
            if self.build:
                before = finished_parts(config.data)
                self.has_advanced = lambda: finished_parts(config.data) != before
                prepare(config.data)
            else:
                self._train(config, environment)
        except InterruptedRunError:
            raise
        except Exception as error:
            message = str(error) if isinstance(error, RunError) else repr(error)
            self._note(environment, getattr(error, "status", 1), f"Rank {environment.global_rank}: {message}")
            raise
        if environment.global_rank == 0:
            self._note(environment, 0, "")

    def _train(self, config: Config, environment: submitit.JobEnvironment) -> None:
        from ucl_dist.training import train

        try:
            train(config, data_checked=True)
        except InterruptedRunError as stop:
            if stop.signal != signal.SIGUSR2:
                raise
            if environment.global_rank > 0:
                os._exit(0)  # a failure here would end the job before it is requeued
            advanced = stop.advanced
            self.has_advanced = lambda: advanced
            print(f"Saved at step {stop.steps}; requeueing.", flush=True)
            signal.raise_signal(signal.SIGUSR2)  # now to Submitit's handler, which requeues and exits

    def _note(self, environment: submitit.JobEnvironment, status: int, message: str) -> None:
        with suppress(OSError), outcome_file(Path(self.folder), environment.job_id).open("x") as file:
            file.write(f"{status}\n{printable(message)}")
