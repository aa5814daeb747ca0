"""How an update ended, for a scheduler: as an exit status, and in the run's last_update.json."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from ucl_dist.evaluation.records import Results
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.storage import read_json, write_json

FORMAT = 1
FILE = "last_update.json"
ACCEPTED = "accepted"
NOTHING_NEW = "nothing new"
REJECTED = "rejected"
STOPPED = "stopped"
# Any other failure has 1, bad input 2, and a run that is busy 5.
STATUS = {ACCEPTED: 0, NOTHING_NEW: 3, REJECTED: 4, STOPPED: 6}


@dataclass(frozen=True)
class Outcome:
    kind: str
    reason: str

    @property
    def status(self) -> int:
        return STATUS[self.kind]


def of_task(results: Results, number: int) -> Outcome:
    """A task is rejected if its update was, or if its encoder is under an alarm."""
    alarm = results["tasks"][number]["alarm"]
    verdict = results["verdicts"][number] if number < len(results["verdicts"]) else None
    if verdict and not verdict["accepted"]:
        return Outcome(REJECTED, verdict["reason"])
    if alarm:
        return Outcome(REJECTED, f"Its encoder is under an alarm: {alarm}.")
    return Outcome(ACCEPTED, verdict["reason"] if verdict else "No alarm was raised.")


def of_tasks(results: Results, count: int) -> Outcome:
    """Sum up the last `count` tasks. They are accepted if any one is, since the encoder to ship has then changed."""
    tasks = results["tasks"]
    if not count:
        return Outcome(ACCEPTED, f"The run now ends with {tasks[-1]['name']}.")
    each = {tasks[number]["name"]: of_task(results, number) for number in range(len(tasks) - count, len(tasks))}
    kind = ACCEPTED if any(outcome.kind == ACCEPTED for outcome in each.values()) else REJECTED
    reasons = [f"{name}{f', {one.kind}' * (one.kind != kind)}: {one.reason}" for name, one in each.items()]
    return Outcome(kind, " ".join(reasons))


def note(run: Run, outcome: Outcome) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    write_json(run.path / FILE, {"format": FORMAT, "time": now, **asdict(outcome)})


def last(run: Run) -> dict[str, Any] | None:
    """Return the time, the kind and the reason of the last `continue` that came to an end."""
    stored = read_json(run.path / FILE, FORMAT) if (run.path / FILE).exists() else None
    return stored and {"time": stored["time"], "outcome": stored["kind"], "reason": stored["reason"]}
