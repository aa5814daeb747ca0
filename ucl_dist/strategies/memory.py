"""The replay memory: sample ids in order of arrival, and whatever is stored beside them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.data.pixels import upload
from ucl_dist.strategies.policies import POLICIES

if TYPE_CHECKING:
    from ucl_dist.engine.step import Step


@dataclass(frozen=True)
class Recalled:
    slots: np.ndarray
    ids: np.ndarray
    tasks: np.ndarray  # -1 online


class Memory:
    """A batch `arrive`s, is trained on, and then `settle`s: the policy prunes back to the capacity.

    Until then its images hold the last slots and cannot be drawn.
    """

    def __init__(self, config: Config) -> None:
        self.spec, self.capacity, self._batch = config.memory, config.memory.capacity, config.stream.batch
        self.ids, self.tasks = np.empty(0, np.int64), np.empty(0, np.int64)
        self.described = np.empty(0, bool)  # which slots have a feature yet
        self.columns: dict[str, Tensor] = {}
        self.fresh = 0  # slots that have not settled
        self.offered = 0  # images that have ever arrived

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def full(self) -> bool:
        return len(self) >= self.capacity

    def arrive(self, ids: np.ndarray, task: int | None) -> None:
        if self.spec.policy == "none":
            return
        self.ids = np.append(self.ids, ids)
        self.tasks = np.append(self.tasks, np.full(len(ids), -1 if task is None else task))
        self.described = np.append(self.described, np.zeros(len(ids), bool))
        for name, column in self.columns.items():
            self.columns[name] = torch.cat([column, column.new_zeros(len(ids), *column.shape[1:])])
        self.fresh, self.offered = len(ids), self.offered + len(ids)

    def draw(self, step: Step, purpose: str) -> Recalled:
        """A batch without replacement, or all that there is."""
        settled = np.arange(len(self) - self.fresh)
        if self.spec.policy == "per_task":
            settled = settled[self.tasks[settled] != step.task]
        slots = step.rng(f"memory {purpose}").choice(settled, min(self._batch, len(settled)), replace=False)
        return Recalled(slots, self.ids[slots], self.tasks[slots])

    def store(self, name: str, values: Tensor) -> None:
        """Keep one row of `values` beside each image of the arriving batch."""
        self._column(name, values)[len(self) - self.fresh :] = values.detach()

    def stored(self, name: str, slots: np.ndarray) -> Tensor:
        return self.columns[name][upload(slots, self.columns[name].device)]

    def observe(self, ids: np.ndarray, embeddings: Tensor) -> None:
        """For the similarity policy: average each trained image's mean projection into its feature."""
        if self.spec.policy != "similarity":
            return
        unique, first = np.unique(ids, return_index=True)
        held = np.flatnonzero(np.isin(self.ids, unique))
        slots, rows = upload(np.stack([held, first[np.searchsorted(unique, self.ids[held])]]), embeddings.device)
        views = embeddings.detach()[:, : self.spec.views]
        mean = F.normalize(F.normalize(views, dim=-1).mean(1), dim=-1)
        features = self._column("feature", mean)
        # A slot without a feature holds zeros, and so takes the mean itself.
        features[slots] = F.normalize(torch.lerp(mean[rows], features[slots], self.spec.momentum), dim=-1)
        self.described[held] = True

    def settle(self, step: Step) -> None:
        if self.fresh:
            self.keep(POLICIES[self.spec.policy](self, step))

    def keep(self, slots: np.ndarray) -> None:
        """Drop all other slots. The arriving batch has then settled."""
        self.ids, self.tasks, self.described = self.ids[slots], self.tasks[slots], self.described[slots]
        self.columns = {name: self.stored(name, slots) for name in self.columns}
        self.fresh = 0

    def _column(self, name: str, like: Tensor) -> Tensor:
        if name not in self.columns:
            self.columns[name] = like.new_zeros(len(self), *like.shape[1:])
        return self.columns[name]

    def state_dict(self) -> dict[str, Tensor]:
        arrays = {"ids": self.ids, "tasks": self.tasks, "described": self.described}
        state = {name: torch.tensor(array) for name, array in arrays.items()}
        columns = {f"column.{name}": column for name, column in self.columns.items()}
        return {**state, **columns, "counts": torch.tensor([self.fresh, self.offered])}

    def load_state_dict(self, state: dict[str, Tensor], device: torch.device) -> None:
        self.ids, self.tasks, self.described = (state[name].numpy().copy() for name in ("ids", "tasks", "described"))
        self.fresh, self.offered = state["counts"].tolist()
        names = [name for name in state if name.startswith("column.")]
        self.columns = {name.removeprefix("column."): state[name].to(device, copy=True) for name in names}
