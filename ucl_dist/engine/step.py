"""One step as objectives and strategies see it: whole, as if on one device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.data.streams import Iteration
from ucl_dist.data.views.pixels import upload
from ucl_dist.engine.batchnorm import statistics_frozen
from ucl_dist.engine.crop_pass import CropPass
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.optimiser import learning_rate
from ucl_dist.engine.projection import project
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.seeds import generator

if TYPE_CHECKING:
    from ucl_dist.engine.encoding import Batch
    from ucl_dist.engine.memory import Recalled
    from ucl_dist.engine.trainer import Trainer

T = TypeVar("T")


class Step:
    """`crops` is the plan. From the `loss` hook on, `features` and `embeddings` hold its result."""

    features: dict[str, Tensor]  # the backbone's, for each set of crops: [images, views, width]
    embeddings: Tensor  # the objective's projector on the main features: [images, views, dim]
    per_crop: dict[str, Tensor]  # what the objective's `encode` has named, for the main crops: [images, views]

    def __init__(self, trainer: Trainer, iteration: Iteration) -> None:
        config = trainer.learner.config
        self._trainer = trainer
        self._iteration = iteration
        self._batches = dict[tuple[Crops, ...], "Batch"]()
        self._position = iteration.batch * config.stream.repeats + iteration.repeat
        self.learner = trainer.learner
        self.memory = trainer.memory
        self.arrivals = iteration.ids  # the stream's batch
        self.available = iteration.ids if iteration.available is None else iteration.available  # offline, the task's
        self.task = iteration.task if config.knows_tasks else None
        self.repeat = iteration.repeat  # which of its batch's `stream.repeats` steps this is
        self.last_repeat = iteration.repeat == config.stream.repeats - 1
        self.progress = iteration.progress[0] / iteration.progress[1]  # through the task, or through an online stream
        self.lr = learning_rate(config.optimizer, *iteration.progress)
        self.crops = {"main": Crops(iteration.ids, config.views)}
        self.notes: dict[str, Any] = {}  # from one hook to a later one. A side gradient's step has its own
        self.logged: dict[str, Tensor] = {}

    def rng(self, purpose: str) -> np.random.Generator:
        """Return random numbers that depend on the seed, the step and `purpose` alone."""
        return generator(self.learner.config.seed, purpose, self._position)

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a number with this step, as `log.NAME`. It is no part of the loss."""
        number = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float64)
        if number.numel() != 1:
            raise UserError(f"step.log takes one number, and '{name}' has the shape {list(number.shape)}.")
        ranks = self._trainer.ranks
        self.logged[f"log.{name}"] = number.reshape(()).to(ranks.device, ranks.dtype, non_blocking=number.is_cpu)

    @cached_property
    def recalled(self) -> Recalled:
        """Return this step's draw from the memory, the same for every strategy that asks. An earlier one may set it."""
        return self.memory.draw(self, "recalled")

    def tensor(self, array: np.ndarray) -> Tensor:
        """Put an array on the training device."""
        return upload(array, self._trainer.ranks.device)

    def frames(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each image's source, and its place in that. Without `stream.sources`, each image is its own source."""
        frames = self._iteration.frames
        return frames.of(ids) if frames else (ids, np.zeros_like(ids))

    def labels(self, ids: np.ndarray) -> Tensor:
        if not self.learner.objective.supervised:
            raise UserError("Labels are only for objectives that declare `supervised = True`.")
        return self.tensor(self._trainer.labels[ids])

    def decide(self, choose: Callable[[], T]) -> T:
        """Take a decision that compares floats. It is taken once, so that rounding cannot split the run."""
        return self._trainer.ranks.on_main(choose)

    def agreed(self, decision: Tensor) -> Tensor:
        """Agree on a decision that is already a tensor, without leaving the device."""
        return self._trainer.ranks.from_main(decision)

    @torch.no_grad()
    def encode(
        self,
        network: nn.Module,
        sets: Sequence[str] | Mapping[str, Crops] | None = None,
        batch_statistics: bool = True,
        track: bool = False,
        largest_only: bool = False,
    ) -> dict[str, Tensor]:
        """Return the features that `network` gives the step's crops, the named sets of them, or other crops.

        There are no gradients and no dropout. Only with `track` do its running statistics move, and never in a side
        gradient. With `largest_only`, smaller views are left out.
        """
        crops = sets if isinstance(sets, Mapping) else {name: self.crops[name] for name in sets or self.crops}
        batch = self.batch([*crops.values()])
        batch = replace(batch, smaller=None) if largest_only else batch
        with self._trainer.mode(network, batch_statistics and self.learner.training):
            features = self._trainer.encoding.features(batch, network, track)
        return dict(zip(crops, features, strict=True))

    @torch.no_grad()
    def embed(self, ids: np.ndarray, projected: bool = False) -> Tensor:
        """Return the backbone's features of unaugmented images, in evaluation mode, or the projector's: [images,
        width].
        """
        features = self._trainer.encoding.embed(self.learner.backbone, ids)
        if not projected:
            return features
        with self._trainer.mode(self.learner.objective.projector, batch_statistics=False):
            return self.learner.objective.projector(features[:, None])[:, 0]

    def gradient(self, crops: Crops, batch_statistics: bool = True) -> list[Tensor]:
        """Return the gradient of the objective on other crops, for each of `learner.trainable()`."""
        return self.gradients([crops], list, batch_statistics)[0]

    def gradients(
        self, sets: Sequence[Crops], keep: Callable[[list[Tensor]], T], batch_statistics: bool = True
    ) -> list[T]:
        """`keep(self.gradient(crops))` for each of many sets, at less cost."""
        if not sets:
            return []
        trainer = self._trainer
        precise = trainer.ranks.precision == "fp16"  # nothing scales this loss, so fp16 would underflow
        parameters = self.learner.trainable()
        kept = []
        with trainer.mode(self.learner, batch_statistics), statistics_frozen(self.learner):
            for crops, batch in zip(sets, trainer.encoding.batches(sets, self._position, precise), strict=True):
                other = Step(trainer, replace(self._iteration, ids=crops.ids))
                other.crops = {"main": crops}
                other._batches[crops,] = batch
                trainer.backward_crops += other.crop_count
                with torch.enable_grad():
                    other.forward(precise=precise)
                    loss = torch.stack([*self.learner.objective.loss(other).values()]).sum()
                    gradient = trainer.gradient(loss, parameters)
                kept.append(keep(gradient))
        return kept

    def update(self, module: nn.Module, loss: Callable[[], Tensor]) -> None:
        """In `after_step`, take one optimiser step for a frozen `module` alone, on `loss()`."""
        parameters = list(module.requires_grad_(True).parameters())
        with torch.enable_grad():
            for parameter, gradient in zip(parameters, self._trainer.gradient(loss(), parameters), strict=True):
                parameter.grad = gradient
        module.requires_grad_(False)
        self._trainer.optimiser.step(self.lr)

    # The rest is for the engine.

    @property
    def crop_count(self) -> int:
        return sum(len(crops.ids) * crops.views.count for crops in self.crops.values())

    def batch(self, sets: Sequence[Crops], precise: bool = False) -> Batch:
        if tuple(sets) not in self._batches:
            self._batches[tuple(sets)] = self._trainer.encoding.batch(sets, self._position, precise)
        return self._batches[tuple(sets)]

    def forward(
        self, track: bool = False, precise: bool = False, call: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """Run the fused pass over all crops, then the projector."""
        ranks = self._trainer.ranks
        graphs = self._trainer.encoding.graphs
        batch = self.batch([*self.crops.values()], precise)
        network = self._trainer.network
        features = self._trainer.encoding.features(batch, network, track, call)
        if isinstance(network, CropPass):
            width = self.learner.width
            values = features[list(self.crops).index("main")][..., width:]
            self.per_crop = dict(zip(network.names, values.unbind(-1), strict=True))
            features = [own[..., :width] for own in features]
        self.features = dict(zip(self.crops, features, strict=True))
        head = self.learner.objective.projector
        main = self.features["main"]
        with nullcontext() if precise else ranks.autocast():
            split = ranks.size > 1 and self.learner.splits_projector and len(head.layers) > 0
            self.embeddings = project(head, main, ranks, graphs) if split else head(main).to(ranks.dtype)
