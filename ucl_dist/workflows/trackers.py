"""TensorBoard and Weights & Biases, through Accelerate's trackers. Both are off unless asked for."""

import os
from typing import Any

from ucl_dist.config import Config
from ucl_dist.evaluation.metrics import mean
from ucl_dist.evaluation.records import KNN, Evaluation, row_of
from ucl_dist.experiments.identity import Identity, run_name
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.errors import need


def check_trackers(config: Config) -> None:
    for name in config.train.trackers:
        need(name, extra=name)


class Trackers:
    """Those that a config names, as one."""

    def __init__(self, names: tuple[str, ...], run: Run, identity: Identity, steps: int) -> None:
        """`steps` are done already. Curves go on from there, in the same W&B run."""
        from accelerate.tracking import TensorBoardTracker, WandBTracker

        self._trackers: list[Any] = []
        if "tensorboard" in names:
            self._trackers.append(TensorBoardTracker("tensorboard", run.path, purge_step=steps + 1 if steps else 0))
        if "wandb" in names:
            same_run = {"id": run.record()["tracker_id"], "resume": "allow"}
            project = os.environ.get("WANDB_PROJECT") or "ucl-dist"
            self._trackers.append(
                WandBTracker(project, name=run_name(identity), config=identity, dir=run.path, **same_run)
            )
        for tracker in self._trackers:
            tracker.start()

    def step(self, line: dict[str, Any]) -> None:
        for tracker in self._trackers:
            tracker.log({name: value for name, value in line.items() if name != "step"}, step=line["step"])

    def evaluation(self, evaluation: Evaluation, protocols: list[str]) -> None:
        names = {**{f"knn/{name}": name for name in KNN}, **{name: name for name in protocols}}
        values = {title: mean(row_of(evaluation, name) or []) for title, name in names.items()}
        values |= {"effective_rank": evaluation["effective_rank"], "drift": evaluation.get("drift")}
        self.step({"step": evaluation["step"], **{name: value for name, value in values.items() if value is not None}})

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.finish()
