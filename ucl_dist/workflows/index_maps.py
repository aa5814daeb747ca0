"""Affine maps between the spaces of a run's encoders, which keep an index of stored embeddings usable."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ucl_dist.engine import checkpoints
from ucl_dist.experiments.runs import START, Run, encoder_of
from ucl_dist.models.whitening import Whitening
from ucl_dist.runtime.errors import UserError

RIDGE = 10  # images' worth of belief, for each dimension, that training changed nothing


@dataclass(frozen=True)
class Affine:
    """`features @ matrix + offset`, in float64 on the CPU."""

    matrix: Tensor
    offset: Tensor

    @classmethod
    def of(cls, whitening: Whitening) -> Self:
        matrix = whitening.matrix.cpu().double()
        return cls(matrix, -whitening.mean.cpu().double() @ matrix)

    @classmethod
    def fitted(cls, sources: Tensor, targets: Tensor) -> Self:
        """Regress `targets` on `sources`, both [images, width], with a ridge that pulls towards the identity."""
        x = sources.cpu().double()
        y = targets.cpu().double()
        centred = x - x.mean(0)
        gram = centred.T @ centred
        identity = torch.eye(len(gram), dtype=torch.float64)
        ridge = RIDGE * gram.trace() / len(x)
        matrix = identity + torch.linalg.solve(gram + ridge * identity, centred.T @ (y - x))
        return cls(matrix, y.mean(0) - x.mean(0) @ matrix)

    def __call__(self, features: Tensor) -> Tensor:
        return features.cpu().double() @ self.matrix + self.offset

    def then(self, other: "Affine") -> "Affine":
        return Affine(self.matrix @ other.matrix, other(self.offset))

    def inverse(self) -> "Affine":
        matrix = torch.linalg.inv(self.matrix)
        return Affine(matrix, -self.offset @ matrix)


Maps = dict[
    str, Affine
]  # `forward` from the last encoder's space into a task's, and `backward`. Empty if it is the same


def between(old: Whitening, new: Whitening, pairs: tuple[Tensor, Tensor] | None) -> Maps:
    """If the backbone has changed, `pairs` are its unmapped features of the same images before and after."""

    def way(source: Whitening, target: Whitening, features: tuple[Tensor, ...] | None) -> Affine:
        unmapping = Affine.of(source).inverse()
        return (unmapping.then(Affine.fitted(*features)) if features else unmapping).then(Affine.of(target))

    return {"forward": way(old, new, pairs), "backward": way(new, old, pairs and pairs[::-1])}


def _file(run: Run, task: int) -> Path:
    return run.encoder(encoder_of(task)).with_suffix(".index")


def write(run: Run, task: int, maps: Maps) -> None:
    tensors = {f"{way}.{name}": tensor.float() for way, one in maps.items() for name, tensor in vars(one).items()}
    checkpoints.write_encoder(_file(run, task), tensors, {})


@dataclass(frozen=True)
class Route:
    """The way from one encoder's space into another's. Without a map, they are one space."""

    affine: Affine | None

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.affine(torch.tensor(features)).numpy().astype(features.dtype) if self.affine else features


def route(run: Run, source: str, target: str) -> Route:
    """Chain the maps of all the tasks that lie between two of the run's encoders, which are given by name."""
    first, last = (-1 if name == START else int(name.rpartition("-")[2]) for name in (source, target))
    way, tasks = ("forward", range(first + 1, last + 1)) if first < last else ("backward", range(first, last, -1))
    chained = None
    for task in tasks:
        if not _file(run, task).exists():
            raise UserError(
                f"{run.path} has no map between the spaces of {source} and {target}. Only `adapt`, `whiten` and other "
                f"runs with update.enabled=true store them.\nEmbed the images with --task {target}."
            )
        tensors, _ = checkpoints.read(_file(run, task))
        if tensors:
            step = Affine(tensors[f"{way}.matrix"].double(), tensors[f"{way}.offset"].double())
            chained = chained.then(step) if chained else step
    return Route(chained)
