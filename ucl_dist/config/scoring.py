"""The `eval` section of the schema. As there, never change a default."""

from typing import Any, Self

from pydantic import Field, model_validator

from ucl_dist.config.section import Count, Positive, Section, Share


class Eval(Section):
    headline: str = "all_classes"
    """The protocol that summaries show first: `all_classes`, `within_task`, or a further one that is measured."""
    protocols: tuple[str, ...] = ()
    """Further [protocols](results.md#protocols) to measure beside kNN, as in `[cka,few_labels]`."""
    options: dict[str, dict[str, Any]] = Field({})
    """Their options, as in `eval.options.few_labels.share=0.01`. Setting one switches its protocol on."""
    linear: bool = False
    """Also measure the protocol `linear`."""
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

    @property
    def further(self) -> list[str]:
        """Return the names of the protocols that are measured beside kNN."""
        return sorted({*self.protocols, *self.options, *["linear"] * self.linear} - {"knn"})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.headline not in ("all_classes", "within_task", *self.further):
            needs = "eval.linear=true" if self.headline == "linear" else f"eval.protocols=[{self.headline}]"
            raise ValueError(f"eval.headline={self.headline} needs {needs}. kNN's are all_classes and within_task")
        return self
