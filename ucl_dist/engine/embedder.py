"""The features of images as they are, without augmentation, with each rank doing its share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from ucl_dist.config import Config
from ucl_dist.data.views.augmentation import random_views
from ucl_dist.data.views.pixels import Images, Pixels, upload
from ucl_dist.data.views.recipes import DRAWS, central_recipes
from ucl_dist.data.views.render import render
from ucl_dist.engine.cpu import LinearAsConvolution
from ucl_dist.engine.ranks import Ranks
from ucl_dist.runtime.console import progress_lines

AHEAD = 2  # batches that are being decoded, so that no thread idles while the last images of one are finished


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        network.train()  # on which some networks drop what they cached from their weights
        for module, mode in modes.items():
            module.training = mode


@contextmanager
def tensor_cores() -> Iterator[None]:
    """Take a GPU's fp32 products in TF32, as its convolutions are by default. A ViT consists of such products."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@torch.no_grad()
def central_features(network: nn.Module, images: Images, config: Config, ranks: Ranks, mixed: bool) -> Tensor:
    """Return [images, width] in at least fp32. With `mixed`, the network runs in the precision of `ranks`."""
    dtype = ranks.compute_dtype if mixed else ranks.dtype
    crops = render(images, central_recipes(images, config.eval.crop), config.views, config.data.size, dtype)
    return _features(network, crops, ranks)


def _features(network: nn.Module, crops: Tensor, ranks: Ranks) -> Tensor:
    is_fp32_on_cpu = crops.is_cpu and crops.dtype == torch.float32
    with (
        ranks.autocast(crops.dtype != ranks.dtype),
        tensor_cores(),
        LinearAsConvolution() if is_fp32_on_cpu else nullcontext(),
    ):
        return network(crops).to(ranks.dtype)


class Embedder:
    """Runs whichever network it is given on the central crop of each image, for evaluation or for a strategy."""

    def __init__(self, config: Config, pixels: Pixels, ranks: Ranks) -> None:
        self.config = config
        self.pixels = pixels
        self.ranks = ranks

    @torch.no_grad()
    def embed_share(self, network: nn.Module, ids: np.ndarray, poll: Callable[[], None] = lambda: None) -> Tensor:
        """Return [images, width] for `ids[rank::size]`, unaugmented and in evaluation mode.

        Only a GPU uses the run's mixed precision for this.
        """
        ranks = self.ranks
        batch = self.config.eval.batch
        mine = ids[ranks.rank :: ranks.size]
        result = torch.empty(0)
        advance = progress_lines("Encoding images", len(ids))
        with evaluating(network):
            # All ranks take as many turns, since `poll` is a collective.
            for start in range(0, len(ids[:: ranks.size]), batch):
                poll()
                chunk = mine[start : start + batch]
                images = self.pixels.get(chunk if len(chunk) else ids[:1])
                self.pixels.prefetch(mine[start + batch : start + (1 + AHEAD) * batch])
                features = central_features(network, images, self.config, ranks, mixed=ranks.device.type == "cuda")
                if start == 0:
                    result = features.new_empty(len(mine), features.shape[1])
                result[start : start + batch] = features[: len(chunk)]
                advance(len(ids[start * ranks.size : (start + batch) * ranks.size]))
        return result

    def embed(self, network: nn.Module, ids: np.ndarray, poll: Callable[[], None] = lambda: None) -> Tensor:
        """Return the features of all of `ids`, on every rank."""
        shares = [np.arange(rank, len(ids), self.ranks.size) for rank in range(self.ranks.size)]
        features = self.ranks.gather(self.embed_share(network, ids, poll), [len(share) for share in shares])
        return features[upload(np.argsort(np.concatenate(shares)), features.device)]

    def plain_and_augmented(
        self, network: nn.Module, ids: np.ndarray, rng: np.random.Generator, poll: Callable[[], None]
    ) -> Iterator[Tensor]:
        """Yield [images, 2, width] batch by batch on every rank: of the central crop, and of a training view.

        The network is in evaluation mode, and in the precision of training. An image's view depends on `rng` and on its
        place in `ids` alone.
        """
        config = self.config
        ranks = self.ranks
        size = config.eval.batch * ranks.size
        views = config.views.spans(config.data.size)[0].views
        for start in range(0, len(ids), size):
            poll()
            batch = ids[start : start + size]
            draws = rng.random((len(batch), DRAWS))
            shares = np.array_split(np.arange(len(batch)), ranks.size)
            own = shares[ranks.rank] if len(shares[ranks.rank]) else shares[0]
            images = self.pixels.get(batch[own])
            self.pixels.prefetch(np.array_split(ids[start + size : start + 2 * size], ranks.size)[ranks.rank])
            with torch.no_grad(), evaluating(network):
                plain = central_features(network, images, config, ranks, mixed=True)
                crops = random_views(images, draws[own], views, config.data.size, ranks.compute_dtype)
                moved = _features(network, crops, ranks)
            counts = [len(share) for share in shares]
            yield ranks.gather(torch.stack([plain, moved], 1)[: counts[ranks.rank]], counts)
