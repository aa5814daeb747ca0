"""The presets that plug-ins bring: one for each of their methods, and any in their PRESETS."""

from collections.abc import Iterator
from copy import deepcopy
from typing import TYPE_CHECKING

from ucl_dist.config.presets import PRESETS, Layer
from ucl_dist.config.text import Tree
from ucl_dist.runtime.errors import UserError, unknown

if TYPE_CHECKING:
    from ucl_dist.experiments.registry import Registry


def presets_of(name: str, registry: "Registry", within: tuple[str, ...] = ()) -> Iterator[str | Layer]:
    """Yield the shipped presets and the layers that a name stands for."""
    keys = deepcopy(registry.presets.get(name))
    titles = [title for title in ("OBJECTIVES", "STRATEGIES") if registry.plugin_of(title, name)]
    if name in PRESETS:
        yield name
        if name in within:
            return
    elif name in within:
        raise UserError(f"The preset {name} includes itself.")
    elif keys is None and not titles:
        raise unknown("preset", name, [*PRESETS, *registry.own_presets])

    included = (keys or {}).pop("include", [])
    for other in [included] if isinstance(included, str) else included:
        yield from presets_of(other, registry, (*within, name))
    for title in titles if name not in PRESETS else ():
        yield from _of_method(title, name, registry)
    if keys:
        yield Layer(name, "plugin", keys)


def _of_method(title: str, name: str, registry: "Registry") -> Iterator[str | Layer]:
    """A subclass of a shipped method takes that method's preset, and then its place."""
    parent = registry.shipped_parent(title, name)
    if parent:
        yield parent
    own: Tree = {"objective": {"name": name}} if title == "OBJECTIVES" else {"strategies": {name: {}}}
    yield Layer(name, "plugin", own, parent)
