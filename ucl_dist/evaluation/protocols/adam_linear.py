"""The linear probe of Cignoni et al., 2025: Adam on unit features, until held-out images show no more gain."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ucl_dist.config import Options
from ucl_dist.config.section import Count
from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.protocols.protocol import Protocol
from ucl_dist.runtime.seeds import generator

HELD_OUT = 0.1  # of each class in the bank
BATCH = 256
EPOCHS = 100
FIRST_RATE = 0.05
LEAST_RATE = 1e-4
PATIENCE = 5  # epochs without a gain, after which the probe goes back to its best state and the rate falls
FALL = 3


class AdamLinear(Protocol):
    """The Adam probe on unit features, stopped on a tenth of the bank."""

    def score(self, features: Features) -> np.ndarray:
        return self._are_right(features, features.bank, features.test)

    def _are_right(self, features: Features, bank: Tensor, test: Tensor) -> np.ndarray:
        is_held_out = features.held_out(HELD_OUT)
        rng = generator(features.encoding.config.seed, "Adam probe")
        predict = partial(_predict, bank, features.bank_labels, is_held_out, test, rng)
        return features.encoding.ranks.on_main(predict) == features.test_labels


class MultiViewOptions(Options):
    views: Count = 16
    """The training views of an image whose features are averaged."""


class MultiView(AdamLinear):
    """The Adam probe on each image's mean feature over {views} training views."""

    Options = MultiViewOptions

    def score(self, features: Features) -> np.ndarray:
        bank = features.over_views(features.samples.bank, self.options.views)
        test = features.over_views(features.samples.test, self.options.views)
        return self._are_right(features, bank, test)


def _predict(
    bank: Tensor, labels: np.ndarray, is_held_out: np.ndarray, test: Tensor, rng: np.random.Generator
) -> np.ndarray:
    """Return a label for each test image. The probe is small, so the CPU trains it."""
    classes, targets = np.unique(labels, return_inverse=True)
    unit = F.normalize(bank.cpu(), dim=1)
    order = rng.permutation(np.flatnonzero(~is_held_out))
    size = min(BATCH, len(order))
    starts = range(0, len(order) - size + 1, size)  # as in their code, every epoch has the same whole batches
    batches = [(unit[order[i : i + size]], torch.tensor(targets[order[i : i + size]])) for i in starts]
    bound = unit.shape[1] ** -0.5
    start = torch.tensor(rng.uniform(-bound, bound, (len(classes), unit.shape[1] + 1)), dtype=unit.dtype)
    weights = fit(start, batches, unit[is_held_out], torch.tensor(targets[is_held_out]))
    return classes[_logits(weights, F.normalize(test.cpu(), dim=1)).argmax(1).numpy()]


@torch.enable_grad()
def fit(start: Tensor, batches: list[tuple[Tensor, Tensor]], held_out: Tensor, held_out_targets: Tensor) -> Tensor:
    """Return the weights that were best on the held-out images: [classes, width + 1], with the bias last."""
    weights = nn.Parameter(start.clone())
    adam = torch.optim.Adam([weights], FIRST_RATE, fused=True)
    [group] = adam.param_groups
    best = start
    most_right = -1
    waited = 0
    for _ in range(EPOCHS):
        for rows, targets in batches:
            F.cross_entropy(_logits(weights, rows), targets).backward()
            adam.step()
            adam.zero_grad()
        right = int((_logits(weights.detach(), held_out).argmax(1) == held_out_targets).sum())
        waited += 1
        if right > most_right:
            best = weights.detach().clone()
            most_right = right
            waited = 0
        if waited == PATIENCE:
            group["lr"] /= FALL
            if group["lr"] < LEAST_RATE:
                break
            weights.data.copy_(best)
            waited = 0
    return best


def _logits(weights: Tensor, features: Tensor) -> Tensor:
    return F.linear(features, weights[:, :-1], weights[:, -1])


PROTOCOLS = {"adam_linear": AdamLinear, "multi_view": MultiView}
