"""A step's augmented crops, in batched operations on the training device."""

import numpy as np
import torch
from torch import Tensor

from ucl_dist.config.schema import Views
from ucl_dist.data.colour import Colouring, chosen
from ucl_dist.data.fused import FusedColouring
from ucl_dist.data.pixels import Images, upload
from ucl_dist.data.recipes import Recipes
from ucl_dist.data.resample import Resizer, gaussian_blur

# Pixels that are worked on at a time: what fits a CPU's cache, or keeps a GPU busy in a few GB.
CHUNK_PIXELS = {"cpu": 2**18, "cuda": 2**26}


def render(
    images: Images, recipes: Recipes, views: Views, size: int, dtype: torch.dtype, compiled: bool = False
) -> Tensor:
    """Crop i is made from image i by recipe i. Returns [crops, 3, size, size], normalised, channels-last."""
    result = torch.empty(len(recipes.box), size, size, 3, dtype=dtype, device=images.pixels.device)
    _fill(result, images, recipes, views, compiled)
    return result.permute(0, 3, 1, 2)


@torch.inference_mode()
def _fill(result: Tensor, images: Images, recipes: Recipes, views: Views, compiled: bool) -> None:
    (count, size), device, work = result.shape[:2], result.device, torch.promote_types(result.dtype, torch.float32)
    # In this order, the crops that take a given operation lie together.
    order = np.lexsort((recipes.solarise, recipes.grayscale, recipes.sigma > 0, recipes.hue_place))
    recipes, places = recipes[order], upload(order, device)
    resized = Resizer(images[order], recipes.box, recipes.flip, size, views.interpolation == "bicubic", work)
    colouring = (FusedColouring if compiled else Colouring)(recipes, views, device, work)
    sigma = upload(recipes.sigma, device, work)
    largest = max(size, int(recipes.box[:, 2].max())) * max(size, int(recipes.box[:, 3].max()))
    chunk = max(1, CHUNK_PIXELS[device.type] // largest)
    for start in range(0, count, chunk):
        rows = slice(start, start + chunk)
        crops = colouring.before_blur(resized[rows], rows)
        if (some := chosen(recipes.sigma[rows], device)) is not None:
            crops[some] = gaussian_blur(crops[some], sigma[rows][some], views.blur_radius)
        result[places[rows]] = colouring.after_blur(crops, rows, result.dtype)
