"""The interface of an augmentation, and a training view from its draws: the built-in operations, then any such."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ucl_dist.config.section import Section
from ucl_dist.config.traits import Traits
from ucl_dist.config.views import Views
from ucl_dist.data.views.draws import Draws
from ucl_dist.data.views.pixels import Images, upload
from ucl_dist.data.views.recipes import random_recipes
from ucl_dist.data.views.render import chunk_length, render
from ucl_dist.runtime.errors import UserError

TRIED_CROPS = 16
WORKSPACE = 8  # about so many copies of its crops are what an augmentation holds


class Augmentation(Section, Traits):
    """A subclass's fields are its options, under `views.augmentations.NAME`."""

    def __call__(self, crops: Tensor, draws: Draws, views: Views) -> Tensor:
        """Change each of [crops, 3, size, size] by itself. Values are RGB from 0 to 1, not yet normalised."""
        raise NotImplementedError

    @staticmethod
    def per_channel(values: Sequence[float], like: Tensor) -> Tensor:
        """Return a colour as [3, 1, 1], on the device of `like` and in its precision."""
        return upload(np.array(values), like.device, like.dtype)[:, None, None]


def random_views(
    images: Images, draws: np.ndarray, views: Views, size: int, dtype: torch.dtype, at_once: int | None = None
) -> Tensor:
    """Return a view of each image, as `render` does. A row of the uniform `draws` decides all about one view."""
    recipes = random_recipes(draws, images, views)
    if not views.augmentations:
        return render(images, recipes, views, size, dtype, at_once)
    device = images.pixels.device
    work = torch.promote_types(dtype, torch.float32)
    plain = views.model_copy(update={"mean": (0, 0, 0), "std": (1, 1, 1)})
    keys = upload(draws[:, 0].copy().view(np.int64), device)
    result = torch.empty(len(draws), size, size, 3, dtype=dtype, device=device).permute(0, 3, 1, 2)
    mean, std = (
        Augmentation.per_channel(values, result.new_empty(0, dtype=work)) for values in (views.mean, views.std)
    )
    chunk = chunk_length(device.type, WORKSPACE * size**2, at_once or len(draws))
    for rows in (slice(start, start + chunk) for start in range(0, len(draws), chunk)):
        crops = render(images[rows], recipes[rows], plain, size, work)
        with torch.no_grad():
            for name, augmentation in views.augmentations.items():
                crops = augmentation(crops, Draws(keys[rows], name), views)
        result[rows] = (crops - mean) / std
    return result


@torch.no_grad()
def check_augmentations(views: Views, size: int) -> None:
    """Refuse one whose result for a crop would depend on the crops beside it, and so on the number of processes."""
    keys = torch.arange(TRIED_CROPS)
    for span in views.spans(size):
        for name, augmentation in span.views.augmentations.items():
            crops = Draws(keys, "trial").uniform("pixels", 3, span.size, span.size).double()
            whole = augmentation(crops.clone(), Draws(keys, name), span.views)
            if not isinstance(whole, Tensor) or whole.shape != crops.shape:
                raise UserError(f"The augmentation {name} must return a tensor of its input's shape.")
            alone = [augmentation(crops[[i]], Draws(keys[[i]], name), span.views) for i in range(TRIED_CROPS)]
            if not torch.allclose(whole, torch.cat(alone), rtol=1e-4, atol=1e-5):
                raise UserError(
                    f"The augmentation {name} gives a crop other pixels when it is alone, so a run would depend on "
                    "the number of processes.\nTake all random numbers from `draws`, and mix no crop with another."
                )
