"""The projector, with each rank doing its share."""

from functools import cache

import torch.nn.functional as F
from torch import Tensor

from ucl_dist.data.views.pixels import upload
from ucl_dist.engine.batchnorm import GroupedBatchNorm, Groups
from ucl_dist.engine.crops import lay_out
from ucl_dist.engine.encoding import collector
from ucl_dist.engine.graphs.library import Graphs
from ucl_dist.engine.ranks import Ranks
from ucl_dist.models.heads import Head


def project(head: Head, features: Tensor, ranks: Ranks, graphs: Graphs) -> Tensor:
    """`head(features)`, for [images, views, width] that are the same on every rank."""
    images, views, _ = features.shape
    layout = lay_out(((images, views),), head.bn_views, None, ranks.rank, ranks.size)
    [one] = layout.passes
    collect = collector(layout, ranks)
    own_rows = cache(lambda: upload(one.rows, ranks.device))  # once, so that a graph holds no upload

    def share(features: Tensor) -> Tensor:
        rows = ranks.fan_out(features.flatten(0, 1)).index_select(0, own_rows())
        with GroupedBatchNorm(Groups(one.local, one.total, ranks)):
            own = head.layers(rows if len(rows) else F.pad(rows, (0, 0, 0, 1)))[: len(rows)]
        return collect(own).unflatten(0, (images, views))

    return graphs.run_pass("the projector", head, None, share, features, shared=True)
