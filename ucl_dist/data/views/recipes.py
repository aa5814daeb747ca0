"""The parameters of each crop: drawn at random for training, and central for evaluation."""

from dataclasses import dataclass, fields

import numpy as np

from ucl_dist.config.views import Views
from ucl_dist.data.views.pixels import Images

DRAWS = 36  # uniform numbers that decide one crop
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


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
        """Return how many of the jitter's operations come before the hue's; 4 without jitter."""
        return np.where(self.jitter, (self.order == HUE).argmax(1), 4)

    @property
    def blends(self) -> np.ndarray:
        """Return the jitter's other three operations in their order, as weights of the pixel, its gray and the mean
        gray.

        Brightness, saturation and contrast are all such sums. [crops, 3 operations, 3 weights].
        """
        kinds = self.order[self.order != HUE].reshape(-1, 3)
        factor = np.where(self.jitter[:, None], np.take_along_axis(self.amount, kinds, axis=1), 1)
        return np.stack([factor, (1 - factor) * (kinds == SATURATION), (1 - factor) * (kinds == CONTRAST)], axis=2)

    def __getitem__(self, rows: np.ndarray | slice) -> "Recipes":
        return Recipes(*(getattr(self, field.name)[rows] for field in fields(self)))


def random_recipes(draws: np.ndarray, images: Images, views: Views) -> Recipes:
    """Turn uniform `draws`, [crops, DRAWS], into parameters with torchvision's distributions."""
    box, chance, order, amount, sigma = draws[:, :22], draws[:, 22:27], draws[:, 27:31], draws[:, 31:35], draws[:, 35]
    flip, jitter, gray, blur, solarise = (
        chance < [views.flip, views.jitter, views.grayscale, views.blur, views.solarise]
    ).T
    strengths = views.brightness, views.contrast, views.saturation
    low, high = np.array([*((max(0, 1 - one), 1 + one) for one in strengths), (-views.hue, views.hue)]).T
    return Recipes(
        box=_random_boxes(box, images.layout[:, 1:], views),
        flip=flip,
        jitter=jitter,
        order=order.argsort(1),
        amount=_between(amount, low, high),
        grayscale=gray,
        sigma=blur * _between(sigma, *views.blur_sigma),
        solarise=solarise,
    )


def _between(draws: np.ndarray, low: float | np.ndarray, high: float | np.ndarray) -> np.ndarray:
    return low + draws * (high - low)


def _random_boxes(draws: np.ndarray, sides: np.ndarray, views: Views) -> np.ndarray:
    """Return the first of ten tries that fits, else the largest central box with an allowed ratio."""
    height, width = sides.T
    area = (height * width)[:, None] * _between(draws[:, :10], *views.area)
    ratio = np.exp(_between(draws[:, 10:20], *np.log(views.ratio)))
    tall = np.rint(np.sqrt(area / ratio))
    wide = np.rint(np.sqrt(area * ratio))
    fits = (tall >= 1) & (wide >= 1) & (tall <= height[:, None]) & (wide <= width[:, None])
    first = (np.arange(len(draws)), fits.argmax(1))
    extent = np.column_stack([tall[first], wide[first]]).astype(np.int64)
    corner = (draws[:, 20:] * (sides - extent + 1)).astype(np.int64)

    missed = ~fits[first]
    if missed.any():
        height, width = sides[missed].T
        allowed = np.clip(width / height, *views.ratio)
        extent[missed] = np.rint(np.column_stack([width / allowed, height * allowed])).clip(1, sides[missed])
        corner[missed] = (sides[missed] - extent[missed]) // 2
    return np.column_stack([corner, extent])


def central_recipes(images: Images, share: float) -> Recipes:
    """Take the central square of `share` of the shorter side, and nothing else."""
    sides = images.layout[:, 1:]
    side = np.rint(share * sides.min(1, keepdims=True)).clip(min=1).astype(np.int64)
    box = np.column_stack([np.rint((sides - side) / 2).astype(np.int64), side, side])
    no = np.zeros(len(box), bool)
    order = np.tile(np.arange(4), (len(box), 1))
    return Recipes(box, no, no, order, np.zeros(order.shape), no, np.zeros(len(box)), no)
