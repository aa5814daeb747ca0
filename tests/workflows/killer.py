"""Kills one run over and over, and prints what each kill left: `python killer.py ROOT FOLDER WORD...`."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

import ucl_dist.reporting.html  # noqa: F401 (imported once, before any fork)
from tests.tiny import Tiny
from ucl_dist.engine.checkpoints import Checkpoints
from ucl_dist.experiments.runs import Run
from ucl_dist.workflows.loop import Loop

torch.set_num_threads(1)
tiny, rng = Tiny(Path(sys.argv[1]), Path(sys.argv[2])), random.Random(0)


def die_halfway(path, content):
    with path.open("wb") as file:
        file.write(content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)


for kill in range(20):
    ready, running = os.pipe()
    delay = rng.uniform(0, 0.08)
    if (child := os.fork()) == 0:
        advance = Loop.advance
        Loop.advance = lambda loop, advance=advance, running=running: (advance(loop), os.write(running, b"."))
        if kill % 4 == 3:
            Path.write_bytes = die_halfway
        tiny.train(*sys.argv[3:])
        os._exit(0)
    os.close(running)
    os.read(ready, 1)
    if kill % 4 != 3:
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
    status = os.waitpid(child, 0)[1]
    stored = Checkpoints(tiny.folder / "run" / "checkpoints").newest()
    logged = len(Run(tiny.folder / "run").metrics())
    print("KILL", json.dumps([os.WTERMSIG(status), stored[1]["steps"] if stored else 0, logged]), flush=True)
