"""The `eval` section of the schema. As there, never change a default."""

from typing import Literal

from ucl_dist.config.section import Count, Positive, Section, Share


class Eval(Section):
    headline: Literal["all_classes", "within_task", "linear"] = "all_classes"
    """The protocol that summaries show first. All of kNN's are measured."""
    linear: bool = False
    """Also fit a linear probe at each evaluation."""
    k: Count = 50
    """Neighbours that vote, or the whole bank where it is smaller."""
    temperature: Positive = 0.07
    """A vote weighs exp(cosine / temperature)."""
    crop: Share = 1.0
    """Evaluation sees the central square of this share of an image's shorter side."""
    bank_per_class: Count | None = None
    """Put at most this many training images of a class in the bank."""
    test_per_class: Count | None = None
    """Score at most this many test images of a class."""
    every_steps: Count | None = None
    """Also evaluate inside tasks, for convergence curves."""
    batch: Count = 256
    """Images that one device encodes at a time."""
