"""Online clustering into a short-term and a long-term memory of centroids (Lefebvre et al., 2026), on the host."""

from dataclasses import dataclass, field

import numpy as np

RATE = 0.1  # at which a short-term centroid follows its matches
NOVELTY = 95  # the percentile of recent distances above which an image is new
WINDOW = 100  # recent distances


@dataclass
class Cluster:
    centre: np.ndarray
    slots: list[int]  # of its images, in the replay memory
    matches: int = 0
    age: int = 0  # images since its last match


@dataclass
class Clusters:
    most_short: int
    most_long: int
    size: int  # the most images of a cluster, and the matches that make it long-term
    short: list[Cluster] = field(default_factory=list)
    long: list[Cluster] = field(default_factory=list)
    distances: list[float] = field(default_factory=list)

    @property
    def all(self) -> list[Cluster]:
        return [*self.short, *self.long]

    def offer(self, slot: int, embedding: np.ndarray, rng: np.random.Generator) -> None:
        if len(self.short) < self.most_short:
            self.short.append(Cluster(embedding, [slot]))
        else:
            self._place(slot, embedding, rng)
        for cluster in self.short:
            cluster.age += 1
            if cluster.matches >= self.size:
                self._promote(cluster, rng)

    def consolidate(self, embeddings: np.ndarray) -> None:
        """Centres move to their images' present mean, and short-term clusters keep one image. Rows are by slot."""
        for cluster in self.all:
            cluster.centre = embeddings[cluster.slots].mean(0)
        for cluster in self.short:
            cluster.slots = cluster.slots[:1]
            cluster.matches = 0

    def _place(self, slot: int, embedding: np.ndarray, rng: np.random.Generator) -> None:
        # A promoted cluster ties with its short-term copy, which a matrix product would leave to rounding.
        distances = 1 - (_unit([cluster.centre for cluster in self.all]) * _unit([embedding])).sum(1)
        place = int(distances.argmin())
        nearest = self.all[place]
        is_new = not self.distances or distances[place] > np.percentile(self.distances, NOVELTY)
        self.distances = [*self.distances, float(distances[place])][-WINDOW:]
        if is_new:
            self.short[int(np.argmax([cluster.age for cluster in self.short]))] = Cluster(embedding, [slot], matches=1)
            return
        is_short = place < len(self.short)
        if is_short:
            nearest.centre = (1 - RATE) * nearest.centre + RATE * embedding
            nearest.matches += 1
            nearest.age = 0
        if len(nearest.slots) < self.size:
            nearest.slots.append(slot)
        elif not is_short and rng.random() < 0.5:
            nearest.slots[rng.integers(self.size)] = slot

    def _promote(self, cluster: Cluster, rng: np.random.Generator) -> None:
        """It also stays short-term, with its first image. If there are too many, the nearest two merge."""
        self.long.append(Cluster(cluster.centre, cluster.slots))
        cluster.slots = cluster.slots[:1]
        cluster.matches = -1
        if len(self.long) > self.most_long:
            centres = _unit([one.centre for one in self.long])
            cosines = np.where(np.tri(len(centres), dtype=bool), -np.inf, centres @ centres.T)
            first, second = divmod(int(cosines.argmax()), len(centres))
            a, b = self.long[first], self.long.pop(second)
            self.long[first] = Cluster(
                (a.centre + b.centre) / 2, rng.permutation(a.slots + b.slots)[: self.size].tolist()
            )


def _unit(vectors: list[np.ndarray]) -> np.ndarray:
    rows = np.stack(vectors)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
