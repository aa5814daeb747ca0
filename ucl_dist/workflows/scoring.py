"""A run's scores as results, and taking them again from its saved encoders when the scoring has changed."""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from ucl_dist.config import Config
from ucl_dist.data.samples import Samples
from ucl_dist.engine import checkpoints
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.learner import place
from ucl_dist.evaluation.change import Evaluation
from ucl_dist.evaluation.metrics import LINEAR, PROTOCOLS, headline
from ucl_dist.evaluation.progress import after_each_task
from ucl_dist.evaluation.results import summary_of
from ucl_dist.evaluation.scorer import score
from ucl_dist.evaluation.unlabelled import describe
from ucl_dist.experiments.identity import Identity, differences, in_words
from ucl_dist.experiments.runs import START, Run, encoder_of
from ucl_dist.workflows.baseline import baseline
from ucl_dist.workflows.encoder import load_from_run

log = logging.getLogger(__name__)


def scores_of(evaluations: list[Evaluation], config: Config, samples: Samples, scoring: Identity) -> dict[str, Any]:
    """The entries of results.json that depend on the scoring."""
    summaries = {name: summary_of(name, evaluations, config, samples) for name in (*PROTOCOLS, LINEAR)}
    protocol = headline(config.eval.headline, summaries)
    tasks = after_each_task(evaluations, samples, protocol)
    return {
        "scoring": scoring,
        "split": "validation" if config.data.validation else "test",
        "headline": protocol,
        "baseline": "pretrained" if config.model.is_pretrained else "untrained",
        "alarm": tasks[-1]["alarm"],
        "knn": {name: summaries[name] for name in PROTOCOLS},
        LINEAR: summaries[LINEAR],
        "tasks": tasks,
        "classes": samples.classes,
        "groups": samples.groups,
        "evaluations": evaluations,
    }


def images_of(samples: Samples) -> dict[str, int]:
    return {"bank": len(samples.bank), "test": len(samples.test), "left_out": samples.left_out}


def say_why(old: Identity, new: Identity) -> None:
    lines = ["The scoring has changed, so the saved encoders are scored again. The earlier scores are kept."]
    log.info("%s", "\n  ".join([*lines, *in_words(differences(old, new))]))


def evaluate(
    backbone: nn.Module,
    run: Run,
    encoding: Encoding,
    samples: Samples,
    seen: int,
    poll: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """After `seen` tasks. At 0, `backbone` is the baseline."""
    if samples.classes:
        return score(backbone, encoding, samples, seen, poll, is_start=not seen)
    start = _saved(run, START, encoding) if seen else backbone
    return describe(backbone, start, encoding, samples.train[max(0, seen - 1)], poll)


def scored_again(
    evaluations: list[Evaluation], run: Run, encoding: Encoding, samples: Samples, gone: int = 0
) -> list[Evaluation]:
    """Evaluations inside tasks saved no encoder, and are left out. The first `gone` tasks' images are not at hand."""
    _fit_the_baseline(run, encoding, samples)
    again = []
    for number, evaluation in enumerate(evaluations):
        row = evaluation["row"]
        if number and row is None:
            continue
        if samples.classes or (row or 0) >= gone:
            backbone = _saved(run, START if row is None else encoder_of(row), encoding)
            position = {key: evaluation[key] for key in ("step", "crops", "backward_crops", "row", "memory")}
            evaluation = {**position, **evaluate(backbone, run, encoding, samples, 0 if row is None else row + 1)}
        again.append(evaluation)
    return again


def _fit_the_baseline(run: Run, encoding: Encoding, samples: Samples) -> None:
    """Before format 3, the starting weights were saved without statistics."""
    state = encoding.ranks.on_main(lambda: checkpoints.read(run.encoder(START))[1])
    if state["format"] < 3:
        fitted = baseline(_saved(run, START, encoding).train(), encoding, samples)
        encoding.ranks.on_main(lambda: checkpoints.write_encoder(run.encoder(START), fitted.state_dict(), state))


def _saved(run: Run, name: str, encoding: Encoding) -> nn.Module:
    backbone = load_from_run(run, name, encoding.config.plugins).backbone
    place(backbone, encoding.ranks.device, encoding.ranks.dtype)
    return backbone
