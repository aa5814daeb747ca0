import ast
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import ucl_dist
from ucl_dist.experiments.registry import Registry
from ucl_dist.runtime.errors import UserError

OBJECTIVES, STRATEGIES = Registry().objectives, Registry().strategies
KEYS = {"adapt": ["update.enabled=false", "model.whitening=false"]}  # updates have tests of their own
MULTI_CROP = ("mcc", "mcc_loo", "emp_ssl", "cmp", "cmp_byol", "dino", "lejepa")
REFUSED = {
    **{(name, "temporal"): "two views" for name in ("supervised", "mae")},
    ("mae", "pnn"): "resnet18",
    ("supervised", "lump"): "no one label",
    **{(name, "pnr"): "one other view" for name in (*MULTI_CROP, "mae")},
    **{
        ("supervised", name): "self-supervised projector"
        for name in ("cassle", "pnr", "cromo", "cla_e", "cla_r", "climb")
    },
    **{(name, "pnn"): "one backbone" for name in ("byol", "scale", "cmp_byol", "dino", "moco")},
    **{
        (name, "gss"): "single images"
        for name in OBJECTIVES
        if name not in ("simsiam", "byol", "supervised", "moco", "mae")
    },
    **{(name, kind): "goes with" for name in OBJECTIVES if name != "simclr" for kind in ("osiris_r", "osiris_d")},
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_an_objective_and_a_strategy_train_across_tasks_or_are_refused(tiny, objective, strategy):
    words = ["folder_split", objective, "finetune", strategy]
    words += ["stream.epochs=1", "data.tasks=2", "stream.per_task=9", *KEYS.get(objective, [])]
    if reason := REFUSED.get((objective, strategy)):
        with pytest.raises(UserError, match=reason):
            tiny.config(*words)
        return
    with tiny.trainer(*words) as run:
        run.run(4)
        assert np.isfinite([float(outcome.values["gradient_norm"]) for outcome in run.outcomes]).tolist() == [True] * 4
        assert run.trainer.idle == [] or strategy == "multitask"


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "average"])  # which changes no step
def test_debug_is_long_enough_for_a_strategy_to_change_the_losses(strategy, without_reports):
    def run(*presets):
        config = ucl_dist.load_config(
            "cifar10_split",
            *presets,
            "debug",
            "data.dataset=generated",
            "data.tasks=4",
            "data.loader=direct",
            "train.device=cpu",
        )
        return [line["loss"] for line in ucl_dist.read_metrics(ucl_dist.train(config))]

    assert run(strategy, *["stream.sources=50"] * (strategy == "temporal")) != run()


@pytest.mark.parametrize("policy", ["similarity", "reservoir", "fifo", "psa", "per_task"])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_any_memory_policy_goes_with_any_objective(tiny, objective, policy):
    with tiny.trainer(
        "folder_split",
        objective,
        "replay",
        f"memory.policy={policy}",
        "memory.capacity=6",
        *KEYS.get(objective, []),
        "stream.epochs=1",
    ) as run:
        run.run(7)
        assert len(run.memory) == 6
        assert len(run.steps[-1].crops["main"].ids) > len(run.steps[-1].arrivals)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        *((["folder_seq", name], "online stream hides them") for name in ("si", "pnn", "cassle", "atd")),
        (["folder_split", "multitask", "atd"], "joint training has none"),
        (["folder_split", "lump", "der"], "only mixtures"),
        (["folder_split", "pnn", "si"], "one backbone"),
        (["folder_split", "pnn", "der"], "another column"),
        (["folder_split", "gss", "replay"], "replays already"),
        (["folder_split", "cassle", "pnr"], "both distil"),
        (["folder_split", "osiris_r", "replay"], "apart from the stream"),
        (["folder_split", "cla_e", "replay"], "replays already"),
        (["folder_split", "lump", "cla_r"], "only mixtures"),
        (["climb", "strategies.climb.long=99"], "must fit in memory.capacity"),
        (["mcc", "cmp"], "goes with simsiam or byol"),
        (["folder_split", "pnn", "model.norm=group"], "lateral connections"),
        (["minred", "lump"], "on the memory only"),
        (["folder_split", "lump", "memory.policy=none"], "needs a memory"),
        (["folder_split", "memory.policy=fifo"], "no strategy uses"),
        (["memory.policy=per_task"], "task boundaries"),
        (["memory.policy=by_strategy"], "fills the memory"),
        (["views.count=1"], "2 or more views"),
        (["folder_split", "views.count=4"], "takes 2 views"),
        (["folder_split", "pnn", "data.tasks=6"], "two classes in each"),
        (["minred", "memory.capacity=43"], "never fill"),
    ],
)
def test_what_makes_no_sense_is_refused_before_training(tiny, words, reason):
    with pytest.raises(UserError, match=reason):
        tiny.train(*words)
    assert not (tiny.folder / "run" / "run.json").exists()


def test_the_order_of_strategies_on_the_command_line_does_not_matter(tiny):
    one, other = tiny.config("folder_split", "atd", "lump"), tiny.config("folder_split", "lump", "atd")
    assert list(one.strategies) == list(other.strategies) == ["lump", "atd"]


PACKAGE = Path(ucl_dist.__file__).parent


def test_methods_never_see_ranks():
    for path in (
        path for folder in ("objectives", "strategies", "policies") for path in PACKAGE.glob(f"{folder}/*.py")
    ):
        rank = r"\branks\b" if path.stem == "lora" else r"\branks?\b"  # an adapter has a matrix's rank
        assert not re.search(rf"torch\.distributed|accelerat|world_size|{rank}", path.read_text()), path


def test_no_file_outside_a_method_names_it():
    """But for those that record history: what the papers published, and what earlier formats held."""
    registry = Registry()
    parts = {**registry.objectives, **registry.strategies, **registry.policies}
    for path in set(PACKAGE.rglob("*.py")) - {
        PACKAGE / "experiments/migrations.py",
        PACKAGE / "reporting/published.py",
    }:
        strings = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        named = {name for name in strings & parts.keys() if inspect.getfile(parts[name]) != str(path)}
        # These are also the loss scale, two papers with their benchmarks, a way to treat spellings, a linkage,
        # and the purpose of replayed images' views.
        homonyms = {
            "scale",
            "cassle",
            "cmp",
            "merge",
            "average",
            *(["replay"] if path.parent.name == "strategies" else []),
        }
        weighed = (
            {"adapt", "alignment", "atd", "replay", "si", "simsiam", "byol"}
            if path.parent.name == "objectives"
            else set()
        )
        assert named <= homonyms | weighed, path
