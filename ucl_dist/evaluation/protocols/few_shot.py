"""MIEB's few-shot probe (Xiao et al., 2025): logistic regression on raw features, over several draws of labels."""

import numpy as np

from ucl_dist.config import Options
from ucl_dist.config.section import Count
from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.protocols.protocol import Protocol
from ucl_dist.evaluation.records import Row


class FewShotOptions(Options):
    shots: Count = 16
    """The labelled images of a class in one draw, or all of a smaller class."""
    draws: Count = 5
    """Draws whose accuracies are averaged. They share no image while the bank has enough."""


class FewShot(Protocol):
    """Logistic regression with C=1 on the raw features of {shots} images a class, as the mean of {draws} draws."""

    Options = FewShotOptions

    def score(self, features: Features) -> Row:
        shots = self.options.shots
        classes = features.shuffled_classes("few shot", features.encoding.config.seed)
        right = []
        for draw in range(self.options.draws):
            chosen = np.concatenate([np.roll(ids, -draw * shots)[:shots] for ids in classes])
            predicted = features.probe(features.test, features.share.among(chosen), standardise=False)
            right.append(predicted == features.test_labels)
        return features.by_column(np.mean(right, axis=0))


PROTOCOLS = {"few_shot": FewShot}
