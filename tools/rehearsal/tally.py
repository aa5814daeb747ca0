"""What the simulated device has been asked to do, by the line of ucl-dist that asked."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# While counting, kernels give their results' shapes and no values, so that a step of any size takes seconds.
COUNTING = os.environ.get("SIM_COUNTING") == "1"

totals: defaultdict[str, Counter[str]] = defaultdict(Counter)  # what -> where -> how much


def add(what: str, amount: float = 1) -> None:
    if COUNTING:
        totals[what][_caller()] += amount  # type: ignore[assignment]


@contextmanager
def leaving_out(*names: str) -> Iterator[None]:
    """For work that is counted in another way."""
    before = {name: totals[name].copy() for name in names}
    yield
    totals.update(before)


def _caller() -> str:
    frame: FrameType | None = sys._getframe()
    while frame and "/ucl_dist/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/ucl_dist/')[2]}:{frame.f_lineno}" if frame else "elsewhere"
