"""CroMo-Mixup (Mushtaq et al., 2024)."""

from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from ucl_dist.config.section import Probability
from ucl_dist.engine.batchnorm import statistics_frozen
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.step import Step
from ucl_dist.strategies.distillation import Distillation, DistillationOptions


class CroMoOptions(DistillationOptions):
    share: Probability = 0.7
    """The arriving image's part in a mixture."""


class CroMo(Distillation):
    """CaSSLe, and mixtures l x + (1 - l) r of arriving and stored images.

    A mixture's embedding must agree by l with the present one of x, and by 1 - l with the old one of r.
    """

    Options = CroMoOptions
    needs_memory = True
    needs_stream_rows = True
    excludes: ClassVar = {"mixes_images": "it mixes the arriving images itself, so drop {}"}

    def plan(self, step: Step) -> None:
        count = min(len(step.arrivals), len(step.recalled.ids))
        if step.task and count > 1:  # BatchNorm needs two
            main = step.crops["main"]
            stored = Crops(step.recalled.ids[:count], main.views, "cromo")
            step.crops["cromo"] = replace(main, ids=main.ids[:count], blend=(stored, self.options.share))

    def terms(self, step: Step, predicted: Tensor, old: Tensor) -> dict[str, Tensor]:
        objective = step.learner.objective
        terms = {"cromo": objective.distill(predicted, old)}
        blend = step.crops["cromo"].blend if "cromo" in step.crops else None
        if blend:
            stored, share = blend
            with statistics_frozen(objective.projector):
                mixed = objective.projector(step.features["cromo"])
            backbone, projector = self.teacher.networks
            then = projector(step.encode(backbone, {"stored": stored})["stored"])
            now = step.embeddings[: len(mixed)]
            terms["cromo_mixtures"] = share * objective.distill(mixed, now) + (1 - share) * objective.distill(
                mixed, then
            )
        return terms


STRATEGIES = {"cromo": CroMo}
