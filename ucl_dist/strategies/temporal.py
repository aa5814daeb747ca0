"""Frames that are close in time as positives, as in SimCLR-TT (Schneider et al., 2021)."""

from dataclasses import replace
from typing import Any

import numpy as np

from ucl_dist.config import Config
from ucl_dist.config.schema import Options
from ucl_dist.config.section import Count
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import Strategy

PLACES = 2**31  # more than any source has, and than any window needs


class TemporalOptions(Options):
    window: Count = 10
    """A positive is at most this many frames before or after its image."""


class Temporal(Strategy):
    """Each view of an arriving image after the first shows another frame of its source, drawn evenly from the window.

    Only frames that the step may read are drawn: the task's offline, and the batch's online.
    """

    Options = TemporalOptions
    needs_stream_rows = True
    order = 15
    reads = ("stream.sources",)

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        if config.stream.sources is None:
            return "it must know which images are frames of one recording, so set stream.sources"
        return None if config.views.count > 1 else "it needs two views of an image"

    def acts(self, step: Step) -> bool:
        frames = step.crops["main"].frames
        return frames is not None and bool((frames != frames[:, :1]).any())

    def plan(self, step: Step) -> None:
        main = step.crops["main"]
        times = _times(step, step.available)
        in_order = times.argsort(kind="stable")
        now = _times(step, step.arrivals)[:, None]
        window = min(self.options.window, PLACES // 2)
        first, own, stop = (times[in_order].searchsorted(now + offset) for offset in (-window, 0, window + 1))
        others = stop - first - 1
        drawn = first + (step.rng("frames").random((len(now), main.views.count - 1)) * others).astype(int)
        chosen = np.where(others > 0, drawn + (drawn >= own), own)
        step.crops["main"] = replace(main, frames=np.column_stack([step.arrivals, step.available[in_order[chosen]]]))


def _times(step: Step, ids: np.ndarray) -> np.ndarray:
    """Put all sources on one axis, far apart."""
    sources, places = step.frames(ids)
    return sources * PLACES + places


STRATEGIES = {"temporal": Temporal}
