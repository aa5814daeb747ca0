"""On a few random images any candidate may win, so tests of what follows a choice fix the rule that makes it."""

import math
from unittest.mock import patch

from ucl_dist.workflows import gate

RULES = {"last": (-math.inf, 0), "map": (math.inf, math.inf), "trained": (math.inf, -math.inf)}


def always(candidate):
    tolerance, margin = RULES[candidate]
    return patch.multiple(gate, TOLERANCE=tolerance, MARGIN=margin)
