"""CLIMB's memory (Lefebvre et al., 2026). With CLA-E, it is their method."""

from dataclasses import replace
from itertools import count, islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.config.schema import Options
from ucl_dist.config.section import Count
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.strategies.centroids import WINDOW, Cluster, Clusters
from ucl_dist.strategies.strategy import Strategy


class CLIMBOptions(Options):
    short: Count | None = None
    """Short-term centroids. Default: one for every 25 images of `memory.capacity`."""
    long: Count | None = None
    """Long-term centroids. Default: as many as fill 72% of it."""
    size: Count | None = None
    """A centroid's images. Default: 0.6 times its square root. So a memory of 2,500 has the paper's 100, 60 and 30."""

    def empty(self, capacity: int) -> Clusters:
        size = self.size or max(1, round(0.6 * capacity**0.5))
        return Clusters(self.short or max(1, capacity // 25), self.long or max(1, 72 * capacity // (100 * size)), size)


class CLIMB(Strategy):
    """Fills the memory cluster by cluster, short-term ones first, and draws half of a replay batch from each kind."""

    Options = CLIMBOptions
    needs_memory = True
    needs_stream_rows = True
    fills_memory = True
    excludes: ClassVar = {"grows_backbone": "it fills the memory by one network's embeddings, so drop {}"}
    order = 20
    reads = ("eval.crop",)
    centres: Tensor
    counts: Tensor  # each cluster's images, matches and age. The long-term ones begin at `most_short`
    distances: Tensor  # the recent ones, after as many of -1 as they are too few

    def __init__(self, options: CLIMBOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        self._limits = options.empty(learner.config.memory.capacity)
        clusters = self._limits.most_short + self._limits.most_long
        self.register_buffer("centres", torch.zeros(clusters, learner.objective.projector.width))
        self.register_buffer("counts", torch.zeros(clusters, 3, dtype=torch.int64))
        self.register_buffer("distances", torch.full((WINDOW,), -1.0))

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        capacity = config.memory.capacity
        for limits in [own.empty(capacity) for own in config.strategies.values() if isinstance(own, CLIMBOptions)]:
            if limits.most_short + limits.most_long * limits.size > capacity:
                return "its long-term images, and one for each short-term centroid, must fit in memory.capacity"
        return super().refusal(config, objective)

    def plan(self, step: Step) -> None:
        memory = step.memory
        held = len(memory) - memory.fresh
        short, long = np.split(np.arange(held), [int(self.counts[: self._limits.most_short, 0].sum())])
        of_long = min(len(long), max(memory.batch // 2, memory.batch - len(short)))
        rng = step.rng("climb draw")
        step.recalled = memory.recall(
            np.append(rng.permutation(long)[:of_long], rng.permutation(short)[: memory.batch - of_long])
        )

    def acts(self, step: Step) -> bool:
        return len(step.recalled.ids) > 0

    def after_step(self, step: Step) -> None:
        self._follow_the_replayed(step)
        if not step.last_repeat:
            return
        memory = step.memory
        arrivals = step.embed(step.arrivals, projected=True)
        clusters = step.decide(lambda: self._offered(arrivals.cpu().numpy(), step.rng("climb")))
        if sum(len(cluster.slots) for cluster in clusters.all) >= memory.capacity:
            clusters.consolidate(step.agreed(step.embed(memory.ids, projected=True)).cpu().numpy())
        memory.keep(np.concatenate([cluster.slots for cluster in clusters.all]))
        self._store(clusters, step)

    def _follow_the_replayed(self, step: Step) -> None:
        """Each replayed image in turn moves its centroid, by a half over the number of its images."""
        replayed = step.embeddings[len(step.arrivals) :].mean(1)
        sizes = self.counts[:, 0].cpu().numpy()
        is_own = (
            np.arange(len(sizes))[:, None]
            == np.repeat(np.arange(len(sizes)), sizes)[step.recalled.slots[: len(replayed)]]
        )
        rates = 0.5 / sizes.clip(min=1)[:, None]
        later = is_own.sum(1, keepdims=True) - is_own.cumsum(1)
        weights = step.tensor(is_own * rates * (1 - rates) ** later).to(replayed.dtype)
        self.centres.mul_(1 - weights.sum(1, keepdim=True)).addmm_(weights, replayed)

    def _offered(self, arrivals: np.ndarray, rng: np.random.Generator) -> Clusters:
        """Return the stored clusters, after they have been offered the images in the memory's last slots."""
        clusters = replace(self._limits, short=[], long=[], distances=[d for d in self.distances.tolist() if d != -1])
        slots = count()
        for place, (centre, (size, *rest)) in enumerate(
            zip(self.centres.cpu().numpy().copy(), self.counts.tolist(), strict=True)
        ):
            kind = clusters.short if place < clusters.most_short else clusters.long
            kind += [Cluster(centre, list(islice(slots, size)), *rest)] if size else []
        for embedding in arrivals:
            clusters.offer(next(slots), embedding, rng)
        return clusters

    def _store(self, clusters: Clusters, step: Step) -> None:
        """Long-term clusters come only once there are all the short-term ones."""
        used = len(clusters.all)
        self.centres[:used] = step.tensor(np.stack([one.centre for one in clusters.all]))
        self.counts[:used] = step.tensor(np.array([(len(one.slots), one.matches, one.age) for one in clusters.all]))
        self.distances[WINDOW - len(clusters.distances) :] = step.tensor(np.array(clusters.distances))


STRATEGIES = {"climb": CLIMB}
