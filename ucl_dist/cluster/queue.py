"""Which submitted jobs Slurm still has, and how many it takes at once. Many clusters have no `sacct` to ask."""

import os
import re
import shutil
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ucl_dist.experiments.runs import RUNS
from ucl_dist.runtime.console import watchdog
from ucl_dist.runtime.errors import RunError
from ucl_dist.runtime.storage import read_json, write_json

FORMAT = 3  # 2 added `choices`, and 3 `place`
FOLDER = "slurm"  # inside the folder of runs
USUAL_ARRAY = 1001
ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY"),
    *("NODE_FAIL", "BOOT_FAIL", "DEADLINE", "PREEMPTED"),
}


@dataclass(frozen=True)
class Ticket:
    """The record of one submitted job, or of one of the runs that share a job."""

    job_id: str
    job_name: str  # ids are reused, and differ between clusters that share a disk
    folder: str
    label: str
    experiment: dict[str, Any] | None  # None for a job that builds shards
    cluster: str | None = None  # if it is not the login node's own
    choices: str = ""  # its cell's, in a sweep
    place: int | None = None  # among the runs that share its job

    @property
    def name(self) -> str:
        return work_name(self.job_id, self.place)

    @property
    def log(self) -> Path:
        return log_file(Path(self.folder), self.name)

    def outcome(self) -> tuple[int, str] | None:
        return read_outcome(Path(self.folder), self.name)

    def failure_since(self, path: Path) -> str | None:
        """Return its message, if it failed after that file was last written."""
        status, message = self.outcome() or (0, "")
        if status and outcome_file(Path(self.folder), self.name).stat().st_mtime >= path.stat().st_mtime:
            return message
        return None

    def save(self, path: Path) -> None:
        write_json(path, {"format": FORMAT, **asdict(self)})


def work_name(job_id: str, place: int | None) -> str:
    """Return what the log and the outcome of a job, or of one of the runs that share it, are named after."""
    return job_id if place is None else f"{job_id}-run{place}"


def log_file(folder: Path, name: str) -> Path:
    """Return the log of rank 0."""
    return folder / f"{name}_0_log.out"


def outcome_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.outcome"


def read_outcome(folder: Path, name: str) -> tuple[int, str] | None:
    """Return the exit status and the message, if a process lived to leave them."""
    path = outcome_file(folder, name)
    status, newline, message = path.read_text().partition("\n") if path.is_file() else ("", "", "")
    return (int(status), message) if newline else None


def load_ticket(path: Path) -> Ticket:
    stored = read_json(path, FORMAT)
    return Ticket(**{key: value for key, value in stored.items() if key != "format"})


def submitted() -> list[Ticket]:
    """Return the tickets of the jobs that were submitted from the working folder."""
    return [load_ticket(path) for path in sorted((RUNS / FOLDER / "tickets").glob("*.json"))]


class Queue:
    """The user's jobs. Each cluster is asked once, when a ticket first needs it."""

    def __init__(self) -> None:
        self._states: dict[str | None, dict[tuple[str, str], str]] = {}

    def state(self, ticket: Ticket) -> str | None:
        if ticket.cluster not in self._states:
            self._states[ticket.cluster] = _states(ticket.cluster)
        return self._states[ticket.cluster].get((ticket.job_id, ticket.job_name))

    def is_active(self, ticket: Ticket) -> bool:
        """A run that shares a job may end before the job does."""
        return self.state(ticket) not in (None, *ENDED) and (ticket.place is None or ticket.outcome() is None)


def largest_array(cluster: str | None) -> int:
    """Return the most jobs that the cluster takes in one array. Slurm's default stands in where it cannot be asked."""
    settings = ""
    if shutil.which("scontrol"):
        command = ["scontrol", *([f"--clusters={cluster}"] if cluster else []), "show", "config"]
        with watchdog(lambda: "waiting for scontrol."):
            settings = subprocess.run(command, capture_output=True, text=True).stdout
    limits = re.findall(r"\b(?:MaxArraySize *= *|max_array_tasks=)(\d+)", settings)
    return max(1, min(map(int, limits), default=USUAL_ARRAY))  # 0 forbids arrays, and a single job is none


def _states(cluster: str | None) -> dict[tuple[str, str], str]:
    """Return each job's state, by its id and name."""
    if not shutil.which("squeue"):
        return {}
    command = ["squeue", "--noheader", "--array", "--all", "--states=all", f"--user={os.getuid()}"]
    command += ["--format=%i %T %j", *([f"--clusters={cluster}"] if cluster else [])]
    # A user's defaults would hide jobs.
    hiding = ("SQUEUE_", "SLURM_CLUSTERS")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(hiding)}
    with watchdog(lambda: "waiting for squeue."):
        answer = subprocess.run(command, capture_output=True, text=True, env=environment)
    if answer.returncode:
        raise RunError(f"squeue failed: {answer.stderr.strip()}")
    rows = [line.split(" ", 2) for line in answer.stdout.splitlines() if line and not line.startswith("CLUSTER: ")]
    return {(job_id, name): state for job_id, state, name in rows}
