"""The linear probe with its L2 weight chosen on held-out images, as in the transfer tables of SimCLR and DINOv2."""

import numpy as np
import torch

from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.protocols.protocol import Protocol

HELD_OUT = 0.1  # of each class in the bank
FACTOR = 10**0.5  # between two values of C
MOST_STEPS = 12  # away from C = 1
PATIENCE = 2  # steps without a gain, after which the search in that direction ends


class TunedLinear(Protocol):
    """Logistic regression on raw features, with C chosen on a tenth of the bank and then fitted to all of it."""

    def score(self, features: Features) -> np.ndarray:
        is_held_out = features.held_out(HELD_OUT)
        fitted_on = features.share.among(features.samples.bank[~is_held_out])
        bank = features.bank
        held_out = bank[torch.tensor(is_held_out, device=bank.device)]

        def count_right(step: int) -> int:
            predicted = features.probe(held_out, fitted_on, FACTOR**step, standardise=False)
            return int((predicted == features.bank_labels[is_held_out]).sum())

        best = 0
        right = {best: count_right(best)}
        for direction in (-1, 1):
            step = direction
            while abs(step) <= MOST_STEPS and direction * (step - best) <= PATIENCE:
                right[step] = count_right(step)
                best = step if right[step] > right[best] else best
                step += direction
        predicted = features.probe(features.test, features.share, FACTOR**best, standardise=False)
        return predicted == features.test_labels


PROTOCOLS = {"tuned_linear": TunedLinear}
