"""Each run's state, from its folder, its sweep and the queue."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ucl_dist.cluster.queue import Queue, Ticket, submitted
from ucl_dist.experiments import outcomes
from ucl_dist.experiments.history import Stage
from ucl_dist.experiments.identity import Identity, differences
from ucl_dist.experiments.runs import RUNS, Run, folders_below
from ucl_dist.experiments.status import status_of
from ucl_dist.experiments.sweep_record import FOLDER, Cell, SweepRecord
from ucl_dist.reporting.summary import one_line
from ucl_dist.runtime.console import console, printable
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import is_locked
from ucl_dist.runtime.storage import read_text

log = logging.getLogger(__name__)


class StatusRow(NamedTuple):
    name: str
    state: str
    done: float
    note: str = ""
    choices: str = ""  # its cell's, in a sweep


def show_status(paths: list[Path], as_json: bool = False) -> None:
    folders = list(folders_below(paths or ([RUNS] if RUNS.is_dir() else [])))
    tickets = submitted()
    queue = Queue()
    cells = list(_cells(folders))
    cell_of = {run.path.resolve(): cell for cell, run in cells if run}

    rows = []
    with_folder = set[int]()
    for run in filter(lambda run: run.exists, map(Run, folders)):
        try:
            identity = run.identity()
            own = [ticket for ticket in tickets if _is_for(ticket, identity)]
            with_folder.update(map(id, own))
            rows.append(_of_run(run, cell_of.get(run.path.resolve()), own, queue))
        except UserError as error:
            rows.append(StatusRow(str(run.path), "damaged", 0, str(error)))
    for cell, its_run in cells:
        if its_run is None or (cell.error and not its_run.exists):
            rows.append(
                StatusRow("-", "failed" if cell.error else "waiting", 0, _first_line(cell.error or ""), cell.label)
            )
    if not paths or any(path.resolve() == RUNS.resolve() for path in paths):
        rows += filter(None, (_of_job(ticket, queue) for ticket in tickets if id(ticket) not in with_folder))

    if as_json:
        print(json.dumps([_as_json(row) for row in dict.fromkeys(rows)], indent=1))
        return
    width = max((len(row.name) for row in rows), default=0)
    choices = max((len(row.choices) + 2 for row in rows if row.choices), default=0)
    for row in dict.fromkeys(rows):
        line = f"{row.name:<{width}}  {row.choices:<{choices}}{row.state:<9}{row.done:>5.0%}  {row.note}"
        console.print(printable(line.rstrip()))
    if not rows:
        console.print("There are no runs here.")


def _as_json(row: StatusRow) -> dict[str, Any]:
    run = Run(Path(row.name))
    own = status_of(run) if run.exists and row.state != "damaged" else {}
    return {**own, "run": row.name, "state": row.state, "progress": row.done, "note": row.note}


def _cells(folders: list[Path]) -> Iterator[tuple[Cell, Run | None]]:
    """Yield the cells of the sweeps in these folders, the latest sweep last."""
    files = [path for folder in folders if folder.name == FOLDER for path in folder.glob("*.json")]
    for sweep in map(SweepRecord, sorted(files, key=lambda path: path.stat().st_mtime)):
        try:
            yield from ((cell, sweep.run_of(cell)) for cell in sweep.cells())
        except UserError as error:
            log.warning("%s", error)


def _of_run(run: Run, cell: Cell | None, tickets: list[Ticket], queue: Queue) -> StatusRow:
    state = run.state
    job = next(filter(queue.is_active, tickets), None)
    failures = [(ticket, text) for ticket in tickets if (text := ticket.failure_since(run.path / "run.json"))]
    notes = []
    if state == "finished":
        notes.append(one_line(run.results()))
        last = outcomes.last(run)
        notes += [f"last update: {last['outcome']}"] if last else []
        stage = Stage.of(run)
        if stage.exists:
            notes.append(
                "continuing" if is_locked(run.lock) else f"to be continued: {stage.cause()}".removesuffix(": ")
            )
    elif job:
        state = _job_state(job, queue)
        notes.append(_job_note(job))
    elif state == "failed":
        notes.append(f"{run.cause()} See {run.error}")
    elif state != "running" and cell and cell.error:
        state = "failed"
        notes.append(_first_line(cell.error))
    elif state != "running" and failures:
        state = "failed"
        notes += [f"{_first_line(text)} See {ticket.log}" for ticket, text in failures[:1]]
    elif state == "unknown":
        notes.append("running or stopped: its filesystem has no locks that cross nodes")
    alarm = (Stage.of(run) if run.finished else run).alarm
    if alarm.exists():
        notes.insert(0, read_text(alarm).upper())
    choices = cell.label if cell else next((ticket.choices for ticket in tickets if ticket.choices), "")
    return StatusRow(str(run.path), state, 1 if run.finished else run.progress(), "; ".join(notes), choices)


def _first_line(text: str) -> str:
    return text.partition("\n")[0]


def _of_job(ticket: Ticket, queue: Queue) -> StatusRow | None:
    """Return the row of a job that has no run's folder."""
    outcome = ticket.outcome()
    if queue.is_active(ticket):
        return StatusRow(ticket.label, _job_state(ticket, queue), 0, _job_note(ticket))
    if outcome and outcome[0]:
        return StatusRow(ticket.label, "failed", 0, f"{_first_line(outcome[1])} See {ticket.log}")
    return (
        None if ticket.log.exists() else StatusRow(ticket.label, "cancelled", 0, f"job {ticket.job_id} never started")
    )


def _job_note(ticket: Ticket) -> str:
    return f"job {ticket.job_id}" if ticket.place is None else f"job {ticket.job_id}, run {ticket.place}"


def _job_state(ticket: Ticket, queue: Queue) -> str:
    return "running" if queue.state(ticket) == "RUNNING" else "queued"


def _is_for(ticket: Ticket, identity: Identity) -> bool:
    if ticket.experiment is None:
        return False
    # A ticket from an earlier release may have other entries than its run now has.
    shared = {key: identity[key] for key in identity.keys() & ticket.experiment.keys()}
    asked = {key: ticket.experiment[key] for key in shared}
    return _strategies(identity) == _strategies(ticket.experiment) and not differences(
        shared, asked, shared_keys_only=True
    )


def _strategies(identity: dict[str, Any]) -> set[str]:
    return {key for key in identity if key.startswith("strategies.")}
