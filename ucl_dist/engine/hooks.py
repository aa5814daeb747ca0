"""What objectives and strategies have in common: what they declare, and the moments at which the engine calls them."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist import config
from ucl_dist.config.traits import Traits

if TYPE_CHECKING:
    from ucl_dist.engine.learner import Learner
    from ucl_dist.engine.step import Step

M = TypeVar("M", bound=nn.Module)

NUMBERS = "plain numbers."  # in a state dict, before the name of an attribute


class Hooks(nn.Module, Traits):
    """Plain tensor code for one device. Parameters are trained.

    They, buffers, and attributes that hold a number or a list of numbers go into checkpoints. Keep all that must
    outlast a step in those, and do not keep the learner.
    """

    Options: ClassVar[type[config.Options]] = config.Options

    # What it does. `experiments/composition.py` refuses the pairs that make no sense.
    copies_backbone: ClassVar[bool] = False  # it keeps a copy, or state shaped like the backbone's
    grows_backbone: ClassVar[bool] = False  # with each task
    needs_stream_rows: ClassVar[bool] = False  # the first rows of the main crops must be the arriving images
    mixes_images: ClassVar[bool] = False  # the main crops no longer show one image each
    replays: ClassVar[bool] = False  # it adds images from the memory to the main crops
    stores_features: ClassVar[bool] = False  # beside the memory's images
    fills_memory: ClassVar[bool] = False  # it calls `memory.keep`
    # Further flags of methods that it cannot run beside, each with the reason. `{}` stands for that method's name.
    excludes: ClassVar[Mapping[str, str]] = {}

    _as_built: dict[str, Any] | None = None

    def __init__(self, options: Any, learner: Learner) -> None:
        super().__init__()
        self.options = options

    @classmethod
    def refusal(cls, config: config.Config, objective: Any) -> str | None:
        """Return why this cannot run under `config` with that objective class, or None."""
        return None

    def check_stream(self, learner: Learner, images: int) -> None:
        """Raise a UserError if a stream of so many images will not do."""

    def start_task(self, learner: Learner, task: int) -> None:
        """Add modules here, offline only: a resume repeats it, then loads their state."""

    def plan(self, step: Step) -> None:
        """Change or add to `step.crops`."""

    def acts(self, step: Step) -> bool:
        """Return whether it makes this planned step differ from one without it.

        If it never does, tables do not name it.
        """
        return getattr(self.options, "weight", 1) != 0

    def loss(self, step: Step) -> dict[str, Tensor]:
        """Return named, weighted terms. The step minimises the sum of everyone's."""
        return {}

    def adjust_gradients(self, step: Step) -> None:
        """Change `.grad`, which is unscaled and that of the whole step."""

    def after_step(self, step: Step) -> None:
        """The weights have been updated."""

    def end_task(self, learner: Learner, task: int) -> None:
        """This is called offline only, before the task is evaluated."""

    def scored(self) -> nn.Module | None:
        """Return a copy of the backbone, such as its moving average, to score and to save in its place."""
        return None

    # The rest is for the engine.

    def _note_numbers(self) -> None:
        """Numbers that stay as they were built follow from the options, and are not saved."""
        if self._as_built is None:
            self._as_built = copy.deepcopy(_numbers(self))

    def _reset_numbers(self) -> None:
        vars(self).update(copy.deepcopy(self._as_built or {}))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, value in _numbers(self).items():
            if self._as_built is not None and not np.array_equal(value, self._as_built.get(name, np.nan)):
                destination[prefix + NUMBERS + name] = torch.tensor(np.array(value))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for key in [key for key in state if key.startswith(prefix + NUMBERS)]:
            setattr(self, key.removeprefix(prefix + NUMBERS), state.pop(key).tolist())
        super()._load_from_state_dict(state, prefix, *arguments)


def _numbers(hooks: Hooks) -> dict[str, Any]:
    """Return the attributes that hold a finite number, or a list of such."""

    def is_number(value: object) -> bool:
        is_whole = isinstance(value, int | np.integer | np.bool_) and -(2**63) <= int(value) < 2**63
        return is_whole or (isinstance(value, float | np.floating) and bool(np.isfinite(value)))

    own = {name: value for name, value in vars(hooks).items() if name != "training"}
    return {name: x for name, x in own.items() if all(map(is_number, x if isinstance(x, list) else [x]))}


def frozen_copy(module: M) -> M:
    """Return a copy that is not trained. `engine.teacher.Teacher` makes and updates such copies."""
    return copy.deepcopy(module).requires_grad_(False)
