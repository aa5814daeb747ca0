"""The linear probe on a share of the labels, as in SimCLR's semi-supervised evaluation but with frozen features."""

import math

import numpy as np

from ucl_dist.config import Options
from ucl_dist.config.section import Share
from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.protocols.protocol import Protocol


class FewLabelsOptions(Options):
    share: Share = 0.1
    """The share of each class in the bank whose labels are used, rounded up. All runs and seeds draw the same."""


class FewLabels(Protocol):
    """Logistic regression with C=1 on a share of {share} of the labels."""

    Options = FewLabelsOptions

    def score(self, features: Features) -> np.ndarray:
        classes = features.shuffled_classes("few labels")
        chosen = np.concatenate([ids[: math.ceil(round(self.options.share * len(ids), 6))] for ids in classes])
        return features.probe(features.test, features.share.among(chosen)) == features.test_labels


PROTOCOLS = {"few_labels": FewLabels}
