"""The yardstick for the host's time: an eager SimSiam step in plain PyTorch, on 2 x 128 crops that are already made."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import torchvision
from torch import nn


def _head(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def plain_step() -> Callable[[], None]:
    network = torchvision.models.resnet18()
    network.conv1 = nn.Conv2d(3, 64, 3, 1, 1, bias=False)
    network.maxpool = nn.Identity()
    network.fc = nn.Sequential(_head(512, 2048, 2048), nn.BatchNorm1d(2048))
    predictor = _head(2048, 512, 2048)
    model = nn.ModuleList([network, predictor]).to("cuda", memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.SGD(model.parameters(), 0.015, 0.9, weight_decay=5e-4, fused=True)
    views = torch.empty(2, 128, 32, 32, 3, device="cuda").permute(0, 1, 4, 2, 3)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            z = [network(view) for view in views]
            p = [predictor(one) for one in z]
        cosines = [F.cosine_similarity(p[view].float(), z[1 - view].detach().float()).mean() for view in (0, 1)]
        optimiser.zero_grad()
        (-(cosines[0] + cosines[1]) / 2).backward()
        optimiser.step()

    return step
