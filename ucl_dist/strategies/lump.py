"""LUMP (Madaan et al., 2022)."""

from dataclasses import replace
from typing import Any

import numpy as np

from ucl_dist import config
from ucl_dist.config.schema import Options
from ucl_dist.config.section import Positive
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import Strategy


class LUMPOptions(Options):
    alpha: Positive = 0.4
    """The Beta distribution's parameter. One share is drawn for each step."""


class LUMP(Strategy):
    """Each arriving view x becomes l x + (1 - l) r, with r a view from the memory and l ~ Beta(alpha, alpha)."""

    Options = LUMPOptions
    needs_memory = True
    needs_stream_rows = True
    order = 30
    mixes_images = True

    @classmethod
    def refusal(cls, config: config.Config, objective: Any) -> str | None:
        return "a mixed image has no one label" if objective.supervised else super().refusal(config, objective)

    def acts(self, step: Step) -> bool:
        return len(step.recalled.ids) > 0

    def plan(self, step: Step) -> None:
        if self.acts(step):
            main = step.crops["main"]
            partners = Crops(np.resize(step.recalled.ids, len(step.arrivals)), main.views, "replay")
            share = step.rng("lump").beta(self.options.alpha, self.options.alpha)
            step.crops["main"] = replace(main, blend=(partners, share))


STRATEGIES = {"lump": LUMP}
