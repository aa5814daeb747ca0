"""A teacher: frozen copies of the backbone and of any heads, which stay as they are or follow the learner."""

import math
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from ucl_dist.engine.hooks import frozen_copy
from ucl_dist.models.backbones import structure

if TYPE_CHECKING:
    from ucl_dist.engine.step import Step


class Teacher:
    """Copies the `networks`, of which the first is the backbone. `holder` keeps each under its name, and so saves it.

    A teacher that `follows` is copied again whenever a method changes the backbone's layers. With `statistics`, its
    running statistics are its `own`, which its passes move, or the `learner`'s, or `averaged` like its weights, or
    those that it was `copied` with.
    """

    def __init__(
        self,
        holder: nn.Module,
        /,
        follows: bool = False,
        statistics: Literal["own", "learner", "averaged", "copied"] = "learner",
        **networks: nn.Module,
    ) -> None:
        self._holder = holder
        self._students = networks
        self._follows = follows
        self._statistics = statistics
        for name, network in networks.items():
            holder.add_module(name, frozen_copy(network))

    @property
    def networks(self) -> list[nn.Module]:
        return [self._holder.get_submodule(name) for name in self._students]

    @property
    def backbone(self) -> nn.Module:
        return self.networks[0]

    def features(self, step: "Step", name: str = "main", largest_only: bool = False) -> Tensor:
        """Return its backbone's features of one set of the step's crops: [images, views, width]."""
        return step.encode(self.backbone, [name], track=self._statistics == "own", largest_only=largest_only)[name]

    def embeddings(self, step: "Step", name: str = "main") -> Tensor:
        """Return those features after they have passed through its heads in turn."""
        output = self.features(step, name)
        for head in self.networks[1:]:
            output = head(output)
        return output

    @torch.no_grad()
    def follow(self, momentum: float, progress: float | None = None) -> None:
        """Take one step of a moving average. With a `progress`, the momentum rises to 1 along half a cosine."""
        assert self._follows, "make the teacher with follows=True"
        rate = 1 - momentum if progress is None else (1 - momentum) * (1 + math.cos(math.pi * progress)) / 2
        students = list(self._students.values())
        slow, fast = ([weight for one in some for weight in one.parameters()] for some in (self.networks, students))
        torch._foreach_lerp_(list[Tensor](slow), list[Tensor](fast), rate)
        if self._statistics in ("learner", "averaged"):
            for own, learned in zip(self.backbone.buffers(), students[0].buffers(), strict=True):
                is_averaged = self._statistics == "averaged" and own.is_floating_point()
                own.copy_(own.lerp(learned, rate) if is_averaged else learned)

    def catch_up(self) -> None:
        """Take the learner's weights and statistics as they are now."""
        assert self._follows, "make the teacher with follows=True"
        for own, student in zip(self.networks, self._students.values(), strict=True):
            own.load_state_dict(student.state_dict())

    def fit(self, backbone: nn.Module) -> None:
        """Take the layers that the learner's backbone has now. A tensor that has kept its name keeps its value."""
        if not self._follows:
            return
        name = next(iter(self._students))
        self._students[name] = backbone
        if _outline(backbone) != _outline(self.backbone):
            new = frozen_copy(backbone)
            shapes = {key: tensor.shape for key, tensor in new.state_dict().items()}
            old = self.backbone.state_dict()
            kept = {key: tensor for key, tensor in old.items() if shapes.get(key) == tensor.shape}
            new.load_state_dict(kept, strict=False)
            self._holder.add_module(name, new)


def _outline(network: nn.Module) -> object:
    return structure(network), [(name, weight.shape) for name, weight in network.named_parameters()]
