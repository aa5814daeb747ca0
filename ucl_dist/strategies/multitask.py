"""Joint training: the upper bound, with nothing to forget."""

from ucl_dist.config import Options
from ucl_dist.strategies.strategy import Strategy


class MultitaskOptions(Options):
    joins_tasks = True


class Multitask(Strategy):
    """It has no hooks: the stream does the work."""

    Options = MultitaskOptions
    order = 10
    reads = ()
    leaves_projector_alone = True


STRATEGIES = {"multitask": Multitask}
