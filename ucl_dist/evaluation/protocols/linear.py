"""The linear probe, on the features of unaugmented images."""

import numpy as np
from torch import Tensor

from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.knn import Bank
from ucl_dist.evaluation.protocols.protocol import Entries, Protocol, classify


class Linear(Protocol):
    """Logistic regression with C=1."""

    def entries(self, name: str, features: Features) -> Entries:
        def probe(queries: Tensor, bank: Bank, voters: int) -> np.ndarray:
            return features.probe(queries, bank)

        return classify(features, probe, features.test, features.share, (name, f"{name}_seen", f"{name}_seen_matrix"))


PROTOCOLS = {"linear": Linear}
