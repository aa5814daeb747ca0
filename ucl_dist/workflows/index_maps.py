"""Affine maps between the spaces of a run's encoders, which keep an index of stored embeddings usable."""

from collections.abc import Callable
from contextlib import suppress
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

UNDONE = "undone-"  # followed by its checksum, the name of an encoder whose task has been undone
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
    _write(_file(run, task), maps, {})


def _write(file: Path, maps: Maps, header: dict[str, str]) -> None:
    tensors = {f"{way}.{name}": tensor.float() for way, one in maps.items() for name, tensor in vars(one).items()}
    checkpoints.write_encoder(file, tensors, header)


def _affine(tensors: dict[str, Tensor], way: str) -> Affine | None:
    return Affine(tensors[f"{way}.matrix"].double(), tensors[f"{way}.offset"].double()) if tensors else None


@dataclass(frozen=True)
class Route:
    """The way from one encoder's space into another's. Without a map, they are one space."""

    affine: Affine | None

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return self.affine(torch.tensor(features)).numpy().astype(features.dtype) if self.affine else features

    def then(self, other: "Route") -> "Route":
        return Route(self.affine.then(other.affine) if self.affine and other.affine else self.affine or other.affine)


def route(run: Run, source: str, target: str) -> Route:
    """Chain the maps of all the tasks that lie between two of the run's encoders, which are given by name."""
    if source.startswith(UNDONE):
        tensors, header = checkpoints.read(undone_file(run, source.removeprefix(UNDONE)))
        return Route(_affine(tensors, "backward")).then(route(run, header["leads_to"], target))
    first, last = map(_number, (source, target))
    way, tasks = ("forward", range(first + 1, last + 1)) if first < last else ("backward", range(first, last, -1))
    chained = Route(None)
    for task in tasks:
        if not _file(run, task).exists():
            raise UserError(
                f"{run.path} has no map between the spaces of {source} and {target}. Only `adapt`, `whiten` and other "
                f"runs with update.enabled=true store them.\nEmbed the images with --task {target}."
            )
        chained = chained.then(Route(_affine(checkpoints.read(_file(run, task))[0], way)))
    return chained


def _number(name: str) -> int:
    return -1 if name == START else int(name.rpartition("-")[2])


def undone_file(run: Run, checksum: str) -> Path:
    return run.path / "encoders" / f"{UNDONE}{checksum}.index"


def keep_ways_back(run: Run, stage: Run, tasks: int, checksum_of: Callable[[str], str]) -> None:
    """Before an undo, give the stage a map from each space that will go into that of the last of the kept `tasks`."""
    kept = encoder_of(tasks - 1)
    sources = {checksum_of(name): name for name in map(encoder_of, range(tasks, len(run.results()["tasks"])))}
    for file in run.path.glob(f"encoders/{UNDONE}*.index"):
        if _number(checkpoints.header_of(file)["leads_to"]) >= tasks:
            sources.setdefault(file.stem.removeprefix(UNDONE), file.stem)
    for checksum, name in sources.items():
        with suppress(UserError):  # a task that was no update has no maps
            back = route(run, name, kept).affine
            _write(undone_file(stage, checksum), {"backward": back} if back else {}, {"leads_to": kept})
