"""Greedy Gradient-based Sample Selection (Aljundi et al., 2019)."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from ucl_dist.config import Config
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.step import Step
from ucl_dist.strategies.strategy import Replaying


class GSS(Replaying):
    """Replay from a memory that prefers images whose gradients point away from those it holds.

    An item's score is 1 + the largest cosine between its gradient and those of a draw from the memory.
    """

    order = 50
    fills_memory = True

    @classmethod
    def refusal(cls, config: Config, objective: Any) -> str | None:
        if not objective.per_image:
            return f"it compares the gradients of single images, and {config.objective.name} has no loss for one"
        return super().refusal(config, objective)

    def after_step(self, step: Step) -> None:
        if not step.last_repeat:
            return
        memory = step.memory
        count = len(step.arrivals)
        old = len(memory) - count
        drawn = memory.draw(step, "gss").ids
        held = _directions(step, {f"held {i}": drawn[i : i + 1] for i in range(len(drawn))})

        def score(ids: np.ndarray, purpose: str) -> float:
            [direction] = _directions(step, {purpose: ids})
            return max(1e-6, 1 + float(step.agreed(torch.stack([direction @ other for other in held]).max())))

        batch_score = score(step.arrivals, "batch") if held else 0.1
        scores = np.array(memory.stored("gss", np.arange(old)).tolist() if old else [])
        scores = np.append(scores, np.full(count, batch_score))
        kept = np.arange(min(len(memory), memory.capacity))
        rng = step.rng("gss")
        if held and batch_score < 1:
            for slot in range(len(kept), len(memory)):
                scores[slot] = score(memory.ids[slot : slot + 1], f"new {slot}")
                victim = rng.choice(len(kept), p=scores[kept] / scores[kept].sum())
                if rng.random() < scores[kept[victim]] / (scores[kept[victim]] + scores[slot]):
                    kept[victim] = slot
        memory.store("gss", step.tensor(scores[old:]))
        memory.keep(np.sort(kept))


def _directions(step: Step, images: dict[str, np.ndarray]) -> list[Tensor]:
    """The unit gradient of each set of images. Its name keys its views."""
    sets = [Crops(ids, step.crops["main"].views, f"gss {name}") for name, ids in images.items()]
    return step.gradients(sets, lambda parts: F.normalize(_flatten_dense_tensors(parts), dim=0), batch_statistics=False)


STRATEGIES = {"gss": GSS}
