"""What each task of a Slurm job runs."""

import json
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit

from ucl_dist.cluster.queue import outcome_file
from ucl_dist.errors import RunError
from ucl_dist.processes import as_rank, open_store, slurm_ranks, store_environment
from ucl_dist.reporting.console import printable
from ucl_dist.storage import write_text

START_SECONDS = 600  # for rank 0 to come up


@dataclass(frozen=True)
class Job:
    config: str  # as JSON, so that the pickle holds nothing but text
    folder: str
    build: bool = False

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Submitit asks what to requeue. The run has saved itself already, and resumes by being repeated."""
        return submitit.helpers.DelayedSubmission(self)

    def __call__(self) -> None:
        os.environ.update(slurm_ranks())
        if status := as_rank(self._work):
            raise SystemExit(status)

    def _work(self) -> None:
        from ucl_dist.config.load import checked
        from ucl_dist.data.build import prepare
        from ucl_dist.engine.signals import InterruptedRunError
        from ucl_dist.training import train

        environment = submitit.JobEnvironment()
        try:
            _store = self._meet(environment)  # it serves the other ranks for as long as it is referred to
            config = checked(json.loads(self.config))
            if self.build:
                prepare(config.data)
            else:
                train(config)
        except InterruptedRunError as stop:
            if stop.signal != signal.SIGUSR2:
                raise
            if environment.global_rank > 0:
                os._exit(0)  # a failure here would end the job before it is requeued
            print(f"Saved at step {stop.steps}; requeueing.", flush=True)
            signal.raise_signal(signal.SIGUSR2)  # now to Submitit's handler, which requeues and exits
        except Exception as error:
            message = str(error) if isinstance(error, RunError) else repr(error)
            self._note(environment, getattr(error, "status", 1), f"Rank {environment.global_rank}: {message}")
            raise
        if environment.global_rank == 0:
            self._note(environment, 0, "")

    def _note(self, environment: submitit.JobEnvironment, status: int, message: str) -> None:
        with suppress(OSError), outcome_file(Path(self.folder), environment.job_id).open("x") as file:
            file.write(f"{status}\n{printable(message)}")

    def _meet(self, environment: submitit.JobEnvironment) -> Any:
        """Rank 0 takes a port that is free, and tells the others through the job's folder."""
        store, folder = None, Path(self.folder)
        name = f"{environment.job_id}-{os.environ.get('SLURM_RESTART_COUNT', 0)}.port"
        if environment.global_rank == 0:
            outcome_file(folder, environment.job_id).unlink(missing_ok=True)
            store = open_store()
            write_text(folder / name, str(store.port))
        deadline = time.monotonic() + START_SECONDS
        while name not in os.listdir(folder):  # noqa: PTH208 (a listing gets past NFS's cache of absent files)
            if time.monotonic() > deadline:
                raise RunError(f"Rank 0 did not start, or {folder} is not shared between the nodes.")
            time.sleep(0.2)
        os.environ.update(store_environment(environment.hostnames[0], int((folder / name).read_text())))
        return store
