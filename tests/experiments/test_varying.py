"""Subclasses of shipped methods, plug-ins' presets and options, and what a method may keep and log."""

from pathlib import Path

import pytest

import ucl_dist
from tests.tiny import assert_same_run, losses
from ucl_dist.config.usage import READ_BY_PARTS
from ucl_dist.experiments.built_in_code import TEXTS, file_of
from ucl_dist.experiments.grid import expand
from ucl_dist.experiments.registry import Registry, tables_of
from ucl_dist.runtime.errors import UserError
from ucl_dist.strategies.der import DER

SHIPPED = Registry()
METHODS = {**SHIPPED.objectives, **SHIPPED.strategies}
CHILDREN = """
from ucl_dist.experiments.registry import built_in_registry as shipped

OBJECTIVES = {f"my_{name}": type("Child", (one,), {}) for name, one in shipped().objectives.items()}
STRATEGIES = {f"my_{name}": type("Child", (one,), {}) for name, one in shipped().strategies.items()}
"""
MINE = "plugins=[mine.py]"


def keys_of(*words):
    config = ucl_dist.load_config(*words)
    return str(config.model_dump(exclude={"plugins", "history"})).replace("my_", "")


def test_a_subclass_of_any_method_has_its_parents_preset_and_default_weights():
    Path("mine.py").write_text(CHILDREN)
    for name in METHODS:
        assert keys_of("core50_split", f"my_{name}", MINE) == keys_of("core50_split", name), name
    assert keys_of("cifar100_cassle", "my_barlow", "my_si", MINE) == keys_of("cifar100_cassle", "barlow", "si")


@pytest.mark.parametrize(
    "words", ["my_vicreg my_pnr my_der", "my_simclr my_climb", "my_simclr my_osiris_r", "my_replay"]
)
def test_other_presets_treat_a_subclass_as_its_parent(words):
    Path("mine.py").write_text(CHILDREN)
    benchmark = "cifar10_seq" if words == "my_replay" else "cifar10_split"  # which brings `replay` itself
    assert keys_of(benchmark, *words.split(), MINE) == keys_of(benchmark, *words.replace("my_", "").split())


def test_a_parent_stays_if_it_is_named_too_and_a_sweep_leaves_a_subclass_off():
    Path("mine.py").write_text(CHILDREN)
    assert list(ucl_dist.load_config("cifar10_split", "pfr", "my_pfr", MINE).strategies) == ["pfr", "my_pfr"]
    assert not ucl_dist.load_config("cifar10_split", "my_pfr", "finetune", MINE).strategies
    cells = expand(["cifar10_split"], [MINE, "strategies.my_si.weight=2"], [["finetune", "my_si"]], [])
    assert [[one.weight for one in cell.config.strategies.values()] for cell in cells] == [[], [2]]
    with pytest.raises(UserError, match="only mixtures"):
        ucl_dist.load_config("cifar10_split", "my_der", "my_lump", MINE)
    with pytest.raises(UserError, match="my_der"):
        ucl_dist.load_config("cifar10_split", "my_derr", MINE)


@pytest.mark.parametrize("words", ["folder_split my_barlow my_der", "my_simclr my_climb"])
def test_a_subclass_trains_as_its_parent_does(tiny, words):
    Path("mine.py").write_text(CHILDREN)
    child = tiny.train(*words.split(), MINE, "train.stop_after=5")
    assert losses(child) == losses(tiny.train(*words.replace("my_", "").split(), "train.stop_after=5", name="parent"))
    assert "my_" in child.identity().method


PARTS = """
import numpy as np
from ucl_dist import config
from ucl_dist.engine.memory import Policy
from ucl_dist.objectives.objective import Objective
from ucl_dist.objectives.simclr import SimCLR
from ucl_dist.strategies.strategy import Strategy

class Wider(SimCLR):
    def __init__(self, options, learner):
        super().__init__(options, learner)
        self.asked = learner.config.model.predictor_hidden

class Bare(Objective):
    def loss(self, step):
        return {"bare": step.embeddings.square().mean()}

class Counting(Strategy):
    def __init__(self, options, learner):
        super().__init__(options, learner)
        self.count, self.sizes = 0, []

    def loss(self, step):
        self.count += 1
        step.log("count", self.count)
        step.log("undefined", step.embeddings.sum() * np.nan)
        return {}

    def after_step(self, step):
        self.sizes.append(step.embeddings.norm().item())
        step.log("first", self.sizes[0])

class Every(Policy):
    class Options(config.Options):
        nth: int = 1

    def keep(self, memory, step):
        return np.flatnonzero(memory.ids % self.options.nth == 0)[: memory.capacity]

OBJECTIVES = {"wider": Wider, "bare": Bare}
STRATEGIES = {"counting": Counting}
POLICIES = {"every": Every}
PRESETS = {
    "wider": {"objective": {"temperature": 0.7}, "views": {"flip": 0}},
    "recipe": {"include": ["wider", "replay"], "memory": {"policy": "every", "options": {"nth": 3}}},
}
"""


@pytest.fixture
def parts():
    Path("mine.py").write_text(PARTS)


def test_a_plug_ins_preset_lies_over_its_parents_and_under_the_users_keys(tiny, parts):
    config = tiny.config("folder_split", "recipe", MINE, "views.flip=0.25")
    assert (config.objective.name, config.objective.temperature, config.optimizer.name) == ("wider", 0.7, "lars")
    assert (config.views.flip, config.memory.options, list(config.strategies)) == (0.25, {"nth": 3}, ["replay"])


def test_a_subclass_may_read_a_key_that_its_parent_does_not(tiny, parts):
    with tiny.trainer("wider", MINE, "model.predictor_hidden=5") as run:
        assert run.learner.objective.asked == 5


def test_a_policy_has_options_which_are_part_of_its_run(tiny, parts):
    with tiny.trainer("recipe", MINE, "memory.options.nth=4") as run:
        run.run(8)
        assert len(run.memory) > 1
        assert not (run.memory.ids % 4).any()
    words = [MINE, "memory.policy=every", "train.stop_after=1"]
    assert tiny.train(*words) == tiny.train(*words, "memory.options.nth=1")
    with pytest.raises(UserError, match=r"memory\.options\.nth"):
        tiny.train(*words, "memory.options.nth=2")
    with pytest.raises(UserError, match=r"memory\.options\.nth"):
        tiny.config("memory.options.nth=2")


def test_logged_values_stay_out_of_the_loss_and_plain_numbers_resume(tiny, parts):
    words = ["counting", MINE, "stream.per_task=5"]
    unbroken = tiny.train(*words, name="unbroken")
    assert losses(unbroken) == losses(tiny.train("stream.per_task=5", name="plain"))
    tiny.train(*words, "train.stop_after=3")
    resumed = tiny.train(*words)
    assert_same_run(resumed, unbroken, exact=True)
    assert [line["log.count"] for line in resumed.metrics()] == [1, 2, 3, 4, 5, 6]
    assert len({line["log.first"] for line in resumed.metrics()}) == 1
    assert "log.undefined" not in resumed.metrics()[0]


def test_undoing_steps_undoes_plain_numbers(tiny, parts):
    with tiny.trainer("counting", MINE) as run:
        counting, start = run.learner.strategies["counting"], run.trainer.state_dict()
        run.run(2)
        run.trainer.go_back(start, keep_memory=False)
        assert (counting.count, counting.sizes) == (0, [])


def test_a_default_distillation_loss_is_named(tiny, parts, messages):
    tiny.config("folder_split", "wider", "cassle", MINE)
    assert "distils" not in messages.text
    assert "loss.cassle" in tiny.train("folder_split", "bare", "cassle", MINE, "stream.per_task=5").metrics()[-1]
    assert "cassle distils with 2 - 2 cos, since the objective bare" in messages.text


def test_classes_are_sorted_into_tables():
    child = type("MyDER", (DER,), {})
    assert tables_of([child]) == {"STRATEGIES": {"my_der": child}}
    with pytest.raises(UserError, match="no subclass"):
        tables_of([int])


def test_a_shipped_method_declares_each_optional_key_that_its_files_name():
    keys = [key for key in READ_BY_PARTS if key.startswith(("model.pr", "stream."))]
    for name, part in METHODS.items():
        text = "".join(TEXTS.get(file_of(parent.__module__), "") for parent in part.__mro__)
        assert {key for key in keys if key in text} <= set(part.reads), name
