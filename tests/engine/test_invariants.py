"""The same experiment on any number of processes, in any number of pieces, however it is interrupted."""

import numpy as np
import pytest

from tests.tiny import PRECISE, assert_same_run, final_state, losses
from tests.workflows.test_check import on
from ucl_dist.config.presets import PRESETS, kind
from ucl_dist.experiments.registry import Registry
from ucl_dist.workflows.check import check

ONLINE = ("mcc", "mcc_loo", "mcc_cla", "mcc_muon", "emp_ssl", "minred", "scale", "cmp", "cla_e", "cla_r", "climb")
TOGETHER = ("moco", "lora", "merge", "temporal", "cutout", "average")
ELSEWHERE = (*ONLINE, *TOGETHER, "cmp_byol", "finetune", "simclr_osiris", "whiten")  # the last takes no steps
METHODS = [
    *(("folder_seq", name, *["memory.capacity=8"] * (name != "cmp")) for name in ONLINE),
    *(("folder_split", name) for name in PRESETS if kind(name) == "methods" and name not in ELSEWHERE),
    ("folder_seq", "cmp_byol"),
    ("folder_seq", "osiris_r"),
    ("folder_split", *TOGETHER),
    ("folder_split", "dino", "lump", "agem", "views.groups.local.size=8", "objective.frozen_steps=2"),
    ("folder_split", "lump", "atd", "cassle"),
    ("folder_split", "barlow", "der", "atd", "si"),
    ("folder_split", "supervised", "gss", "memory.capacity=8"),
    ("folder_split", "supervised", "der"),
    ("folder_seq", "lump", "memory.policy=reservoir", "model.bn_views=2", "stream.order=blurred"),
]
WITH_DROPOUT = ("folder_split", "mae", "lora", "cla_e", "model.args.drop_path_rate=0.2", "model.args.depth=2")


def test_the_methods_here_cover_the_registries(tiny):
    configs = [tiny.config(*method) for method in METHODS]
    assert {config.objective.name for config in configs} == Registry().objectives.keys()
    assert {name for config in configs for name in config.strategies} == Registry().strategies.keys()


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize("method", [*METHODS, WITH_DROPOUT], ids=" ".join)
def test_a_method_is_the_same_on_three_ranks_resumed_and_recomputed_and_its_strategies_act(tiny, pool, method):
    config = tiny.config(*method, "stream.epochs=1", "stream.per_task=9")  # a batch of 5, and one of 4
    findings = list(check(config, on(pool)))
    assert len(findings) == 3 + len(config.strategies)
    assert [(one.claim, one.fault) for one in findings if one.fault] == []


@pytest.mark.parametrize(
    "method", [("mcc", "memory.capacity=8"), ("folder_split", "lump", "atd", "cassle")], ids=" ".join
)
def test_a_resumed_run_is_bit_for_bit_an_unbroken_one(tiny, method):
    words = [*method, "optimizer.lr=0.001", "train.gradient_cosine=true", "eval.every_steps=4"]
    unbroken = tiny.train(*words, name="unbroken")
    ends = [one["step"] for one in unbroken.results()["evaluations"] if one["row"] is not None]
    # At a boundary, and inside the next task: online, that is between the rehearsal steps of one batch.
    for steps in (ends[0], ends[0] + 3) if len(ends) > 1 else (3,):
        assert len(tiny.train(*words, f"train.stop_after={steps}").metrics()) == steps
    resumed = tiny.train(*words)
    assert_same_run(unbroken, resumed, exact=True)
    assert resumed.results()["evaluations"] == unbroken.results()["evaluations"]
    assert [line.get("gradient_cosine") for line in resumed.metrics()] == [
        line.get("gradient_cosine") for line in unbroken.metrics()
    ]


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize(
    "method", [("mcc", "stream.per_task=5"), ("folder_split", "cassle", "stream.epochs=1")], ids=" ".join
)
def test_that_holds_on_three_ranks_too(tiny, pool, method):
    tiny.train(*method, "train.stop_after=4", on=pool(3))
    assert_same_run(tiny.train(*method, on=pool(3)), tiny.train(*method, name="unbroken", on=pool(3)), exact=True)


def first_gradients(tiny, words):
    with tiny.trainer(*words) as run:
        gradients = []
        run.learner.objective.adjust_gradients = lambda step: gradients.append(
            np.concatenate([g.flatten().numpy() for g in step.learner.gradients()])
        )
        run.run(5)
        return np.stack(gradients), run.memory.ids


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("method", [("mcc", "views.count=3", "memory.capacity=6"), ("folder_split", "barlow")], ids=str)
def test_every_rank_has_the_gradients_and_the_memory_of_one_process(tiny, pool, ranks, method):
    words = [*method, "train.precision=fp64"]
    expected, ids = first_gradients(tiny, words)
    for gradients, held in pool(ranks).run(first_gradients, tiny, words):
        np.testing.assert_allclose(gradients, expected, rtol=1e-6, atol=1e-9 * abs(expected).max())
        assert held.tolist() == ids.tolist()


@pytest.mark.xdist_group("pool")
def test_a_rank_without_rows_takes_part(tiny, pool):
    words = ["folder_split", "supervised", "stream.batch=2", "stream.epochs=1", "stream.per_task=4"]
    words += PRECISE
    assert_same_run(tiny.train(*words), tiny.train(*words, name="three", on=pool(3)), exact=False)


@pytest.mark.xdist_group("pool")
def test_a_run_stopped_on_two_processes_goes_on_with_three_and_then_one(tiny, pool):
    words = [*PRECISE, "memory.capacity=8"]
    tiny.train(*words, "train.stop_after=5", on=pool(2))
    tiny.train(*words, "train.stop_after=11", on=pool(3))
    moved = tiny.train(*words)
    assert [start["processes"] for start in moved.record()["starts"]] == [2, 3, 1]
    assert_same_run(moved, tiny.train(*words, name="unbroken"), exact=False)


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize(
    "method", [("mcc", "model.bn_views=1"), ("folder_split", "der", "cassle", "atd", "agem")], ids=" ".join
)
def test_micro_batches_change_neither_weights_nor_running_statistics(tiny, pool, method):
    words = [*method, *PRECISE, "stream.epochs=1"]
    whole = tiny.train(*words)
    assert_same_run(whole, tiny.train(*words, "train.micro_batch=15", name="pieces"), exact=False)
    assert_same_run(whole, tiny.train(*words, "train.micro_batch=8", name="spread", on=pool(3)), exact=False)


def test_batch_norm_groups_are_part_of_the_experiment(tiny):
    assert losses(tiny.train("model.bn_views=2"))[0] != losses(tiny.train(name="all views"))[0]


def test_workers_and_evaluations_leave_training_as_it_is(tiny):
    plain = tiny.train("data.workers=1")
    other = tiny.train("data.workers=4", "eval.every_steps=1", "eval.batch=5", name="other")
    assert losses(plain) == losses(other)
    for name, value in final_state(plain).items():
        np.testing.assert_array_equal(value, final_state(other)[name])


def test_the_seed_decides_the_run(tiny):
    assert losses(tiny.train("seed=1")) == losses(tiny.train("seed=1", name="again"))
    assert losses(tiny.train("seed=1")) != losses(tiny.train("seed=2", name="other"))


def test_labels_do_not_reach_training(tiny):
    def run_with(relabel):
        with tiny.trainer("folder_split", "lump", "atd") as run:
            run.trainer.labels = relabel(run.trainer.labels)
            run.run(8)
            return [float(outcome.values["loss"]) for outcome in run.outcomes]

    assert run_with(lambda labels: labels) == run_with(lambda labels: None)


def test_online_methods_are_told_no_task(tiny):
    with tiny.trainer("scale") as run:
        run.run(run.stream.iterations)
        assert {step.task for step in run.steps} == {None}
        assert set(run.memory.tasks) == {-1}
