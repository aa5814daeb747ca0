"""Keeping threads busy with images that are needed soon, in bounded memory."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def ahead(jobs: Iterator[T], count: int) -> Iterator[T]:
    """For an iterator that starts a job whenever it is advanced. Yields each once the next `count` have started."""
    started = deque(islice(jobs, count))
    while started:
        started.extend(islice(jobs, 1))
        yield started.popleft()
