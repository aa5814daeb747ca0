"""Each run's state, from its folder and from the queue."""

from pathlib import Path

from ucl_dist.cluster.queue import FOLDER, Queue, Ticket, load_ticket
from ucl_dist.experiments.identity import Identity, differences
from ucl_dist.experiments.runs import RUNS, find_runs
from ucl_dist.reporting.summary import one_line
from ucl_dist.runtime.console import console, printable


def show_status(paths: list[Path]) -> None:
    runs = find_runs(paths or ([RUNS] if RUNS.is_dir() else []))
    tickets = [load_ticket(path) for path in sorted((RUNS / FOLDER / "tickets").glob("*.json"))]
    queue = Queue()
    active = [ticket for ticket in tickets if queue.is_active(ticket)]

    def job_state(ticket: Ticket) -> str:
        return "running" if queue.state(ticket) == "RUNNING" else "queued"

    rows = []
    for run in runs:
        state = run.state
        note = ""
        identity = run.identity()
        ticket = next((ticket for ticket in active if _is_for(ticket, identity)), None)
        if state == "finished":
            note = one_line(run.results())
        elif ticket:
            state = job_state(ticket)
            note = f"job {ticket.job_id}"
        elif state == "unknown":
            note = "running or stopped: its filesystem has no locks that cross nodes"
        elif state == "failed":
            note = f"see {run.path / 'error.txt'}"
        rows.append((str(run.path), state, 1 if run.finished else run.progress(), note))
    # Jobs whose run has no folder yet.
    if not paths or any(path.resolve() == RUNS.resolve() for path in paths):
        identities = [run.identity() for run in runs]
        for ticket in tickets:
            if any(_is_for(ticket, identity) for identity in identities):
                continue
            outcome = ticket.outcome()
            if ticket in active:
                rows.append((ticket.label, job_state(ticket), 0, f"job {ticket.job_id}"))
            elif outcome and outcome[0]:
                rows.append((ticket.label, "failed", 0, f"see {ticket.log}"))
            elif not ticket.log.exists():
                rows.append((ticket.label, "cancelled", 0, f"job {ticket.job_id} never started"))

    width = max((len(row[0]) for row in rows), default=0)
    for name, state, done, note in rows:
        console.print(printable(f"{name:<{width}}  {state:<9}{done:>5.0%}  {note}".rstrip()))
    if not rows:
        console.print("There are no runs here.")


def _is_for(ticket: Ticket, identity: Identity) -> bool:
    if ticket.experiment is None:
        return False
    # A ticket from an earlier release may have other entries than its run now has.
    shared = {key: identity[key] for key in identity.keys() & ticket.experiment.keys()}
    asked = {key: ticket.experiment[key] for key in shared}
    return _strategies(identity) == _strategies(ticket.experiment) and not differences(
        shared, asked, shared_keys_only=True
    )


def _strategies(identity: Identity) -> set[str]:
    return {key for key in identity if key.startswith("strategies.")}
