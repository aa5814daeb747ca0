"""The network that a loss really asks for targets, against weights that are worked out beside the run."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.tiny import assert_same_run
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher

OFFLINE = ("folder_split", "train.precision=fp64", "stream.epochs=1", "stream.repeats=1")


def flat(*modules):
    return torch.cat([weight.detach().flatten() for module in modules for weight in module.parameters()])


def statistics(network):
    return torch.cat([buffer.flatten() for buffer in network.buffers()])


def teacher_in(learner):
    [teacher] = [value for hooks in learner.hooks for value in vars(hooks).values() if isinstance(value, Teacher)]
    return teacher


@pytest.fixture
def asked(monkeypatch):
    """The weights of each network that `step.encode` is given, at that moment."""
    seen, encode = [], Step.encode
    monkeypatch.setattr(
        Step, "encode", lambda step, network, *a, **k: (seen.append(flat(network)), encode(step, network, *a, **k))[1]
    )
    return seen


@pytest.mark.parametrize("method", ["cassle", "pfr", "pnr", "cromo", "osiris_d"])
def test_distillation_is_from_the_network_that_the_last_task_left(tiny, asked, method):
    with tiny.trainer(*OFFLINE, method) as run:
        learner = run.learner
        run.finish_task()
        for _ in range(2):
            backbone, projector = flat(learner.backbone), flat(learner.objective.projector)
            asked.clear()
            run.finish_task()
            assert len(asked) >= 3
            assert all(torch.equal(weights, backbone) for weights in asked)
            assert not torch.equal(flat(learner.backbone), backbone)
            assert all(torch.equal(flat(head), projector) for head in teacher_in(learner).networks[1:])


def rising(step):
    """From 0.8 to 1, over a task of three steps."""
    return 1 - 0.2 * (1 + math.cos(math.pi * (step % 3) / 3)) / 2


# The words, the momentum at each step, and whose running statistics the average has.
AVERAGES = {
    "byol objective.momentum=0.8": (rising, "learner"),
    "byol objective.momentum=0.8 objective.scored=average": (rising, "own"),
    "cmp_byol objective.momentum=0.8": (lambda _: 0.8, "own"),
    "dino objective.momentum=0.8 objective.frozen_steps=0": (rising, "own"),
    "dino objective.momentum=0.8 stream.mode=online": (lambda _: 0.8, "own"),
    "cla_e strategies.cla_e.momentum=0.8": (lambda _: 0.8, "start"),
}


@pytest.mark.parametrize("words", AVERAGES)
def test_a_moving_average_follows_the_learner_on_its_schedule(tiny, asked, words):
    momentum, whose = AVERAGES[words]
    with tiny.trainer(*OFFLINE, *words.split()) as run:
        backbone, objective = run.learner.backbone, run.learner.objective
        heads = [objective.projector, *([objective.prototypes] if "dino" in words else [])]
        teacher, start = teacher_in(run.learner), statistics(backbone)
        average, of_heads = flat(backbone), flat(*heads)
        for step in range(5):
            asked.clear()
            run.run()
            assert len(asked) == 1 or step == 0
            for weights in asked:
                torch.testing.assert_close(weights, average, rtol=0, atol=1e-13)
            average = momentum(step) * average + (1 - momentum(step)) * flat(backbone)
            of_heads = momentum(step) * of_heads + (1 - momentum(step)) * flat(*heads)
        torch.testing.assert_close(flat(*teacher.networks[1:]), of_heads, rtol=0, atol=1e-13)
        own = statistics(teacher.backbone)
        assert (own.equal(statistics(backbone)), own.equal(start)) == (whose == "learner", whose == "start")


def test_scales_past_is_the_network_as_the_batch_arrived(tiny, asked):
    with tiny.trainer("scale") as run:
        for _ in range(2):
            before, _ = flat(run.learner.backbone), asked.clear()
            run.run(2)
            assert [torch.equal(weights, before) for weights in asked] == [True, True]


def test_dinos_centre_follows_its_teachers_logits_and_its_prototypes_wait(tiny):
    with tiny.trainer(
        *OFFLINE, "dino", "objective.frozen_steps=2", "objective.momentum=1", "optimizer.weight_decay=0"
    ) as run:
        dino = run.learner.objective
        backbone, projector, prototypes = dino.teacher
        centre, moved = 0, []
        for _ in range(3):
            step = run.run()
            embeddings = projector(step.encode(backbone, largest_only=True)["main"][:, :2])
            logits = nn.functional.cosine_similarity(embeddings[:, :, None], prototypes.weight, dim=-1)
            centre = 0.9 * centre + 0.1 * logits.mean((0, 1))
            moved.append(not torch.equal(dino.prototypes.weight, prototypes.weight))
        torch.testing.assert_close(dino.centre, centre)
        assert moved == [False, False, True]


WRAPPING = """
from torch import nn
from ucl_dist.strategies.strategy import Strategy

class Wrapping(Strategy):
    def __init__(self, options, learner):
        super().__init__(options, learner)
        learner.backbone = nn.Sequential(learner.backbone, nn.Linear(learner.width, learner.width))

    def start_task(self, learner, task):
        if task == 1:
            learner.backbone.append(nn.Linear(learner.width, learner.width))

STRATEGIES = {"wrapping": Wrapping}
"""


@pytest.mark.parametrize("method", ["byol", "dino", "cla_e", "scale"])
def test_a_teacher_takes_the_layers_that_a_plug_in_adds_and_keeps_its_average(tiny, method):
    Path("mine.py").write_text(WRAPPING)
    with tiny.trainer(*OFFLINE, method, "wrapping", "plugins=[mine.py]") as run:
        teacher = teacher_in(run.learner)
        run.finish_task()
        before = flat(teacher.backbone)
        run.trainer.start_task(1)
        assert torch.equal(flat(teacher.backbone), torch.cat([before, flat(run.learner.backbone[2])]))
        assert not torch.equal(before, flat(run.learner.backbone[:2]))


def test_such_a_run_resumes(tiny):
    Path("mine.py").write_text(WRAPPING)
    words = [*OFFLINE, "byol", "wrapping", "plugins=[mine.py]"]
    tiny.train(*words, "train.stop_after=4")
    assert_same_run(tiny.train(*words), tiny.train(*words, name="unbroken"), exact=True)
