"""A Slurm job that holds several runs, each in a process of its own on the job's one GPU."""

import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import submitit
from submitit.core.utils import DelayedSubmission

from ucl_dist.cluster.job import Job
from ucl_dist.cluster.queue import log_file
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.processes import POLL_SECONDS, Children, as_rank, ending, stopping_signals
from ucl_dist.runtime.sharing import shares

# The exit statuses of a run that is to be requeued: after it has saved something new, and when it has not.
ADVANCED = os.EX_TEMPFAIL
IDLE = 128 + signal.SIGUSR2


@dataclass
class Pack:
    """Submitit pickles it, and calls it in the job's one task.

    A run that has finished or failed has left its outcome, and is not started again when the job is requeued.
    """

    jobs: list[Job]  # each at the index of its `place`

    def checkpoint(self) -> DelayedSubmission:
        """Tell Submitit what to requeue. A run that never gets anywhere fails here, and the others go on."""
        for place, job in self._unended().items():
            try:
                self.jobs[place] = job.next_start()
            except UserError as error:
                job.note(error.status, str(error))
        if not self._unended():
            raise self._failure() or SystemExit(0)
        return DelayedSubmission(self)

    def __call__(self) -> None:
        status = as_rank(self._work)
        if status:
            raise SystemExit(status)

    def _work(self) -> None:
        with Children() as children:
            statuses = self._run(children)
        requeue = signal.SIGUSR2 in children.received or not {ADVANCED, IDLE}.isdisjoint(statuses)
        stops = set(children.received) - {signal.SIGUSR2}  # as a cancel does, these outrank a requeue
        if self._unended() and requeue and not stops:
            signal.raise_signal(signal.SIGUSR2)  # to Submitit's handler, which requeues and exits
        if self._unended():
            stopped = RunError("The runs that have not finished were stopped. Submit them again to go on.")
            stopped.status = 128 + max(stops, default=signal.SIGTERM)
            raise stopped
        if failure := self._failure():
            raise failure

    def _run(self, children: Children) -> list[int]:
        """Start the runs that have not ended, and wait for them. Returns their exit statuses."""
        variables = shares(len(self.jobs))
        running = {}
        for place, job in self._unended().items():
            path = log_file(Path(job.folder), job.name)
            print(f"Run {place} logs to {path}", flush=True)
            with path.open("ab") as log:
                running[children.start([__name__, str(place)], variables[place], log)] = job
        statuses = []
        stopped = {ADVANCED, *(status for number in stopping_signals() for status in (-number, 128 + number))}
        while running:
            time.sleep(POLL_SECONDS)
            for process in children.ended():
                job = running.pop(process)
                status = process.returncode
                statuses.append(status)
                if status == ADVANCED:
                    job.has_advanced = lambda: True
                if status not in stopped and not children.received:
                    job.note(1, f"Its process {ending(status)}.")  # unless it has left its own outcome
        return statuses

    def _unended(self) -> dict[int, Job]:
        return {place: job for place, job in enumerate(self.jobs) if job.outcome() is None}

    def _failure(self) -> RunError | None:
        outcomes = {job.place: job.outcome() for job in self.jobs}
        lines = [f"Run {place} failed. {outcome[1]}" for place, outcome in outcomes.items() if outcome and outcome[0]]
        return RunError("\n".join(lines)) if lines else None


def _run_one(place: int) -> None:
    """Do one run's work, in a process that a pack has started.

    Only the pack may requeue the job, once all of its runs have saved.
    """
    submitted = DelayedSubmission.load(submitit.JobEnvironment().paths.submitted_pickle)
    job = cast(Pack, submitted.function).jobs[place]
    signal.signal(signal.SIGUSR2, lambda *_: _leave(job))
    job()


def _leave(job: Job) -> None:
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # it may come from Slurm and from the pack
    sys.exit(ADVANCED if job.has_advanced() else IDLE)


if __name__ == "__main__":
    _run_one(int(sys.argv[1]))
