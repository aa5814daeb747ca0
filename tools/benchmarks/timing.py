"""Timing with warm-up and repeats."""

import statistics
import time
from collections.abc import Callable

import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
ROUNDS = 3 if GPU else 5


def seconds(work: Callable[[], object], times: int = 1) -> float:
    """For one call, with the device idle before and after."""
    if GPU:
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    if GPU:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / times


def middle(laps: list[tuple[float, float]]) -> tuple[float, float]:
    """The pair with the median ratio. A machine's speed drifts, and less within a round than between rounds."""
    return sorted(laps, key=lambda pair: pair[0] / pair[1])[len(laps) // 2]


def race(contenders: dict[str, Callable[[], object]], times: int = 1, rounds: int = 5) -> dict[str, float]:
    """Each one's median seconds. They take turns, so that a noisy moment costs all of them."""
    for work in contenders.values():
        work()
    laps = [{name: seconds(work, times) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(lap[name] for lap in laps) for name in contenders}
