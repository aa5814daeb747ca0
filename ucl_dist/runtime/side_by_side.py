"""Running many commands of ucl-dist, a few at a time."""

import logging
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple

from ucl_dist.runtime.errors import RunError
from ucl_dist.runtime.processes import POLL_SECONDS, Children

log = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 5  # a process that a command has left behind may keep its output open for ever


class Task(NamedTuple):
    arguments: Sequence[str]  # of ucl-dist
    key: str  # tasks with the same key take turns, in their order
    title: str


class _Started(NamedTuple):
    number: int
    place: Mapping[str, str]
    relay: threading.Thread


def side_by_side(
    tasks: Sequence[Task], places: Sequence[Mapping[str, str]], on_end: Callable[[int, int], None]
) -> None:
    """Each task runs in a process of its own, with the environment variables of one of the `places` that is free.

    `on_end` is given each task's number and exit status. A signal goes to those that are running, and ends the rest.
    """
    waiting = list(range(len(tasks)))
    free = list(places)
    running: dict[subprocess.Popen[bytes], _Started] = {}
    with Children() as children:
        while running or (waiting and not children.received):
            busy = {tasks[started.number].key for started in running.values()}
            number = next((number for number in waiting if tasks[number].key not in busy), None)
            if free and number is not None and not children.received:
                waiting.remove(number)
                place = free.pop(0)
                log.info("[%d] %s", number + 1, tasks[number].title)
                process = children.start(["ucl_dist", *tasks[number].arguments], place, subprocess.PIPE)
                relay = threading.Thread(target=_relay, args=(process.stdout, number), daemon=True)
                relay.start()
                running[process] = _Started(number, place, relay)
                continue
            time.sleep(POLL_SECONDS)
            for process in children.ended():
                started = running.pop(process)
                started.relay.join(LAST_WORDS_SECONDS)
                free.append(started.place)
                if not children.received:
                    on_end(started.number, process.returncode)
    if children.received:
        stopped = RunError("The sweep has stopped. Repeat the command to go on.")
        stopped.status = 128 + children.received[0]
        raise stopped


def _relay(output: IO[bytes], number: int) -> None:
    """Show a task's lines behind its number."""
    with output:
        for line in output:
            log.info("[%d] %s", number + 1, line.decode(errors="backslashreplace").rstrip())
