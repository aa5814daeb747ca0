"""What one rank's steady step asks of the device. The host's work is real: plans, decoding and view parameters."""

import argparse
import json
import os
from collections import Counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import ucl_dist
from benchmarks.looping import looping
from rehearsal import inductor, tally
from ucl_dist.data.shards.reading import Cache
from ucl_dist.engine import ranks
from ucl_dist.runtime.console import show_messages


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="rehearse.py count", description=__doc__)
    parser.add_argument("words", nargs="+", help="presets and key=value")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--warm", type=int, default=6, help="steps before those that are counted")
    parser.add_argument("--steps", type=int, default=3, help="steps to average over")
    parser.add_argument("--compiled", action="store_true", help="count compiled graphs as Inductor schedules them")
    parser.add_argument("--detail", type=int, default=4, help="how many of the largest sources to name")
    parser.add_argument("--json", action="store_true")
    return parser.parse_intermixed_args()


def imagine_peers(rank: int, size: int) -> None:
    """Collectives return at once, and this rank does the main one's work too."""
    os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK="0")
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    patch.object(ranks, "_hosts", dist.group.WORLD).start()
    patch.object(ranks.Ranks, "on_main", lambda _, work: work()).start()
    patch("torch.nn.parallel.distributed._verify_param_shape_across_processes").start()


def count_reads() -> None:
    fetch = Cache.fetch

    def counted(cache: Cache, ids: np.ndarray) -> np.ndarray:
        tally.add("images needed", len(ids))
        tally.add("images not read ahead", sum(id_ not in cache._held for id_ in ids.tolist()))
        return fetch(cache, ids)

    patch.object(Cache, "fetch", counted).start()


def count(options: argparse.Namespace) -> dict[str, Any]:
    torch.autograd.set_multithreading_enabled(False)  # so that the backward pass has ucl-dist on its stack
    if options.ranks > 1:
        imagine_peers(options.rank, options.ranks)
    if options.compiled:
        inductor.install()
    count_reads()
    config = ucl_dist.load_config(*options.words, "train.device=cuda", f"train.compile={str(options.compiled).lower()}")
    with looping(config) as (loop, _):
        for _ in range(options.warm):
            loop.advance()
        tally.totals.clear()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(options.steps):
            loop.advance()
    return {
        "precision": loop.ranks.precision,
        "micro_batch": loop.trainer.encoding.micro_batch,
        "peak GiB": torch.cuda.max_memory_allocated() / 2**30,
        "reserved GiB": torch.cuda.max_memory_reserved() / 2**30,
        **{what: places.total() / options.steps for what, places in sorted(tally.totals.items())},
    }


def main() -> None:
    options = parse()
    show_messages(not options.json)
    counts = count(options)
    if options.json:
        print(json.dumps(counts))
        return
    print(f"A step of rank {options.rank} of {options.ranks}")
    for what, amount in counts.items():
        files: Counter[str] = Counter()
        for place, share in tally.totals[what].items():
            files[place.partition(":")[0]] += share
        sources = [f"{file} {share / options.steps:,.1f}" for file, share in files.most_common(options.detail) if share]
        shown = f"{amount:,.1f}" if isinstance(amount, float) else amount
        print(f"  {what}: {shown}" + (f"  ({', '.join(sources)})" if sources else ""))


if __name__ == "__main__":
    main()
