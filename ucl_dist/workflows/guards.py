"""The labelled sets that judge an update: the training side of the run's own, and those of `data.guard`."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.config.data import Data
from ucl_dist.config.scoring import Eval
from ucl_dist.data.samples import Samples, select
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.sources.decode import Reading
from ucl_dist.data.views.pixels import Pixels
from ucl_dist.engine.embedder import Embedder
from ucl_dist.engine.ranks import Ranks, cores_per_rank
from ucl_dist.experiments.registry import Registry
from ucl_dist.models.whitening import unmapped
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.seeds import generator
from ucl_dist.runtime.storage import digest

MOST_IMAGES = 4096  # of a set, so that judging costs the same however large it is
FEWEST_OF_A_CLASS = 8  # that such a sample keeps. A set of many classes gives up whole classes


@dataclass(frozen=True)
class Judge:
    """Labelled images in their set's order. A guard has a dataset of its own."""

    ids: np.ndarray
    labels: np.ndarray
    prepared: Prepared | None = None

    @classmethod
    def of(cls, samples: Samples, ids: np.ndarray, prepared: Prepared | None = None) -> "Judge | None":
        """Return None unless the images have two classes, and two images of some class."""
        if len(ids) > MOST_IMAGES:
            rng = generator(0, "judge")
            classes = rng.permutation(np.unique(samples.labels[ids]))[: MOST_IMAGES // FEWEST_OF_A_CLASS]
            ids = np.sort(rng.permutation(ids[np.isin(samples.labels[ids], classes)])[:MOST_IMAGES])
        labels = samples.labels[ids]
        return cls(ids, labels, prepared) if 1 < len(np.unique(labels)) < len(ids) else None

    def features(self, networks: list[nn.Module], own: Embedder, poll: Callable[[], None]) -> list[Tensor]:
        """Return each network's [images, width], before its map."""
        found = []
        with self._embedder(own) as embedder:
            for network in networks:
                with unmapped(network):
                    found.append(embedder.embed(network, self.ids, poll))
        return found

    @contextmanager
    def _embedder(self, own: Embedder) -> Iterator[Embedder]:
        if self.prepared is None:
            yield own
            return
        with closing(Pixels(self.prepared, own.ranks.device, own.config.data.workers or cores_per_rank())) as pixels:
            yield Embedder(own.config, pixels, own.ranks)


def guards(config: Config, ranks: Ranks) -> dict[str, Judge]:
    """Read them, under the names by which verdicts know them."""
    paths = list(dict.fromkeys(config.data.guard))
    names = [path.name for path in paths]
    names = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
    return {f"the guard {name}": _guard(path, config, ranks) for name, path in zip(names, paths, strict=True)}


def _guard(path: Path, config: Config, ranks: Ranks) -> Judge:
    """Its images are read as the run's are, and from their own files."""
    own = config.data
    reading = own.model_dump(include={*Reading._fields, "size", "skip_unreadable", "workers"})
    mark = digest([str(path), own.read_guard.model_dump(mode="json", exclude_defaults=True)])[:8]
    shards = own.shards and own.shards.with_name(f"{own.shards.name}-guard-{mark}")
    data = Data(root=path, shards=shards, read=own.read_guard, tasks=1, loader="direct", **reading)
    data = Registry(()).with_layout(data)
    try:
        prepared = ranks.on_main(lambda: prepare(data))
        samples = select(prepared.manifest, config.model_copy(update={"data": data, "eval": Eval()}))
    except UserError as error:
        raise UserError(f"data.guard: {error}".replace("data.read.", "data.read_guard.")) from error
    judge = Judge.of(samples, samples.bank, prepared)
    if judge is None:
        raise UserError(f"data.guard: {path} needs labelled images of two classes or more, and several of each.")
    return judge
