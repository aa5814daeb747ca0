"""The interface of an objective: a projector, and a loss on the whole step's embeddings."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.usage import PROJECTOR
from ucl_dist.data.views.draws import Draws
from ucl_dist.engine.hooks import Hooks
from ucl_dist.engine.learner import Learner
from ucl_dist.models.heads import Head


class NoHead(Head):
    """A projector without layers, so that the embeddings are the features."""

    def __init__(self, width: int) -> None:
        nn.Module.__init__(self)
        self.layers = nn.Sequential()
        self.bn_views = None
        self.width = width

    def forward(self, features: Tensor) -> Tensor:
        return features


class Objective(Hooks):
    """A subclass may set `projector`, and defines `loss`, which reads `step.embeddings`: [images, views, dim]."""

    views: ClassVar[tuple[int, int | None]] = (2, 2)  # the fewest and the most that it takes
    supervised: ClassVar[bool] = False  # only then may it call `step.labels`
    contrasts: ClassVar[bool] = False  # its loss is InfoNCE between all views, at its option `temperature`
    probe_rate: ClassVar[float] = 0.3  # for CaSSLe's linear evaluation, as in its scripts
    per_image: ClassVar[bool] = False  # one image alone has a meaningful loss

    # The norm of its gradient in the backbone, as a multiple of SimSiam's. Strategies' default weights follow from it.
    gradient_scale: ClassVar[float] = 1
    weights: ClassVar[dict[str, float]] = {}  # those of them that were chosen otherwise
    reads: ClassVar[tuple[str, ...] | None] = PROJECTOR

    def __init__(self, options: Any, learner: Learner) -> None:
        super().__init__(options, learner)
        self.projector: Head = NoHead(learner.width)

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        fewest, most = cls.views
        if not fewest <= config.views.count <= (most or config.views.count):
            return (
                f"it takes {fewest}{'' if most == fewest else ' or more'} views, and views.count={config.views.count}"
            )
        if cls.supervised and config.data.labelled:
            return "it needs labels, and with data.labelled the training images have none"
        return None

    @classmethod
    def title(cls, config: Config, strategies: dict[str, Any]) -> str:
        """Return the method's name in folders and tables, given the classes of its strategies."""
        return "+".join([config.objective.name, *strategies])

    @classmethod
    def weight_of(cls, term: str, usual: float, power: int, options: Any) -> float:
        """Return the default weight of a strategy's term. The arguments are its `DefaultWeight`, and these options."""
        return cls.weights.get(term, float(f"{usual * cls.gradient_scale**power:.12g}"))

    def encode(self, backbone: nn.Module, crops: Tensor, draws: Draws) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the features of some of a step's crops, and by name any numbers for `step.per_crop`, each [crops].

        It runs where those crops are, perhaps more than once. So it treats each crop by itself, and changes no state.
        """
        return backbone(crops), {}

    @classmethod
    def has_own_pass(cls) -> bool:
        return cls.encode is not Objective.encode

    def distance(self, a: Tensor, b: Tensor) -> Tensor:
        """Return the distance between the paired rows of two [images, views, dim], on average."""
        return 2 - 2 * F.cosine_similarity(a, b, dim=-1).mean()

    def distill(self, predicted: Tensor, target: Tensor) -> Tensor:
        """Return how far predicted embeddings are from the old model's. Both are [images, views, dim]."""
        return self.distance(predicted, target)
