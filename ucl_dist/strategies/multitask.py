"""Joint training: the upper bound, with nothing to forget."""

from ucl_dist.config import Options
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import Strategy


class MultitaskOptions(Options):
    joins_tasks = True


class Multitask(Strategy):
    """The stream does the work."""

    Options = MultitaskOptions
    order = 10

    def acts(self, step: Step) -> bool:
        return step.learner.tasks > 1


STRATEGIES = {"multitask": Multitask}
