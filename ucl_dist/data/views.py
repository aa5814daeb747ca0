"""A step's augmented crops, in batched operations on the training device."""

from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from ucl_dist.config.schema import Views
from ucl_dist.data.colour import blend_, luma, solarised, turn_hue_
from ucl_dist.data.pixels import Images, upload
from ucl_dist.data.resample import gaussian_blur, resized_crops

DRAWS = 36  # uniform numbers that decide one crop
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
# Pixels that are worked on at a time: what fits a CPU's cache, or keeps a GPU busy in a few GB.
CHUNK_PIXELS = {"cpu": 2**20, "cuda": 2**26}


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
    device, count = images.pixels.device, len(recipes.box)
    result = torch.empty(count, size, size, 3, dtype=dtype, device=device)
    work = torch.promote_types(dtype, torch.float32)
    scale = upload(1 / np.array(views.std)[:, None, None], device, work)
    shift = upload(-np.divide(views.mean, views.std)[:, None, None], device, work)
    # Sorted by the place of the hue in their jitter, the crops that take a given operation are a slice.
    hue_place = np.where(recipes.jitter, (recipes.order == HUE).argmax(1), 4)
    largest = max(size, int(recipes.box[:, 2].max())) * max(size, int(recipes.box[:, 3].max()))
    chunk = max(1, CHUNK_PIXELS[device.type] // largest)
    for start in range(0, count, chunk):
        order = np.argsort(hue_place[start : start + chunk], kind="stable")
        rows = start + order
        some = recipes[rows]
        crops = resized_crops(images[rows], some.box, some.flip, size, views.interpolation == "bicubic", work)
        _jitter(crops.flatten(2), some, hue_place[rows])
        _finish(crops, some, views.blur_radius)
        finished = crops.mul_(scale).add_(shift).to(dtype).permute(0, 3, 2, 1)
        torch.index_select(finished, 0, upload(np.argsort(order), device), out=result[start : start + chunk])
    return result.permute(0, 3, 1, 2)


def _jitter(crops: Tensor, recipes: Recipes, hue_place: np.ndarray) -> None:
    bounds = np.searchsorted(hue_place, range(5)).tolist()
    count = bounds[4]
    if count == 0:
        return
    order, amount = recipes.order[:count], recipes.amount[:count]
    blends = order[order != HUE].reshape(count, 3)
    factor = np.take_along_axis(amount, blends, axis=1)
    terms = np.stack([factor, (1 - factor) * (blends == SATURATION), (1 - factor) * (blends == CONTRAST)])
    on_device = upload(terms[..., None, None], crops.device, crops.dtype)
    turns = upload(amount[:, HUE, None, None], crops.device, crops.dtype)
    for place in range(4):
        if (start := bounds[place]) < (stop := bounds[place + 1]):
            turn_hue_(crops[start:stop], turns[start:stop])
        if place < 3:
            blend_(crops[:count], *on_device[:, :, place])


def _finish(crops: Tensor, recipes: Recipes, radius: int) -> None:
    def chosen(mask: np.ndarray) -> Tensor:
        return upload(np.flatnonzero(mask), crops.device)

    if recipes.grayscale.any():
        rows = chosen(recipes.grayscale)
        crops.index_copy_(0, rows, luma(crops.index_select(0, rows)).expand(-1, 3, -1, -1))
    if recipes.sigma.any():
        rows, sigma = (
            chosen(recipes.sigma),
            upload(recipes.sigma[recipes.sigma > 0], crops.device, crops.dtype),
        )
        crops.index_copy_(0, rows, gaussian_blur(crops.index_select(0, rows), sigma, radius))
    if recipes.solarise.any():
        rows = chosen(recipes.solarise)
        crops.index_copy_(0, rows, solarised(crops.index_select(0, rows)))
