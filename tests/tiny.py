"""Runs that take a fraction of a second: three tasks of 14 images, in batches that 3 does not divide."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import DEFAULT, patch

import numpy as np
import torch

import ucl_dist
from ucl_dist.engine.checkpoints import Checkpoints
from ucl_dist.engine.ranks import Ranks
from ucl_dist.experiments.runs import Run
from ucl_dist.workflows import evaluate as rescoring
from ucl_dist.workflows import training
from ucl_dist.workflows.assembly import Assembly

CHECKOUT = Path(ucl_dist.__file__).parent.parent
# A network this narrow doubles a rounding error with every step at the papers' rates, so comparisons go slowly.
PRECISE = ("train.precision=fp64", "optimizer.lr=3e-6")
RESNET = ["model.stem=cifar", "model.width=2"]
VIT = ["model.backbone=timm/vit_tiny_patch16_224", "model.args={patch_size: 4, embed_dim: 12, depth: 1}"]
KEYS = [
    *(
        "data.tasks=3",
        "data.size=16",
        "data.loader=direct",
        "stream.batch=5",
    ),
    *("eval.k=3", "eval.bank_per_class=null", "eval.test_per_class=null", "train.device=cpu"),
]


@dataclass(frozen=True)
class Tiny:
    root: Path
    folder: Path

    def words(self, *words, name="run"):
        """Presets, then keys. Without a benchmark, it is `folder_seq`."""
        presets, keys = [w for w in words if "=" not in w], [w for w in words if "=" in w]
        if not any(preset.startswith("folder_") for preset in presets):
            presets.insert(0, "folder_seq")
        places = [f"data.root={self.root}", f"data.shards={self.folder / 'shards'}"]
        places += [f"run_dir={self.folder / name}"] if name else []
        network = [] if any(key.startswith("model.backbone=") for key in keys) else RESNET
        if "mae" in presets:
            network = [*(VIT if network else []), "objective.depth=1"]
        sources = ["stream.sources=4"] * ("temporal" in presets)
        return [*presets, "debug"], [*KEYS, *network, *sources, *places, *keys]

    def config(self, *words, name="run"):
        presets, keys = self.words(*words, name=name)
        return ucl_dist.load_config(*presets, *keys)

    def arguments(self, *words, name="run"):
        presets, keys = self.words(*words, name=name)
        return [*(word for preset in presets for word in ("-c", preset)), *keys]

    def train(self, *words, name="run", on=None):
        """In this process, or `on` a pool."""
        return Run(on.run(_train, self, words, name)[0] if on else _train(self, words, name))

    @contextmanager
    def trainer(self, *words):
        """For stepping by hand."""
        config = self.config(*words)
        assembly = Assembly(config, Ranks(config.train))
        with assembly.trainer() as trainer:
            yield Stepper(trainer, assembly.stream, assembly.samples)


def _train(tiny, words, name):
    """Without the page, which takes longer than the run, and has its own tests."""
    with patch.multiple("ucl_dist.reporting.html", write_report=DEFAULT, write_progress=DEFAULT):
        return training.train(tiny.config(*words, name=name)).path


class Stepper:
    def __init__(self, trainer, stream, samples):
        self.trainer, self.stream, self.samples, self.iterations = trainer, stream, samples, 0
        self.learner, self.memory, self.outcomes, self.steps = trainer.learner, trainer.memory, [], []
        # The last hook sees each step when all the others have planned it.
        last = self.learner.hooks[-1]
        plan = last.plan
        last.plan = lambda step: (plan(step), self.steps.append(step))

    def run(self, iterations=1):
        for _ in range(iterations):
            iteration = self.stream.at(self.iterations)
            self.trainer.step(iteration, iteration.ids, self.outcomes.append)
            self.iterations += 1
        return self.steps[-1]

    def finish_task(self):
        return self.run(next(end for end in self.stream.ends if end > self.iterations) - self.iterations)


def rescore(path, *options, anew=True, **named):
    """Measured anew, so that a comparison with the run's own scores can fail."""
    for file in Run(Path(path)).store.glob("*.json") if anew and not int(os.environ.get("RANK", 0)) else ():
        file.unlink(missing_ok=True)
    return rescoring.rescore(Run(Path(path)), rescoring.Request(*options, **named))


def final_state(run):
    return {name: tensor.numpy() for name, tensor in Checkpoints(run.path / "checkpoints").newest()[0].items()}


def losses(run):
    return [line["loss"] for line in run.metrics()]


def assert_same_run(one, other, exact):
    """Losses, weights, momentum, memory and scores: bit for bit, or to fp64 rounding."""

    def assert_close(a, b, name):
        # Training amplifies rounding, and in proportion to a tensor's size, not to each element's.
        np.testing.assert_allclose(a, b, 0, 0 if exact else 1e-6 * max(1, np.abs(a * 1.0).max(initial=0)), err_msg=name)

    for key in ("step", "task", "lr", "crops"):
        assert [line[key] for line in one.metrics()] == [line[key] for line in other.metrics()]
    assert_close(np.array(losses(one)), losses(other), "losses")
    first, second = final_state(one), final_state(other)
    assert first.keys() == second.keys()
    for name in first:
        assert_close(first[name], second[name], name)
    assert one.results()["knn"] == other.results()["knn"]


def command(*words, prefix=(), **options):
    """`ucl-dist WORDS` in a process of its own."""
    line = [*prefix, sys.executable, "-m", "ucl_dist", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, env=environment(), **options)


def rehearsed(*line, **variables):
    """`tools/rehearse.py LINE`, which has a simulated GPU."""
    line = [sys.executable, CHECKOUT / "tools" / "rehearse.py", *map(str, line)]
    return subprocess.run(line, capture_output=True, text=True, env={**environment(), **variables})


def is_simulated():
    return torch.cuda.get_device_name() == "Simulated GPU"


def environment():
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))}


def own_processes():
    """A prefix under which a command's signals can reach nothing else, where the machine allows it."""
    prefix = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    try:
        return prefix if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0 else []
    except FileNotFoundError:
        return []
