"""What can be said of an encoder without labels."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.engine.encoding import Encoding
from ucl_dist.evaluation.features import check_finite
from ucl_dist.evaluation.knn import unit_
from ucl_dist.evaluation.records import Measured
from ucl_dist.runtime.seeds import generator

IMAGES = 1000
NEIGHBOURS = 10


def describe(
    backbone: nn.Module, start: nn.Module, encoding: Encoding, ids: np.ndarray, poll: Callable[[], None] = lambda: None
) -> Measured:
    """Measure rank and drift on some of one task's images, so that no earlier task's are needed."""
    ids = np.sort(generator(0, "drift").permutation(ids)[:IMAGES])
    now, before = (encoding.embed(network, ids, poll) for network in (backbone, start))
    check_finite(encoding, now)
    return {
        "all_classes": None,
        "seen_classes": None,
        "within_task": None,
        "effective_rank": effective_rank(unit_(now)),
        "starting_rank": effective_rank(unit_(before)),
        "drift": drift(now, before),
    }


def effective_rank(features: Tensor) -> float:
    """Return exp of the entropy of the singular values (Roy and Vetterli). It falls to 1 as features collapse."""
    gram = torch.stack([rows.double().T @ rows.double() for rows in features.split(65536)]).sum(0).cpu()
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return float(torch.special.entr(singular / singular.sum().clamp(min=1e-30)).sum().exp())


def drift(now: Tensor, before: Tensor) -> float | None:
    """The percentage of an image's nearest neighbours at the start that are so no longer. Rows are unit."""
    count = min(NEIGHBOURS, (len(now) - 1) // 2)
    if count < 1:
        return None
    cosines = [(rows @ rows.T).float().fill_diagonal_(-torch.inf) for rows in (now, before)]
    new, old = (one.argsort(dim=1, descending=True, stable=True)[:, :count] for one in cosines)
    return 100 * (1 - int((new[:, :, None] == old[:, None]).sum()) / new.numel())
