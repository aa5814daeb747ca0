"""Logistic regression on standardised or raw features, over a bank that is split across ranks.

It minimises C sum_i cross_entropy(W x_i + b, y_i) + |W|^2 / 2, as scikit-learn does. That has one minimum, so
the answer depends neither on the solver's way there nor on the ranks. Only a small bank is copied.
"""

import logging
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.engine.ranks import Ranks
from ucl_dist.evaluation.knn import Bank
from ucl_dist.evaluation.lbfgs import minimise

log = logging.getLogger(__name__)

ROWS = 8192  # of the bank at a time
KEPT_BYTES = 2**28  # a share up to this size is standardised once, and a larger one again in each step
TOLERANCE = 1e-5  # for the norm of the mean loss's gradient, in the solver's variables
ITERATIONS = 3000


def predict(
    queries: Tensor,
    bank: Bank,
    labels: np.ndarray,
    ranks: Ranks,
    poll: Callable[[], None] = lambda: None,
    c: float = 1.0,
    standardise: bool = True,
) -> np.ndarray:
    """Return a label of the bank's for each query. All ranks pass the same queries. `labels` is by id."""
    problem = _Problem(bank, labels, ranks, poll, c, standardise)
    weights = _solve(problem, ranks).to(queries.dtype)
    chosen = [(problem.standardised(rows) @ weights[:-1] + weights[-1]).argmax(1) for rows in queries.split(ROWS)]
    return problem.classes[ranks.from_main(torch.cat(chosen)).cpu().numpy()]


class _Problem:
    """The loss over all ranks' shares. Weights are [width + 1, classes] in fp64, with the bias last."""

    def __init__(
        self, bank: Bank, labels: np.ndarray, ranks: Ranks, poll: Callable[[], None], c: float, standardise: bool
    ) -> None:
        self._features = bank.features
        self._ranks = ranks
        self._poll = poll
        counts = np.bincount(labels[bank.ids], minlength=labels.max() + 1)
        counts = ranks.sum_(torch.tensor(counts, device=ranks.device)).cpu().numpy()
        self.classes = np.flatnonzero(counts)
        self.count = int(counts.sum())
        self._targets = torch.tensor(np.searchsorted(self.classes, labels[bank.ids]), device=ranks.device)
        # scikit-learn gives two classes one vector of weights, which is the difference of these two.
        self.penalty = (2 if len(self.classes) == 2 else 1) / (c * self.count)

        mean = self._mean(rows.double().sum(0) for rows in self._features.split(ROWS))
        deviation = self._mean((rows - mean).square().sum(0) for rows in self._features.split(ROWS)).sqrt()
        is_constant = deviation <= 10 * torch.finfo(self._features.dtype).eps * mean.abs()
        self._centre = mean.to(self._features.dtype)
        self._scale = torch.where(is_constant, 0, 1 / deviation).to(self._features.dtype)
        if not standardise:  # the same problem as on raw features, in units that suit the solver
            spread = deviation.square().mean().sqrt().clamp(min=torch.finfo(self._features.dtype).eps)
            self._scale.fill_(1 / spread)
            self.penalty /= float(spread) ** 2
        self._kept: list[Tensor] = []
        if self._features.nbytes <= KEPT_BYTES:
            self._kept = list(self._chunks())

    def standardised(self, rows: Tensor) -> Tensor:
        return (rows - self._centre).mul_(self._scale)

    def correlation(self) -> Tensor:
        return self._mean(rows.T @ rows for rows in self._chunks())

    def zeros(self) -> Tensor:
        return self._features.new_zeros(len(self._centre) + 1, len(self.classes), dtype=torch.float64)

    def loss_and_gradient(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Work them out for the main rank's `weights`."""
        self._poll()
        weights = self._ranks.from_main(weights)
        rounded = weights.to(self._features.dtype)
        loss = weights.new_zeros(())
        gradient = self.zeros()
        for rows, targets in zip(self._chunks(), self._targets.split(ROWS), strict=True):
            log_p = torch.addmm(rounded[-1], rows, rounded[:-1]).log_softmax(1)
            loss -= log_p.gather(1, targets[:, None]).double().sum()
            errors = log_p.exp_().scatter_add_(1, targets[:, None], rows.new_full((len(rows), 1), -1))
            gradient[:-1] += rows.T @ errors
            gradient[-1] += errors.sum(0)
        loss, gradient = (self._ranks.sum_(total) / self.count for total in (loss, gradient))
        gradient[:-1] += self.penalty * weights[:-1]
        return loss + self.penalty / 2 * weights[:-1].square().sum(), gradient

    def _chunks(self) -> Iterable[Tensor]:
        return self._kept or map(self.standardised, self._features.split(ROWS))

    def _mean(self, sums: Iterator[Tensor]) -> Tensor:
        total = next(sums).double()
        for one in sums:
            total += one
        return self._ranks.sum_(total) / self.count


def _solve(problem: _Problem, ranks: Ranks) -> Tensor:
    """L-BFGS compares floats, so the main rank runs it. The others work out their share whenever it asks."""
    correlation = problem.correlation()
    if not ranks.is_main:
        while ranks.all_max([0])[0]:
            problem.loss_and_gradient(problem.zeros())
        return problem.zeros()

    basis = _whitening(correlation, problem)

    def evaluate(variables: Tensor) -> tuple[Tensor, Tensor]:
        ranks.all_max([1])
        loss, gradient = problem.loss_and_gradient(basis @ variables)
        return loss, basis.T @ gradient

    variables, has_converged = minimise(evaluate, problem.zeros(), TOLERANCE, ITERATIONS)
    ranks.all_max([0])
    if not has_converged:
        log.warning("The linear probe has not quite converged, so its score may be a little off.")
    return basis @ variables


def _whitening(correlation: Tensor, problem: _Problem) -> Tensor:
    """Return a basis for the weights in which the loss is nearly round, so that the solver needs far fewer steps."""
    curvature = 0.01 / len(problem.classes)  # of the cross-entropy in one logit, roughly
    with_bias = F.pad(correlation.cpu(), (0, 1, 0, 1))
    diagonal = with_bias.diagonal()
    diagonal[diagonal == 0] = 1  # the bias, and any constant feature
    variances, directions = torch.linalg.eigh(with_bias)
    return (directions * (curvature * variances.clamp(min=0) + problem.penalty).rsqrt()).to(correlation.device)
