"""The order in which images arrive, as a pure function of the seed."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from ucl_dist.config import Config
from ucl_dist.data.frames import Frames
from ucl_dist.data.orders import ORDERS, Known, Order
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.seeds import generator


@dataclass(frozen=True)
class Iteration:
    """One of the `stream.repeats` turns that a batch gets. Each is normally one optimiser step."""

    ids: np.ndarray
    batch: int  # counted over the whole stream
    repeat: int
    task: int  # online, the task whose nominal span holds the batch's first image
    progress: tuple[int, int]  # iterations done and in all, in the span of a learning-rate schedule
    comes_again: bool = False  # in a later pass of an update. Its images enter the memory once, in the last
    available: np.ndarray | None = None  # the ids that may be read beside the batch's: offline, all of the task's
    frames: Frames | None = None


class Stream:
    """`iterations` is its length, and row i of the accuracy matrix is due once `ends[i]` iterations are done."""

    def __init__(
        self,
        config: Config,
        tasks: list[np.ndarray],
        pauses: Sequence[int] = (),
        has_labels: bool = True,
        labels: np.ndarray | None = None,
        frames: Frames | None = None,
    ) -> None:
        """`pauses` are the tasks that came after the stream had ended once, so that a batch began with them.

        An update trains only if the run `has_labels`, since nothing else could tell whether that did harm.
        Orders and methods go by `labels` and `frames`. The batches' sizes depend on neither.
        """
        self._config = config
        images = max(int(ids.max(initial=0)) for ids in tasks) + 1
        self._labels = np.full(images, -1) if labels is None else labels
        self._frames = frames or Frames.apart(images)
        self._seed = config.seed
        self._spec = config.stream
        spec = self._spec
        beyond = [task for task in spec.short_tasks if task >= len(tasks)]
        if beyond:
            raise UserError(f"stream.short_tasks names task {beyond[0]}, and the last is {len(tasks) - 1}.")
        self._tasks = chosen = [self._choose(ids, task) for task, ids in enumerate(tasks)]
        self.sizes = [len(ids) for ids in chosen]
        self._updates = config.update.enabled
        self._online = spec.mode == "online" and not self._updates
        self._shuffle = spec.shuffle or config.joint
        # A span is what an epoch runs over: the whole stream online, and a task offline or in an update.
        self._spans = [np.concatenate(chosen)] if self._online or config.joint else chosen
        self._lined_up = self._online and not config.joint
        trains = [not self._updates or (has_labels and config.update.steps and len(ids) > 1) for ids in self._spans]
        self._cuts = [_cuts(len(ids), spec.batch, i) if trains[i] else [0] for i, ids in enumerate(self._spans)]
        if self._lined_up and pauses:
            edges = [sum(self.sizes[:task]) for task in (0, *pauses, len(tasks))]
            stretches = zip((0, *pauses), pairwise(edges), strict=True)
            starts = [a + cut for task, (a, b) in stretches for cut in _cuts(b - a, spec.batch, task)[:-1]]
            self._cuts = [[*starts, edges[-1]]]
        self._passes = [_passes(config, len(cuts) - 1) for cuts in self._cuts]
        lengths = [(len(cuts) - 1) * n * spec.repeats for cuts, n in zip(self._cuts, self._passes, strict=True)]
        self._starts = [0, *accumulate(lengths)]
        self._nominal_ends = list(accumulate(self.sizes))
        self._epoch: tuple[tuple[int, int], np.ndarray] | None = None

        self.iterations = self._starts[-1]
        self.images = sum(cuts[-1] * passes for cuts, passes in zip(self._cuts, self._passes, strict=True))
        self.ends = self._starts[1:]
        if self._online:
            self.ends = [bisect_right(self._cuts[0], end - 1) * spec.repeats for end in self._nominal_ends]

    def at(self, iteration: int) -> Iteration:
        span = bisect_right(self._starts, iteration) - 1
        start = self._starts[span]
        cuts = self._cuts[span]
        repeats = self._spec.repeats
        epoch, batch = divmod((iteration - start) // repeats, len(cuts) - 1)
        ids = self.epoch(span, epoch)[cuts[batch] : cuts[batch + 1]]
        task = bisect_right(self._nominal_ends, cuts[batch]) if self._online else span
        progress = iteration - start, self._starts[span + 1] - start
        comes_again = self._updates and epoch + 1 < self._passes[span]
        available = None if self._online else self._spans[span]
        return Iteration(ids, *divmod(iteration, repeats), task, progress, comes_again, available, self._frames)

    def has_steps(self, span: int) -> bool:
        return self._starts[span + 1] > self._starts[span]

    def images_of(self, span: int) -> np.ndarray:
        return self._spans[span]

    def batch_sizes(self) -> list[list[int]]:
        """Return the sizes of all batches in order, span by span."""
        return [np.diff(cuts).tolist() * passes for cuts, passes in zip(self._cuts, self._passes, strict=True)]

    def rows_due(self, iterations_done: int) -> int:
        return bisect_right(self.ends, iterations_done)

    def first_pass(self) -> np.ndarray:
        """Return every image's id, in the order of its first arrival."""
        return np.concatenate([self.epoch(span, 0) for span in range(len(self._spans))])

    def epoch(self, span: int, epoch: int) -> np.ndarray:
        """Return the ids of one pass, in order."""
        if self._epoch is None or self._epoch[0] != (span, epoch):
            self._epoch = (span, epoch), self._arranged(span, epoch)
        return self._epoch[1]

    def _arranged(self, span: int, epoch: int) -> np.ndarray:
        spec = self._spec
        position = () if self._lined_up else (span, epoch)

        def rng(purpose: str, *further: int) -> np.random.Generator:
            return generator(self._seed, purpose, *position, *further)

        if not self._shuffle:
            tasks = [ids.copy() for ids in (self._tasks if self._lined_up else [self._spans[span]])]
        elif self._lined_up:
            tasks = [rng("order", task).permutation(ids) for task, ids in enumerate(self._tasks)]
        else:
            tasks = [rng("epoch").permutation(self._spans[span])]
        order = spec.options if isinstance(spec.options, Order) else ORDERS[spec.order]()
        ids = np.asarray(order.arrange(tasks, Known(self._config, rng, self._labels, self._frames)))
        if ids.dtype.kind != "i" or not np.array_equal(np.sort(ids), np.sort(self._spans[span])):
            raise UserError(f"stream.order={spec.order} must return each id that it is given, once.")
        return ids

    def _choose(self, ids: np.ndarray, task: int) -> np.ndarray:
        spec = self._spec
        count = min(len(ids), spec.per_task or len(ids))
        if task in spec.short_tasks:
            count = max(1, round(count * spec.short_share))
        return np.sort(generator(self._seed, "choose", task).permutation(ids)[:count])


def _passes(config: Config, batches: int) -> int:
    """Return the passes over a span of so many batches. An update gives a small task more of them."""
    update = config.update
    if not update.enabled or not batches:
        return config.stream.epochs
    return max(config.stream.epochs, min(update.passes, math.ceil(update.steps / (batches * config.stream.repeats))))


def _cuts(count: int, batch: int, span: int) -> list[int]:
    """Return the batches' boundaries. A last image on its own joins the batch before it: BatchNorm needs two."""
    if count < 2:
        raise UserError(f"Task {span} has one training image, and a batch needs two.")
    return [*range(0, count - 1, batch), count]
