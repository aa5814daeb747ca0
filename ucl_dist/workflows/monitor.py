"""Showing a run as it goes: its progress line, its evaluations and its trackers."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from ucl_dist.config import Config
from ucl_dist.evaluation.metrics import headline
from ucl_dist.evaluation.progress import after_task
from ucl_dist.evaluation.records import Evaluation, TaskReport
from ucl_dist.experiments.identity import Identity
from ucl_dist.reporting.summary import alarm_line, evaluation_line, task_lines
from ucl_dist.runtime.console import printable, progress
from ucl_dist.runtime.storage import write_text
from ucl_dist.workflows.loop import Loop
from ucl_dist.workflows.trackers import Trackers
from ucl_dist.workflows.update import describe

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
        self._loop = loop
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

    def evaluation(self, evaluation: Evaluation) -> None:
        loop = self._loop
        start, *later = loop.position.evaluations
        protocol = headline(self._config.eval.headline, [name for name in evaluation if evaluation.get(name)])
        baseline = "pretrained" if self._config.model.is_pretrained else "untrained"
        k = loop.scoring.about(protocol).get("k") if protocol else None
        if evaluation["row"] is None:
            log.info("%s", evaluation_line(evaluation, start, protocol, k, baseline))
        else:
            last = next((one for one in reversed(later[:-1]) if one["row"] is not None), start)
            task = after_task(evaluation, last, start, loop.samples, protocol)
            log.info("%s", evaluation_line(evaluation, start, protocol, k, baseline, task["name"]))
            if loop.samples.task_names and protocol:
                log.info("%s", task_lines(task))
            for verdict in filter(None, loop.position.verdicts[evaluation["row"] :]):
                log.info("%s", "\n".join(f"  {line}" for line in describe(verdict)))
            self._sound(task)
        self._trackers.evaluation(evaluation, self._config.eval.further)

    def _sound(self, task: TaskReport) -> None:
        if not self._loop.ranks.is_main:
            return
        path = self._loop.run.alarm
        if not task["alarm"]:
            path.unlink(missing_ok=True)
            return
        log.warning("%s", alarm_line(task))
        write_text(path, printable(f"{task['alarm']} after task {task['name']}"))
