"""`ucl-dist eval`: a run's saved encoder, or any backbone, under other settings, protocols or data."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from torch import nn

from ucl_dist.config import Config
from ucl_dist.config.presets import kind
from ucl_dist.config.schema import OPERATIONAL
from ucl_dist.config.text import flatten
from ucl_dist.engine import checkpoints
from ucl_dist.engine.cpu import keep_freed_memory
from ucl_dist.engine.learner import Learner
from ucl_dist.evaluation.records import EncoderScores, Measured, Summary, summaries
from ucl_dist.evaluation.scorer import Subject
from ucl_dist.evaluation.summaries import of_one_encoder
from ucl_dist.experiments import migrations
from ucl_dist.experiments.identity import SCORER, identity_hash, scoring_of
from ucl_dist.experiments.loading import accept, resolve
from ucl_dist.experiments.record import with_subsets
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import ACCEPTED, EVALUATION_FORMAT, RUNS, START, Run, find_runs, target_of
from ucl_dist.experiments.stored_keys import stored_stack
from ucl_dist.reporting.summary import show_scores
from ucl_dist.runtime.console import console
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.storage import write_json
from ucl_dist.workflows.scoring import Scoring
from ucl_dist.workflows.stored_run import Opened, keys_to_score_on, note_revisions, opened, stored_config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """The options of `ucl-dist eval`."""

    task: str | int = "last"
    on: str | None = None
    overrides: Sequence[str] = ()
    plugins: Sequence[Path] = ()
    protocols: Sequence[str] = ()  # to measure beside those of the config

    def config(self, run: Run) -> Config:
        """A protocol of the run's own plug-ins is measured only if its plug-in is named."""
        config = stored_config(run, self.on, self.overrides, self.plugins)
        own = stored_stack(run).tree["eval"]
        registry = Registry(self.plugins)
        absent = [
            name
            for name in (*own.get("protocols", ()), *own.get("options", ()))
            if not registry.part("PROTOCOLS", name)
        ]
        if absent:
            log.info("Left out the protocol %s. To measure it, name its plug-in: --plugin FILE.", listing(absent))
        return self.with_protocols(config, absent)

    def with_protocols(self, config: Config, absent: Sequence[str] = ()) -> Config:
        spec = config.eval
        names = tuple(name for name in dict.fromkeys((*spec.protocols, *self.protocols)) if name not in absent)
        options = {name: own for name, own in spec.options.items() if name not in absent}
        spec = spec.model_copy(update={"protocols": names, "options": options})
        config = config.model_copy(update={"eval": spec, "plugins": tuple(path.absolute() for path in self.plugins)})
        Registry(config.plugins).protocols(config)  # which refuses a wrong name or option
        return config


def runs_to_score(paths: Sequence[Path], request: Request) -> list[Run]:
    """Return the runs that are named, and those in the named folders that have the encoder."""
    runs = find_runs(list(paths))
    if not runs:
        raise UserError(f"{paths[0]} is not a run's folder, and holds none.")
    needs_the_end = request.task in (ACCEPTED, "last", "best")
    waiting = [run for run in runs if needs_the_end and not run.finished and run.path not in paths]
    for run in waiting:
        log.warning("Left out %s, which has not finished.", run.path)
    if len(waiting) == len(runs):
        raise UserError("No run here has finished.")
    return [run for run in runs if run not in waiting]


def rescore_all(paths: Sequence[Path], request: Request) -> None:
    """Run the command, in a process of its own. It goes on past a run that is refused."""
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


def rescore(run: Run, request: Request) -> EncoderScores:
    """Score one of a run's encoders beside its starting one, and keep the scores in its `evaluations` folder."""
    on = request.on
    config = request.config(run)
    name = run.encoder_name(request.task)
    note_revisions(run)
    with opened(run, config, own_data=on is None) as data:
        scoring = Scoring(data.encoding, data.prepared, data.samples, run.store)
        start = scoring.saved(run, START) if on else scoring.start_of(run)
        subject = scoring.saved(run, name)
        seen = 0 if name == START else 1 if on else int(name.removeprefix("task-")) + 1
        if on:  # of a network with columns, only the newest has a meaning on other data
            start, subject = (Subject(partial(_as_one_network, one), one.checksum) for one in (start, subject))
        before = scoring.score(start, start, 0)
        scores = _scores(scoring, data, scoring.score(subject, start, seen) if seen else before, before, name, seen, on)
    if not config.model.is_pretrained and migrations.lacks_statistics(checkpoints.header_of(run.encoder(START))):
        log.warning("This run is of an earlier release, whose untrained encoder lacks BatchNorm statistics.")
        scores["settings"][SCORER] = None
    scores["settings"] = with_subsets(scores["settings"], run.record()) if not on else scores["settings"]
    return _publish(scores, run.path, data)


def backbone_config(presets: Sequence[str], request: Request) -> Config:
    """Return the config under which a backbone that belongs to no run is scored."""
    typed = {word.partition("=")[0] for word in request.overrides}
    if not presets and not (request.on and typed & {"model.backbone", "model.weights"}):
        raise UserError("Name a run, or a backbone and a dataset, as in: model.backbone=timm/resnet18 --on cifar100")
    is_published = any(re.match(r"model\.backbone=.*/", word) for word in request.overrides)
    own = ["model.pretrained=true"] if is_published and not typed & {"model.weights", "model.pretrained"} else []
    own += (
        [f"{key}={value}" for key, value in keys_to_score_on(request.on, request.plugins).items()] if request.on else []
    )
    benchmark = [] if any(kind(name) in ("benchmarks", "file") for name in presets) else ["folder_seq"]
    resolved = resolve([*benchmark, *presets], [*own, *request.overrides], plugins=request.plugins)
    notes = [note for note in resolved.notes if "objective" not in note]  # nothing is trained
    accept([replace(resolved, notes=notes)])
    return request.with_protocols(resolved.config)


def score_backbone(presets: Sequence[str], request: Request) -> EncoderScores:
    """Score a backbone that belongs to no run. The scores are kept in the `evaluations` folder of the runs' folder."""
    config = backbone_config(presets, request)
    home = config.runs_dir or RUNS.absolute()
    network = Learner(config, Registry(config.plugins), classes=2, tasks=1).encoder
    with opened(None, config, own_data=False) as data:
        scoring = Scoring(data.encoding, data.prepared, data.samples, Run(home).store)
        arguments = config.model.model_dump(mode="json", exclude={"weights"})
        checksum = checkpoints.checksum({n: x.contiguous() for n, x in network.state_dict().items()}, arguments)
        subject = Subject(cache(partial(scoring.placed, network)), checksum)
        measured = scoring.score(subject, subject, 0)
        name = re.sub(r"[^\w.-]+", "_", f"{config.model.backbone}-{checksum[:8]}")
        scores = _scores(scoring, data, measured, measured, name, 0, request.on)
    return _publish(scores, home, data, has_start=False)


def _as_one_network(subject: Subject) -> nn.Module:
    return nn.Sequential(subject.load())


def _scores(
    scoring: Scoring, data: Opened, own: Measured, start: Measured, encoder: str, seen: int, on: str | None
) -> EncoderScores:
    config = scoring.config

    def summarise(name: str, about: Summary) -> Summary | None:
        is_repetition = on and name in ("seen_classes", "within_task")  # of `all_classes`, where there is one task
        return None if is_repetition else of_one_encoder(name, about, own, start, seen)

    keys = scoring_of(config, data.prepared.manifest, data.prepared.loader)
    scores = scoring.scores(keys, summarise)
    undefined = [name for name in config.eval.further if name not in summaries(scores)]
    if undefined:
        raise UserError(f"{listing(undefined)} needs one network for all classes, and this run has one for each task.")
    values = flatten(config.model_dump(mode="json"))
    reading = {key: value for key, value in values.items() if key.startswith("data.") and key not in OPERATIONAL}
    settings = {**reading, **keys}
    return {**scores, "format": EVALUATION_FORMAT, "encoder": encoder, "on": on and target_of(on), "settings": settings}


def _publish(scores: EncoderScores, folder: Path, data: Opened, has_start: bool = True) -> EncoderScores:
    asked = identity_hash({**scores["settings"], "on": scores["on"]})
    target = folder / "evaluations" / f"{scores['settings']['data.dataset']}-{scores['encoder']}-{asked}.json"
    if data.encoding.ranks.is_main:
        write_json(target, scores)
        show_scores(scores, has_start=has_start)
        console.print(f"Wrote {target}")
    return scores
