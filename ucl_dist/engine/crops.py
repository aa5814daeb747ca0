"""The crops of a step, and how their rows are shared out among ranks and passes."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ucl_dist.config.views import Views


@dataclass(frozen=True, eq=False)
class Crops:
    """`views.count` views of each image in `ids`."""

    ids: np.ndarray
    views: Views
    purpose: str = "main"  # crops with the same purpose, in the same step and place, are augmented alike
    blend: "tuple[Crops, float] | None" = None  # (other, l): the first images become l * own + (1 - l) * other
    # [first images, views]: the id that each view shows. A row counts while its first id is that of its image in `ids`.
    frames: np.ndarray | None = None

    def shown(self, rows: np.ndarray) -> np.ndarray:
        """Return the id that each of these crops is made from. Crops are numbered image by image, view by view."""
        images, views = np.divmod(rows, self.views.count)
        ids = self.ids[images]
        if self.frames is None or self.frames.shape[1] != self.views.count:
            return ids
        images = images.clip(max=len(self.frames) - 1)
        is_own = (self.frames[images, 0] == ids) & (rows < self.frames.size)
        return np.where(is_own, self.frames[images, views], ids)


@dataclass(frozen=True, eq=False)
class Pass:
    """One forward pass through whole BatchNorm groups."""

    rows: np.ndarray  # this rank's, group by group
    local: list[int]  # this rank's rows in each group
    total: list[int]  # all ranks' rows in each group
    tracked: int  # how many of them, from the first, are the main set's. Only those move running statistics


@dataclass(frozen=True, eq=False)
class RowLayout:
    """Rows are numbered set by set, image by image, view by view. Each rank takes a contiguous slice."""

    passes: list[Pass]
    counts: list[int]  # rows on each rank
    restore: np.ndarray | None  # puts the gathered rows back in order, if they are not
    part: int | None  # `micro_batch`, where a group has more rows on some rank, so that each pass must recompute
    padded: bool  # some rank has no rows in some pass


@lru_cache(maxsize=16)
def lay_out(
    shapes: tuple[tuple[int, int], ...], bn_views: int | None, micro_batch: int | None, rank: int, ranks: int
) -> RowLayout:
    """`shapes` holds (images, views) for each set. Each set has groups of its own, of `bn_views` views each.

    Take 3 images of 2 views, with bn_views=1, on 2 ranks. Rank 0 has rows 0, 1 and 2, which are in the groups
    0, 1 and 0. Its one pass is the rows [0, 2, 1], with local=[2, 1] and total=[3, 3]. With micro_batch=2 each
    group has a pass of its own. With micro_batch=1 it does too, and `part` is 1.
    """
    in_set = [np.arange(views) // (bn_views or views) for _, views in shapes]
    firsts = np.cumsum([0, *(groups.max(initial=-1) + 1 for groups in in_set)]).tolist()
    group = np.concatenate([np.tile(firsts[i] + in_set[i], images) for i, (images, _) in enumerate(shapes)])
    counts = [len(rows) for rows in np.array_split(group, ranks)]
    owner = np.repeat(np.arange(ranks), counts)
    table = np.zeros((ranks, group.max() + 1), int)
    np.add.at(table, (owner, group), 1)

    limit = micro_batch or len(group)
    passes = []
    first = 0
    padded = False
    while first < table.shape[1]:
        fitting = int((table[:, first:].cumsum(1).max(0) <= limit).sum())
        stop = first + max(1, fitting)
        rows = np.flatnonzero((owner == rank) & (group >= first) & (group < stop))
        rows = rows[np.argsort(group[rows], kind="stable")]
        tracked = max(0, min(stop, firsts[1]) - first)
        passes.append(Pass(rows, table[rank, first:stop].tolist(), table[:, first:stop].sum(0).tolist(), tracked))
        padded |= not table[:, first:stop].sum(1).all()
        first = stop
    restore = np.argsort(np.lexsort((group, owner))) if group.any() else None
    return RowLayout(passes, counts, restore, limit if table.max() > limit else None, padded)
