"""Showing a run as it goes: its progress line, its evaluations and its trackers."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from ucl_dist.config import Config
from ucl_dist.engine.loop import Loop
from ucl_dist.reporting.console import progress
from ucl_dist.reporting.summary import evaluation_line
from ucl_dist.reporting.trackers import Trackers
from ucl_dist.runs import Identity

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, config: Config, ticks: int) -> None:
        self._config, self._ticks = config, ticks
        self._crops = self._seconds = 0.0  # of recent steps

    @contextmanager
    def watching(self, loop: Loop, identity: Identity) -> Iterator[None]:
        position, names = loop.position, self._config.train.trackers if loop.ranks.is_main else ()
        self._evaluations, self._shown = position.evaluations, position.ticks
        if position.steps:
            log.info("Resuming at step %d.", position.steps)
        with (
            closing(Trackers(names, loop.run, identity, position.steps)) as self._trackers,
            progress("Training", self._ticks, position.ticks) as self._advance,
        ):
            yield

    def step(self, line: dict[str, Any]) -> None:
        self._crops, self._seconds = 0.8 * self._crops + line["crops"], 0.8 * self._seconds + line["seconds"]
        done, speed = round(line["progress"] * self._ticks), self._crops / self._seconds
        self._advance(done - self._shown, f"task {line['task']}  loss {line['loss']:.4g}  {speed:,.0f} crops/s")
        self._shown = done
        self._trackers.step(line)

    def evaluation(self, evaluation: dict[str, Any]) -> None:
        settings = self._config.eval
        log.info("%s", evaluation_line(evaluation, self._evaluations[0], settings.headline, settings.k))
        self._trackers.evaluation(evaluation)
