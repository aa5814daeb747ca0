"""CaSSLe (Fini et al., 2022)."""

from torch import Tensor

from ucl_dist.engine.step import Step
from ucl_dist.strategies.distillation import Distillation


class CaSSLe(Distillation):
    """A predictor must recover the last task's embeddings from the present ones, by the objective's own loss."""

    def terms(self, step: Step, predicted: Tensor, old: Tensor) -> dict[str, Tensor]:
        return {"cassle": step.learner.objective.distill(predicted, old)}


STRATEGIES = {"cassle": CaSSLe}
