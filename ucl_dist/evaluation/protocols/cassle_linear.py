"""CaSSLe's linear evaluation: SGD on the frozen backbone's features of augmented images."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ucl_dist.config import Options
from ucl_dist.config.section import Count, Positive
from ucl_dist.config.views import Views
from ucl_dist.data.samples import Samples
from ucl_dist.data.views.pixels import upload
from ucl_dist.engine import checkpoints
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.embedder import evaluating, tensor_cores
from ucl_dist.engine.encoding import Encoding
from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.protocols.protocol import Protocol
from ucl_dist.evaluation.records import Keys
from ucl_dist.runtime.console import progress
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.seeds import generator
from ucl_dist.runtime.storage import Pace

BATCH = 256
MOMENTUM = 0.9
FALLS = (0.6, 0.8)  # after these shares of the epochs, the rate falls tenfold


class CaSSLeOptions(Options):
    lr: Positive | None = None
    """The rate. Default: CaSSLe's for the run's objective."""
    epochs: Count = 100
    """Passes over the bank."""


class CaSSLeLinear(Protocol):
    """{epochs} epochs of SGD at {lr} on augmented images."""

    Options = CaSSLeOptions

    def __init__(self, options: CaSSLeOptions, objective: Any) -> None:
        super().__init__(options.model_copy(update={"lr": options.lr or objective.probe_rate}), objective)

    @property
    def setting(self) -> Keys:
        """The rate is left out, since each objective has its own."""
        return {"epochs": self.options.epochs}

    def score(self, features: Features) -> np.ndarray:
        return _predict(features, self.options.lr, self.options.epochs) == features.test_labels


def _predict(features: Features, lr: float, epochs: int) -> np.ndarray:
    """Return the test images' labels. It takes hours on ImageNet, so it keeps its state, and goes on from there."""
    encoding = features.encoding
    samples = features.samples
    saved = features.scratch
    ranks = encoding.ranks
    test = features.test
    state = test.new_zeros(2, test.shape[1] + 1, len(samples.classes))  # the weights, bias last, and their momentum
    done = 0
    stored = ranks.on_main(lambda: checkpoints.read(saved) if saved.exists() else None)
    if stored:
        state.copy_(stored[0]["state"])
        done = stored[1]["epochs"]
    pace = Pace()
    with progress("CaSSLe's probe", epochs, done) as advance:
        for epoch in range(done, epochs):
            rate = lr * 0.1 ** sum(epoch >= round(share * epochs, 6) for share in FALLS)
            with evaluating(features.network):
                for rows, labels in _batches(features.network, encoding, samples, epoch):
                    features.poll()
                    _step(state, rows, labels, rate)
            ranks.on_main(partial(_keep, state, epoch + 1, saved, pace))
            advance(1)
    return ranks.from_main(_logits(state[0], test).argmax(1)).cpu().numpy()


def _batches(backbone: nn.Module, encoding: Encoding, samples: Samples, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Each rank encodes its share of a batch, and all get the whole."""
    config = encoding.config
    ranks = encoding.ranks
    views = Views(count=1, area=(0.08, 1), jitter=0, grayscale=0, mean=config.views.mean, std=config.views.std)
    order = generator(config.seed, "probe", epoch).permutation(samples.bank)
    count = math.ceil(len(order) / BATCH)
    for number in range(count):
        ids, upcoming = (order[start * BATCH :][:BATCH] for start in (number, number + 1))
        batch = encoding.batch([Crops(ids, views, "probe")], epoch * count + number)
        encoding.pixels.prefetch(np.array_split(upcoming, ranks.size)[ranks.rank])
        with torch.no_grad(), tensor_cores():
            [features] = encoding.features(batch, backbone)
        yield features[:, 0], upload(samples.labels[ids], ranks.device)


def _logits(weights: Tensor, features: Tensor) -> Tensor:
    return torch.addmm(weights[-1], features, weights[:-1])


def _step(state: Tensor, features: Tensor, labels: Tensor, lr: float) -> None:
    weights, momentum = state
    leaf = weights.detach().requires_grad_()
    [gradient] = torch.autograd.grad(F.cross_entropy(_logits(leaf, features), labels), leaf)
    weights.sub_(momentum.mul_(MOMENTUM).add_(gradient), alpha=lr)


def _keep(state: Tensor, epochs: int, saved: Path, pace: Pace) -> None:
    if not state.isfinite().all():
        raise UserError("CaSSLe's probe is not finite. Lower its rate.")
    if pace.is_due:
        with pace.saving():
            checkpoints.write_encoder(saved, {"state": state}, {"epochs": epochs})


PROTOCOLS = {"cassle_linear": CaSSLeLinear}
