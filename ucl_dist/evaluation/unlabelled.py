"""What can be said of an encoder without labels."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.engine.encoding import Encoding
from ucl_dist.evaluation.knn import unit_
from ucl_dist.evaluation.scorer import PROTOCOLS, check_finite, effective_rank
from ucl_dist.runtime.seeds import generator

IMAGES = 1000
NEIGHBOURS = 10


def describe(
    backbone: nn.Module, start: nn.Module, encoding: Encoding, ids: np.ndarray, poll: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """On some of one task's images, so that no earlier task's are needed."""
    ids = np.sort(generator(0, "drift").permutation(ids)[:IMAGES])
    now, before = (encoding.embed(network, ids, poll) for network in (backbone, start))
    check_finite(encoding, now)
    ranks = {"effective_rank": effective_rank(unit_(now)), "starting_rank": effective_rank(unit_(before))}
    return {**dict.fromkeys(PROTOCOLS), **ranks, "drift": drift(now, before)}


def drift(now: Tensor, before: Tensor) -> float | None:
    """The percentage of an image's nearest neighbours at the start that are so no longer. Rows are unit."""
    count = min(NEIGHBOURS, (len(now) - 1) // 2)
    if count < 1:
        return None
    cosines = [(rows @ rows.T).float().fill_diagonal_(-torch.inf) for rows in (now, before)]
    new, old = (one.argsort(dim=1, descending=True, stable=True)[:, :count] for one in cosines)
    return 100 * (1 - int((new[:, :, None] == old[:, None]).sum()) / new.numel())
