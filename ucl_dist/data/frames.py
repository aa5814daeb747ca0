"""Which recording or video each training image is a frame of, and its place in that."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Self

import numpy as np

from ucl_dist.config import Config
from ucl_dist.data.shards.prepared import Prepared
from ucl_dist.data.shards.status import ShardStatus
from ucl_dist.data.sources.folders import natural
from ucl_dist.runtime.console import silently
from ucl_dist.runtime.errors import UserError

UNKNOWN = -1  # of the images of tasks that a continued run has behind it


@dataclass(frozen=True, eq=False)
class Frames:
    """Both arrays are by id. A source has the number of one of its images, and places count from 0."""

    sources: np.ndarray
    places: np.ndarray

    @classmethod
    def apart(cls, images: int) -> Self:
        """Return those of images that are each a source of their own."""
        return cls(np.arange(images), np.zeros(images, np.int64))

    def of(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the source and the place of each image."""
        if (self.sources[ids] == UNKNOWN).any():
            raise UserError("A method asks for the source of an earlier task's image, which a continued run lacks.")
        return self.sources[ids], self.places[ids]


def read_frames(config: Config, prepared: Prepared) -> Frames | None:
    """Return what `stream.sources` says of the training images, if it is set. No source spans two tasks."""
    rule = config.stream.sources
    if rule is None:
        return None
    entries = prepared.manifest.training
    starts = np.cumsum([0, *(entry.count for entry in entries)])
    frames = Frames(np.full(starts[-1], UNKNOWN), np.zeros(starts[-1], np.int64))
    listed = prepared if rule.isdecimal() else _listed(config, prepared)
    for task in range(prepared.past_parts, len(entries)):
        rows = np.arange(entries[task].count)
        if rule.isdecimal():
            sources = np.split(rows, rows[int(rule) :: int(rule)])
        else:
            sources = _by_name(listed.items(task), rule, len(rows))
        for own in sources:
            frames.sources[starts[task] + own] = starts[task] + own[0]
            frames.places[starts[task] + own] = np.arange(len(own))
    if prepared.manifest.has_labelled_stream:
        labels = np.concatenate([entry.labels for entry in entries])
        pairs = np.unique(np.column_stack([frames.sources, labels]), axis=0)
        if len(pairs) == len(np.unique(labels)) == len(np.unique(frames.sources)):
            raise UserError(
                f"With stream.sources={rule}, each class is one source, so methods would be told the labels.\n"
                "Name what tells one recording of a class from another."
            )
    return frames


def _listed(config: Config, prepared: Prepared) -> Prepared:
    """Shards hold no names, so the dataset is listed again."""
    data = prepared.past.before(config.data) if prepared.past else config.data
    with silently():
        catalog = prepared.catalog or ShardStatus(data).catalog
    if catalog is None:
        raise UserError(f"stream.sources reads the files' names, and {config.data.source} is not here.")
    return replace(prepared, catalog=catalog)


def _by_name(paths: Sequence[str] | np.ndarray, rule: str, count: int) -> list[np.ndarray]:
    """Return the rows of each source, in the order of their files' names."""
    if isinstance(paths, np.ndarray):
        raise UserError("This dataset's images have no names. Set stream.sources to the number of frames in a source.")
    if len(paths) != count:
        raise UserError("The dataset is changing. Repeat the command when it is complete.")
    rows: dict[tuple[object, ...], list[int]] = {}
    files = [PurePath(path) for path in paths]
    for row in sorted(range(count), key=lambda row: natural(files[row].name)):
        match = re.search("()" if rule == "folders" else rule, files[row].name)
        if match is None:
            raise UserError(f"stream.sources={rule} does not match the name of {files[row]}.")
        rows.setdefault((files[row].parent, *match.groups()), []).append(row)
    return [np.array(own) for own in rows.values()]
