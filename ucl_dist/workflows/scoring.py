"""A run's scores as results, and taking them again from its saved encoders when the scoring has changed."""

import logging
from typing import Any

from ucl_dist.config import Config
from ucl_dist.data.samples import Samples
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.learner import place
from ucl_dist.evaluation.protocols import knn_results, score
from ucl_dist.experiments.identity import Identity, differences, in_words
from ucl_dist.experiments.runs import Run
from ucl_dist.reporting.summary import headline
from ucl_dist.workflows.saved import load_backbone

log = logging.getLogger(__name__)

Evaluation = dict[str, Any]


def scores_of(evaluations: list[Evaluation], config: Config, samples: Samples, scoring: Identity) -> dict[str, Any]:
    """The entries of results.json that depend on the scoring."""
    knn = knn_results(evaluations, config, samples)
    return {
        "scoring": scoring,
        "split": "validation" if config.data.validation else "test",
        "headline": headline(config.eval.headline, knn),
        "knn": knn,
        "classes": samples.classes,
        "evaluations": evaluations,
    }


def say_why(old: Identity, new: Identity) -> None:
    lines = ["The scoring has changed, so the saved encoders are scored again. The earlier scores are kept."]
    log.info("%s", "\n  ".join([*lines, *in_words(differences(old, new))]))


def scored_again(evaluations: list[Evaluation], run: Run, encoding: Encoding, samples: Samples) -> list[Evaluation]:
    """Evaluations inside tasks saved no encoder, and are left out."""
    again = []
    for number, evaluation in enumerate(evaluations):
        row = evaluation["row"]
        if number and row is None:
            continue
        backbone = load_backbone(run, "untrained" if row is None else f"task-{row:03d}", encoding.config.plugins)
        place(backbone, encoding.ranks.device, encoding.ranks.dtype)
        again.append({**evaluation, **score(backbone, encoding, samples, seen=0 if row is None else row + 1)})
    return again
