"""Weighted kNN among all classes, the classes so far and a task's own classes. Every run with labels has it."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ucl_dist.evaluation.change import packed
from ucl_dist.evaluation.features import Features, has_task_networks
from ucl_dist.evaluation.knn import Bank, predict, unit_
from ucl_dist.evaluation.protocols.protocol import RIGHT, Entries, Protocol, are_right, classify
from ucl_dist.evaluation.records import KNN
from ucl_dist.evaluation.unlabelled import effective_rank


class Neighbours(Protocol):
    """The k nearest labelled images vote. It normalises the bank in place, so it is the last protocol to run."""

    def entries(self, name: str, features: Features) -> Entries:
        samples = features.samples
        spec = features.encoding.config.eval
        ranks = features.encoding.ranks

        def vote(queries: Tensor, bank: Bank, voters: int) -> np.ndarray:
            return predict(queries, bank, samples.labels, min(spec.k, voters), spec.temperature, ranks, features.poll)

        entries: Entries = dict.fromkeys(KNN)
        tasks = np.unique(features.test_columns).tolist() if samples.within_task else []
        if has_task_networks(features.network) and samples.within_task:
            within = []
            for task in tasks:
                own = _of_task(features, task)
                queries, bank = _unit(own)
                within.append(vote(queries, bank, len(own.bank_labels)) == own.test_labels)
        else:
            queries, bank = _unit(features)
            entries |= classify(features, vote, queries, bank, ("all_classes", "seen_classes", "seen_matrix"))
            within = [are_right(features, vote, queries, bank, task, task + 1) for task in tasks]
        if within:
            right = np.concatenate(within)
            entries |= {"within_task": features.by_column(right), f"{RIGHT}within_task": packed(right)}
        return {**entries, "effective_rank": effective_rank(queries)}  # of the newest network, where there are several


def _unit(features: Features) -> tuple[Tensor, Bank]:
    unit_(features.share.features)
    return unit_(features.test.clone()), features.share


def _of_task(features: Features, task: int) -> Features:
    """Return the features that a task's own network gives of that task's images."""
    samples = features.samples
    own = replace(samples, bank=samples.by_column(samples.bank)[task], test=samples.by_column(samples.test)[task])
    network = features.network.for_task(task)  # type: ignore[operator]
    return Features(lambda: network, features.encoding, own, features.seen, poll=features.poll)


PROTOCOLS = {"knn": Neighbours}
