"""Each strategy's defining property."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.tiny import PRECISE, final_state, losses
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.step import Step
from ucl_dist.experiments.registry import Registry
from ucl_dist.strategies import gss

OFFLINE = ("folder_split", "train.precision=fp64")


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def unchanged(module, before):
    return all(torch.equal(value, before[name]) for name, value in module.state_dict().items())


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def watch(hooks, name, before, after):
    """Call `before(step)` and `after(step)` around one hook."""
    original = getattr(hooks, name)
    setattr(hooks, name, lambda step: (before(step), original(step), after(step))[1])


def test_finetune_clears_the_strategies_and_the_memory(tiny):
    config = tiny.config("lump", "finetune")
    assert (config.strategies, config.memory.policy) == ({}, "none")


def test_multitask_mixes_all_tasks_and_cannot_forget(tiny):
    with tiny.trainer(*OFFLINE, "multitask") as run:
        run.run(3)
        assert len({run.samples.tasks[id_] for step in run.steps for id_ in step.arrivals}) == 3
    knn = tiny.train(*OFFLINE, "multitask").results()["knn"]
    assert (knn["all_classes"]["forgetting"], knn["seen_classes"]) == (None, None)
    assert np.shape(knn["within_task"]["matrix"]) == (1, 3)


def test_replay_trains_on_earlier_tasks(tiny):
    with tiny.trainer(*OFFLINE, "replay") as run:
        run.finish_task()
        assert run.samples.tasks[run.run().crops["main"].ids].tolist() == [1] * 5 + [0] * 5


def test_minred_waits_for_a_full_memory_and_draws_from_it_alone(tiny):
    with tiny.trainer("minred", "memory.capacity=12") as run:
        run.run(4)
        assert not run.outcomes
        step = run.run()
        assert len(run.outcomes) == 1
        assert len(run.memory) == 12
        assert len(step.crops["main"].ids) == 5
        assert set(step.crops["main"].ids) <= set(run.memory.ids)
        assert set(step.crops["main"].ids) != set(step.arrivals)


def test_lump_shows_the_encoder_one_mixture_of_each_view(tiny):
    with tiny.trainer(*OFFLINE, "lump", "strategies.lump.alpha=5") as run:
        step = run.run(3)
        main = step.crops["main"]
        partners, share = main.blend
        mixed, own, other = (step.batch([crops]).pixels[0] for crops in (main, replace(main, blend=None), partners))
        torch.testing.assert_close(mixed, share * own + (1 - share) * other)
        assert not torch.allclose(mixed, own, atol=0.01)
        assert set(partners.ids) <= {id_ for earlier in run.steps[:2] for id_ in earlier.arrivals}
        assert share != run.steps[1].crops["main"].blend[1]


@pytest.mark.parametrize("objective", ["simsiam", "supervised"])
def test_der_pulls_outputs_back_to_what_they_were_on_arrival(tiny, objective):
    with tiny.trainer(*OFFLINE, objective, "der", "strategies.der.weight=0.4") as run:
        first, projector = run.run(), copy.deepcopy(run.learner.objective.projector)
        second = run.run()
        then, now = first.features["main"], second.features["der"]
        if objective == "supervised":
            then, now = first.embeddings, projector(now)
        rows = [first.arrivals.tolist().index(id_) for id_ in second.crops["der"].ids]
        expected = 0.4 * (now[:, 0] - then[rows, 0]).square().mean()
        torch.testing.assert_close(run.outcomes[1].values["loss.der"], expected.detach())
        assert expected > 0


def test_si_accumulates_importance_over_tasks_and_penalises_movement(tiny):
    with tiny.trainer(*OFFLINE, "barlow", "si", "strategies.si.weight=0.4") as run:
        si, weights, raw = run.learner.strategies["si"], list(run.learner.backbone.parameters()), []
        watch(si, "adjust_gradients", lambda _: None, lambda _: raw.append(flat(w.grad for w in weights)))
        importance = 0
        for _ in range(2):
            start, _ = flat(weights), raw.clear()
            run.finish_task()
            importance += 0.03 * sum(g.clamp(-1, 1) ** 2 for g in raw) / ((flat(weights) - start) ** 2 + 1)
        torch.testing.assert_close(si.importance, importance)
        assert max(g.abs().max() for g in raw) > 1
        anchor, _ = flat(weights), run.run()
        moved = flat(weights) - anchor
        step = run.run()
        torch.testing.assert_close(run.outcomes[-1].values["loss.si"], 0.4 * (importance * moved**2).sum())
        assert run.outcomes[-1].values["loss.si"] > 0

        si.importance *= 1e4
        pull = flat(torch.autograd.grad(si.loss(step)["si"], weights))
        torch.testing.assert_close(pull, (0.8 * si.importance * (flat(weights) - anchor)).clamp(-1, 1))
        assert 0 < (pull.abs() == 1).double().mean() < 1


def test_pnn_freezes_old_columns_and_feeds_them_to_new_ones(tiny):
    with tiny.trainer(*OFFLINE, "pnn") as run:
        run.finish_task()
        backbone = run.learner.backbone
        before = snapshot(backbone.columns[0])
        run.run()
        second = snapshot(backbone.columns[1])
        run.finish_task()
        assert unchanged(backbone.columns[0], before)
        assert not unchanged(
            backbone.columns[1].laterals, {k[9:]: v for k, v in second.items() if k.startswith("laterals.")}
        )
        x = torch.randn(2, 3, 16, 16, dtype=torch.float64)
        features = backbone.eval()(x)
        backbone.columns[0].net.conv1.weight.data *= -1
        assert not torch.allclose(backbone(x), features)


def test_pnn_scores_each_task_with_its_own_column(tiny):
    knn = tiny.train(*OFFLINE, "pnn").results()["knn"]
    assert (knn["all_classes"], knn["seen_classes"], knn["within_task"]["forgetting"]) == (None, None, None)
    matrix = knn["within_task"]["matrix"]
    assert all(matrix[i][j] == matrix[j][j] for j in range(3) for i in range(j, 3))


def test_cassle_distils_the_last_tasks_model_on_the_same_views(tiny):
    with tiny.trainer(*OFFLINE, "cassle") as run:
        run.finish_task()
        assert "loss.cassle" not in run.outcomes[-1].values
        for _ in range(2):
            old = torch.nn.Sequential(*copy.deepcopy((run.learner.backbone, run.learner.objective.projector.layers)))
            run.run(2)
            predictor, step = copy.deepcopy(run.learner.strategies["cassle"].predictor), run.run()
            views = step.batch([step.crops["main"]]).pixels[0].chunk(2)
            cosines = [F.cosine_similarity(predictor.layers(step.embeddings[:, v]), old(views[v])) for v in (0, 1)]
            torch.testing.assert_close(
                run.outcomes[-1].values["loss.cassle"], 2 - 2 * torch.cat(cosines).mean().detach()
            )
            run.finish_task()


def equation_6(features, tasks, prototypes):
    loss = 0
    for view in (0, 1):
        for row, task in zip(features[:, view], tasks, strict=True):
            scores = torch.stack([(10 * row @ w / (row.norm() * w.norm())).exp() for w in prototypes])
            loss -= (scores[task] / scores.sum()).log() / len(features)
    return loss


@pytest.mark.parametrize("other", [None, "replay", "lump", "der", "cassle"])
def test_atd_alternates_between_the_encoder_and_the_discriminator(tiny, other):
    words = [*OFFLINE, *filter(None, [other]), "atd", "optimizer.momentum=0", "strategies.atd.weight=0.5"]
    with tiny.trainer(*words) as run:
        run.finish_task()
        run.run(2)
        atd, backbone, states = run.learner.strategies["atd"], run.learner.backbone, {}
        start, encoder = torch.cat(list(atd.discriminator)), snapshot(backbone)
        watch(atd, "after_step", lambda _: states.update(middle=snapshot(run.learner)), lambda _: None)
        step = run.run()

        # The encoder's step moved the encoder alone, and the discriminator's step the discriminator alone.
        names = [f"strategies.atd.discriminator.{task}" for task in (0, 1)]
        assert torch.equal(torch.cat([states["middle"][name] for name in names]), start)
        assert not unchanged(backbone, encoder)
        moved = {
            name for name, value in snapshot(run.learner).items() if not torch.equal(value, states["middle"][name])
        }
        assert moved == set(names)

        def loss(features, prototypes):
            total = equation_6(features["atd_stream" if other == "lump" else "main"][:4], [1] * 4, prototypes[:2])
            if other in ("replay", "lump", "der"):  # equation 11
                replayed = features["main"][4:] if other == "replay" else features["atd_replay"]
                tasks = run.samples.tasks[step.recalled.ids]
                assert 0 in tasks
                total += equation_6(replayed, tasks, prototypes[:2])
            return total

        assert len(step.arrivals) == 4
        torch.testing.assert_close(run.outcomes[-1].values["loss.atd"], 0.5 * loss(step.features, start).detach())
        prototypes = start.clone().requires_grad_()
        second = loss(step.encode(backbone), prototypes)  # with the updated encoder: equation 10
        if other == "cassle":  # equation 12
            previous = step.encode(run.learner.strategies["cassle"].old_backbone)["main"]
            second = second + equation_6(previous, [1] * 4, prototypes[:2])
        gradient = torch.autograd.grad(second, prototypes)[0]
        torch.testing.assert_close(
            torch.cat(list(atd.discriminator)), start - 0.015 * (gradient + 5e-4 * start), rtol=1e-9, atol=1e-12
        )


def test_atd_with_all_outputs_has_a_loss_on_the_first_task(tiny):
    assert tiny.train(*OFFLINE, "atd").metrics()[0]["loss.atd"] == 0
    assert tiny.train(*OFFLINE, "atd", "strategies.atd.outputs=all", name="all").metrics()[0]["loss.atd"] > 0


WEIGHTED = [name for name, strategy in Registry().strategies.items() if "weight" in strategy.Options.model_fields]


BESIDE = {
    "der": ["simsiam", "barlow", "simsiam+cassle", "mcc+replay"],
    "pnr": ["simclr", "barlow+lump"],
    "cromo": ["barlow", "mcc+replay"],
    "pfr": ["simsiam+lump"],
    **dict.fromkeys(("osiris_r", "osiris_d"), ("simclr",)),
}
USUAL = ["simsiam", "barlow", "simsiam+lump", "mcc+replay"]


@pytest.mark.parametrize(("name", "beside"), [(name, one) for name in WEIGHTED for one in BESIDE.get(name, USUAL)])
def test_a_strategy_of_weight_zero_is_the_run_without_it(tiny, name, beside):
    words = ["folder_split", *PRECISE, *beside.split("+"), "stream.epochs=1", "stream.repeats=1"]
    plain = tiny.train(*words)
    zero = tiny.train(*words, name, f"strategies.{name}.weight=0", name="zero")
    np.testing.assert_allclose(losses(zero), losses(plain), rtol=1e-9)
    state = final_state(zero)
    for key, value in final_state(plain).items():
        if not key.startswith("memory/"):
            np.testing.assert_allclose(state[key], value, 0, 1e-8 * max(1, np.abs(value).max()), err_msg=key)
    assert zero.results()["knn"] == plain.results()["knn"]
    assert zero.results()["idle"] == [name]


@pytest.mark.parametrize("name", sorted(Registry().strategies.keys() - {"average", "lora", "replay", "temporal"}))
def test_a_strategy_is_idle_only_with_nothing_to_do(tiny, name):
    words = ["folder_split", name, "stream.epochs=1"]
    assert tiny.train(*words, "stream.repeats=1").results()["idle"] == []
    assert tiny.train(*words, "data.tasks=1", "data.shards=one", "stream.per_task=5", name="one").results()[
        "idle"
    ] == list(tiny.config(*words).strategies)


@pytest.mark.parametrize("name", ["cla_e", "cla_r"])
def test_cla_without_its_alignment_is_replay_from_a_queue(tiny, name):
    plain = tiny.train("simclr", "replay", "memory.policy=fifo", *PRECISE)
    zero = tiny.train("simclr", name, f"strategies.{name}.omega=0", *PRECISE, name="zero")
    np.testing.assert_allclose(losses(zero), losses(plain), rtol=1e-9)


def test_cla_r_moves_a_stored_embedding_halfway_at_each_replay(tiny):
    with tiny.trainer("simclr", "cla_r", "stream.repeats=1") as run:
        first, second = run.run(), run.run()
        slots = second.recalled.slots
        expected = (first.embeddings[slots] + second.embeddings[5:]).mean(1) / 2
        torch.testing.assert_close(run.memory.stored("cla", slots), expected)


def test_climb_replays_half_from_each_memory_and_its_centroids_follow_their_images(tiny):
    keys = ["strategies.climb={short: 3, long: 3, size: 2}", "memory.capacity=12", "memory.batch=4"]
    with tiny.trainer("simclr", "climb", *keys, *PRECISE) as run:
        run.run(12)
        climb = run.learner.strategies["climb"]
        sizes, centres, ids = climb.counts[:, 0].numpy().copy(), climb.centres.clone(), run.memory.ids
        assert sizes.sum() == len(ids) <= 12
        step = run.run()  # the first of its batch, after which nothing is offered
        owners = np.repeat(np.arange(6), sizes)[step.recalled.slots]
        assert (owners >= 3).tolist() == [True, True, False, False]
        for owner, embedding in zip(owners, step.embeddings[5:].detach().mean(1), strict=True):
            centres[owner] += 0.5 / sizes[owner] * (embedding - centres[owner])
        torch.testing.assert_close(climb.centres, centres)


def test_default_weights_suit_the_objective(tiny):
    simsiam, barlow = (
        tiny.config("folder_split", name, "atd", "der", "si").strategies for name in ("simsiam", "barlow")
    )
    assert [barlow[name].weight / simsiam[name].weight for name in ("atd", "der")] == [5000, 1000]
    assert tiny.config("folder_split", "barlow", "der", "objective.scale=0.1").strategies["der"].weight == 40
    assert simsiam["si"].weight > 10 * barlow["si"].weight
    assert tiny.config("folder_split", "barlow", "atd", "strategies.atd.weight=0.3").strategies["atd"].weight == 0.3


def test_atds_gradient_reaches_the_encoder(tiny):
    plain, with_atd = tiny.train(*OFFLINE), tiny.train(*OFFLINE, "atd", name="atd")
    own = [line["loss.simsiam"] for line in with_atd.metrics()]
    assert own[:7] == losses(plain)[:7]
    assert own[7] != losses(plain)[7]


def test_agem_projects_exactly_the_gradients_that_oppose_the_memorys(tiny):
    with tiny.trainer(*OFFLINE, "supervised", "agem", "stream.epochs=4") as run:
        run.finish_task()
        assert all(len(step.recalled.ids) == 0 for step in run.steps)
        before, after = [], []

        def note(step):
            assert run.samples.tasks[step.recalled.ids].max() < step.task
            reference = step.gradient(Crops(step.recalled.ids, step.crops["main"].views, "agem"))
            before.append((flat(step.learner.gradients()), flat(reference)))

        watch(
            run.learner.strategies["agem"],
            "adjust_gradients",
            note,
            lambda step: after.append(flat(step.learner.gradients())),
        )
        run.finish_task()
        run.finish_task()
    assert {bool(g @ r < 0) for g, r in before} == {True, False}
    for (g, r), used in zip(before, after, strict=True):
        torch.testing.assert_close(used, g - (g @ r) / (r @ r) * r if g @ r < 0 else g)


def test_a_side_gradient_is_the_objectives_and_changes_no_state(tiny):
    with tiny.trainer(*OFFLINE, "supervised") as run:
        run.run()
        step, before = Step(run.trainer, run.stream.at(1)), snapshot(run.learner)
        gradient = step.gradient(step.crops["main"])
        assert unchanged(run.learner, before)
        network = torch.nn.Sequential(run.learner.backbone, run.learner.objective.projector.layers)
        loss = F.cross_entropy(network(step.batch([step.crops["main"]]).pixels[0]), step.labels(step.arrivals))
        torch.testing.assert_close(flat(gradient), flat(torch.autograd.grad(loss, run.learner.trainable())))


@pytest.mark.parametrize(("new_direction", "admitted"), [(-1.0, True), (1.0, False)])
def test_a_full_gss_memory_admits_only_images_whose_gradients_point_elsewhere(
    tiny, monkeypatch, new_direction, admitted
):
    with tiny.trainer(*OFFLINE, "supervised", "gss", "memory.capacity=10") as run:

        def direction(purpose, ids):
            return torch.tensor([new_direction if run.samples.tasks[ids[0]] and "held" not in purpose else 1.0])

        monkeypatch.setattr(gss, "_directions", lambda _, images: [direction(*one) for one in images.items()])
        run.finish_task()
        assert run.memory.fields["gss"].tolist() == [0.1] * 5 + [2.0] * 5
        step = run.run()
        assert len(step.crops["main"].ids) == 10
        assert len(run.memory) == 10
        assert (1 in run.memory.tasks) == admitted


def test_gss_scores_by_real_gradients(tiny):
    with tiny.trainer(*OFFLINE, "supervised", "gss") as run:
        run.run(3)
        scores = run.memory.fields["gss"][5:]
        assert len(scores.unique()) == 2
        assert ((scores > 0) & (scores <= 2)).all()


def test_average_scores_the_recent_weights_and_leaves_training_alone(tiny):
    def floats(network):
        return {name: x.clone() for name, x in network.state_dict().items() if x.is_floating_point()}

    keys = "train.precision=fp64", "optimizer.lr=0.01"
    with tiny.trainer(*keys) as plain:
        states = [floats(plain.learner.backbone) for _ in range(5) if plain.run()]
    with tiny.trainer(*keys, "strategies.average.window=1") as run:
        run.run(5)
        torch.testing.assert_close(floats(run.learner.backbone), states[-1], rtol=0, atol=0)
        # A window of all steps so far gives the plain mean, of the running statistics too.
        mean = {name: sum(state[name] for state in states) / 5 for name in states[0]}
        torch.testing.assert_close(floats(run.learner.encoder), mean)
