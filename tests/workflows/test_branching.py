"""A run is a history: it can branch from the end of any task."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ucl_dist
from tests.reporting.test_reports import rows
from tests.tiny import PRECISE, assert_same_run, final_state, losses
from ucl_dist.cli import main
from ucl_dist.experiments.identity import Identity
from ucl_dist.experiments.lineage import keys_at, with_lineage
from ucl_dist.experiments.runs import Run, find_runs
from ucl_dist.runtime.errors import UserError

pytestmark = pytest.mark.usefixtures("without_reports")
OFFLINE = ("folder_split", "stream.epochs=1")


def branch(run, task, *words, name="branch"):
    place = [f"run_dir={name}"] if name else []
    return Run(ucl_dist.train(ucl_dist.branch_config(run.path, task, *words, *place)))


@pytest.mark.parametrize(
    "words",
    [("mcc",), (*OFFLINE, "byol", "lump", "cassle", "atd"), (*OFFLINE, "pnn"), (*OFFLINE, "der", "si")],
    ids=" ".join,
)
def test_with_nothing_changed_it_is_the_unbroken_run_bit_for_bit(tiny, words):
    run = tiny.train(*words)
    again = branch(run, 0)
    assert_same_run(run, again, exact=True)
    assert again.identity() == run.identity()
    assert again.record()["origin"] == {"run": run.record()["id"], "tasks": 1, "serial": 0}


def test_a_sweep_trains_its_first_task_once_and_a_method_that_waits_for_the_second_is_as_if_unbroken(tiny, capsys):
    parent = tiny.train(*OFFLINE, name="runs/parent")
    first = parent.results()["evaluations"][1]["step"]
    command = ["train", "--from", "runs/parent", "--task", "0", "--grid", "finetune", "cassle", "optimizer.lr=0.001"]
    assert main(command) == main(command) == 0
    branches = {run.identity().method: run for run in find_runs([Path("runs")]) if run.identity().lineage}
    assert len(find_runs([Path("runs")])) == 3
    for run in branches.values():
        assert run.metrics()[:first] == parent.metrics()[:first]  # with the seconds that the parent took
        assert run.results()["evaluations"][:2] == parent.results()["evaluations"][:2]
        assert len(run.record()["starts"]) == 1
    assert_same_run(branches["simsiam+cassle"], tiny.train(*OFFLINE, "cassle"), exact=True)
    assert {line["lr"] for line in branches["simsiam"].metrics()[first:]} == {0.001}

    table = rows(capsys, "runs")
    assert {row["benchmark"] for row in table} == {"folder_split"}
    names = sorted(re.sub(r"(model|stream)\.\w+=\w+,? ?", "", row["method"]).replace(", )", ")") for row in table)
    assert names == [
        "simsiam (optimizer.lr=0.001, task 0 with optimizer.lr=0.015)",
        "simsiam (optimizer.lr=0.015)",
        "simsiam+cassle (optimizer.lr=0.015, task 0 without cassle)",
    ]


def test_a_branch_stops_and_goes_on_without_its_parent(tiny):
    parent = tiny.train(*OFFLINE, "lump")
    whole = branch(parent, 0, "si", name="whole")
    stopped = branch(parent, 0, "si", "train.stop_after=4")
    shutil.rmtree(parent.path)
    assert main(["train", "-c", "branch/config.yaml"]) == main(["eval", "branch", "--task", "0", "eval.k=1"]) == 0
    assert_same_run(stopped, whole, exact=True)
    assert stopped.identity() == whole.identity()


def test_a_new_method_copies_the_trained_backbone_and_never_reads_an_empty_field_of_the_memory(tiny, capsys):
    parent = tiny.train(*OFFLINE, "replay")
    steps = parent.results()["evaluations"][1]["step"]
    state = final_state(branch(parent, 0, "byol", "der", f"train.stop_after={steps}"))
    trained = ucl_dist.load_encoder(parent.path, 0).backbone.state_dict()["conv1.weight"]
    copies = [x for name, x in state.items() if name.startswith("learner/") and name.endswith("conv1.weight")]
    stems = [x for x in copies if x.shape == trained.shape]
    assert len(stems) == 2
    assert all(torch.equal(torch.tensor(x), trained) for x in stems)
    assert len(state["memory/ids"]) == 0
    assert (
        "start afresh here, with nothing of the earlier tasks but the backbone: byol, replay, der, the memory"
        in capsys.readouterr().out
    )


def test_no_preset_changes_how_the_earlier_encoders_are_scored(tiny):
    parent = tiny.train()
    other = branch(parent, 0, "scale", "eval.k=1")
    assert tiny.config("scale").views.mean != tiny.config().views.mean
    assert other.results()["evaluations"][:2] == tiny.train("eval.k=1").results()["evaluations"][:2]


def test_a_map_is_no_excuse_for_a_backbone_that_does_not_fit(tiny):
    with pytest.raises(UserError, match="changes the network"):
        branch(tiny.train(*OFFLINE, "pnn"), 1, "strategies.pnn=null", "model.whitening=true", "update.enabled=true")


def test_tune_does_not_pass_a_branchs_keys_off_as_a_whole_runs(tiny):
    branch(tiny.train(*OFFLINE, "data.validation=0.3"), 0, "optimizer.lr=0.001", name="sweep/branch")
    assert main(["tune", "sweep"]) == 2


def test_a_smaller_memory_keeps_some_of_its_images(tiny):
    parent = tiny.train(*OFFLINE, "replay")
    steps = parent.results()["evaluations"][1]["step"]
    kept = final_state(branch(parent, 0, "memory.capacity=4", f"train.stop_after={steps}"))["memory/ids"]
    assert len(kept) == 4
    assert set(kept) < set(parent.checkpoints.after(1)[0]["memory/ids"].tolist())


def branched(path, name):
    return branch(Run(path), 1, "lump", name=name).path


@pytest.mark.xdist_group("pool")
def test_it_branches_alike_on_any_number_of_ranks(tiny, pool):
    parent = tiny.train(*OFFLINE, *PRECISE)
    one = Run(branched(parent.path, tiny.folder / "one"))
    assert_same_run(Run(pool(3).run(branched, parent.path, tiny.folder / "three")[0]), one, exact=False)
    assert losses(one) != losses(parent)


def test_what_would_rewrite_the_past_is_refused_and_leaves_no_folder(tiny):
    parent = tiny.train()
    for words, reason in [
        (["seed=1"], "seed: 0 there, 1 now"),
        (["model.width=4"], "model.width"),
        (["stream.batch=4"], "a batch may span"),
        (["cifar10_seq"], "has its benchmark already"),
        (["views.mean=[0,0,0]"], "views.mean"),
        (["data.per_class=3"], "data.per_class"),
    ]:
        with pytest.raises(UserError, match=reason):
            branch(parent, 0, *words)
    with pytest.raises(UserError, match="no encoder for '7'"):
        branch(parent, 7)
    assert not Path("branch").exists()


def test_the_states_stay_within_their_budget_and_the_first_task_comes_first(tiny):
    keys = ("data.tasks=6", "data.shards=null", *OFFLINE)
    ends = tiny.train(*keys).checkpoints.task_ends
    assert sorted(ends) == [1, 2, 3, 4, 5, 6]
    size = max(path.stat().st_size for path in ends.values())
    run = tiny.train(*keys, f"history.keep_gib={2 * size / 2**30}", name="small")
    assert sorted(run.checkpoints.task_ends) == [1, 4, 5, 6]
    with pytest.raises(UserError, match=r"state after task 1\. It has these tasks': 0, 3, 4, 5"):
        branch(run, 1)


RATES = st.sampled_from([0.1, 0.2, 0.3])


@given(RATES, st.lists(st.tuples(st.integers(1, 4), RATES), max_size=5))
def test_one_history_has_one_identity_by_whichever_branches_it_came_about(rate, branches):
    def grown(rate, branches):
        identity = Identity({"optimizer.lr": rate})
        for tasks, later in branches:
            identity = with_lineage(Identity({"optimizer.lr": later}), identity, tasks)
        return identity

    by_task = [rate] * 5
    for tasks, later in branches:
        by_task[tasks:] = [later] * (5 - tasks)
    identity = grown(rate, branches)
    assert [keys_at(identity, task)["optimizer.lr"] for task in range(5)] == by_task
    assert identity == grown(by_task[0], list(enumerate(by_task))[1:])
