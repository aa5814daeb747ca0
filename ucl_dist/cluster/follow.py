"""Waiting for jobs, and learning how they ended."""

import logging
import sys
import time
from collections.abc import Sequence

from ucl_dist.cluster.queue import Queue, Ticket
from ucl_dist.runtime.errors import RunError

log = logging.getLogger(__name__)

PATIENCE = 600  # seconds for which the controller may fail to answer


def follow(tickets: Sequence[Ticket]) -> int:
    """Show each change of state, and a single run's log. Returns the first failure's status, or 0."""
    runs = [ticket for ticket in tickets if ticket.experiment] or list(tickets)  # a continuation has no keys
    waiting = list(tickets)
    states = dict[str, str | None]()
    shown = status = 0
    started = answered = time.monotonic()
    while waiting:
        # Short jobs end soon, and long ones should spare the controller.
        time.sleep(min(15, 1 + (time.monotonic() - started) / 60))
        try:
            queue = Queue()
            now = {ticket.job_id: queue.state(ticket) for ticket in waiting}
            answered = time.monotonic()
        except RunError as error:
            if time.monotonic() - answered > PATIENCE:
                raise
            log.warning("%s Trying again.", error)
            continue
        if len(runs) == 1 and runs[0].log.is_file():
            with runs[0].log.open("rb") as file:
                file.seek(shown)
                sys.stdout.write(file.read().decode(errors="replace"))
                sys.stdout.flush()
                shown = file.tell()
        for ticket in list(waiting):
            state = now[ticket.job_id]
            if state and state != states.get(ticket.job_id):
                log.info("Job %s: %s", ticket.job_id, state.lower())
            states[ticket.job_id] = state
            if not queue.is_active(ticket):
                waiting.remove(ticket)
                ended = _status(ticket, state)
                status = status or ended
    return status


def _status(ticket: Ticket, state: str | None) -> int:
    if state == "COMPLETED":
        return 0
    status, message = ticket.outcome() or (1, "")
    if status:
        logs = f"{ticket.folder}/{ticket.name}_*_log.out"
        print(f"Job {ticket.job_id} did not finish ({ticket.label}). {message}\nLogs: {logs}", file=sys.stderr)
    return status
