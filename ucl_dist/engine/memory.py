"""The replay memory: sample ids in order of arrival, and whatever is stored beside them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ucl_dist import config
from ucl_dist.config import Config
from ucl_dist.config.traits import Traits
from ucl_dist.data.views.pixels import upload
from ucl_dist.runtime.errors import UserError

if TYPE_CHECKING:
    from ucl_dist.engine.step import Step


@dataclass(frozen=True)
class Recalled:
    slots: np.ndarray
    ids: np.ndarray
    tasks: np.ndarray  # -1 online


class Policy(Traits):
    """Decides which images a memory keeps. A subclass defines `keep`, and holds no state: the memory does."""

    Options: ClassVar[type[config.Options]] = config.Options  # its keys under `memory.options`
    needs_tasks: ClassVar[bool] = False
    needs_filling: ClassVar[bool] = False  # by a strategy

    def __init__(self, options: Any = None) -> None:
        self.options = options

    def keep(self, memory: Memory, step: Step) -> np.ndarray:
        """The slots to keep, ascending and within the capacity. The last `memory.fresh` have just arrived."""
        raise NotImplementedError

    def observe(self, memory: Memory, ids: np.ndarray, embeddings: Tensor) -> None:
        """See each step's images and their projections: [images, views, dim]."""

    def foresee(self, memory: Memory, step: Step) -> None:
        """Queue work between the forward and backward passes, which `keep` can then read without idling a GPU."""

    def drawable(self, memory: Memory, slots: np.ndarray, step: Step) -> np.ndarray:
        """Return those of `slots` that this step may replay."""
        return slots

    def expected(self, capacity: int, arrived: int, sizes: list[int], task: int) -> int:
        """Tell `plan` how many images can be replayed, once so many have arrived from tasks of these sizes."""
        return min(capacity, arrived)


class Memory:
    """The replay memory. A batch is added by `arrive` and trained on, and `prune` then returns to the capacity.

    Until then the batch's images hold the last slots, and cannot be drawn.
    """

    def __init__(self, config: Config, policy: Policy | None) -> None:
        """Without a policy, it stays empty."""
        self.policy = policy
        self.spec = config.memory
        self.capacity = config.memory.capacity
        self.batch = config.replay_batch
        self.ids = np.empty(0, np.int64)
        self.tasks = np.empty(0, np.int64)
        self.described = np.empty(0, bool)  # which slots have a feature yet
        self.fields: dict[str, Tensor] = {}
        self.fresh = 0  # slots of the arriving batch
        self.offered = 0  # images that have ever arrived

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def full(self) -> bool:
        return len(self) >= self.capacity

    def arrive(self, ids: np.ndarray, task: int | None) -> None:
        if self.policy is None:
            return
        self.ids = np.append(self.ids, ids)
        self.tasks = np.append(self.tasks, np.full(len(ids), -1 if task is None else task))
        self.described = np.append(self.described, np.zeros(len(ids), bool))
        for name, field in self.fields.items():
            self.fields[name] = torch.cat([field, field.new_zeros(len(ids), *field.shape[1:])])
        self.fresh = len(ids)
        self.offered = self.offered + len(ids)

    def draw(self, step: Step, purpose: str) -> Recalled:
        """Return a batch without replacement, or all that there is."""
        earlier = np.arange(len(self) - self.fresh)
        if self.policy:
            earlier = self.policy.drawable(self, earlier, step)
        return self.recall(step.rng(f"memory {purpose}").choice(earlier, min(self.batch, len(earlier)), replace=False))

    def recall(self, slots: np.ndarray) -> Recalled:
        return Recalled(slots, self.ids[slots], self.tasks[slots])

    def store(self, name: str, values: Tensor) -> None:
        """Keep one row of `values` beside each image of the arriving batch."""
        self.field(name, values)[len(self) - self.fresh :] = values.detach()

    def stored(self, name: str, slots: np.ndarray) -> Tensor:
        return self.fields[name][upload(slots, self.fields[name].device)]

    def observe(self, ids: np.ndarray, embeddings: Tensor) -> None:
        if self.policy:
            self.policy.observe(self, ids, embeddings)

    def foresee(self, step: Step) -> None:
        if self.policy:
            with torch.no_grad():
                self.policy.foresee(self, step)

    def prune(self, step: Step) -> None:
        if self.policy and self.fresh:
            slots = np.asarray(self.policy.keep(self, step), np.int64)
            if len(slots) > self.capacity or (np.diff(slots, prepend=-1, append=len(self)) < 1).any():
                raise UserError(f"memory.policy={self.spec.policy} must keep ascending slots, within the capacity.")
            self.keep(slots)

    def withdraw(self) -> None:
        """Drop the arriving batch as if it had not come, since it will come again."""
        self.offered -= self.fresh
        self.keep(np.arange(len(self) - self.fresh))

    def newest(self) -> np.ndarray:
        """Return as many of the last slots as fit."""
        return np.arange(len(self))[-self.capacity :]

    def keep(self, slots: np.ndarray) -> None:
        """Drop all other slots. The arriving batch is then part of the memory."""
        self.ids = self.ids[slots]
        self.tasks = self.tasks[slots]
        self.described = self.described[slots]
        self.fields = {name: self.stored(name, slots) for name in self.fields}
        self.fresh = 0

    def slots_of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the slots that hold any of these images, and for each the image's first place in `ids`."""
        unique, first = np.unique(ids, return_index=True)
        slots = np.flatnonzero(np.isin(self.ids, unique))
        return slots, first[np.searchsorted(unique, self.ids[slots])]

    def field(self, name: str, like: Tensor) -> Tensor:
        """Return a row for each slot, which starts as zeros shaped as a row of `like`."""
        if name not in self.fields:
            self.fields[name] = like.new_zeros(len(self), *like.shape[1:])
        return self.fields[name]

    def state_dict(self) -> dict[str, Tensor]:
        arrays = {"ids": self.ids, "tasks": self.tasks, "described": self.described}
        state = {name: torch.tensor(array) for name, array in arrays.items()}
        fields = {f"column.{name}": field for name, field in self.fields.items()}
        return {**state, **fields, "counts": torch.tensor([self.fresh, self.offered])}

    def load_state_dict(self, state: dict[str, Tensor], device: torch.device) -> None:
        self.ids, self.tasks, self.described = (state[name].numpy().copy() for name in ("ids", "tasks", "described"))
        self.fresh, self.offered = state["counts"].tolist()
        names = [name for name in state if name.startswith("column.")]
        self.fields = {name.removeprefix("column."): state[name].to(device, copy=True) for name in names}
