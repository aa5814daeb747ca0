"""The encoder that a run is measured against."""

import copy
import math

import numpy as np
import torch
from torch import nn

from ucl_dist.data.samples import Samples
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.encoding import Encoding
from ucl_dist.models.backbones import batch_norms
from ucl_dist.runtime.seeds import generator

BATCHES = 10  # about as many as a running statistic remembers
CROPS = 8192


@torch.no_grad()
def baseline(backbone: nn.Module, encoding: Encoding, samples: Samples) -> nn.Module:
    """Return pretrained weights as they were given. Others get BatchNorm statistics of the training views.

    Those statistics alone are worth several points, which no method should get the credit for. They are the first
    task's, so that they stay the same however the stream goes on. `backbone` itself does not change.
    """
    config = encoding.config
    if config.model.is_pretrained or not any(layer.training for layer in batch_norms(backbone)):
        return backbone
    fitted = copy.deepcopy(backbone)
    ids = np.concatenate(samples.train) if config.joint else samples.train[0]
    size = config.stream.batch
    count = min(BATCHES, math.ceil(len(ids) / size), math.ceil(CROPS / size / config.views.count))
    batches = np.resize(generator(config.seed, "baseline").permutation(ids), (count, size))
    for number, batch in enumerate(batches):
        for layer in batch_norms(fitted):
            layer.momentum = 1 / (number + 1)
        encoding.features(encoding.batch([Crops(batch, config.views, "baseline")], number), fitted, track=True)
    return fitted
