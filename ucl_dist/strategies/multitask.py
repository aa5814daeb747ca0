"""Joint training: the upper bound, with nothing to forget."""

from ucl_dist.strategies.strategy import Strategy


class Multitask(Strategy):
    """Its presence makes `config.joint` true, and the stream then shuffles all tasks together."""
