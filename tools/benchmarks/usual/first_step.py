"""SimSiam with lightly, up to its first step. Arguments: the dataset, the crops' size, the batch, the log, the start.

The start is `scored`, as a run's is, or `unscored`. To score it is to fit BatchNorm on ten batches, and then take kNN.
"""

import copy
import sys
from itertools import islice
from pathlib import Path

import torch
import torchvision
from lightly.loss import NegativeCosineSimilarity
from lightly.models.modules import SimSiamPredictionHead, SimSiamProjectionHead
from lightly.transforms import SimSiamTransform
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.usual.features import DEVICE, GPU, HALF, WORKERS, accuracy, central_crops, features, knn, placed

if __name__ == "__main__":
    root, size, batch, log, start = sys.argv[1:]
    images = ImageFolder(f"{root}/train", SimSiamTransform(int(size)))
    loader = DataLoader(images, int(batch), True, num_workers=WORKERS, pin_memory=GPU, multiprocessing_context="fork")
    backbone = torchvision.models.resnet18()
    backbone.fc = nn.Identity()
    projector, predictor = SimSiamProjectionHead(512), SimSiamPredictionHead()
    optimiser = torch.optim.SGD(placed(nn.ModuleList([backbone, projector, predictor])).parameters(), 0.015, 0.9)

    if start == "scored":
        fitted = copy.deepcopy(backbone)
        with torch.no_grad(), torch.autocast(DEVICE, HALF, enabled=GPU):
            for views, _ in islice(loader, 10):
                fitted(torch.cat(views).to(DEVICE))
        train, test = (central_crops(f"{root}/{split}", int(size)) for split in ("train", "test"))
        print(accuracy(knn(features(fitted, train), train.targets, features(fitted, test)), test.targets))

    views, _ = next(iter(loader))
    with torch.autocast(DEVICE, HALF, enabled=GPU):
        z = [projector(backbone(view.to(DEVICE))) for view in views]
        loss = torch.stack([NegativeCosineSimilarity()(predictor(z[v]), z[1 - v].detach()) for v in (0, 1)]).mean()
    loss.backward()
    optimiser.step()
    Path(log).write_text(f"{loss.item()}\n")
