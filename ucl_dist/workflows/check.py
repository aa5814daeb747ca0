"""`ucl-dist check`: any config, held to the invariants at `debug` size in fp64."""

import logging
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.config.layering import Stack
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.config.text import Tree
from ucl_dist.engine import checkpoints
from ucl_dist.experiments.loading import accept, checked, resolve
from ucl_dist.experiments.plugins import Plugin
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import Run
from ucl_dist.experiments.stored_keys import COMMAND
from ucl_dist.runtime.console import silently
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.workflows.training import train

log = logging.getLogger(__name__)

RANKS = 3  # which divides no batch here
RATE = 3e-6  # at the papers' rates, a network this narrow doubles a rounding error with every step
ROUNDING = 1e-6  # of a number's size, or of a tensor's largest
TASKS = 4
GENERATED_FRAMES = 50  # of a source, since generated images have no names
CAUSES = {
    "ranks": "something draws random numbers other than by step.rng, or works on one rank's rows: a layer or a hook "
    "inside the backbone that mixes images or counts its calls",
    "resume": "state is kept outside parameters and buffers, as in a plain tensor, a dict or a global, or random "
    "numbers are drawn other than by step.rng",
    "recompute": "a layer or a hook inside the backbone changes state or draws random numbers in its forward pass, "
    "which now runs twice",
    "acts": "its loss term is zero or detached from the backbone, or it waits for more tasks or images than there are",
}


@dataclass(frozen=True)
class Finding:
    claim: str
    fault: str | None  # None if the claim holds
    cause: str = ""


def small_config(names: Sequence[str], overrides: Sequence[str], plugins: Sequence[Path] = ()) -> Config:
    """Return the config at `debug` size. Its data is generated, unless the user names a root or a plug-in's dataset."""
    resolved = resolve([*names, "debug"], overrides, plugins=plugins)
    accept([resolved])
    config = resolved.config
    if config.data.root or Registry(config.plugins).plugin_of("DATASETS", config.data.dataset):
        return config
    data = {key: value for key, value in DEFAULTS.items() if key.startswith("data.") and key != "data.size"}
    short = [task for task in config.stream.short_tasks if task < TASKS] or [0] * bool(config.stream.short_tasks)
    stream = {"stream.short_tasks": short, "stream.sources": config.stream.sources and GENERATED_FRAMES}
    return _with(config, {**data, **stream, "data.dataset": "generated", "data.tasks": TASKS})


def check(config: Config, on_ranks: Callable[[Config], object] | None = None) -> Iterator[Finding]:
    """Yield a finding for each invariant. `on_ranks` trains a config on three processes."""
    rates = {key: min(RATE, rate) for key, rate in config.optimizer if key in ("lr", "head_lr") and rate}
    keys = {f"optimizer.{name}": rate for name, rate in rates.items()}
    keys |= {"train.precision": "fp64", "train.device": "cpu", "train.micro_batch": None, "train.stop_after": None}
    config = _with(config, {**keys, "train.trackers": [], "data.loader": "direct"})
    with TemporaryDirectory() as folder:

        def variant(name: str, keys: Tree | None = None) -> Config:
            places = {"run_dir": Path(folder, name), "data.shards": config.data.shards or Path(folder, "shards")}
            return _with(config, {**places, **(keys or {})})

        def finding(claim: str, cause: str, other: Callable[[], Run], tolerance: float) -> Finding:
            try:
                return Finding(claim, first_difference(plain, other(), tolerance), CAUSES[cause])
            except Exception as error:
                return Finding(
                    claim, f"it fails: {error if isinstance(error, RunError) else repr(error)}", CAUSES[cause]
                )

        def spread() -> Run:
            (on_ranks or _in_processes)(variant("ranks"))
            return Run(Path(folder, "ranks"))

        def resumed() -> Run:
            for steps in _stops(plain):
                _train(variant("resume", {"train.stop_after": steps}))
            return _train(variant("resume"))

        def recomputed() -> Run:
            smallest = min((line["crops"] for line in plain.metrics()), default=2)
            return _train(variant("recompute", {"train.micro_batch": max(2, smallest // 2 - 1)}))

        plain = _train(variant("plain"))
        yield finding("The same on one process and on three", "ranks", spread, ROUNDING)
        yield finding("The same after a stop and a resume", "resume", resumed, 0)
        yield finding("The same when activations are recomputed", "recompute", recomputed, ROUNDING)
        for name in config.strategies if plain.metrics() else ():
            yield Finding(f"The strategy {name} acts", _idleness(plain, name, variant), CAUSES["acts"])


def report(findings: Iterator[Finding]) -> bool:
    """Print each finding as it comes, and return whether all claims hold."""
    holds = True
    for one in findings:
        if one.fault:
            log.warning("FAILED  %s: %s.\n        The usual cause: %s.", one.claim, one.fault.rstrip("."), one.cause)
        else:
            log.info("ok      %s.", one.claim)
        holds &= not one.fault
    return holds


def first_difference(one: Run, other: Run, tolerance: float) -> str | None:
    """Name the first step whose log differs, or else a tensor of the last state, or else the scores."""
    for ours, theirs in zip(one.metrics(), other.metrics(), strict=False):
        for key in sorted(
            (ours.keys() | theirs.keys()) - {"seconds"}, key=lambda key: (not key.startswith("loss."), key)
        ):
            a, b = ours.get(key), theirs.get(key)
            if a != b and (a is None or b is None or abs(a - b) > tolerance * max(1, abs(a))):
                return f"step {ours['step']}, in task {ours['task']}, is the first to differ: {key} is {a} and {b}"
    if len(one.metrics()) != len(other.metrics()):
        return f"there are {len(one.metrics())} steps and {len(other.metrics())}"
    first, second = _last_state(one), _last_state(other)
    for name in sorted(first.keys() | second.keys()):
        if name not in first or name not in second or not _is_close(first[name], second[name], tolerance):
            return f"the losses agree, and {name} differs at the end"
    return None if one.results()["knn"] == other.results()["knn"] else "the weights agree, and the scores differ"


def _is_close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if a.shape != b.shape or not a.numel():
        return a.shape == b.shape
    return bool((a.double() - b.double()).abs().max() <= tolerance * max(1, float(a.double().abs().max())))


def _last_state(run: Run) -> dict[str, Tensor]:
    stored = run.checkpoints.newest()
    return stored[0] if stored else {}


def _stops(run: Run) -> list[int]:
    """Return the steps at the first task's end, and inside the next task: online, between the repeats of a batch."""
    ends = [one["step"] for one in run.results()["evaluations"] if one["row"] is not None]
    return [ends[0], ends[0] + 3] if len(ends) > 1 else [3]


def _idleness(plain: Run, name: str, variant: Callable[[str, Tree], Config]) -> str | None:
    """Compare the run with one that lacks the strategy, if there can be such a run."""
    if name in plain.results()["idle"]:
        return "it never changes a step"
    ways: list[Tree] = [{}, {"memory.policy": "none"}]  # the memory may be only this strategy's
    for keys in ways:
        with suppress(UserError):
            without = _train(variant(f"without {name}", {f"strategies.{name}": None, **keys}))
            if plain.results()["verdicts"]:  # an update may have put the backbone back, so its steps must tell
                norms = [[line.get("gradient_norm") for line in run.metrics()] for run in (plain, without)]
                return "without it, every step has the same gradient" if norms[0] == norms[1] else None
            own, other = (checkpoints.read(run.encoder(run.encoder_name("last")))[0] for run in (plain, without))
            is_same = all(key in other and _is_close(x, other[key], 0) for key, x in own.items())
            return "without it, the encoder ends bit for bit the same" if is_same else None
    return None


def _with(config: Config, keys: Tree) -> Config:
    stack = Stack()
    stack.set(config.model_dump(mode="json"), COMMAND)
    stack.set(keys, COMMAND)
    return checked(stack.tree)


def _train(config: Config) -> Run:
    """Train as a new process would, in which a plug-in's globals start afresh."""
    for path in config.plugins:
        Plugin(path).unload()
    with silently():
        return train(checked(config.model_dump(mode="json")), shows=False)


def _in_processes(config: Config) -> None:
    assert config.run_dir is not None
    file = config.run_dir.with_suffix(".yaml")
    tree: dict[str, Any] = config.model_dump(mode="json")
    file.write_text(yaml.safe_dump(tree), encoding="utf-8")
    command = [sys.executable, "-m", "ucl_dist", "train", "-c", str(file), "--procs", str(RANKS)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if not Run(config.run_dir).finished:
        raise RunError(Run(config.run_dir).cause() or "\n".join(done.stdout.strip().splitlines()[-5:]))
