"""What a run will cost, found by taking its steps on shapes alone. That serves any backbone and any method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.data.samples import select
from ucl_dist.data.shards.manifest import Manifest
from ucl_dist.data.streams import Iteration, Stream
from ucl_dist.data.views.pixels import resident_bytes
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.fakes import ImaginedCropper, ImaginedMemory, ImaginedPixels, ImaginedRanks
from ucl_dist.engine.learner import Learner, Parts
from ucl_dist.engine.meter import Meter
from ucl_dist.engine.step import Step
from ucl_dist.engine.trainer import Outcome, Trainer

T = TypeVar("T")


class NeedsValuesError(Exception):
    """A plug-in's backbone or projector cannot run on shapes alone, so a step's cost is unknown."""


@dataclass(frozen=True)
class StepCost:
    """Of the costliest step, on the rank with the most rows."""

    crops: int  # of all ranks
    peak: int  # bytes
    flops: int
    traffic: int  # bytes
    operators: int


class DryRun:
    """A run without pixels or a device. It builds a learner of its own, and brings that to the last task."""

    def __init__(self, config: Config, parts: Parts, manifest: Manifest, device_type: str, precision: str) -> None:
        self.config = config
        self.samples = select(manifest, config)
        self.stream = Stream(config, self.samples.train, (), bool(self.samples.classes), self.samples.labels)
        self.failures: set[str] = set()  # hooks that need values, and so are left out
        self._parts = parts
        self._manifest = manifest
        self._device_type = device_type
        self._precision = precision
        self._costs: dict[tuple[int, int | None], StepCost] = {}

    @cached_property
    def learner(self) -> Learner:
        tasks = len(self.samples.train)
        learner = Learner(self.config, self._parts, len(self.samples.classes), tasks, blank=True)
        for task in range(tasks if self.config.knows_tasks else 0):
            learner.start_task(task)
        for hooks in learner.hooks:
            for name in ("plan", "acts", "loss", "adjust_gradients", "after_step"):
                setattr(hooks, name, self._forgiving(getattr(hooks, name), f"{type(hooks).__name__}.{name}"))
        return learner

    def _forgiving(self, hook: Callable[[Step], Any], name: str) -> Callable[[Step], Any]:
        def call(step: Step) -> Any:
            try:
                return hook(step)
            except Exception:  # a plug-in may do anything with values, and there are none
                self.failures.add(name)
                return {name: step.embeddings.sum()} if name.endswith(".loss") else None

        return call

    def _trainer(self, ranks: int, micro_batch: int | None) -> "_DryTrainer":
        encoding = Encoding(
            self.config, ImaginedPixels(), ImaginedRanks(self._precision, ranks, self._device_type), False, micro_batch
        )
        largest = max(entry.largest for entry in self._manifest.entries)
        encoding.cropper = ImaginedCropper(self.config, micro_batch, self._device_type, largest)
        return _DryTrainer(self.learner, encoding, self.samples.labels)

    def step_cost(self, ranks: int, micro_batch: int | None) -> StepCost:
        """Return the work of the largest step, and the peak of the costliest."""
        if not self.stream.iterations:
            return StepCost(0, 0, 0, 0, 0)
        if (ranks, micro_batch) not in self._costs:
            largest = max(size for sizes in self.stream.batch_sizes() for size in sizes)
            cost = self._cost(ranks, micro_batch, largest, min(self.config.memory.capacity, self.stream.images))
            if micro_batch and cost.crops > micro_batch * ranks:
                # A step of `micro_batch` crops a rank recomputes nothing, and may well take more. A run has smaller
                # steps where it has little to replay, and in a last batch.
                images = micro_batch * ranks // self.config.views.count
                whole = self._cost(ranks, micro_batch, images, 0) if images > 1 else cost
                cost = replace(cost, peak=max(cost.peak, whole.peak))
            self._costs[ranks, micro_batch] = cost
        return self._costs[ranks, micro_batch]

    def _cost(self, ranks: int, micro_batch: int | None, images: int, held: int) -> StepCost:
        """Cost a step in the middle of the last task, when so many `images` arrive at a memory that has `held`."""
        earlier = set(self.failures)
        try:
            cost = self._measure(ranks, micro_batch, images, held, after_a_step=False)
        except Exception as error:
            raise NeedsValuesError from error
        if self.failures != earlier:  # a method may read what it stored in the memory a step ago
            self.failures = earlier
            cost = self._measure(ranks, micro_batch, images, held, after_a_step=True)
        return cost

    def _measure(self, ranks: int, micro_batch: int | None, images: int, held: int, after_a_step: bool) -> StepCost:
        config = self.config
        trainer = self._trainer(ranks, micro_batch)
        learner = trainer.learner
        outcomes = list[Outcome]()
        weights = sum(tensor.nbytes for tensor in (*learner.parameters(), *learner.buffers()))
        buckets = sum(parameter.nbytes for parameter in learner.trainable()) if ranks > 1 else 0  # DDP's
        state = {module: dict(module._buffers) for module in learner.modules()}

        last = self.stream.at(self.stream.iterations - 1)
        iteration = replace(last, ids=np.resize(last.ids, images), progress=(1, 3))
        with trainer.meter.running():
            trainer.optimiser.start_state(learner.trainable())  # for its size
            if after_a_step:
                trainer.step(replace(iteration, repeat=config.stream.repeats - 1), iteration.ids, outcomes.append)
            trainer.memory.fill(held)
            trainer.meter.restart()
            trainer.step(replace(iteration, repeat=0), iteration.ids, outcomes.append)
        for module, buffers in state.items():  # a method may have replaced some by tensors without values
            module._buffers.update(buffers)
        peak = trainer.meter.peak + weights + buckets + resident_bytes(self._manifest)
        return StepCost(outcomes[-1].crops if outcomes else 0, peak, *trainer.meter.work.tolist())

    def totals(self) -> tuple[int, int]:
        """The run's optimiser steps and crops. Batches that the methods would plan alike are planned once."""
        config = self.config
        trainer = self._trainer(1, None)
        capacity = config.memory.capacity
        batch = config.replay_batch
        policy = trainer.memory.policy
        planned: dict[tuple[int, int, int], list[int]] = {}
        steps = crops = arrived = iterations = 0
        for span, sizes in enumerate(self.stream.batch_sizes()):
            for size in sizes:
                held = policy.expected(capacity, arrived, self.stream.sizes, span) if policy else 0
                if batch < held < capacity - size:  # enough for a draw, and not about to be full
                    held = batch
                if (span, size, held) not in planned:
                    planned[span, size, held] = trainer.plan_batch(self.stream.at(iterations), held)
                steps += len(planned[span, size, held])
                crops += sum(planned[span, size, held])
                arrived += 0 if self.stream.at(iterations).comes_again else size
                iterations += config.stream.repeats
        return steps, crops


class _DryTrainer(Trainer):
    """The real trainer, with a meter, and a memory that needs no values."""

    memory: ImaginedMemory

    def __init__(self, learner: Learner, encoding: Encoding, labels: np.ndarray) -> None:
        super().__init__(learner, encoding, labels)
        self.memory = ImaginedMemory(learner.config, learner.policy)
        self.meter = Meter()

    def new_step(self, iteration: Iteration) -> Step:
        return _DryStep(self, iteration)

    def plan_batch(self, iteration: Iteration, held: int) -> list[int]:
        """Return the crops of each step that a batch gets, when it arrives at a memory of `held` images."""
        self.memory.fill(held)
        self.memory.arrive(iteration.ids, iteration.task)
        counts = []
        for repeat in range(self.learner.config.stream.repeats):
            step = self.new_step(replace(iteration, repeat=repeat))
            for hooks in self.learner.hooks:
                hooks.plan(step)
            if len(step.crops["main"].ids):
                counts.append(step.crop_count)
        return counts


class _DryStep(Step):
    """A method may ask for hundreds of gradients in a step. Those of one size are traced once."""

    def __init__(self, trainer: _DryTrainer, iteration: Iteration) -> None:
        super().__init__(trainer, iteration)
        self._meter = trainer.meter
        self._known: dict[tuple[int, int, bool], tuple[list[Tensor], np.ndarray]] = {}

    def gradients(
        self, sets: Sequence[Crops], keep: Callable[[list[Tensor]], T], batch_statistics: bool = True
    ) -> list[T]:
        return [keep(self._traced_once(crops, batch_statistics)) for crops in sets]

    def _traced_once(self, crops: Crops, batch_statistics: bool) -> list[Tensor]:
        meter = self._meter
        key = (len(crops.ids), crops.views.count, batch_statistics)
        if key in self._known:
            gradients, work = self._known[key]
            meter.work += work
            return gradients
        before = meter.work.copy()
        [gradients] = super().gradients([crops], list, batch_statistics)
        self._known[key] = gradients, meter.work - before
        return gradients
