"""A step's augmented crops, in batched operations on the training device."""

import logging

import numpy as np
import torch
import torch.utils._triton
from torch import Tensor

from ucl_dist.config.views import Views
from ucl_dist.data.views.colour import Colouring, chosen
from ucl_dist.data.views.pixels import Images, upload
from ucl_dist.data.views.recipes import Recipes
from ucl_dist.data.views.resample import Resizer, gaussian_blur
from ucl_dist.runtime.causes import first_line

log = logging.getLogger(__name__)

# Pixels that are worked on at a time: what fits a CPU's cache, or keeps a GPU busy in a few GB.
CHUNK_PIXELS = {"cpu": 2**18, "cuda": 2**27}
CHECKED_CROPS = 16
# For each form that Triton compiles of the kernels, whether it has given the right crops on this GPU.
_kernels_work: dict[tuple[int, torch.dtype, str, bool], bool] = {}


def render(
    images: Images, recipes: Recipes, views: Views, size: int, dtype: torch.dtype, at_once: int | None = None
) -> Tensor:
    """Crop i is made from image i by recipe i. Returns [crops, 3, size, size], normalised, channels-last.

    `at_once` limits the crops that are worked on together, where memory is short.
    """
    result = torch.empty(len(recipes.box), size, size, 3, dtype=dtype, device=images.pixels.device)
    fill = fill_by_operators
    if result.is_cuda and torch.utils._triton.has_triton():
        form = size, dtype, views.interpolation, bool(recipes.sigma.any())
        if form not in _kernels_work:
            _kernels_work[form] = _try_kernels(result, images, recipes, views)
        fill = fill_by_kernels if _kernels_work[form] else fill
    fill(result, images, recipes, views, at_once or len(result))
    return result.permute(0, 3, 1, 2)


def _try_kernels(like: Tensor, images: Images, recipes: Recipes, views: Views) -> bool:
    """Make a few of these crops in both ways, and say so if the kernels fail or give other pixels."""
    rows = np.argsort(recipes.sigma)[np.linspace(0, len(like) - 1, CHECKED_CROPS).astype(int)]  # blurred ones too
    expected, made = (like.new_empty(len(rows), *like.shape[1:]) for _ in range(2))
    fill_by_operators(expected, images[rows], recipes[rows], views, len(rows))
    try:
        fill_by_kernels(made, images[rows], recipes[rows], views, len(rows))
        if not torch.isclose(made, expected, rtol=2**-6, atol=1e-3 / min(views.std)).logical_not().count_nonzero():
            return True
        cause = "they give other pixels"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, and the C compiler that it needs, fail in many ways
        cause = first_line(error)
    if all(_kernels_work.values()):
        log.warning("The views' kernels do not work here, so slower operators make the same views: %s", cause)
    return False


def fill_by_kernels(result: Tensor, images: Images, recipes: Recipes, views: Views, at_once: int) -> None:
    from ucl_dist.data.views import kernels  # a machine without a GPU may have no Triton

    if at_once >= len(result):
        kernels.fill(result, images, recipes, views)
        return
    for start in range(0, len(result), at_once):
        rows = slice(start, start + at_once)
        kernels.fill(result[rows], images[rows], recipes[rows], views)


def chunk_length(device_type: str, pixels: int, most: int) -> int:
    """Return how many crops to work on together, if each takes `pixels` before or after it is resized."""
    return max(1, min(CHUNK_PIXELS[device_type] // pixels, most))


@torch.inference_mode()
def fill_by_operators(result: Tensor, images: Images, recipes: Recipes, views: Views, at_once: int) -> None:
    count, size = result.shape[:2]
    device = result.device
    work = torch.promote_types(result.dtype, torch.float32)
    largest = max(size, int(recipes.box[:, 2].max())) * max(size, int(recipes.box[:, 3].max()))
    chunk = chunk_length(device.type, largest, at_once)
    # In this order, the crops that take a given operation lie together.
    order = np.lexsort((recipes.solarise, recipes.grayscale, recipes.sigma > 0, recipes.hue_place))
    recipes = recipes[order]
    places = upload(order, device)
    resized = Resizer(images[order], recipes.box, recipes.flip, size, views.interpolation == "bicubic", work)
    colouring = Colouring(recipes, views, device, work)
    sigma = upload(recipes.sigma, device, work)
    for start in range(0, count, chunk):
        rows = slice(start, start + chunk)
        crops = colouring.before_blur(resized[rows], rows)
        some = chosen(recipes.sigma[rows], device)
        if some is not None:
            crops[some] = gaussian_blur(crops[some], sigma[rows][some], views.blur_radius)
        result[places[rows]] = colouring.after_blur(crops, rows, result.dtype)
