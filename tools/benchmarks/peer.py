"""The pipeline that the papers use: torchvision transforms on Pillow in a DataLoader, and lightly's losses."""

import copy
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import transforms

from benchmarks.timing import DEVICE, GPU, seconds
from ucl_dist.config import Config
from ucl_dist.config.views import Views
from ucl_dist.engine.learner import Learner
from ucl_dist.experiments.registry import Registry
from ucl_dist.runtime.limits import cores


def pillow_views(views: Views, size: int) -> transforms.Compose:
    """To uint8: normalising on the device is the faster way."""
    jitter = transforms.ColorJitter(views.brightness, views.contrast, views.saturation, views.hue)

    def blur(image: Image.Image) -> Image.Image:
        """Pillow's own, which is many times faster than torchvision's."""
        return image.filter(ImageFilter.GaussianBlur(random.uniform(*views.blur_sigma)))

    return transforms.Compose(
        [
            transforms.RandomResizedCrop(
                size, views.area, views.ratio, transforms.InterpolationMode(views.interpolation)
            ),
            transforms.RandomHorizontalFlip(views.flip),
            transforms.RandomApply([jitter], views.jitter),
            transforms.RandomGrayscale(views.grayscale),
            transforms.RandomApply([blur], views.blur),
            transforms.RandomSolarize(128, views.solarise),
            transforms.PILToTensor(),
        ]
    )


class MultiView(Dataset[Tensor]):
    """Images of 32 px are held `decoded` in any case, as torchvision's CIFAR does."""

    def __init__(self, files: list[Path], views: Views, size: int, decoded: bool) -> None:
        self.paths = files
        self.count = views.count
        self.transform = pillow_views(views, size)
        small = Image.open(self.paths[0]).width <= 32
        self.arrays = [np.asarray(Image.open(path)) for path in self.paths] if small or decoded else None

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image = Image.fromarray(self.arrays[index]) if self.arrays else Image.open(self.paths[index]).convert("RGB")
        return torch.stack([self.transform(image) for _ in range(self.count)])


def loader(dataset: MultiView, chunk: int) -> Iterator[Tensor]:
    """[chunk, views, 3, size, size] without end, from a worker on every core."""
    sampler = RandomSampler(dataset, replacement=True, num_samples=10**9)
    options: dict[str, Any] = {"num_workers": cores(), "multiprocessing_context": "fork", "pin_memory": GPU}
    return iter(DataLoader(dataset, chunk, sampler=sampler, **options))


def peers(config: Config, files: list[Path], images: int, steps: int) -> dict[str, Callable[[], float]]:
    """Each call gives the crops a second of `steps` steps: in fp32, or with mixed precision and channels-last."""
    from lightly.loss import EMPSSLLoss, NegativeCosineSimilarity

    multi_crop = config.objective.name != "simsiam"
    count = config.views.count
    # Chunks so small that what the workers have queued is less than one step.
    chunk = max(size for size in range(1, max(1, images // (2 * cores())) + 1) if images % size == 0)
    batches = loader(MultiView(files, config.views, config.data.size, decoded=False), chunk)
    original = Learner(config, Registry(), classes=2, tasks=1)
    mean, std = (255 * torch.tensor(x, device=DEVICE)[:, None, None] for x in (config.views.mean, config.views.std))

    def peer(mixed: bool) -> Callable[[], float]:
        layout = torch.channels_last if mixed else torch.contiguous_format
        learner: Any = copy.deepcopy(original).to(DEVICE, memory_format=layout)  # type: ignore[call-overload]
        network = nn.Sequential(learner.backbone, learner.objective.projector.layers)
        optimiser = torch.optim.SGD(learner.parameters(), 1e-4, momentum=0.9, weight_decay=1e-4)

        def step() -> None:
            pieces = [next(batches).to(DEVICE, non_blocking=True) for _ in range(images // chunk)]
            views = (torch.cat(pieces).transpose(0, 1) - mean) / std
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=mixed):
                if multi_crop:
                    z = network(views.flatten(0, 1).contiguous(memory_format=layout)).float().chunk(count)
                else:
                    z = [network(view.contiguous(memory_format=layout)) for view in views]
                    p = [learner.objective.predictor.layers(one) for one in z]
            if multi_crop:
                loss = EMPSSLLoss()([nn.functional.normalize(one) for one in z])
            else:
                loss = sum(NegativeCosineSimilarity()(p[v].float(), z[1 - v].detach().float()) for v in (0, 1)) / 2
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

        def speed() -> float:
            if GPU:
                step()  # to use up what the workers have queued. On a CPU they are never what a step waits for
            return images * count / seconds(step, steps)

        step()
        return speed

    # Without the instructions for it, a CPU emulates bf16 many times slower than it does fp32.
    has_bf16 = GPU or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return {"peer_fp32": peer(False), **({"peer_mixed": peer(True)} if has_bf16 else {})}
