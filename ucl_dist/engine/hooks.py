"""What objectives and strategies have in common: the moments at which the engine calls them."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ucl_dist import config

if TYPE_CHECKING:
    from ucl_dist.engine.learner import Learner
    from ucl_dist.engine.step import Step

M = TypeVar("M", bound=nn.Module)


class Traits:
    """What the engine may assume of a method. A subclass says it anew, since it may do more than its parent."""

    # The optional keys that it reads. None stands for `config.usage.ANYTHING`.
    reads: ClassVar[tuple[str, ...] | None] = None
    # It neither hooks into the projector nor differentiates through it, so the ranks may split the projector's rows.
    leaves_projector_alone: ClassVar[bool] = False
    # A built-in method raises this when a correction changes its numbers. A plug-in is known by its source.
    revision: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.reads = vars(cls).get("reads")
        cls.leaves_projector_alone = vars(cls).get("leaves_projector_alone", False)

    @classmethod
    def looks_ahead(cls, config: config.Config) -> str | None:
        """What it does with the number of tasks, if anything. Its runs cannot be continued then."""
        return None


class Hooks(nn.Module, Traits):
    """Plain tensor code for one device. Parameters are trained; they and buffers go into checkpoints.

    Keep all that must outlast a step in those, and do not keep the learner.
    """

    Options: ClassVar[type[config.Options]] = config.Options
    copies_backbone: ClassVar[bool] = False  # it keeps a copy, or state shaped like the backbone's

    def __init__(self, options: Any, learner: Learner) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def refusal(cls, config: config.Config, objective: Any) -> str | None:
        """Why this cannot run under `config` with that objective class, or None."""
        return None

    @classmethod
    def clash(cls, other: Any, name: str, options: Any) -> str | None:
        """Why this cannot run beside another method, given its class, its name and its options. Or None."""
        if cls.copies_backbone and getattr(other, "grows_backbone", False):
            return f"it follows one backbone, and {name} adds one a task"
        return None

    def check_stream(self, learner: Learner, images: int) -> None:
        """Raise a UserError if a stream of so many images will not do."""

    def start_task(self, learner: Learner, task: int) -> None:
        """Offline only. The one place to add modules: a resume repeats it, then loads their state."""

    def plan(self, step: Step) -> None:
        """Change or add to `step.crops`."""

    def acts(self, step: Step) -> bool:
        """Whether it makes this planned step differ from one without it. If it never does, tables do not name it."""
        return getattr(self.options, "weight", 1) != 0

    def loss(self, step: Step) -> dict[str, Tensor]:
        """Named, weighted terms. The step minimises the sum of everyone's."""
        return {}

    def adjust_gradients(self, step: Step) -> None:
        """Change `.grad`, which is unscaled and that of the whole step."""

    def after_step(self, step: Step) -> None:
        """The weights have been updated."""

    def end_task(self, learner: Learner, task: int) -> None:
        """Offline only, before the task is evaluated."""


def frozen_copy(module: M) -> M:
    """A teacher. Refresh it with `load_state_dict`."""
    return copy.deepcopy(module).requires_grad_(False)


@torch.no_grad()
def move_towards(averages: Sequence[nn.Module], modules: Sequence[nn.Module], rate: float) -> None:
    """One step of a moving average, of parameters only."""
    slow, fast = ([weight for module in some for weight in module.parameters()] for some in (averages, modules))
    torch._foreach_lerp_(list[Tensor](slow), list[Tensor](fast), rate)


def falling_rate(momentum: float, progress: float) -> float:
    """Of a moving average whose momentum rises to 1 along half a cosine."""
    return (1 - momentum) * (1 + math.cos(math.pi * progress)) / 2
