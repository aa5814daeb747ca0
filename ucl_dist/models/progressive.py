"""Progressive networks (Rusu et al., 2016): a ResNet column for each task, fed by the frozen earlier ones."""

from typing import Self

import torch
from torch import Tensor, nn

from ucl_dist.config.schema import Model
from ucl_dist.models.resnet import ResNet, stage


class Lateral(nn.Module):
    """Scale the earlier columns' maps, reduce them to one column's width, and apply a fresh stage."""

    def __init__(self, columns: int, width: int, blocks: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(columns * width))
        self.reduce = nn.Conv2d(columns * width, width, 1)
        self.stage = stage(width, 2 * width, blocks, 2, nn.BatchNorm2d)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.stage(self.reduce(torch.cat(maps, dim=1) * self.scale[:, None, None]).relu())


class Column(nn.Module):
    def __init__(self, net: nn.Module, earlier: int, spec: Model) -> None:
        super().__init__()
        assert isinstance(net, ResNet)
        self.net = net
        widths = [spec.width, 2 * spec.width, 4 * spec.width] if earlier else []
        self.laterals = nn.ModuleList(Lateral(earlier, width, spec.blocks) for width in widths)

    def forward(self, crops: Tensor, earlier: list[list[Tensor]]) -> list[Tensor]:
        """Return the output of each stage, given those of each earlier column."""
        maps = [self.net.first_stage(crops)]
        for i, layer in enumerate((self.net.layer2, self.net.layer3, self.net.layer4)):
            output = layer(maps[-1])
            maps.append((output + self.laterals[i]([old[i] for old in earlier])).relu() if earlier else output)
        return maps


class Progressive(nn.Module):
    """Its features are those of its newest column."""

    def __init__(self, columns: list[nn.Module]) -> None:
        super().__init__()
        self.columns = nn.ModuleList(columns)

    def grow(self, spec: Model) -> None:
        self.requires_grad_(False)
        self.columns.append(Column(ResNet(spec), len(self.columns), spec))
        self.train(self.training)

    def for_task(self, task: int) -> "Progressive":
        """Return the network that scores `task`: the newest, until that task has a column."""
        return Progressive(list(self.columns)[: task + 1])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.columns[:-1].eval()  # frozen columns keep their BatchNorm statistics too
        return self

    def forward(self, crops: Tensor) -> Tensor:
        maps: list[list[Tensor]] = []
        for column in self.columns:
            maps.append(column(crops, maps))
        return maps[-1][-1].mean((2, 3))
