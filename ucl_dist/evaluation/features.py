"""An encoder's features of the labelled images, which all protocols share."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.data.samples import Samples, by_class
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.embedder import evaluating, tensor_cores
from ucl_dist.engine.encoding import Encoding
from ucl_dist.evaluation import logistic
from ucl_dist.evaluation.knn import Bank
from ucl_dist.evaluation.records import Row
from ucl_dist.runtime.console import progress_lines
from ucl_dist.runtime.errors import RunError, UserError

VIEWS_AT_ONCE = 256  # over all ranks. It decides the draws, so it follows neither eval.batch nor their number


def has_task_networks(backbone: nn.Module) -> bool:
    """Return whether each task may be scored by a network of its own."""
    return hasattr(backbone, "for_task")


def check_finite(encoding: Encoding, features: Tensor) -> Tensor:
    if encoding.ranks.all_max([int(not features.norm().isfinite())])[0]:
        raise RunError("The encoder's features are not finite, so it cannot be scored. Lower optimizer.lr.")
    return features


class Features:
    """Each image is encoded once, when a protocol first asks for it. Tensors are [images, width], and read-only.

    `seen` is the number of tasks that the encoder has learned, and `start` the features of the run's starting encoder.
    """

    scratch: Path  # a file in which a long protocol may keep its state until it has finished

    def __init__(
        self,
        load: Callable[[], nn.Module],
        encoding: Encoding,
        samples: Samples,
        seen: int,
        start: "Features | None" = None,
        poll: Callable[[], None] = lambda: None,
    ) -> None:
        self._load = load
        self._start = start
        self.encoding = encoding
        self.samples = samples
        self.seen = seen
        self.poll = poll
        self.test_labels = samples.labels[samples.test]
        self.bank_labels = samples.labels[samples.bank]
        self.test_columns = samples.column_of(samples.test)

    @property
    def start(self) -> "Features":
        return self._start or self

    @cached_property
    def network(self) -> nn.Module:
        return self._load()

    @cached_property
    def test(self) -> Tensor:
        return check_finite(self.encoding, self.encoding.embed(self.network, self.samples.test, self.poll))

    @cached_property
    def share(self) -> Bank:
        """Return this rank's part of the bank, for protocols that are written for several ranks."""
        ranks = self.encoding.ranks
        features = self.encoding.embed_share(self.network, self.samples.bank, self.poll)
        return Bank(check_finite(self.encoding, features), self.samples.bank[ranks.rank :: ranks.size])

    @property
    def bank(self) -> Tensor:
        """Return the features of all labelled training images."""
        ranks = self.encoding.ranks
        shares = [self.samples.bank[rank :: ranks.size] for rank in range(ranks.size)]
        gathered = ranks.gather(self.share.features, [len(share) for share in shares])
        return gathered[torch.tensor(np.argsort(np.concatenate(shares)), device=gathered.device)]

    @torch.no_grad()
    def over_views(self, ids: np.ndarray, count: int) -> Tensor:
        """Return each image's mean feature over that many views like the first of training, in its precision."""
        encoding = self.encoding
        config = encoding.config
        views = config.views.spans(config.data.size)[0].views.model_copy(update={"count": count})
        size = math.ceil(VIEWS_AT_ONCE / count)
        means = []
        advance = progress_lines("Encoding views", len(ids))
        with evaluating(self.network), tensor_cores():
            for start in range(0, len(ids), size):
                self.poll()
                some = ids[start : start + size]
                batch = encoding.batch([Crops(some, views, "scoring")], int(some[0]))
                encoding.pixels.prefetch(ids[start + size : start + 2 * size])
                means += [features.mean(1) for features in encoding.features(batch, self.network)]
                advance(len(some))
        return check_finite(encoding, torch.cat(means))

    def shuffled_classes(self, purpose: str, seed: int = 0) -> list[np.ndarray]:
        """Return the bank's ids, class by class, each class in a random order."""
        samples = self.samples
        return by_class(samples.bank, samples.labels, samples.tasks, samples.classes, seed, purpose)

    def held_out(self, share: float) -> np.ndarray:
        """Say for each image of the bank whether it is in this share of its class. All runs hold out the same."""
        chosen = [ids[: round(share * len(ids))] for ids in self.shuffled_classes("held out")]
        if not any(map(len, chosen)):
            raise UserError(f"This protocol holds out {share:.0%} of each class in the bank, and all are too small.")
        return np.isin(self.samples.bank, np.concatenate(chosen))

    def probe(self, queries: Tensor, bank: Bank, c: float = 1.0, standardise: bool = True) -> np.ndarray:
        """Return the labels that logistic regression gives the queries. `bank` is `share`, or a part of it."""
        return logistic.predict(queries, bank, self.samples.labels, self.encoding.ranks, self.poll, c, standardise)

    def release(self, load: Callable[[], nn.Module]) -> None:
        """Free all but the test images' features. If the network is needed again, `load` gives it."""
        self._load = load
        for name in ("network", "share"):
            vars(self).pop(name, None)

    def by_column(self, right: np.ndarray, among: np.ndarray | slice = slice(None)) -> Row:
        """Return the percentage that is right in each column. `right` is of the test images that `among` picks."""
        columns = self.test_columns[among]
        counts = np.bincount(columns, minlength=self.samples.columns).tolist()
        sums = np.bincount(columns, right, self.samples.columns).tolist()
        return [100 * total / count if count else None for total, count in zip(sums, counts, strict=True)]
