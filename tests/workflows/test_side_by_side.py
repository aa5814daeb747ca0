"""`train --jobs`, and what runs that share a machine are each given."""

import re
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.tiny import assert_same_run, command, own_processes, rehearsed
from ucl_dist.cli import main, parse
from ucl_dist.engine.devices import memory_bytes
from ucl_dist.experiments.runs import Run, find_runs
from ucl_dist.experiments.sweep_record import Cell, SweepRecord
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.sharing import RUNS_ON_GPU, shares
from ucl_dist.runtime.storage import write_json

# In its second step, a run does what the file `act` says for its seed. `meet` returns once two runs have called it.
ACTING = """
import os, pathlib, time
from ucl_dist.strategies.strategy import Strategy

def meet(seed):
    pathlib.Path(f"came-{seed}").touch()
    deadline = time.monotonic() + 100
    while len(list(pathlib.Path().glob("came-*"))) < 2:
        assert time.monotonic() < deadline, "no other run came"
        time.sleep(0.05)

class Acting(Strategy):
    def __init__(self, options, learner):
        super().__init__(options, learner)
        self.seed, self.steps = learner.config.seed, 0

    def after_step(self, step):
        self.steps += 1
        if self.steps == 2 and os.path.exists("act"):
            exec(eval(open("act").read()).get(self.seed, ""), globals(), {"seed": self.seed})

STRATEGIES = {"acting": Acting}
"""


def acting(acts):
    Path("acting.py").write_text(ACTING)
    Path("act").write_text(repr(acts))
    return [f"plugins=[{Path('acting.py').absolute()}]", "strategies.acting={}", "stream.repeats=1"]


def by_seed(folder):
    return {run.identity()["seed"]: run for run in find_runs([Path(folder)])}


def test_cells_run_at_once_fail_apart_and_give_the_bits_of_a_run_alone(tiny, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")  # so that a run alone takes all the cores
    words = acting({0: "meet(seed)", 1: "meet(seed); os.kill(os.getpid(), 9)"})
    line = [*tiny.arguments(*words), "--grid", "seed=0", "seed=0+eval.k=1", "seed=1"]
    done = command("train", "--jobs", 2, *line, prefix=own_processes())
    assert done.returncode == 1
    assert done.stderr.splitlines() == ["These runs failed:", "  seed=1: Its process was killed by SIGKILL."]
    assert re.search(r"^\[2\] The scoring has changed", done.stdout, re.M)  # it waited for its run
    Path("act").unlink()
    assert command("train", *tiny.arguments(*words, "eval.k=1", name="alone")).returncode == 0
    assert_same_run(by_seed("run")[0], Run(Path("alone")), exact=True)


def test_a_signal_saves_the_cells_that_are_running_and_starts_no_more(tiny):
    stop = "meet(seed); seed or os.kill(os.getppid(), 15); time.sleep(1)"
    line = [*tiny.arguments(*acting({0: stop, 1: stop})), "--seeds", 0, 1, 2]
    done = command("train", "--jobs", 2, *line, prefix=own_processes())
    assert done.returncode == 128 + signal.SIGTERM
    assert done.stdout.count("Stopped by SIGTERM and saved") == 2
    assert [run.state for run in by_seed("run").values()] == ["stopped"] * 2


def test_jobs_are_refused_under_another_launcher(tiny, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    options = parse(["train", "--jobs", "2", *tiny.arguments(), "--seeds", "0", "1"])
    with pytest.raises(UserError, match="--jobs starts its own processes"):
        options.command(options)


@pytest.mark.parametrize(
    ("runs", "ranks", "expected"),
    [
        (4, 1, [("5", "2"), ("GPU-a", "1"), ("2", "1"), ("5", "2")]),
        (2, 2, [("5,GPU-a", "2"), ("5,2", "2")]),
    ],
)
def test_runs_take_the_visible_gpus_in_turn(monkeypatch, runs, ranks, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-a,2")
    assert [(one["CUDA_VISIBLE_DEVICES"], one[RUNS_ON_GPU]) for one in shares(runs, 3, ranks)] == expected


def test_runs_on_a_cpu_divide_the_hosts_memory(monkeypatch):
    alone = memory_bytes(torch.device("cpu"))
    for name, value in shares(4, gpus=0)[0].items():
        monkeypatch.setenv(name, value)
    assert memory_bytes(torch.device("cpu")) == pytest.approx(alone / 4, abs=1)


ON_A_GPU = """
import os, pytest, torch
from ucl_dist.engine.devices import memory_bytes
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.sharing import shares

gpu = torch.device("cuda")
total = torch.cuda.mem_get_info()[1]
os.environ.update(shares(4)[0])
share = memory_bytes(gpu)
assert share == pytest.approx(total / 4 - 2**30)
workspace = torch.empty(2**26, dtype=torch.uint8, device=gpu)
assert memory_bytes(gpu) == pytest.approx(share - 2**26)
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(share, dtype=torch.uint8, device=gpu)
os.environ.update(shares(500)[0])
with pytest.raises(UserError, match="Lower --jobs"):
    memory_bytes(gpu)
"""


def test_a_run_is_held_to_its_share_of_a_gpu_and_what_it_holds_is_not_free():
    done = rehearsed("run", sys.executable, "-c", ON_A_GPU)
    assert done.returncode == 0, done.stderr


def test_a_sweep_record_of_the_first_format_still_opens_and_a_new_start_forgets_old_failures(capsys):
    sweep = SweepRecord(Path("runs/.sweeps/a.json"))
    write_json(sweep.path, {"format": 1, "cells": [{"label": "x", "run": None, "error": "Old cause.", "status": 1}]})
    assert main(["status"]) == 0
    assert "Old cause." in capsys.readouterr().out
    sweep.write([Cell("x")])
    sweep.note_failure(0, "New cause.", 2)
    assert sweep.cells() == [Cell("x", None, "New cause.", 2)]
    sweep.write([Cell("x")])
    assert sweep.cells() == [Cell("x")]
