"""From sample ids to the features of all of them, with each rank doing its share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ucl_dist.config import Config
from ucl_dist.data.views.pixels import Pixels, upload
from ucl_dist.engine import batchnorm_kernels
from ucl_dist.engine.batchnorm import GroupedBatchNorm, Groups, joined, statistics_frozen
from ucl_dist.engine.crop_pass import CropPass
from ucl_dist.engine.cropping import Cropper
from ucl_dist.engine.crops import Crops, RowLayout, lay_out
from ucl_dist.engine.embedder import Embedder
from ucl_dist.engine.graphs.library import Graphs
from ucl_dist.engine.ranks import Ranks
from ucl_dist.engine.recompute import Recomputation
from ucl_dist.models.dropout import Dropping, KeyedDropout
from ucl_dist.runtime.seeds import generator

MOST_GROWTH = 256  # from the values of a pass's crops to those of a layer's output


@dataclass(frozen=True)
class Batch:
    """This rank's pixels for some sets of crops, in their largest size: [crops, 3, size, size] for each pass."""

    shapes: tuple[tuple[int, int], ...]
    layout: RowLayout
    pixels: Sequence[Tensor]
    ids: np.ndarray  # of the images that they and the smaller ones were made from
    smaller: "Batch | None" = None  # the views that follow
    iteration: int = 0


def collector(layout: RowLayout, ranks: Ranks) -> Callable[[Tensor], Tensor]:
    """Go from this rank's outputs, pass by pass, to all ranks' in the order of the rows.

    It uploads that order once and keeps it, so a CUDA graph of its later calls holds no upload.
    """
    restore = layout.restore
    order = None if restore is None else cache(lambda: upload(restore, ranks.device))

    def collect(rows: Tensor) -> Tensor:
        gathered = ranks.gather(rows, layout.counts).to(ranks.dtype)
        return gathered if order is None else gathered.index_select(0, order())

    return collect


class Encoding(Embedder):
    """Turns a step's plan into this rank's crops, and those into the features of all ranks' crops.

    It owns no weights: it runs whichever network it is given, for training, for a teacher or for evaluation.
    """

    def __init__(
        self,
        config: Config,
        pixels: Pixels,
        ranks: Ranks,
        compiled: bool = False,
        micro_batch: int | None = None,
        graphs: Graphs | None = None,
    ) -> None:
        super().__init__(config, pixels, ranks)
        self.graphs = graphs or Graphs(ranks)
        self.compiled = compiled
        self.micro_batch = micro_batch
        self.has_dropout = False  # the trainer knows
        self.cropper = Cropper(config, pixels, ranks.device, micro_batch)

    def batch(self, sets: Sequence[Crops], iteration: int, precise: bool = False) -> Batch:
        """Read and augment this rank's slice of `sets`."""
        dtype = self.ranks.dtype if precise else self.ranks.compute_dtype
        sizes = [
            np.array([span.size for span in crops.views.spans(self.config.data.size) for _ in span.numbers])
            for crops in sets
        ]
        smallest, *larger = np.unique(np.concatenate(sizes)).tolist()
        batch = self._of_one_size(sets, sizes, smallest, iteration, dtype)
        for size in larger:
            own = self._of_one_size(sets, sizes, size, iteration, dtype)
            batch = replace(own, ids=np.concatenate([own.ids, batch.ids]), smaller=batch)
        return batch

    def batches(self, sets: Sequence[Crops], iteration: int, precise: bool = False) -> list[Batch]:
        """A batch of each set alone. A GPU makes the crops of sets that are shaped alike in one go."""
        first = self.batch(sets[:1], iteration, precise)
        alike = all((len(crops.ids), crops.views) == (len(sets[0].ids), sets[0].views) for crops in sets)
        if len(sets) == 1 or not (alike and first.pixels[0].is_cuda) or first.smaller or first.layout.padded:
            return [first, *(self.batch([crops], iteration, precise) for crops in sets[1:])]
        passes = [one.rows for one in first.layout.passes]
        starts = sum(first.layout.counts) * np.arange(len(sets))
        rows = (starts[:, None] + np.concatenate(passes)).ravel()
        pixels, ids = self.cropper.make(sets, rows, iteration, first.pixels[0].dtype, first.pixels[0].shape[-1])
        lengths = [len(own) for own in passes]
        return [replace(first, pixels=own.split_with_sizes(lengths), ids=ids) for own in pixels.split(sum(lengths))]

    def _of_one_size(
        self, sets: Sequence[Crops], sizes: list[np.ndarray], size: int, iteration: int, dtype: torch.dtype
    ) -> Batch:
        """`sizes` has that of each view, set by set."""
        ranks = self.ranks
        shapes = tuple((len(crops.ids), int((own == size).sum())) for crops, own in zip(sets, sizes, strict=True))
        layout = lay_out(shapes, self.config.model.bn_views, self.micro_batch, ranks.rank, ranks.size)
        by_row = np.concatenate([np.tile(own, len(crops.ids)) for crops, own in zip(sets, sizes, strict=True)])
        rows = np.flatnonzero(by_row == size)[np.concatenate([one.rows for one in layout.passes])]
        pixels, ids = self.cropper.make(sets, rows, iteration, dtype, size)
        # A rank with no rows in a pass still goes through every layer, to join its collectives.
        passes = pixels.split([len(one.rows) for one in layout.passes])
        return Batch(
            shapes, layout, [x if len(x) else x.new_zeros(1, *x.shape[1:]) for x in passes], ids, None, iteration
        )

    def features(
        self,
        batch: Batch,
        network: nn.Module,
        track: bool = False,
        call: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """Return [images, views, width] for each set, the same on every rank.

        Only with `track` do running statistics move, and by the largest views, which are as large as scored images.
        `call` is a compiled form of the network.
        """
        batches = [batch]
        while batches[-1].smaller:
            batches.append(batches[-1].smaller)
        # Of several passes, each is run again for its backward pass, so one holds activations at a time.
        passes = sum(len(one.pixels) for one in batches)
        replayed = passes > (1 if self.micro_batch else len(batches)) and torch.is_grad_enabled()
        by_size = [self._features_of_one_size(one, network, track and one is batch, call, replayed) for one in batches]
        return [views[0] if len(views) == 1 else torch.cat(views, 1) for views in zip(*by_size, strict=True)]

    def _features_of_one_size(
        self, batch: Batch, network: nn.Module, track: bool, call: Callable[[Tensor], Tensor] | None, replayed: bool
    ) -> list[Tensor]:
        # From the graph of a rank without rows, the compiler would drop the collectives whose results it ignores.
        call = network if call is None or batch.layout.padded or self.has_dropout else call
        layout = batch.layout
        collect = collector(layout, self.ranks)

        keys = self._keys(batch) if isinstance(network, CropPass) else []

        def encode(*inputs: Tensor) -> Tensor:
            outputs = []
            for number, one in enumerate(layout.passes):
                own = inputs[number :: len(layout.passes)]  # its pixels, and any keys
                groups = Groups(one.local, one.total, self.ranks, one.tracked)
                dropping = self._dropping(batch, one.rows, own[0])
                forward = partial(self._pass, groups, dropping, layout.part, network, call, iter([track]))
                output = checkpoint(forward, *own, use_reentrant=False) if replayed else forward(*own)
                outputs.append(output[: len(one.rows)])
            return collect(joined(outputs))

        # Dropout's masks are seeded on the host, and a step that is short of memory has none for a graph.
        if self.has_dropout or replayed or layout.part:
            with self.graphs.pausing():
                features = encode(*batch.pixels, *keys)
        else:
            key = batch.shapes, track, call
            features = self.graphs.run_pass("a backbone", network, key, encode, *batch.pixels, *keys, shared=True)
        sets = features.split([images * views for images, views in batch.shapes])
        return [rows.unflatten(0, shape) for rows, shape in zip(sets, batch.shapes, strict=True)]

    def _keys(self, batch: Batch) -> list[Tensor]:
        """Return, for each pass, the key of each crop's draws."""
        rng = generator(self.config.seed, "crop keys", batch.iteration, batch.pixels[0].shape[-1])
        keys = rng.integers(2**63, size=sum(batch.layout.counts))
        passes = zip(batch.layout.passes, batch.pixels, strict=True)
        return [upload(np.resize(keys[one.rows], len(pixels)), pixels.device) for one, pixels in passes]

    def _dropping(self, batch: Batch, rows: np.ndarray, pixels: Tensor) -> Dropping | None:
        """Only a pass that learns drops anything."""
        if not self.has_dropout:
            return None
        seed = int(generator(self.config.seed, "dropout", batch.iteration, pixels.shape[-1]).integers(2**63))
        return Dropping(seed, upload(np.resize(rows, len(pixels)), pixels.device) if torch.is_grad_enabled() else None)

    def _pass(
        self,
        groups: Groups,
        dropping: Dropping | None,
        part: int | None,
        network: nn.Module,
        call: Callable[..., Tensor],
        track: Iterator[bool],
        pixels: Tensor,
        *keys: Tensor,
    ) -> Tensor:
        setting = partial(self._setting, groups, dropping, network, pixels)
        # `track` is used up by the first call, so that a replay does not move the running statistics again.
        with setting(track=next(track, False)), dropping.seeded() if dropping else nullcontext():
            if part is None:
                return call(pixels, *keys)
            recomputation = Recomputation(groups, part, partial(setting, track=False), dropping)
            return recomputation.forward(network, pixels, *keys)

    @contextmanager
    def _setting(
        self, groups: Groups, dropping: Dropping | None, network: nn.Module, pixels: Tensor, track: bool
    ) -> Iterator[None]:
        """Set the precision, the BatchNorm and the dropout of one pass."""
        may_be_huge = pixels.is_cuda and pixels.numel() * MOST_GROWTH > batchnorm_kernels.MOST_VALUES
        plain = self.ranks.size == 1 and len(groups.local) == groups.tracked == 1 and not may_be_huge
        with (
            self.ranks.autocast(pixels.dtype != self.ranks.dtype),
            nullcontext() if track else statistics_frozen(network),
            nullcontext() if plain else GroupedBatchNorm(groups),
            KeyedDropout(dropping.rows) if dropping else nullcontext(),
        ):
            yield
