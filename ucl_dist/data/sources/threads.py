"""Keeping threads busy with images that are needed soon, in bounded memory."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def ahead(jobs: Iterator[T], count: int) -> Iterator[T]:
    """Yield each job once the next `count` have started. The iterator starts a job whenever it is advanced."""
    started = deque(islice(jobs, count))
    while started:
        started.extend(islice(jobs, 1))
        yield started.popleft()
