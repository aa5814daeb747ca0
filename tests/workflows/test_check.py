"""`ucl-dist check` finds the mistakes that authors make, and a breakpoint is no mistake."""

import bdb
import sys
from pathlib import Path

import pytest

import ucl_dist
from tests.tiny import assert_same_run
from ucl_dist.cli import main
from ucl_dist.experiments.loading import checked
from ucl_dist.experiments.runs import Run
from ucl_dist.workflows.check import check, small_config
from ucl_dist.workflows.training import train

PLUGIN = """
import torch
from ucl_dist.strategies.strategy import Strategy

CALLS = []

class Mine(Strategy):
    def __init__(self, options, learner):
        super().__init__(options, learner)
        {setup}

    def loss(self, step):
        term = step.features["main"].square().mean()
        {change}
        return {{"mine": term}}

STRATEGIES = {{"mine": Mine}}
"""
WORDS = ["strategies.mine={}", "stream.per_task=8", "stream.epochs=1", "data.size=8"]


def write(setup="", change=""):
    Path("mine.py").write_text(PLUGIN.format(setup=setup, change=change))
    return Path("mine.py").absolute()


def train_quietly(config):
    train(config, shows=False)


def train_tree(tree):
    train_quietly(checked(tree))


def on(pool):
    return lambda config: pool(3).run(train_tree, config.model_dump(mode="json"))


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize(
    ("mistake", "faults"),
    [
        (
            {"change": "CALLS.append(1); term = term * len(CALLS)"},
            {"resume": "step 2, in task 1, is the first to differ: loss.mine"},
        ),
        (
            {"setup": "learner.backbone.register_forward_hook(lambda _, x, y: y - y.mean(0))"},
            {"three": "step 1, in task 0", "recomputed": "step 1, in task 0"},
        ),
        ({"change": "term = term.detach()"}, {"acts": "bit for bit the same"}),
    ],
    ids=["a global", "a layer that mixes images", "a detached term"],
)
def test_it_names_the_invariant_and_the_first_step_that_a_mistake_breaks(pool, mistake, faults):
    config = small_config(["cifar10_split"], WORDS, [write(**mistake)])
    found = {one.claim.split()[-1]: one.fault for one in check(config, on(pool)) if one.fault}
    assert found.keys() == faults.keys()
    assert all(words in found[claim] for claim, words in faults.items()), found


def test_the_command_needs_no_data_and_leaves_nothing(capsys, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    assert main(["check", "-c", "imagenet100_split", "-c", "lump", "--plugin", str(write()), *WORDS]) == 0
    assert capsys.readouterr().out.count("ok  ") == 5
    assert [path.name for path in Path().iterdir()] == ["mine.py"]
    monkeypatch.setattr("ucl_dist.workflows.check._in_processes", train_quietly)
    assert main(["check", "-c", "cifar10_split", "--plugin", str(write(change="term = 0 * term")), *WORDS]) == 1


def test_a_run_is_resumed_into_a_breakpoint_that_was_added_just_before_its_failure(tiny, monkeypatch, without_reports):
    words = [f"plugins=[{write()}]", "strategies.mine={}"]
    whole = tiny.train(*words, name="whole")
    stopped = tiny.train(*words, "train.stop_after=4")
    write(change="if step.repeat == 0: import pdb; breakpoint()")
    places = []

    def debugger():
        frame = sys._getframe(1)
        places.append((Path(frame.f_code.co_filename).name, frame.f_locals["term"].item()))
        if len(places) == 1:
            raise bdb.BdbQuit

    monkeypatch.setattr(sys, "breakpointhook", debugger)
    with pytest.raises(bdb.BdbQuit):
        tiny.train(*words)
    assert Run(ucl_dist.train(tiny.config(*words))) == stopped
    assert places[0] == places[1] == ("mine.py", pytest.approx(whole.metrics()[4]["loss.mine"]))
    assert_same_run(stopped, whole, exact=True)
