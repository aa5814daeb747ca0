"""Dark Experience Replay (Buzzega et al., 2020), and Madaan et al.'s unsupervised form of it."""

import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config.schema import Options
from ucl_dist.config.section import Weight
from ucl_dist.config.views import Views
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import DefaultWeight, Strategy


class DEROptions(Options):
    weight: Weight | None = None
    """The weight of the penalty. Default: [suited to the objective](methods.md#do-the-strategies-act)."""


class DER(Strategy):
    """weight * MSE between a stored image's output now and when it arrived.

    The output is the backbone's features, or the logits of a supervised objective.
    """

    Options = DEROptions
    default_weight = DefaultWeight("der", 0.4)
    needs_memory = True
    needs_stream_rows = True
    order = 60
    stores_features = True
    revision = 2

    def __init__(self, options: DEROptions, learner: Learner) -> None:
        super().__init__(options, learner)
        views = learner.config.views
        self.weak = Views(
            count=1,
            area=(0.08, 1),
            interpolation="bicubic",
            jitter=0,
            grayscale=0,
            mean=views.mean,
            std=views.std,
        )

    def plan(self, step: Step) -> None:
        if len(step.recalled.ids) > 1:  # BatchNorm needs two
            step.crops["der"] = Crops(step.recalled.ids, self.weak, "der")

    def acts(self, step: Step) -> bool:
        return "der" in step.crops and super().acts(step)

    def loss(self, step: Step) -> dict[str, Tensor]:
        objective = step.learner.objective
        outputs = step.embeddings if objective.supervised else step.features["main"]
        step.memory.store("der", outputs[: len(step.arrivals), 0])
        if "der" not in step.crops:
            return {}
        now = objective.projector(step.features["der"]) if objective.supervised else step.features["der"]
        return {"der": self.options.weight * F.mse_loss(now[:, 0], step.memory.stored("der", step.recalled.slots))}


STRATEGIES = {"der": DER}
