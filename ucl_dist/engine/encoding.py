"""From sample ids to the features of all of them, with each rank doing its share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ucl_dist.config import Config
from ucl_dist.data.pixels import Pixels, upload
from ucl_dist.data.recipes import DRAWS, central_recipes, random_recipes
from ucl_dist.data.views import render
from ucl_dist.engine.batchnorm import GroupedBatchNorm, statistics_frozen
from ucl_dist.engine.crops import Crops, Layout, Pass, lay_out
from ucl_dist.engine.ranks import Ranks
from ucl_dist.seeds import generator


@dataclass(frozen=True)
class Batch:
    """This rank's pixels for some sets of crops: [crops, 3, size, size] for each pass."""

    shapes: tuple[tuple[int, int], ...]
    layout: Layout
    pixels: list[Tensor]


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def collect(rows: Tensor, layout: Layout, ranks: Ranks) -> Tensor:
    """From this rank's outputs, pass by pass, to all ranks' in the order of the rows."""
    gathered = ranks.gather(rows.to(ranks.dtype), layout.counts)
    return gathered if layout.restore is None else gathered.index_select(0, upload(layout.restore, rows.device))


class Encoding:
    def __init__(self, config: Config, pixels: Pixels, ranks: Ranks, compiled: bool = False) -> None:
        self.config, self.pixels, self.ranks, self.compiled = config, pixels, ranks, compiled

    def batch(self, sets: Sequence[Crops], tick: int, precise: bool = False) -> Batch:
        """Read and augment this rank's slice of `sets`."""
        shapes, ranks, size = (
            tuple((len(c.ids), c.views.count) for c in sets),
            self.ranks,
            self.config.data.size,
        )
        layout = lay_out(shapes, self.config.model.bn_views, self.config.train.micro_batch, ranks.rank, ranks.size)
        dtype = ranks.dtype if precise else ranks.compute_dtype
        starts = np.cumsum([0, *(images * views for images, views in shapes)])
        rows = np.concatenate([one.rows for one in layout.passes])
        owners = np.searchsorted(starts, rows, side="right") - 1
        places = {s: np.flatnonzero(owners == s) for s in np.unique(owners).tolist()}
        pieces = [self._crops(sets[s], rows[place] - starts[s], tick, dtype) for s, place in places.items()]
        if len(pieces) == 1:
            crops = pieces[0]
        else:
            crops = torch.empty(len(rows), size, size, 3, dtype=dtype, device=ranks.device).permute(0, 3, 1, 2)
            for piece, place in zip(pieces, places.values(), strict=True):
                crops[upload(place, ranks.device)] = piece
        # A rank with no rows in a pass still goes through every layer, to join its collectives.
        passes = crops.split([len(one.rows) for one in layout.passes])
        return Batch(shapes, layout, [x if len(x) else crops.new_zeros(1, 3, size, size) for x in passes])

    def _crops(self, crops: Crops, rows: np.ndarray, tick: int, dtype: torch.dtype) -> Tensor:
        views = crops.views
        images = self.pixels.get(crops.ids[rows // views.count])
        draws = generator(self.config.seed, f"views {crops.purpose}", tick).random((rows.max() + 1, DRAWS))
        recipes = random_recipes(draws[rows], images, views)
        result = render(images, recipes, views, self.config.data.size, dtype, self.compiled)
        if crops.blend:
            other, share = crops.blend
            if len(mixed := np.flatnonzero(rows < len(other.ids) * views.count)):
                place = upload(mixed, result.device)
                result[place] = torch.lerp(self._crops(other, rows[mixed], tick, dtype), result[place], share)
        return result

    def features(
        self,
        batch: Batch,
        network: nn.Module,
        track: bool = False,
        call: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """[images, views, width] for each set, the same on every rank.

        Only with `track` do running statistics move. `call` is a compiled form of the network.
        """
        outputs = []
        for one, pixels in zip(batch.layout.passes, batch.pixels, strict=True):
            forward = partial(self._pass, one, network, network if call is None else call, iter([track]))
            # Of several passes, each is run again for its backward pass, so one holds activations at a time.
            replayed = len(batch.pixels) > 1 and torch.is_grad_enabled()
            output = checkpoint(forward, pixels, use_reentrant=False) if replayed else forward(pixels)
            outputs.append(output[: len(one.rows)])
        features = collect(torch.cat(outputs), batch.layout, self.ranks)
        sets = features.split([images * views for images, views in batch.shapes])
        return [rows.unflatten(0, shape) for rows, shape in zip(sets, batch.shapes, strict=True)]

    def _pass(
        self,
        one: Pass,
        network: nn.Module,
        call: Callable[[Tensor], Tensor],
        track: Iterator[bool],
        pixels: Tensor,
    ) -> Tensor:
        plain = self.ranks.size == 1 and len(one.local) == 1
        with (
            self.ranks.autocast(pixels.dtype != self.ranks.dtype),
            # `track` yields once: a replay must not count the pass again.
            nullcontext() if next(track, False) else statistics_frozen(network),
            nullcontext() if plain else GroupedBatchNorm(one.local, one.total, self.ranks),
        ):
            return call(pixels)

    def read_ahead(self, batch: Batch, ids: np.ndarray) -> None:
        """Start to read those of the next arrivals that this rank will crop, if the next step is like this one."""
        images = np.unique(np.concatenate([one.rows for one in batch.layout.passes]) // batch.shapes[0][1])
        self.pixels.prefetch(ids[images[images < len(ids)]])

    @torch.no_grad()
    def embed_share(self, network: nn.Module, ids: np.ndarray, poll: Callable[[], None] = lambda: None) -> Tensor:
        """[images, width] for `ids[rank::size]`, unaugmented, in evaluation mode and without mixed precision."""
        config, ranks, step = self.config, self.ranks, self.config.eval.batch
        mine, result = ids[ranks.rank :: ranks.size], torch.empty(0)
        with evaluating(network), ranks.autocast(False):
            # All ranks take as many turns, since `poll` is a collective.
            for start in range(0, len(ids[:: ranks.size]), step):
                poll()
                chunk = mine[start : start + step]
                images = self.pixels.get(chunk if len(chunk) else ids[:1])
                self.pixels.prefetch(mine[start + step : start + 2 * step])
                recipes = central_recipes(images, config.eval.crop)
                features = network(render(images, recipes, config.views, config.data.size, ranks.dtype))
                if start == 0:
                    result = features.new_empty(len(mine), features.shape[1])
                result[start : start + step] = features[: len(chunk)]
        return result

    def embed(self, network: nn.Module, ids: np.ndarray, poll: Callable[[], None] = lambda: None) -> Tensor:
        """The same for all of `ids`, on every rank."""
        shares = [np.arange(rank, len(ids), self.ranks.size) for rank in range(self.ranks.size)]
        features = self.ranks.gather(self.embed_share(network, ids, poll), [len(share) for share in shares])
        return features[upload(np.argsort(np.concatenate(shares)), features.device)]
