"""Timing with warm-up and repeats, at the full size or at a toy size."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import psutil
import torch

T = TypeVar("T")

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# The options of the same names set these, so that each part's own process knows too.
TOY = "BENCH_TOY" in os.environ
CPU_TIME = "BENCH_CPU_TIME" in os.environ


def sized(full: T, toy: T) -> T:
    return toy if TOY else full


ROUNDS = sized(3 if GPU or CPU_TIME else 5, 1)


def clock() -> float:
    """The time or, with `--cpu-time`, what this process and all that it has started have taken of the processor."""
    if not CPU_TIME:
        return time.perf_counter()
    own = psutil.Process()
    total = time.process_time() + sum(own.cpu_times()[2:4])  # those are of the children that have ended
    for child in own.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def seconds(work: Callable[[], object], times: int = 1) -> float:
    """For one call, with the device idle before and after."""
    if GPU:
        torch.cuda.synchronize()
    start = clock()
    for _ in range(times):
        work()
    if GPU:
        torch.cuda.synchronize()
    return (clock() - start) / times


def in_turns(contenders: dict[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """The first one's median figure, and the others' by their median ratio to it.

    A machine's speed drifts, and less within a round than between rounds.
    """
    if not contenders:
        return {}
    laps = [[measure() for measure in contenders.values()] for _ in range(rounds)]
    first = statistics.median(lap[0] for lap in laps)
    return {name: first * statistics.median(lap[i] / lap[0] for lap in laps) for i, name in enumerate(contenders)}


def race(contenders: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each one's seconds, after a call to warm it up."""
    for work in contenders.values():
        work()
    return in_turns({name: partial(seconds, work) for name, work in contenders.items()}, rounds)
