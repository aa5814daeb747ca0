"""One rank's steady step on the null device: the host's time, and what it asks of the device."""

import argparse
import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import ucl_dist
from benchmarks.looping import looping
from rehearsal.peers import one_of
from rehearsal.plain import plain_step
from rehearsal.runtime import Calls, tally
from ucl_dist.config import Config
from ucl_dist.data.shards.reading import Cache
from ucl_dist.runtime.console import show_messages
from ucl_dist.workflows.loop import Loop

ROUNDS = 5


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="rehearse.py count", description=__doc__)
    parser.add_argument("words", nargs="+", help="presets and key=value")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--warm", type=int, default=12, help="steps to skip, once the memory is full")
    parser.add_argument("--steps", type=int, default=6, help=f"steps that are counted, and in each of {ROUNDS} rounds")
    parser.add_argument("--json", action="store_true")
    return parser.parse_intermixed_args(words)


@torch.autograd.set_multithreading_enabled(False)  # so that this thread's clock has the backward pass
def milliseconds(step: Callable[[], None], times: int) -> float:
    """This thread's mean time, which leaves out the threads that decode, and other programs."""
    start = time.thread_time()
    for _ in range(times):
        step()
    return 1e3 * (time.thread_time() - start) / times


def counted(loop: Loop, steps: int) -> tuple[list[Calls], int]:
    """The calls of so many steps, and the images that they found not to have been read ahead."""
    fetch = Cache.fetch
    late = list[int]()

    def noting(cache: Cache, ids: np.ndarray) -> np.ndarray:
        late.extend(id_ for id_ in ids.tolist() if id_ not in cache._held)
        return fetch(cache, ids)

    with tally() as calls, patch.object(Cache, "fetch", noting):
        for _ in range(steps):
            loop.advance()
    return calls, len(late)


def _steps_until(images: int, config: Config) -> int:
    """The steps that a run takes until so many images have arrived."""
    return -(-images // config.stream.batch) * config.stream.repeats


def count(options: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    config = ucl_dist.load_config(*options.words, "train.device=cuda")
    steps = options.steps
    torch.cuda.reset_peak_memory_stats()
    with one_of(options.ranks, options.rank), looping(config) as (loop, _):
        to_spare = loop.stream.iterations - options.warm - (1 + ROUNDS) * steps
        growing = max(
            _steps_until(config.replay_batch, config), min(_steps_until(config.memory.capacity, config), to_spare)
        )
        with tally() as first:
            for _ in range(growing + options.warm):
                loop.advance()
        calls, late = counted(loop, steps)
        peak, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        plain = plain_step()
        milliseconds(plain, 3)
        # They take turns, and the round with the median ratio counts.
        rounds = [(milliseconds(loop.advance, steps), milliseconds(plain, 10)) for _ in range(ROUNDS)]
    ratio = statistics.median(ours / plain for ours, plain in rounds)
    host_ms, plain_ms = next((ours, plain) for ours, plain in rounds if ours / plain == ratio)

    kinds = Counter[str]()
    for one in calls:
        kinds[one.kind] += one.times
    return {
        "host_ms": host_ms,
        "plain_ms": plain_ms,
        "plain_steps": ratio,
        "launches": kinds["launch"] / steps,
        "graph_launches": sum(one.times for one in calls if one.name == "graph") / steps,
        "copies": kinds["copy"] / steps,
        "waits": kinds["wait"] / steps,
        "images_not_read_ahead": late / steps,
        "pinned_gib": sum(one.bytes for one in first + calls if one.name == "cudaHostAlloc") / 2**30,
        "peak_gib": peak / 2**30,
        "reserved_gib": reserved / 2**30,
        "precision": loop.ranks.precision,
        "micro_batch": loop.trainer.encoding.micro_batch,
        "compiled": loop.trainer.compiled is not None,
        "kernels": {one.name: one.times / steps for one in calls if one.kind == "launch"},
    }


def main() -> None:
    options = parse()
    show_messages(not options.json)
    counts = count(options)
    if options.json:
        print(json.dumps(counts))
        return
    del counts["kernels"]
    print(f"A step of rank {options.rank} of {options.ranks}, on the null device")
    for name, value in counts.items():
        print(f"  {name}: {round(value, 2) if isinstance(value, float) else value}")


if __name__ == "__main__":
    main()
