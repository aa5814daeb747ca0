"""Scoring an encoder under each protocol."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.data.samples import Samples
from ucl_dist.engine.encoding import Encoding
from ucl_dist.evaluation import linear
from ucl_dist.evaluation.change import packed
from ucl_dist.evaluation.knn import Bank, predict, unit_
from ucl_dist.evaluation.metrics import LINEAR, PROTOCOLS, headline
from ucl_dist.runtime.errors import RunError

Classifier = Callable[[Tensor, Bank, int], np.ndarray]  # from queries, this rank's share of a bank, and its whole size


def has_task_networks(backbone: nn.Module) -> bool:
    """Whether each task may be scored by a network of its own."""
    return hasattr(backbone, "for_task")


def check_finite(encoding: Encoding, *features: Tensor) -> None:
    if encoding.ranks.all_max([int(not all(one.norm().isfinite() for one in features))])[0]:
        raise RunError("The encoder's features are not finite, so it cannot be scored. Lower optimizer.lr.")


def score(
    backbone: nn.Module,
    encoding: Encoding,
    samples: Samples,
    seen: int,
    poll: Callable[[], None] = lambda: None,
    is_start: bool = False,
) -> dict[str, Any]:
    """A row of accuracies for each protocol, None where it is undefined, after `seen` tasks.

    `right` tells which images the headline protocol gets right. The start is also scored on each task's classes so far.
    """
    config = encoding.config
    ranks = encoding.ranks
    labels = samples.labels
    test_ids = samples.by_column(samples.test)
    bank_ids = samples.by_column(samples.bank)
    edges = np.cumsum([0, *map(len, test_ids)])
    right: dict[str, np.ndarray] = {}
    scores: dict[str, Any] = dict.fromkeys(PROTOCOLS)

    def embed(network: nn.Module, bank: np.ndarray, test: np.ndarray) -> tuple[Bank, Tensor]:
        share = encoding.embed_share(network, bank, poll)
        queries = encoding.embed(network, test, poll)
        check_finite(encoding, share, queries)
        return Bank(share, bank[ranks.rank :: ranks.size]), queries

    def vote(queries: Tensor, bank: Bank, voters: int) -> np.ndarray:
        return predict(queries, bank, labels, min(config.eval.k, voters), config.eval.temperature, ranks, poll)

    def probe(queries: Tensor, bank: Bank, voters: int) -> np.ndarray:
        return linear.predict(queries, bank, labels, ranks, poll)

    def are_right(classify: Classifier, first: int, stop: int) -> np.ndarray:
        """For the test images of these columns, among the bank's of the same."""
        voters = np.concatenate(bank_ids[first:stop])
        rows = slice(edges[first], edges[stop])
        if rows.start == rows.stop:
            return np.zeros(0, bool)
        return classify(queries[rows], bank.between(voters[0], voters[-1]), len(voters)) == labels[samples.test[rows]]

    def row(right: np.ndarray, columns: int = samples.columns) -> list[float | None]:
        """Of the first columns. One without test images has no score."""
        counts = np.diff(np.cumsum([0, *right])[edges[: columns + 1]]).tolist()
        scores = [100 * count / len(ids) if len(ids) else None for count, ids in zip(counts, test_ids, strict=False)]
        return [*scores, *[None] * (samples.columns - columns)]

    def among_all(classify: Classifier, name: str, so_far: str, matrix: str) -> None:
        """The last two name the scores among the classes so far, where there are such."""

        def seen_row(tasks: int) -> list[float | None]:
            return row(right[name] if tasks >= samples.columns else are_right(classify, 0, tasks), tasks)

        right[name] = are_right(classify, 0, samples.columns)
        if samples.tasks_own_classes and not config.joint:
            scores[so_far] = seen_row(seen) if seen else None
            if is_start:
                scores[matrix] = [seen_row(task + 1) for task in range(samples.columns)]

    tasks = [task for task in range(samples.columns) if len(test_ids[task])] if samples.within_task else []
    within = []
    if has_task_networks(backbone) and samples.within_task:
        for task in tasks:
            bank, queries = embed(backbone.for_task(task), bank_ids[task], test_ids[task])  # type: ignore[operator]
            unit_(bank.features)
            within.append(vote(unit_(queries), bank, len(bank_ids[task])) == labels[test_ids[task]])
    else:
        bank, queries = embed(backbone, samples.bank, samples.test)
        if config.eval.linear:
            among_all(probe, LINEAR, "linear_seen", "linear_seen_matrix")
        unit_(bank.features)
        unit_(queries)
        among_all(vote, "all_classes", "seen_classes", "seen_matrix")
        within = [are_right(vote, task, task + 1) for task in tasks]
    scores["effective_rank"] = effective_rank(queries)  # of the newest network, where there are several
    if within:
        right["within_task"] = np.concatenate(within)
    scores.update((name, row(one)) for name, one in right.items())
    return {**scores, "right": packed(right[headline(config.eval.headline, scores) or ""])}


def effective_rank(features: Tensor) -> float:
    """exp of the entropy of the singular values (Roy and Vetterli). It falls to 1 as features collapse."""
    gram = torch.stack([rows.double().T @ rows.double() for rows in features.split(65536)]).sum(0).cpu()
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return float(torch.special.entr(singular / singular.sum().clamp(min=1e-30)).sum().exp())
