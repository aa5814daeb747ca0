"""An encoder's features of the labelled images, which all protocols share."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.data.samples import Samples
from ucl_dist.engine.encoding import Encoding
from ucl_dist.evaluation.knn import Bank
from ucl_dist.evaluation.records import Row
from ucl_dist.runtime.errors import RunError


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
