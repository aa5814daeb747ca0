"""metrics.jsonl, the trackers, and the check that every step's loss is finite."""

import json
import math
import os
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ucl_dist.engine.readback import Readback
from ucl_dist.engine.trainer import Outcome
from ucl_dist.runtime.errors import RunError
from ucl_dist.runtime.storage import writing


class Journal:
    """A GPU's step is read back during the next one, so that the host never waits for it."""

    def __init__(self, path: Path | None, steps: int, listen: Callable[[dict[str, Any]], None]) -> None:
        """Only the main rank has a `path`. Lines after the first `steps` are of work that will be done again."""
        self._path = path
        self._listen = listen
        self._pending: tuple[dict[str, Any], list[str], Readback] | None = None
        self._clock = time.perf_counter()
        if path:
            with writing(path), path.open("a+b") as file:
                file.seek(0)
                file.truncate(sum(len(line) for line in islice(file, steps) if line.endswith(b"\n")))

    def add(self, line: dict[str, Any], outcome: Outcome) -> None:
        values = torch.stack([*outcome.values.values()])
        readback = Readback(values)
        self.flush()
        self._pending = line, list(outcome.values), readback
        if not values.is_cuda:
            self.flush()

    def flush(self) -> None:
        if self._pending is None:
            return
        line, names, readback = self._pending
        self._pending = None
        numbers = dict(zip(names, readback.wait().tolist(), strict=True))
        numbers = {name: x for name, x in numbers.items() if math.isfinite(x) or not name.startswith("log.")}
        broken = [f"{name} is {value}" for name, value in numbers.items() if not math.isfinite(value)]
        if broken:
            raise RunError(
                f"Step {line['step']} is not finite: {', '.join(broken)}.\n"
                "Nothing of it was saved. Lower optimizer.lr or, under fp16, use bf16."
            )
        now = time.perf_counter()
        line = {**line, **numbers, "seconds": round(now - self._clock, 6)}
        self._clock = now
        if self._path:
            with writing(self._path), self._path.open("a") as file:
                file.write(json.dumps(line) + "\n")
        self._listen(line)

    def sync(self) -> None:
        """A checkpoint must never be ahead of the log."""
        if self._path:
            with writing(self._path), self._path.open("a") as file:
                os.fsync(file.fileno())

    def restart_clock(self) -> None:
        """Restart the clock after work that is no step's."""
        self._clock = time.perf_counter()
