"""The keys of the built-in objectives and strategies.

They stand apart from the methods' code, so that a mistake in one is reported without waiting for PyTorch.
"""

from typing import Annotated, Literal

from pydantic import Field

from ucl_dist.config.schema import ObjectiveOptions, Options, Positive, Probability, Weight


class MultiCropOptions(ObjectiveOptions):
    weight: Weight = 200.0
    """The weight of the term that draws an image's views together: the papers' lambda."""
    tcr_weight: Weight = 1.0
    """The weight of the total coding rate."""
    epsilon: Positive = 0.2
    """The coding rate's distortion. It enters unsquared."""


class MCCOptions(MultiCropOptions):
    temperature: Positive = 0.07
    """The softmax's temperature."""


class SCALEOptions(ObjectiveOptions):
    temperature: Positive = 0.1
    """The contrast's temperature."""
    threshold: Probability | None = None
    """Where between the mean and the largest similarity positives begin. Default: 0.1, or 0.3 if i.i.d."""
    forgetting: Weight = 0.15
    """The forgetting loss as a share of the contrast on the first step, which fixes its weight."""


class SimSiamOptions(ObjectiveOptions):
    layers: Annotated[int, Field(ge=2, le=3)] = 2
    """The projector: Madaan et al.'s with 2 layers, or MinRed's with 3."""


class BarlowTwinsOptions(ObjectiveOptions):
    off_diagonal: Weight = 0.005
    """The weight of the redundancy term."""


class SimCLROptions(ObjectiveOptions):
    temperature: Positive = 0.2
    """The softmax's temperature."""


class BYOLOptions(ObjectiveOptions):
    momentum: Probability = 0.99
    """The moving average's momentum. It rises to 1 over each task, or over an online stream."""


class VICRegOptions(ObjectiveOptions):
    invariance: Weight = 25.0
    """The weight of the distance between views."""
    variance: Weight = 25.0
    """The weight of the hinge on each dimension's deviation, summed over both views."""
    covariance: Weight = 1.0
    """The weight of the covariances between dimensions."""


class LUMPOptions(Options):
    alpha: Positive = 0.4
    """The Beta distribution's parameter. One share is drawn for each step."""


class ReplayOptions(Options):
    memory_only: bool = False
    """MinRed's loop: a batch enters the memory first, and steps draw from the memory alone once it is full."""


class DEROptions(Options):
    weight: Weight = 0.4
    """The weight of the penalty."""


class SIOptions(Options):
    weight: Weight = 0.4
    """The weight of the penalty: the paper's c."""
    damping: Positive = 1.0
    """Added to a weight's squared movement: the paper's xi."""
    rate: Positive = 0.03
    """A step adds this times the squared, clipped gradient to a weight's contribution."""


class CaSSLeOptions(Options):
    weight: Weight = 1.0
    """The weight of the objective's distillation loss."""


class ATDOptions(Options):
    weight: Weight = 0.01
    """The paper's lambda."""
    scale: Positive = 10.0
    """Cosines are multiplied by this to give logits."""
    outputs: Literal["seen", "all"] = "seen"
    """One output for each task so far, or for every task from the start."""


OBJECTIVE_OPTIONS: dict[str, type[Options]] = {
    "mcc": MCCOptions,
    "mcc_loo": MCCOptions,
    "emp_ssl": MultiCropOptions,
    "scale": SCALEOptions,
    "simsiam": SimSiamOptions,
    "barlow": BarlowTwinsOptions,
    "simclr": SimCLROptions,
    "byol": BYOLOptions,
    "vicreg": VICRegOptions,
    "supervised": ObjectiveOptions,
}
# Hooks run in this order, however the config names them, and then those of plug-ins.
STRATEGY_OPTIONS: dict[str, type[Options]] = {
    "multitask": Options,
    "pnn": Options,
    "lump": LUMPOptions,
    "replay": ReplayOptions,
    "gss": Options,
    "der": DEROptions,
    "agem": Options,
    "si": SIOptions,
    "cassle": CaSSLeOptions,
    "atd": ATDOptions,
}
