"""Showing a run as it goes: its progress line, its evaluations and its trackers."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from ucl_dist.config import Config
from ucl_dist.experiments.identity import Identity
from ucl_dist.reporting.summary import evaluation_line
from ucl_dist.runtime.console import progress
from ucl_dist.workflows.loop import Loop
from ucl_dist.workflows.trackers import Trackers

log = logging.getLogger(__name__)


class Monitor:
    """Listens to a loop, and passes what it hears to the console and the trackers."""

    def __init__(self, config: Config, iterations: int) -> None:
        self._config = config
        self._iterations = iterations
        self._crops = self._seconds = 0.0  # of recent steps

    @contextmanager
    def watching(self, loop: Loop, identity: Identity) -> Iterator[None]:
        position = loop.position
        names = self._config.train.trackers if loop.ranks.is_main else ()
        self._position = position
        self._shown = position.iterations
        if position.steps:
            log.info("Resuming at step %d.", position.steps)
        with (
            closing(Trackers(names, loop.run, identity, position.steps)) as self._trackers,
            progress("Training", self._iterations, position.iterations) as self._advance,
        ):
            yield

    def step(self, line: dict[str, Any]) -> None:
        self._crops = 0.8 * self._crops + line["crops"]
        self._seconds = 0.8 * self._seconds + line["seconds"]
        done = round(line["progress"] * self._iterations)
        speed = self._crops / self._seconds
        self._advance(done - self._shown, f"task {line['task']}  loss {line['loss']:.4g}  {speed:,.0f} crops/s")
        self._shown = done
        self._trackers.step(line)

    def evaluation(self, evaluation: dict[str, Any]) -> None:
        settings = self._config.eval
        log.info("%s", evaluation_line(evaluation, self._position.evaluations[0], settings.headline, settings.k))
        self._trackers.evaluation(evaluation)
