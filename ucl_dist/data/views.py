"""A step's augmented crops, in batched operations on the training device."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from ucl_dist.config.schema import Views
from ucl_dist.data.colour import blend_, hue_offsets, luma, solarised, turn_hue_
from ucl_dist.data.pixels import Images, upload
from ucl_dist.data.resample import Resizer, gaussian_blur

DRAWS = 36  # uniform numbers that decide one crop
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
# Pixels that are worked on at a time: what fits a CPU's cache, or keeps a GPU busy in a few GB.
CHUNK_PIXELS = {"cpu": 2**18, "cuda": 2**26}


@dataclass(frozen=True)
class Recipes:
    """What to do to each crop."""

    box: np.ndarray  # [crops, 4]: top, left, height, width
    flip: np.ndarray
    jitter: np.ndarray
    order: np.ndarray  # [crops, 4]: a permutation of BRIGHTNESS, CONTRAST, SATURATION, HUE
    amount: np.ndarray  # [crops, 4]: their factors, and the turn of the hue
    grayscale: np.ndarray
    sigma: np.ndarray  # 0 for no blur
    solarise: np.ndarray

    @property
    def hue_place(self) -> np.ndarray:
        """How many of the jitter's operations come before the hue's; 4 without jitter."""
        return np.where(self.jitter, (self.order == HUE).argmax(1), 4)

    def __getitem__(self, rows: np.ndarray | slice) -> "Recipes":
        return Recipes(*(getattr(self, field.name)[rows] for field in fields(self)))


def random_recipes(draws: np.ndarray, images: Images, views: Views) -> Recipes:
    """Turn uniform `draws`, [crops, DRAWS], into parameters with torchvision's distributions."""
    box, chance, order, amount, sigma = np.split(draws, [22, 27, 31, 35], axis=1)
    flip, jitter, gray, blur, solarise = (
        chance < [views.flip, views.jitter, views.grayscale, views.blur, views.solarise]
    ).T
    strength = np.array([views.brightness, views.contrast, views.saturation])
    low, high = np.append(np.maximum(0, 1 - strength), -views.hue), np.append(1 + strength, views.hue)
    return Recipes(
        box=_random_boxes(box, images.layout[:, 1:], views),
        flip=flip,
        jitter=jitter,
        order=order.argsort(1),
        amount=low + amount * (high - low),
        grayscale=gray,
        sigma=blur * np.interp(sigma[:, 0], (0, 1), views.blur_sigma),
        solarise=solarise,
    )


def _random_boxes(draws: np.ndarray, sides: np.ndarray, views: Views) -> np.ndarray:
    """The first of ten tries that fits, else the largest central box with an allowed ratio."""
    height, width = sides.T
    area = (height * width)[:, None] * np.interp(draws[:, :10], (0, 1), views.area)
    ratio = np.exp(np.interp(draws[:, 10:20], (0, 1), np.log(views.ratio)))
    tall, wide = np.rint(np.sqrt(area / ratio)), np.rint(np.sqrt(area * ratio))
    fits = (tall >= 1) & (wide >= 1) & (tall <= height[:, None]) & (wide <= width[:, None])
    first, found = (np.arange(len(draws)), fits.argmax(1)), fits.any(1, keepdims=True)

    allowed = np.clip(width / height, *views.ratio)
    largest = np.rint(np.column_stack([width / allowed, height * allowed])).clip(1, sides)
    extent = np.where(found, np.column_stack([tall[first], wide[first]]), largest).astype(np.int64)
    corner = np.where(found, draws[:, 20:] * (sides - extent + 1), (sides - extent) // 2).astype(np.int64)
    return np.column_stack([corner, extent])


def central_recipes(images: Images, share: float) -> Recipes:
    """For evaluation: the central square of `share` of the shorter side, and nothing else."""
    sides = images.layout[:, 1:]
    side = np.rint(share * sides.min(1, keepdims=True)).clip(min=1).astype(np.int64)
    box = np.column_stack([np.rint((sides - side) / 2).astype(np.int64), side, side])
    no, order = np.zeros(len(box), bool), np.tile(np.arange(4), (len(box), 1))
    return Recipes(box, no, no, order, np.zeros(order.shape), no, np.zeros(len(box)), no)


def render(images: Images, recipes: Recipes, views: Views, size: int, dtype: torch.dtype) -> Tensor:
    """Crop i is made from image i by recipe i. Returns [crops, 3, size, size], normalised, channels-last."""
    result = torch.empty(len(recipes.box), size, size, 3, dtype=dtype, device=images.pixels.device)
    _fill(result, images, recipes, views)
    return result.permute(0, 3, 1, 2)


@torch.inference_mode()
def _fill(result: Tensor, images: Images, recipes: Recipes, views: Views) -> None:
    (count, size), device, work = result.shape[:2], result.device, torch.promote_types(result.dtype, torch.float32)
    scale = upload(1 / np.array(views.std)[:, None, None], device, work)
    shift = upload(-np.divide(views.mean, views.std)[:, None, None], device, work)
    # In this order, the crops that take a given operation lie together.
    order = np.lexsort((recipes.solarise, recipes.grayscale, recipes.sigma > 0, recipes.hue_place))
    recipes, places = recipes[order], upload(order, device)
    resized = Resizer(images[order], recipes.box, recipes.flip, size, views.interpolation == "bicubic", work)
    jitter, sigma = _Jitter(recipes, device, work), upload(recipes.sigma, device, work)
    largest = max(size, int(recipes.box[:, 2].max())) * max(size, int(recipes.box[:, 3].max()))
    chunk = max(1, CHUNK_PIXELS[device.type] // largest)
    for start in range(0, count, chunk):
        rows = slice(start, start + chunk)
        crops = resized[rows]
        jitter(crops.flatten(2), start)
        if (some := _chosen(recipes.grayscale[rows], device)) is not None:
            crops[some] = luma(crops[some])
        if (some := _chosen(recipes.sigma[rows], device)) is not None:
            crops[some] = gaussian_blur(crops[some], sigma[rows][some], views.blur_radius)
        if (some := _chosen(recipes.solarise[rows], device)) is not None:
            crops[some] = solarised(crops[some])
        # Two plain copies are faster than one that both transposes and scatters.
        finished = torch.empty_like(result[rows]).copy_(crops.mul_(scale).add_(shift).permute(0, 3, 2, 1))
        result[places[rows]] = finished


def _chosen(mask: np.ndarray, device: torch.device) -> Tensor | slice | None:
    """An index for the rows of `mask`, if it has any."""
    rows = np.flatnonzero(mask)
    if len(rows) == 0:
        return None
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] < len(rows) else upload(rows, device)


class _Jitter:
    """For recipes that are sorted by `hue_place`."""

    def __init__(self, recipes: Recipes, device: torch.device, dtype: torch.dtype) -> None:
        self._bounds = np.searchsorted(recipes.hue_place, range(5))
        blends = recipes.order[recipes.order != HUE].reshape(-1, 3).T
        factor = np.take_along_axis(recipes.amount.T, blends, axis=0)
        terms = np.stack([factor, (1 - factor) * (blends == SATURATION), (1 - factor) * (blends == CONTRAST)], axis=1)
        self._terms = upload(terms[..., None, None], device, dtype)
        self._offsets = upload(hue_offsets(recipes.amount[:, HUE]), device, dtype)

    def __call__(self, crops: Tensor, first: int) -> None:
        """`crops` are those from number `first` on."""
        bounds = (self._bounds - first).clip(0, len(crops)).tolist()
        if bounds[4] == 0:
            return
        jittered, terms = crops[: bounds[4]], self._terms[:, :, first : first + bounds[4]]
        for place in range(4):
            if (start := bounds[place]) < (stop := bounds[place + 1]):
                turn_hue_(crops[start:stop], self._offsets[first + start : first + stop])
            if place < 3:
                blend_(jittered, *terms[place])
