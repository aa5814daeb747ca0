"""What every kind of part may declare about itself."""

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from ucl_dist.config.schema import Config


class Traits:
    """A subclass inherits all of these. `Registry.promise` says when the first two are relied on."""

    # The optional keys that it reads. None stands for `config.usage.ANYTHING`.
    reads: ClassVar[tuple[str, ...] | None] = ()
    # It neither hooks into the projector nor differentiates through it, so the ranks may split the projector's rows.
    leaves_projector_alone: ClassVar[bool] = True
    # A built-in part raises this when a correction changes its numbers. A plug-in is known by its source.
    revision: ClassVar[int] = 1

    @classmethod
    def looks_ahead(cls, config: "Config") -> str | None:
        """Return what it does with later tasks or their number, if anything. Its runs cannot be continued then."""
        return None
