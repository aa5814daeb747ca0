"""What happens around a task's steps when an encoder is kept up to date."""

from collections.abc import Callable
from typing import TypedDict

from torch import Tensor

from ucl_dist.data.samples import Samples
from ucl_dist.engine.trainer import Trainer
from ucl_dist.experiments.runs import Run


class Verdict(TypedDict):
    """How a task ended. It is stored as JSON."""

    accepted: bool
    reason: str


class Update:
    """The loop calls this on every rank, before a task's first step and after its last.

    `poll` may save a checkpoint and stop the run, which then repeats the call. So poll only while the trainer's state
    is one that the call can start from.
    """

    def __init__(self, trainer: Trainer, samples: Samples, run: Run, poll: Callable[[], None]) -> None:
        self.is_active = False

    def begin(self, task: int) -> None:
        """Prepare the task's steps. It is not called for a task that has none."""

    def end(self, task: int, before: dict[str, Tensor]) -> Verdict:
        """Leave the trainer with the encoder to ship. `before` is its state at the last task's end, or at the start."""
        raise NotImplementedError
