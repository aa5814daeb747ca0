"""The record of a sweep on one machine: each cell's choices, its run and any failure."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.storage import read_json, write_json, writing

FORMAT = 2  # which keeps what is noted of a cell in a file of its own
FOLDER = ".sweeps"  # inside the folder of runs


@dataclass
class Cell:
    label: str
    run: str | None = None  # from the folder of runs, once it is known
    error: str | None = None
    status: int = 0


@dataclass(frozen=True)
class SweepRecord:
    """One file lists the cells. Each cell's notes have their own, so cells that run side by side need no lock."""

    path: Path

    def cells(self) -> list[Cell]:
        return [self._noted(number, cell) for number, cell in enumerate(self._listed())]

    def cell(self, number: int) -> Cell:
        return self._noted(number, self._listed()[number])

    def write(self, cells: Sequence[Cell]) -> None:
        """Begin again, without the notes of an earlier start."""
        with writing(self.path):
            for number in range(len(cells)):
                self._notes(number).unlink(missing_ok=True)
        write_json(self.path, {"format": FORMAT, "cells": [asdict(cell) for cell in cells]})

    def run_of(self, cell: Cell) -> Run | None:
        return Run(Path(os.path.normpath(self.path.parent.parent / cell.run))) if cell.run else None

    def note_run(self, number: int, run: Run) -> None:
        self._note(number, replace(self.cell(number), run=os.path.relpath(run.path, self.path.parent.parent)))

    def note_failure(self, number: int, error: str, status: int) -> None:
        """The first cause stays."""
        cell = self.cell(number)
        if cell.error is None:
            self._note(number, replace(cell, error=error, status=status))

    def _listed(self) -> list[Cell]:
        return [Cell(**cell) for cell in read_json(self.path, FORMAT)["cells"]]

    def _notes(self, number: int) -> Path:
        return self.path.with_suffix("") / f"{number}.json"

    def _noted(self, number: int, listed: Cell) -> Cell:
        path = self._notes(number)
        return Cell(**read_json(path, FORMAT)["cell"]) if path.is_file() else listed

    def _note(self, number: int, cell: Cell) -> None:
        write_json(self._notes(number), {"format": FORMAT, "cell": asdict(cell)})
