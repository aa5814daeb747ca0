"""From some rows of a step's plan to their pixels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ucl_dist.config import Config
from ucl_dist.config.views import Views
from ucl_dist.data.views.augmentation import random_views
from ucl_dist.data.views.pixels import Pixels, upload
from ucl_dist.data.views.recipes import DRAWS
from ucl_dist.engine.crops import Crops
from ucl_dist.runtime.seeds import generator


@dataclass(frozen=True)
class _Layer:
    """Rows of one set, and where they go. With a `share`, they are mixed into what is there."""

    crops: Crops
    rows: np.ndarray  # within the set
    places: np.ndarray  # within the result
    share: float | None = None

    def by_span(self, size: int) -> Iterator[tuple[Views, "_Layer"]]:
        """Return its rows that are augmented alike."""
        if not self.crops.views.groups:
            yield self.crops.views, self
            return
        for span in self.crops.views.spans(size):
            own = np.isin(self.rows % self.crops.views.count, span.numbers)
            if own.any():
                yield span.views, replace(self, rows=self.rows[own], places=self.places[own])


class Cropper:
    """Makes each distinct crop once, however many sets show it or mix it in, and all of one `Views` together."""

    def __init__(self, config: Config, pixels: Pixels, device: torch.device, at_once: int | None) -> None:
        self._config = config
        self._pixels = pixels
        self._device = device
        self._at_once = at_once

    def make(
        self, sets: Sequence[Crops], rows: np.ndarray, iteration: int, dtype: torch.dtype, size: int
    ) -> tuple[Tensor, np.ndarray]:
        """Return [rows, 3, size, size] in channels-last, and the ids that were read.

        Rows are numbered set by set, image by image, view by view.
        """
        spans = [span for layer in _layers(sets, rows) for span in layer.by_span(size)]
        layers = [layer for _, layer in spans]
        sources: dict[int, tuple[Tensor, np.ndarray]] = {}  # for each layer, crops and its rows among them
        read = [np.empty(0, np.int64)]
        for views in dict.fromkeys(own for own, _ in spans):
            alike = {i: layer for i, (own, layer) in enumerate(spans) if own == views}
            ids, draws, picks = self._distinct([*alike.values()], iteration)
            crops = self.render(ids, draws, views, dtype, size)
            sources.update((i, (crops, pick)) for i, pick in zip(alike, picks, strict=True))
            read.append(ids)
        if len(read) == 2 and len(read[1]) == sum(len(layer.rows) for layer in layers) == len(rows):
            in_order = np.concatenate([layer.places for layer in layers])
            if (np.diff(in_order) == 1).all():  # each crop was made once, where it belongs
                return sources[0][0], read[1]

        result = torch.empty(len(rows), size, size, 3, dtype=dtype, device=self._device).permute(0, 3, 1, 2)
        for i, layer in enumerate(layers):
            crops, pick = sources[i]
            own = crops[self._index(pick)]
            places = self._index(layer.places)
            result[places] = own if layer.share is None else torch.lerp(result[places], own, layer.share)
        return result, np.concatenate(read)

    def render(self, ids: np.ndarray, draws: np.ndarray, views: Views, dtype: torch.dtype, size: int) -> Tensor:
        return random_views(self._pixels.get(ids), draws, views, size, dtype, self._at_once)

    def _distinct(self, layers: list[_Layer], iteration: int) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return the ids and the draws of the distinct crops, in order, and each layer's rows among them."""
        ids = np.concatenate([layer.crops.shown(layer.rows) for layer in layers])
        draws = np.concatenate([self._draws(layer, iteration) for layer in layers])
        if len(layers) == 1:
            return ids, draws, [np.arange(len(ids))]
        purposes = {purpose: i for i, purpose in enumerate(dict.fromkeys(layer.crops.purpose for layer in layers))}
        lengths = [len(layer.rows) for layer in layers]
        # The purpose and the row decide a crop's draws.
        keys = (
            np.repeat([purposes[layer.crops.purpose] for layer in layers], lengths),
            np.concatenate([layer.rows for layer in layers]),
            ids,
        )
        one_key = np.ravel_multi_index(keys, [key.max() + 1 for key in keys])
        _, first, kind = np.unique(one_key, return_index=True, return_inverse=True)
        kept = np.sort(first)
        return ids[kept], draws[kept], np.split(np.searchsorted(kept, first[kind]), np.cumsum(lengths)[:-1])

    def _draws(self, layer: _Layer, iteration: int) -> np.ndarray:
        rng = generator(self._config.seed, f"views {layer.crops.purpose}", iteration)
        return rng.random((layer.rows.max() + 1, DRAWS))[layer.rows]

    def _index(self, rows: np.ndarray) -> Tensor | slice:
        """Return a slice where there can be one, which copies nothing."""
        return slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else upload(rows, self._device)


def _layers(sets: Sequence[Crops], rows: np.ndarray) -> list[_Layer]:
    layers = []
    start = 0
    for crops in sets:
        stop = start + len(crops.ids) * crops.views.count
        places = np.flatnonzero((rows >= start) & (rows < stop))
        layers += _mixture(crops, rows[places] - start, places)
        start = stop
    return [layer for layer in layers if len(layer.rows)]


def _mixture(crops: Crops, rows: np.ndarray, places: np.ndarray) -> list[_Layer]:
    """What a set is blended with comes first, and the set's own rows go on top."""
    if crops.blend is None:
        return [_Layer(crops, rows, places)]
    other, share = crops.blend
    mixed = rows < len(other.ids) * crops.views.count
    return [
        *_mixture(other, rows[mixed], places[mixed]),
        _Layer(crops, rows[mixed], places[mixed], share),
        _Layer(crops, rows[~mixed], places[~mixed]),
    ]
