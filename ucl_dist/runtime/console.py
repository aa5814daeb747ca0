"""Messages and progress: live on a terminal, plain lines anywhere else."""

import io
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

LINE_SECONDS = 15.0  # between plain progress lines
DRAW_SECONDS = 0.5  # between two drawings of a progress bar
SILENT_SECONDS = 60.0  # the longest that anything waits without a word

# Markup and emoji are off because paths and class names are users' text.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


class Advance(Protocol):
    def __call__(self, amount: int, note: str = "") -> None: ...


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _say(record.getMessage(), "yellow" if record.levelno > logging.INFO else None)


def _say(text: str, style: str | None = None) -> None:
    with suppress(OSError):  # a run whose terminal has hung up, or whose log's disk is full, must still get to save
        console.print(printable(text), style=style)


def printable(text: str) -> str:
    """File names need not be valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def show_messages(show: bool) -> None:
    """Let this process speak or not. Of several processes, one speaks."""
    console.quiet = not show
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a letter of a user's names
    logger = logging.getLogger("ucl_dist")
    logger.handlers = [_Handler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)


@contextmanager
def silently() -> Iterator[None]:
    quiet, console.quiet = console.quiet, True
    try:
        yield
    finally:
        console.quiet = quiet


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Advance]:
    """Yield a function that adds to the count and sets a note beside it. Threads may call it."""
    if console.quiet or not console.is_terminal:
        _say(f"{title}: {done:,} of {total:,}" if total else title)
        yield progress_lines(title, total, done)
        return
    columns = [TextColumn("{task.description}", markup=False), BarColumn(20), TaskProgressColumn()]
    columns += [TimeRemainingColumn(), TextColumn("{task.fields[note]}", markup=False)]
    # It is drawn only as the work moves on, and leaves the output alone, so that a debugger's prompt can be used.
    quiet: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, transient=True, **quiet) as display:
        console.show_cursor()
        task = display.add_task(title, total=total, completed=done, note="")
        drawn = 0.0

        def advance(amount: int, note: str = "") -> None:
            nonlocal drawn
            is_due = time.monotonic() - drawn >= DRAW_SECONDS
            display.update(task, advance=amount, note=note, refresh=is_due)
            drawn = time.monotonic() if is_due else drawn

        yield advance


@contextmanager
def watchdog(describe: Callable[[], str]) -> Iterator[Callable[[], None]]:
    """Say what this process is doing, on any rank, whenever it has not called the yielded function for a while."""
    ended = threading.Event()
    since = time.monotonic()
    patience = SILENT_SECONDS

    def moved_on() -> None:
        nonlocal since, patience
        since = time.monotonic()
        patience = SILENT_SECONDS

    def watch() -> None:
        nonlocal patience
        while not ended.wait(SILENT_SECONDS / 10):
            waited = time.monotonic() - since
            if waited >= patience and not _is_debugging():
                patience = 2 * waited
                print(f"For {timedelta(seconds=round(waited))}: {printable(describe())}", file=sys.stderr, flush=True)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield moved_on
    finally:
        ended.set()
        watcher.join()


def _is_debugging() -> bool:
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return any(frame.f_globals.get("__name__") in ("bdb", "pdb") for frame, _ in frames)


def progress_lines(title: str, total: int | None, first: int = 0) -> Advance:
    """Return a function that adds to the count, and prints it now and then. Work that ends soon prints nothing."""
    lock = threading.Lock()
    started = time.monotonic()
    done = first
    shown = started

    def advance(amount: int, note: str = "") -> None:
        nonlocal done, shown
        with lock:
            done += amount
            now = time.monotonic()
            if total and done > first and now - shown >= LINE_SECONDS:
                shown = now
                left = timedelta(seconds=round((now - started) * (total - done) / (done - first)))
                _say(f"{title}: {done:,} of {total:,}, {left} left  {note}".rstrip())

    return advance
