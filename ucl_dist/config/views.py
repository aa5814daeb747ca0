"""The `views` section of the schema. As there, never change a default."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_serializer, model_validator

from ucl_dist.config.section import Count, Positive, Probability, Section, Share, Weight


class ViewKeys(Section):
    """How a view is made."""

    area: tuple[Share, Share] = (0.2, 1.0)
    """The range of a crop's area, as a share of the image."""
    ratio: tuple[Positive, Positive] = (3 / 4, 4 / 3)
    """The range of a crop's width over its height."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """How crops are resized. Both are antialiased."""
    flip: Probability = 0.5
    """The chance of a horizontal flip."""
    jitter: Probability = 0.8
    """The chance of colour jitter: the next four, in random order."""
    brightness: Weight = 0.4
    """The factor is drawn from 1 - x to 1 + x."""
    contrast: Weight = 0.4
    """The factor is drawn from 1 - x to 1 + x."""
    saturation: Weight = 0.4
    """The factor is drawn from 1 - x to 1 + x."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The largest turn of the colour wheel, as a share of a full turn."""
    grayscale: Probability = 0.2
    """The chance of dropping colour."""
    blur: Probability = 0.0
    """The chance of Gaussian blur."""
    blur_sigma: tuple[Positive, Positive] = (0.1, 2.0)
    """The range of its standard deviation, in pixels."""
    blur_radius: Annotated[int, Field(ge=1, le=64)] = 6
    """Its kernel is 2 x radius + 1 pixels wide."""
    solarise: Probability = 0.0
    """The chance of inverting the values above one half."""
    augmentations: dict[str, Any] = Field({})
    """[Further augmentations](extending.md#an-augmentation), each with its options. They come last, by name."""

    @model_validator(mode="after")
    def _ranges_ascend(self) -> Self:
        for key in ("area", "ratio", "blur_sigma"):
            low, high = getattr(self, key)
            if low > high:
                raise ValueError(f"views.{key} is [low, high], and {low} is above {high}")
        return self


class ViewGroup(ViewKeys):
    """Later views that differ from the first, in the keys that it sets."""

    first: Count
    """Its first view, from 0. It reaches to the next group, or to `views.count`."""
    size: Annotated[int, Field(ge=8, le=1024)] | None = None
    """The side of its crops, in pixels. Default, and at most: that of the views before it."""

    @model_serializer
    def own_keys(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}


class Span(NamedTuple):
    """Consecutive views that are made alike."""

    numbers: range
    size: int
    views: "Views"  # without groups


class Views(ViewKeys):
    count: Annotated[int, Field(ge=1, le=1024)] = 2
    """Views of each image."""
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    """Subtracted from RGB values in [0, 1], in training and in evaluation. Pretrained weights bring their own."""
    std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    """What they are then divided by."""
    groups: dict[str, ViewGroup] = Field({})
    """[Later views that differ](methods.md#views-in-groups), each group under a name of your choice."""

    def __hash__(self) -> int:
        return hash((self.count, self.area, *self.groups))

    @property
    def augmentation_names(self) -> list[str]:
        """Return the names of the further augmentations that some view has."""
        spans = self.spans(1)
        return sorted({name for span in spans for name, one in span.views.augmentations.items() if one is not None})

    def spans(self, size: int) -> list[Span]:
        """Return them in the order of the views, of which the first has that `size`."""
        if not self.groups:
            return [Span(range(self.count), size, self)]
        groups = sorted((group for group in self.groups.values() if group.first < self.count), key=lambda g: g.first)
        edges = [0, *(group.first for group in groups), self.count]
        spans = []
        for start, stop, keys in zip(edges, edges[1:], [{}, *map(ViewGroup.own_keys, groups)], strict=False):
            size = min(size, keys.get("size") or size)
            own = {key: value for key, value in keys.items() if key in ViewKeys.model_fields}
            named = {**self.augmentations, **own.get("augmentations", {})}
            own["augmentations"] = {name: named[name] for name in sorted(named) if named[name] is not None}
            spans.append(Span(range(start, stop), size, self.model_copy(update={**own, "groups": {}})))
        return spans

    @model_validator(mode="after")
    def _groups_are_apart(self) -> Self:
        if len({group.first for group in self.groups.values()}) < len(self.groups):
            raise ValueError("two of views.groups have the same first view")
        return self
