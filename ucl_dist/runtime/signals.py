"""A signal only sets a flag. The loop saves and stops when all ranks have agreed on it."""

import signal
import threading
from types import FrameType
from typing import Any, Self

from ucl_dist.runtime.errors import RunError
from ucl_dist.runtime.processes import stopping_signals


class InterruptedRunError(RunError):
    """The run has been saved, and stopped by a signal."""

    def __init__(self, number: int, steps: int, advanced: bool) -> None:
        name = signal.Signals(number).name
        super().__init__(f"Stopped by {name} and saved at step {steps}. Repeat the command to go on.")
        self.signal = number
        self.steps = steps
        self.status = 128 + number
        self.advanced = advanced  # by a step or an evaluation, since this start


class Signals:
    """`received` is the number of the signal that came, or 0. SIGTERM outranks SIGUSR2, as a cancel does a requeue."""

    def __init__(self) -> None:
        self.received = 0
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._note) for number in stopping_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == self.received == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the step
        self.received = max(self.received, number)
