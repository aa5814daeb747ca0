"""`ucl-dist eval`: saved encoders beside the untrained one, with other settings, probes or data."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import nn

from ucl_dist.config import Config
from ucl_dist.config.schema import OPERATIONAL
from ucl_dist.config.text import flatten
from ucl_dist.engine import checkpoints
from ucl_dist.engine.cpu import keep_freed_memory
from ucl_dist.evaluation import cassle_probe
from ucl_dist.evaluation.metrics import CASSLE, CASSLE_EPOCHS, LINEAR, PROBES, PROTOCOLS, headline, mean, summaries
from ucl_dist.evaluation.results import settings_of
from ucl_dist.evaluation.scorer import has_task_networks, score
from ucl_dist.experiments.identity import SCORER, scoring_of
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import EVALUATION_FORMAT, START, Results, Run, find_runs, target_of
from ucl_dist.objectives.objective import Objective
from ucl_dist.reporting.summary import show_results
from ucl_dist.runtime.console import console
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import digest, file_digest, read_json, write_json
from ucl_dist.workflows.baseline import baseline
from ucl_dist.workflows.encoder import load_from_run
from ucl_dist.workflows.scoring import images_of
from ucl_dist.workflows.stored_run import Opened, note_revisions, opened, stored_config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The options of `ucl-dist eval`."""

    task: str | int = "last"
    on: str | None = None
    overrides: Sequence[str] = ()
    plugins: Sequence[Path] = ()
    linear: bool = False
    cluster: bool = False
    cassle: bool = False
    cassle_lr: float | None = None
    cassle_epochs: int | None = None

    def config(self, run: Run) -> Config:
        linear = ["eval.linear=true"] if self.linear else []
        return stored_config(run, self.on, [*self.overrides, *linear], self.plugins)

    def recipe(self, config: Config) -> cassle_probe.Recipe | None:
        lr = self.cassle_lr or Registry(self.plugins).objectives.get(config.objective.name, Objective).probe_rate
        return cassle_probe.Recipe(lr, self.cassle_epochs or CASSLE_EPOCHS) if self.cassle else None


def runs_to_score(paths: Sequence[Path], request: Request) -> list[Run]:
    """Those that are named, and those in the named folders that have the encoder."""
    runs = find_runs(list(paths))
    if not runs:
        raise UserError(f"{paths[0]} is not a run's folder, and holds none.")
    waiting = [run for run in runs if request.task in ("last", "best") and not run.finished and run.path not in paths]
    for run in waiting:
        log.warning("Left out %s, which has not finished.", run.path)
    if len(waiting) == len(runs):
        raise UserError("No run here has finished.")
    return [run for run in runs if run not in waiting]


def rescore_all(paths: Sequence[Path], request: Request) -> None:
    """The command, in a process of its own. It goes on past a run that is refused."""
    keep_freed_memory(True)
    runs = runs_to_score(paths, request)
    if len(runs) == 1:
        rescore(runs[0], request)
        return
    refused = []
    for number, run in enumerate(runs, start=1):
        log.info("\nRun %d of %d: %s", number, len(runs), run.path)
        try:
            rescore(run, request)
        except UserError as error:
            log.warning("%s", error)
            refused.append(f"  {run.path}: {error}")
    if refused:
        raise UserError("\n".join(["These runs were not scored:", *refused]))


def rescore(run: Run, request: Request) -> Results:
    """Shows the scores, keeps them in the run's `evaluations` folder, and returns them. None is measured twice."""
    on = request.on
    config = request.config(run)
    name = run.encoder_name(request.task)
    note_revisions(run)
    backbones = [load_from_run(run, which, request.plugins, config).backbone for which in (name, START)]
    if on:  # of a network with columns, only the newest has a meaning on other data
        backbones = [nn.Sequential(backbone) for backbone in backbones]
    if (request.linear or request.cassle) and has_task_networks(backbones[0]):
        raise UserError("A linear probe needs one network for all classes, and this run has one for each task.")
    with opened(run, config, own_data=on is None) as data:
        ranks = data.encoding.ranks
        settings = _settings(config, data)
        if not config.model.is_pretrained and checkpoints.read(run.encoder(START))[1]["format"] < 3:
            if on or data.prepared.past:
                log.warning("This run is of an earlier release, whose untrained encoder lacks BatchNorm statistics.")
                settings[SCORER] = None
            else:
                backbones[1] = baseline(data.placed(backbones[1]).train(), data.encoding, data.samples)
        recipe = request.recipe(config)
        about = {"format": EVALUATION_FORMAT, "encoder": name, "on": on and target_of(on), "settings": settings}
        asked = digest([about, file_digest(run.encoder(name)), request.cluster, recipe and asdict(recipe)])[:8]
        target = run.path / "evaluations" / f"{config.data.dataset}-{name}-{asked}.json"
        results = ranks.on_main(lambda: read_json(target, EVALUATION_FORMAT) if target.exists() else None)
        if results is None:
            seen = 0 if on or name == START else int(name.removeprefix("task-")) + 1
            results = {**about, **_measured([*map(data.placed, backbones)], data, request, seen, target)}
    if ranks.is_main:
        write_json(target, results)
        for state in target.parent.glob(f"{target.stem}.*.safetensors"):
            state.unlink()
        show_results(results)
        console.print(f"Wrote {target}")
    return results


def _settings(config: Config, data: Opened) -> dict[str, Any]:
    values = flatten(config.model_dump(mode="json"))
    settings = {key: value for key, value in values.items() if key.startswith("data.") and key not in OPERATIONAL}
    return {**settings, **scoring_of(config, data.prepared.manifest, data.prepared.loader)}


def _measured(backbones: list[nn.Module], data: Opened, request: Request, seen: int, target: Path) -> Results:
    """`backbones` are the trained one and the starting one."""
    config = data.encoding.config
    samples = data.samples
    trained, untrained = (score(backbone, data.encoding, samples, seen) for backbone in backbones)

    def summary(protocol: str) -> dict[str, Any] | None:
        if not trained.get(protocol) or (request.on and protocol == "within_task"):
            return None
        scores = {"accuracy": mean(trained[protocol]), "forgetting": None, "untrained": mean(untrained[protocol])}
        return {**scores, "by_task": trained[protocol], **settings_of(protocol, config, samples)}

    probes = {PROBES[LINEAR]: summary(LINEAR)} if LINEAR in trained else {}
    ours, starts = (
        _probes(backbone, data, request, target.with_suffix(f".{number}.safetensors"))
        for number, backbone in enumerate(backbones)
    )
    for title, accuracy in ours.items():
        recipe = request.recipe(config) if title == PROBES[CASSLE] else None
        how = {**settings_of(title, config, samples), **(asdict(recipe) if recipe else {})}
        probes[title] = {"accuracy": accuracy, "untrained": starts[title], **how}
    scores = {"knn": {protocol: summary(protocol) for protocol in PROTOCOLS}, "probes": probes}
    return {
        "baseline": "pretrained" if config.model.is_pretrained else "untrained",
        "images": images_of(samples),
        "split": "validation" if config.data.validation else "test",
        "headline": headline(config.eval.headline, summaries(scores)),
        **scores,
    }


def _probes(backbone: nn.Module, data: Opened, request: Request, saved: Path) -> dict[str, float]:
    """Those that only `eval` has."""
    recipe = request.recipe(data.encoding.config)
    if not recipe and not request.cluster:
        return {}
    from ucl_dist.evaluation.probes import accuracy, clustering

    samples = data.samples
    labels = samples.labels[samples.test]
    columns = samples.column_of(samples.test)
    scores = {}
    if recipe:
        predicted = cassle_probe.predict(backbone, data.encoding, samples, recipe, saved)
        scores[PROBES[CASSLE]] = accuracy(predicted == labels, columns)
    if request.cluster:
        test = data.encoding.embed(backbone, samples.test).cpu().numpy()
        scores.update(data.encoding.ranks.on_main(lambda: clustering(test, labels, columns)))
    return scores
