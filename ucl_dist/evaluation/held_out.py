"""The accuracy of a labelled set on itself, by which encoders are compared without a look at its test side.

Leaving out one image at a time would reward an encoder for matching frames of one scene. Such frames lie next to each
other in a set's order. So each image has a place between 0 and 1 within its class, and only distant places vote.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

APART = 0.25
MOST_NEIGHBOURS = 20
TEMPERATURE = 0.07


def places(labels: np.ndarray) -> np.ndarray:
    """Return each image's place within its class, between 0 and 1."""
    order = np.argsort(labels, kind="stable")
    before = np.argsort(order) - np.searchsorted(labels[order], labels)
    return (before + 0.5) / np.bincount(labels)[labels]


def accuracy(queries: Tensor, index: Tensor, labels: np.ndarray, k: int | None = None) -> float:
    """Return the percentage that weighted kNN gets right. Both are [images, width], of the same images in order.

    By default, as many neighbours vote as half an average class has, up to 20.
    """
    k = k or int(np.clip(len(labels) // len(np.unique(labels)) // 2, 1, MOST_NEIGHBOURS))
    place = torch.from_numpy(places(labels))
    classes = torch.from_numpy(labels).long()
    cosines = F.normalize(queries.cpu().double()) @ F.normalize(index.cpu().double()).T
    cosines = cosines.float().masked_fill((place[:, None] - place).abs() < APART, -torch.inf)
    nearest, voters = cosines.topk(k)
    votes = torch.zeros(len(labels), int(labels.max()) + 1).scatter_add(
        1, classes[voters], (nearest / TEMPERATURE).exp()
    )
    return 100 * (votes.argmax(1) == classes).double().mean().item()
