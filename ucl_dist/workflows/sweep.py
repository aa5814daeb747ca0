"""A sweep on one machine: it goes on past a run that fails, and ends with its table."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch

from ucl_dist.engine.devices import uses_gpu
from ucl_dist.experiments.grid import Planned
from ucl_dist.experiments.runs import RUNS
from ucl_dist.experiments.sweep_record import FOLDER, Cell, SweepRecord
from ucl_dist.reporting.comparison import compare
from ucl_dist.reporting.contents import Options
from ucl_dist.reporting.tables import show_table
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.processes import ending
from ucl_dist.runtime.sharing import shares
from ucl_dist.runtime.side_by_side import Task, side_by_side
from ucl_dist.runtime.signals import InterruptedRunError, Signals
from ucl_dist.runtime.storage import digest
from ucl_dist.workflows import training

log = logging.getLogger(__name__)


class Sweep:
    def __init__(self, cells: Sequence[Planned]) -> None:
        self._cells = cells
        self._signals = Signals()
        self._failures: dict[int, Cell] = {}  # which count even if the record could not be written
        self._is_main = int(os.environ.get("RANK", 0)) == 0
        home = cells[0].config.runs_dir or RUNS.absolute()
        self._record = SweepRecord(home / FOLDER / f"{digest([(c.key, c.label) for c in cells])[:12]}.json")

    def train(self, number: int) -> None:
        """Train one cell, in this process."""
        try:
            on_found = partial(self._record.note_run, number)
            training.train(self._cells[number].config, self._signals, own_process=True, on_found=on_found)
        except InterruptedRunError:
            raise
        except Exception as error:
            self._note(number, error)
            raise

    def run(self, train: Callable[[int], None]) -> None:
        """`train` is given each cell's number."""
        self._begin()
        for number in range(len(self._cells)):
            log.info("\n%s", self._title(number))
            try:
                train(number)
            except Exception as error:
                is_signal = self._signals.received or getattr(error, "status", 1) > 128
                # Ranks that another program started may now be out of step, and cannot be started again.
                if is_signal or int(os.environ.get("WORLD_SIZE", 1)) > 1:
                    raise
                self._note_end(number, error)
                log.warning("%s", _in_words(error))
        if self._is_main:
            self._conclude()

    def run_side_by_side(self, jobs: int, ranks: int, command: Callable[[int], Sequence[str]]) -> None:
        """`jobs` cells at a time, of `ranks` ranks each. `command` gives the arguments of ucl-dist that train one."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("--jobs starts its own processes. Under torchrun, accelerate launch or srun, leave it out.")
        # Cells that differ only in their scoring are one run, and so take turns.
        keys = [planned.key for planned in self._cells]
        uses_gpus = any(uses_gpu(planned.config.train) for planned in self._cells)
        places = shares(min(jobs, len(set(keys))), torch.cuda.device_count() if uses_gpus else 0, ranks)
        self._begin()
        tasks = [Task(command(number), key, self._title(number)) for number, key in enumerate(keys)]
        side_by_side(tasks, places, self._note_status)
        self._conclude()

    def _begin(self) -> None:
        if self._is_main:
            self._record.write([Cell(planned.label) for planned in self._cells])

    def _title(self, number: int) -> str:
        return f"Run {number + 1} of {len(self._cells)}: {self._cells[number].label}"

    def _note_status(self, number: int, status: int) -> None:
        if status:
            error = RunError(f"Its process {ending(status)}.")
            error.status = max(1, status)
            self._note_end(number, error)
            log.warning("%s failed. %s", self._title(number), error)

    def _note_end(self, number: int, error: Exception) -> None:
        """Note the failure of a cell whose own process did not get to do so."""
        run = self._record.run_of(self._record.cell(number))
        self._note(number, error, run.cause() if run else "")

    def _note(self, number: int, error: Exception, cause: str = "") -> None:
        failure = Cell(self._cells[number].label, None, cause or _in_words(error), getattr(error, "status", 1))
        if self._is_main:
            self._failures.setdefault(number, failure)
            with suppress(RunError):  # the disk may be full
                self._record.note_failure(number, failure.error or "", failure.status)

    def _conclude(self) -> None:
        cells = self._record.cells()
        runs = list(dict.fromkeys(run for run in map(self._record.run_of, cells) if run and run.exists))
        if any(run.finished for run in runs):
            log.info("")
            show_table(compare(runs), Options())
        failed = [cells[number] if cells[number].error else cell for number, cell in sorted(self._failures.items())]
        if failed:
            kind = UserError if all(cell.status == UserError.status for cell in failed) else RunError
            raise kind("\n".join(["These runs failed:", *(f"  {cell.label}: {cell.error}" for cell in failed)]))


def _in_words(error: Exception) -> str:
    return str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
