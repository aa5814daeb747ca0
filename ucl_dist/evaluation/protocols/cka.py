"""Linear centred kernel alignment (Kornblith et al., 2019) with the starting encoder."""

import torch
from torch import Tensor

from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.protocols.protocol import Protocol
from ucl_dist.evaluation.records import Row


def cka(x: Tensor, y: Tensor) -> float | None:
    """Return 100 |X'Y|^2 / (|X'X| |Y'Y|) of centred [images, width] features, or None if either is constant."""
    x, y = (rows.double() - rows.double().mean(0) for rows in (x, y))
    scale = float((x.T @ x).norm() * (y.T @ y).norm())
    return 100 * float((x.T @ y).square().sum()) / scale if scale > 0 else None


class CKA(Protocol):
    """Linear CKA with the starting encoder's features."""

    measure = "CKA"

    def score(self, features: Features) -> Row:
        columns = torch.tensor(features.test_columns, device=features.test.device)
        now = features.test
        before = features.start.test
        return [cka(now[columns == j], before[columns == j]) for j in range(features.samples.columns)]


PROTOCOLS = {"cka": CKA}
