"""Scoring an encoder under each kNN protocol."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.data.samples import Samples
from ucl_dist.engine.encoding import Encoding
from ucl_dist.evaluation.knn import Bank, predict, unit_
from ucl_dist.evaluation.metrics import summarise
from ucl_dist.runtime.errors import RunError

PROTOCOLS = ("all_classes", "seen_classes", "within_task")


def has_task_networks(backbone: nn.Module) -> bool:
    """Whether each task is scored by a network of its own."""
    return hasattr(backbone, "for_task")


def score(
    backbone: nn.Module,
    encoding: Encoding,
    samples: Samples,
    seen: int,
    poll: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """A row of accuracies for each protocol, None where it is undefined, after `seen` tasks."""
    config = encoding.config
    ranks = encoding.ranks
    labels = samples.labels
    bank_ids, test_ids = (
        np.split(ids, np.searchsorted(samples.column_of(ids), np.arange(1, samples.columns)))
        for ids in (samples.bank, samples.test)
    )

    def embed(network: nn.Module, bank: np.ndarray, test: np.ndarray) -> tuple[Bank, Tensor]:
        share = encoding.embed_share(network, bank, poll)
        queries = encoding.embed(network, test, poll)
        if ranks.highest([int(not (share.norm().isfinite() and queries.norm().isfinite()))])[0]:
            raise RunError("The encoder's features are not finite, so it cannot be scored. Lower optimizer.lr.")
        return Bank(unit_(share), bank[ranks.rank :: ranks.size]), unit_(queries)

    def row(queries: Tensor, bank: Bank, tests: list[np.ndarray]) -> list[float]:
        guesses = predict(queries, bank, labels, config.eval.k, config.eval.temperature, ranks, poll)
        right = np.split(guesses == labels[np.concatenate(tests)], np.cumsum([len(ids) for ids in tests])[:-1])
        return [100 * int(column.sum()) / len(column) for column in right]

    scores: dict[str, Any] = dict.fromkeys(PROTOCOLS)
    if has_task_networks(backbone):
        scores["within_task"] = []
        for task, (own_bank, own_test) in enumerate(zip(bank_ids, test_ids, strict=True)):
            bank, queries = embed(backbone.for_task(task), own_bank, own_test)  # type: ignore[operator]
            scores["within_task"] += row(queries, bank, [own_test])
        return {**scores, "effective_rank": None}

    bank, queries = embed(backbone, samples.bank, samples.test)
    by_task = queries.split([len(ids) for ids in test_ids])
    scores["all_classes"] = row(queries, bank, test_ids)
    if samples.tasks_own_classes and not config.joint and seen:
        so_far = bank.between(0, bank_ids[seen - 1][-1])
        known = (
            scores["all_classes"]
            if seen == samples.columns
            else row(torch.cat(by_task[:seen]), so_far, test_ids[:seen])
        )
        scores["seen_classes"] = [*known, *[None] * (samples.columns - seen)]
    if samples.within_task:
        scores["within_task"] = [
            row(own, bank.between(ids[0], ids[-1]), [test])[0]
            for own, ids, test in zip(by_task, bank_ids, test_ids, strict=True)
        ]
    return {**scores, "effective_rank": effective_rank(queries)}


def effective_rank(features: Tensor) -> float:
    """exp of the entropy of the singular values (Roy and Vetterli). It falls to 1 as features collapse."""
    gram = torch.stack([rows.double().T @ rows.double() for rows in features.split(65536)]).sum(0).cpu()
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return float(torch.special.entr(singular / singular.sum().clamp(min=1e-30)).sum().exp())


def knn_results(evaluations: list[dict[str, Any]], config: Config, samples: Samples) -> dict[str, Any]:
    """The `knn` section of results.json. The first evaluation is the untrained encoder's."""
    untrained = evaluations[0]
    rows = [one for one in evaluations if one["row"] is not None]
    sequential = samples.tasks_own_classes and not config.joint
    # Where each task has a network of its own, there is no score over all classes, and nothing can be forgotten.
    can_forget = untrained["all_classes"] is not None
    results: dict[str, Any] = dict.fromkeys(PROTOCOLS)
    for name in PROTOCOLS:
        if rows[-1][name] is not None:
            # In the end every class has been seen, so that is the untrained score to compare with.
            before = untrained["all_classes" if name == "seen_classes" else name]
            results[name] = summarise([one[name] for one in rows], before, sequential, can_forget)
            results[name].update(k=config.eval.k, temperature=config.eval.temperature)
    return results
