"""Weighted kNN over a bank that is split across ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.engine.ranks import Ranks

QUERIES = 1024
BANK_ROWS = 32768  # similarities are held for this many of each at a time


@dataclass(frozen=True)
class Bank:
    """This rank's share of the labelled images that vote."""

    features: Tensor  # unit rows
    ids: np.ndarray  # ascending

    def between(self, first: int, last: int) -> "Bank":
        """Return the share with ids from `first` to `last`, without a copy."""
        start, stop = np.searchsorted(self.ids, [first, last + 1])
        return Bank(self.features[start:stop], self.ids[start:stop])

    def among(self, ids: np.ndarray) -> "Bank":
        """Return the part of the share that has one of these ids."""
        is_chosen = np.isin(self.ids, ids)
        return Bank(self.features[torch.tensor(is_chosen, device=self.features.device)], self.ids[is_chosen])


def predict(
    queries: Tensor,
    bank: Bank,
    labels: np.ndarray,
    k: int,
    temperature: float,
    ranks: Ranks,
    poll: Callable[[], None] = lambda: None,
) -> np.ndarray:
    """Return the label with the largest sum of exp(cosine / temperature) among each unit query's k nearest.

    All ranks pass the same queries. `labels` is by id. Of equally near images, lower ids come first.
    """
    ids = torch.tensor(bank.ids, device=queries.device)
    classes = int(labels.max()) + 1
    # One buffer for all products: fresh ones leave gaps in the host's heap, several times their size in all.
    buffer = queries.new_empty(min(len(queries), QUERIES) * min(len(ids), BANK_ROWS))
    predictions = []
    for chunk in queries.split(QUERIES):
        poll()
        cosines, neighbours = _nearest(chunk, bank.features, ids, k, buffer)
        if ranks.size > 1:
            shares = [ranks.gather(x[None], [1] * ranks.size).transpose(0, 1).flatten(1) for x in (cosines, neighbours)]
            cosines, neighbours = _best(shares[0], shares[1], k)
        cosines = cosines.cpu().double()
        votes = torch.zeros(len(chunk), classes, dtype=torch.float64)
        weights = ((cosines - cosines.amax(1, keepdim=True)) / temperature).exp()  # padding weighs nothing
        votes.scatter_add_(1, torch.from_numpy(labels[neighbours.cpu().numpy()].clip(min=0)), weights)
        predictions.append(votes.argmax(1).numpy())
    return np.concatenate(predictions)


def _nearest(queries: Tensor, features: Tensor, ids: Tensor, k: int, buffer: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and ids, [queries, k], padded with -inf. Rounding to fp32 makes copies of an image tie."""
    cosines = queries.new_full((len(queries), k), -torch.inf, dtype=torch.float32)
    neighbours = ids.new_zeros(len(queries), k)
    for rows, row_ids in zip(features.split(BANK_ROWS), ids.split(BANK_ROWS), strict=True):
        block = buffer[: len(queries) * len(rows)].view(len(queries), len(rows))
        block = torch.mm(queries, rows.T, out=block).float()
        values, columns = block.topk(min(k + 1, len(rows)))
        if len(rows) > k:
            tied = (values[:, k - 1] == values[:, k]).nonzero()[:, 0]
            for some in tied.split(128):  # `topk` breaks ties as it likes
                columns[some] = block[some].argsort(dim=1, descending=True, stable=True)[:, : k + 1]
        cosines, neighbours = _best(torch.cat([cosines, values], 1), torch.cat([neighbours, row_ids[columns]], 1), k)
    return cosines, neighbours


def _best(cosines: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    ids, by_id = ids.sort(dim=1)
    cosines, order = cosines.gather(1, by_id).sort(dim=1, descending=True, stable=True)
    return cosines[:, :k], ids.gather(1, order[:, :k])


def unit_(features: Tensor) -> Tensor:
    """Normalise the rows in place, since a bank may fill most of the device."""
    return F.normalize(features, dim=1, out=features)
