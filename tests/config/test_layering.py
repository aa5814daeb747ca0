"""What the user writes wins."""

from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import ucl_dist
from ucl_dist.cli import main
from ucl_dist.experiments.grid import expand
from ucl_dist.experiments.loading import load_config
from ucl_dist.runtime.errors import UserError

MINE = "optimizer.lr: 0.5\nviews.count: 4\nmemory.capacity: 64\n"


def mine(config):
    return config.optimizer.lr, config.views.count, config.memory.capacity


@given(st.permutations(["cifar10_seq", "my.yaml", "emp_ssl", "lump"]), st.integers(0, 4))
def test_a_files_keys_beat_every_preset_in_any_order_and_through_include(names, included):
    Path("my.yaml").write_text(MINE)
    Path("outer.yaml").write_text(f"include: {names[:included]}")
    config = load_config(["outer.yaml", *names[included:]])
    assert mine(config) == (0.5, 4, 64)
    assert config == load_config(["cifar10_seq", "emp_ssl", "lump", "my.yaml"])


def test_they_do_in_every_cell_of_a_sweep():
    Path("my.yaml").write_text(MINE)
    sweep = expand(["cifar10_seq", "my.yaml"], [], [["mcc", "emp_ssl"]], [])
    assert [mine(planned.config) for planned in sweep] == [(0.5, 4, 64)] * 2


def test_including_presets_is_naming_them():
    Path("a.yaml").write_text("include: [barlow, lump, cifar10_split]")
    Path("b.yaml").write_text("include: [cifar10_seq, small]")
    assert load_config(["a.yaml"]).objective.name == "barlow"
    assert load_config(["b.yaml", "mcc_loo"]) == load_config(["cifar10_seq", "mcc_loo", "small"])


def test_finetune_has_no_replay_whichever_axis_comes_first():
    sweep = expand(["cifar10_seq"], [], [["finetune", "replay"], ["mcc", "emp_ssl"]], [])
    assert [list(planned.config.strategies) for planned in sweep] == [[], [], ["replay"], ["replay"]]


def test_a_size_lowers_what_a_file_set_and_says_so(messages):
    Path("my.yaml").write_text("views.count: 12\nstream.batch: 4")
    config = load_config(["debug", "cifar10_seq", "my.yaml"])
    assert (config.views.count, config.stream.batch) == (4, 4)
    assert {record.message for record in messages.records} == {"debug lowers views.count to 4, where my.yaml has 12."}


@pytest.mark.parametrize(
    "words",
    [
        "cifar10_seq stream.blur=0.1",
        "cifar10_seq stream.short_share=0.1",
        "cifar10_split memory.capacity=64",
        "cifar10_split lump memory.momentum=0.1",
        "cifar10_split optimizer.eta=0.1",
        "cifar10_split views.blur_radius=2",
        "cifar10_seq data.hold_out=0.5",
        "cifar10_seq data.split_seed=1",
        "cifar10_seq model.predictor_hidden=8",
        "cifar10_seq model.backbone=torchvision/resnet18 model.width=8",
        "cifar10_seq emp_ssl objective.temperature=0.5",
        "quickstart data.root=photos",
    ],
)
def test_a_key_that_no_run_uses_is_refused(words):
    *rest, last = words.split()
    with pytest.raises(UserError, match=f"{last.partition('=')[0]}, from the command line, would change nothing"):
        ucl_dist.load_config(*rest, last)


def test_a_hold_out_is_refused_where_the_folder_turns_out_to_have_a_test_split(tiny):
    with pytest.raises(UserError, match="has a test split"):
        tiny.train("data.hold_out=0.5")


def test_a_key_that_one_cell_uses_is_accepted_and_cells_that_coincide_are_named(messages):
    grid = [["simsiam", "simclr"], ["optimizer.eta=0.1", "optimizer.eta=0.2"]]
    sweep = expand(["cifar10_split"], ["objective.temperature=0.5"], grid, [])
    assert [planned.config.optimizer.eta for planned in sweep] == [0.005, 0.1, 0.2]
    assert sweep[1].config.objective.temperature == 0.5
    assert "'simsiam optimizer.eta=0.2' is the same run as 'simsiam optimizer.eta=0.1'" in messages.text


def test_configs_shows_where_each_value_came_from_and_can_be_read_back(capsys):
    Path("my.yaml").write_text("views.hue: 0.3\nrun_dir: 'a: #b'")
    words = ["-c", "cifar10_seq", "-c", "my.yaml", "-c", "small", "seed=3"]
    assert main(["configs", *words]) == 0
    shown = capsys.readouterr().out
    lines = [line for line in shown.splitlines() if not line.startswith("   ")]
    sources = {line.partition(":")[0].strip(): line.rpartition("# ")[2] for line in lines}
    expected = {"seed": "the command line", "hue": "my.yaml", "count": "small", "lr": "mcc", "tasks": "cifar10_seq"}
    assert expected.items() | {("flip", "default")} <= sources.items()
    assert "predictor_hidden" not in yaml.safe_load(shown)["model"]
    Path("again.yaml").write_text(shown)
    again, first = load_config(["again.yaml"]), load_config(["cifar10_seq", "my.yaml", "small"], ["seed=3"])
    assert again == first.model_copy(update={"history": again.history})
    assert (again.history.changes, first.history.changes) == (None, ("seed", "views.hue"))


def test_a_files_paths_take_variables_and_python_takes_a_tilde(tiny, monkeypatch):
    Path("my.yaml").write_text("run_dir: ${SCRATCH}/run")
    with pytest.raises(UserError, match="SCRATCH is not set"):
        load_config(["quickstart", "my.yaml"])
    monkeypatch.setenv("SCRATCH", str(tiny.folder))
    monkeypatch.setenv("HOME", str(tiny.folder))
    assert load_config(["quickstart", "my.yaml"]).run_dir == tiny.train("stream.per_task=2").path
    assert ucl_dist.read_results("~/run")["steps"] == len(ucl_dist.read_metrics("~/run"))
    assert ucl_dist.load_encoder("~/run")
    assert main(["export", "~/run", "--out=~/out"]) == 0
    assert (tiny.folder / "out" / "load.py").exists()


def test_a_users_options_outlast_a_change_of_objective():
    sweep = expand(["quickstart"], ["objective.weight=5"], [["objective.name=mcc", "objective.name=mcc_loo"]], [])
    assert [planned.config.objective.weight for planned in sweep] == [5, 5]


def test_a_strategys_option_is_for_the_cells_that_chose_the_strategy():
    sweep = expand(["cifar10_split"], ["strategies.si.weight=1"], [["finetune", "cassle", "si"]], [])
    assert [list(planned.config.strategies) for planned in sweep] == [[], ["cassle"], ["si"]]
    assert sweep[2].config.strategies["si"].weight == 1
    assert list(load_config(["cifar10_split"], ["strategies.si.weight=1"]).strategies) == ["si"]


def test_presets_and_keys_make_another_run_of_a_runs_own_config(tiny):
    record = str(tiny.train("train.stop_after=0").path / "config.yaml")
    assert load_config([record]).run_dir == tiny.folder / "run"
    for other in (load_config([record, "finetune"]), load_config([record], ["strategies=null", "memory=null"])):
        assert (other.strategies, other.run_dir) == ({}, None)
