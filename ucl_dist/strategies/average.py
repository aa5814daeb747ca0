"""Scoring a moving average of the weights (Polyak and Juditsky, 1992), for streams whose rate never falls."""

from torch import nn

from ucl_dist.config.schema import Options
from ucl_dist.config.section import Share
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.step import Step
from ucl_dist.engine.teacher import Teacher
from ucl_dist.strategies.strategy import Strategy


class AverageOptions(Options):
    window: Share = 0.1
    """The average forgets at the pace of one over this share of the steps so far."""


class Average(Strategy):
    """The encoder is an average of the backbone's recent weights and running statistics. Training is unchanged.

    The window grows with the stream, so one setting suits a stream of any length, and its end need not be known.
    """

    Options = AverageOptions
    copies_backbone = True

    def __init__(self, options: AverageOptions, learner: Learner) -> None:
        super().__init__(options, learner)
        self.teacher = Teacher(self, follows=True, statistics="averaged", mean_backbone=learner.backbone)
        self.steps = 0

    def scored(self) -> nn.Module:
        return self.teacher.backbone

    def after_step(self, step: Step) -> None:
        self.teacher.follow(1 - 1 / (1 + self.options.window * self.steps))
        self.steps += 1


STRATEGIES = {"average": Average}
