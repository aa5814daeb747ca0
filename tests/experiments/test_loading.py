import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.tiny import environment
from ucl_dist.config.presets import PRESETS, kind
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.config.text import flatten
from ucl_dist.experiments.grid import expand
from ucl_dist.experiments.identity import experiment, identity_hash
from ucl_dist.experiments.loading import load_config
from ucl_dist.runtime.errors import UserError

BENCHMARKS = [name for name in PRESETS if kind(name) == "benchmarks"]


def keys(*names, overrides=()):
    return flatten(load_config(names, overrides).model_dump(mode="json", exclude={"history"}))


def assert_has(config, text):
    expected = {key: yaml.safe_load(value) for key, value in (word.split("=") for word in text.split())}
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize("name", [name for name in BENCHMARKS if "_seq" in name])
def test_online_benchmarks_hold_imais_settings(name):
    assert_has(
        keys(name),
        """objective.name=mcc objective.weight=200 objective.temperature=0.07 objective.tcr_weight=1
        objective.epsilon=0.2
        views.count=20 views.area=[0.25,0.25] views.hue=0.2 stream.batch=100 stream.repeats=3 memory.capacity=1024
        memory.policy=similarity memory.momentum=0.5 optimizer.name=lars optimizer.lr=0.01 optimizer.eta=0.005
        optimizer.weight_decay=0.0001 model.width=64 model.blocks=2 model.bn_views=null
        data.per_class=null eval.k=50""",
    )


@pytest.mark.parametrize("name", [name for name in BENCHMARKS if name.endswith("_split")])
def test_offline_benchmarks_hold_chengs_settings(name):
    assert_has(
        keys(name),
        """objective.name=simsiam views.count=2 model.bn_views=1 stream.batch=128 stream.epochs=200 optimizer.lr=0.015
        optimizer.weight_decay=0.0005 optimizer.schedule=constant eval.k=200 eval.temperature=0.1 memory.policy=none""",
    )


def test_the_online_baselines_hold_the_supplements_settings():
    assert_has(keys("cifar10_seq", "minred"), "optimizer.lr=0.03 stream.repeats=40 memory.capacity=1024 views.count=2")
    assert_has(keys("cifar10_seq", "scale"), "optimizer.lr=0.03 stream.repeats=20 memory.policy=psa views.solarise=0")
    assert_has(keys("cifar10_seq", "emp_ssl"), "optimizer.lr=0.01 stream.repeats=3 views.count=20")


def test_a_method_suits_itself_to_overridden_images_and_streams():
    assert keys("folder_split", overrides=["data.size=32"])["views.blur"] == 0
    assert keys("cifar10_split", overrides=["data.size=64"])["views.blur"] == 0.5
    assert keys("folder_split", "debug")["views.blur"] == 0.5
    assert keys("cifar10_split", "mcc", overrides=["stream.mode=online", "stream.epochs=1"])["stream.repeats"] == 3


def test_sizes_apply_after_other_presets_and_overrides_last():
    assert keys("small", "mcc", "cifar10_seq") == keys("cifar10_seq", "mcc", "small")
    assert keys("cifar10_seq", "small")["views.count"] == 8
    assert keys("cifar10_seq", "small", "minred")["views.count"] == 2
    assert keys("cifar10_seq", "small", overrides=["views.count=12"])["views.count"] == 12


@pytest.mark.parametrize("name", BENCHMARKS)
@pytest.mark.parametrize("size", ["small", "debug"])
def test_a_resolved_config_loads_as_itself(name, size, tmp_path):
    config = load_config([name, "lump", size])
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json")))
    assert load_config([str(tmp_path / "config.yaml")]).model_copy(update={"history": config.history}) == config


@pytest.mark.parametrize(
    "content",
    [
        b"optimizer:\n  lr: 0.001\n",
        b"\xef\xbb\xbf\r\noptimizer:\r\n\r\n  lr: 1e-3  # mine\r\n",
        b"optimizer.lr: '1E-3'\ntrain:\n",
    ],
)
def test_a_file_as_people_save_it(content, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert keys("cifar10_seq", "mine.yaml") == keys("cifar10_seq", overrides=["optimizer.lr=0.001"])


@pytest.mark.parametrize("name", ["007", "no", "a: b", "x=y #z", "${HOME}", "[a] b"])
def test_a_name_stays_text(name):
    assert load_config(["cifar10_seq"], [f"run_dir={name}"]).run_dir.name == name


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cifar10_sq", "Did you mean 'cifar10_seq'"),
        ("cifar10_seq optimiser.lr=1", "Did you mean 'optimizer.lr'"),
        ("cifar10_seq lr=1", "Did you mean 'optimizer.lr'"),
        ("cifar10_seq train.batch=1", r"Did you mean '(stream|eval).batch'"),
        ("cifar10_seq objective.temprature=1", "Did you mean 'objective.temperature'"),
        ("cifar10_split strategies.lumb.alpha=1", "Did you mean 'lump'"),
        ("cifar10_seq model.backbone=resnet50", "torchvision/resnet50"),
        ("cifar10_seq stream.batch=1", "stream.batch=1"),
        ("cifar10_seq optimizer.lr=nan", "finite"),
        ("cifar10_seq objective.temperature=0", "greater than 0"),
        ("cifar10_seq model.bn_views=3", "must divide"),
        ("cifar10_seq views.area=[0.9,0.1]", "is above"),
        ("cifar10_seq stream.epochs=2", "one pass"),
        ("cifar100_seq data.tasks=5", "fixes the tasks"),
        ("cifar10_seq cifar10_split", "both benchmarks"),
        ("cifar10_seq mcc scale", "both objectives"),
        ("cifar10_seq memory.policy=fiffo", "Did you mean 'fifo'"),
        ("cifar10_seq data.dataset=cifar", "Did you mean 'cifar10'"),
        ("cifar10_seq data.task_by=recording data.tasks=null", "is for data.dataset=core50"),
        ("cifar10_seq missing.yaml", "does not exist"),
        ("small", "Start from a benchmark"),
    ],
)
def test_a_mistake_names_its_remedy(words, message):
    with pytest.raises(UserError, match=message):
        keys(*(word for word in words.split() if "=" not in word), overrides=[w for w in words.split() if "=" in w])


@pytest.mark.parametrize(
    "text", ["seed: 1\nseed: 2", "- a", "a: [", "seed: !!python/object/apply:os.getpid []", "include: [mine.yaml]"]
)
def test_a_faulty_file_is_named(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=r"mine\.yaml"):
        keys("cifar10_seq", "mine.yaml")


@given(
    st.sampled_from([*DEFAULTS, "data", "objective", "strategies.lump", "strategies.replay.memory_only"]),
    st.sampled_from(["null", "-1", "0", "1e999", "x", "[]", "[1, 2]", "[[1]]", "{}", "{a: 1}", "true", "1.5"]),
)
def test_any_override_gives_a_config_or_a_message(key, value):
    try:
        assert load_config(["cifar10_seq"], [f"{key}={value}"]).objective.name
    except UserError as error:
        assert 0 < len(str(error).splitlines()) <= 4


def test_help_and_mistakes_outside_methods_do_not_wait_for_pytorch():
    script = """import sys; from ucl_dist.cli import main
for mistake in "stream.bacth=1 optimizer.lr=-1 views.area=[1,0.5]".split():
    assert main(["train", "-c", "cifar10_seq", mistake]) == 2
assert main(["configs"]) == main(["status"]) == 0
assert "torch" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", script], env=environment()).returncode == 0


def test_identity_has_the_experiment_and_not_the_machine():
    def identity(*overrides):
        return identity_hash(experiment(load_config(["cifar10_seq"], overrides)))

    assert identity() == identity(
        "data.root=x", "run_dir=y", "train.micro_batch=9", "data.workers=3", "optimizer.lr=1e-2"
    )
    assert len({identity(), identity("seed=1"), identity("objective.weight=1"), identity("strategies.lump={}")}) == 4


def test_a_sweep_is_every_combination_once(tmp_path):
    grid = [
        ["simsiam", "barlow"],
        ["finetune", "lump+atd+strategies.atd.weight=1e+0", "atd+lump+strategies.atd.weight=1"],
    ]
    sweep = expand(["cifar10_split"], ["run_dir=table"], grid, ["0", "1"])
    assert [(p.config.objective.name, [*p.config.strategies], p.config.seed) for p in sweep] == [
        (objective, strategies, seed)
        for objective in grid[0]
        for strategies in ([], ["lump", "atd"])
        for seed in (0, 1)
    ]
    assert {(p.config.run_dir, p.config.runs_dir) for p in sweep} == {(None, tmp_path / "table")}
    with pytest.raises(UserError, match=r"In the run barlow gss:\nCannot use gss"):
        expand(["cifar10_split"], [], [["simsiam", "barlow"], ["gss"]], [])
