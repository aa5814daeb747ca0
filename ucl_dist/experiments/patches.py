"""Noticing that a plug-in changes the package as it is imported. Such a patch acts on every run of the process."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

State = dict[str, Any]  # the package's values, by their dotted names


@dataclass(frozen=True)
class Patch:
    """What one plug-in has changed."""

    path: Path
    code_digest: str
    values: State


_made: list[Patch] = []


@contextmanager
def watching(path: Path, code_digest: str) -> Iterator[None]:
    """Remember what the plug-in that is imported in this block sets in the package's modules, classes and dicts."""
    before = dict(_namespaces())
    try:
        yield
    finally:  # a plug-in that fails may have patched already
        changed = {
            f"{owner}.{name}": value
            for owner, names in _namespaces()
            for name, value in names.items()
            if owner in before and _is_code_or_setting(name, value) and before[owner].get(name, before) is not value
        }
        if changed:
            _made.append(Patch(path, code_digest, changed))


def in_force() -> list[Patch]:
    """Return the patches of which anything is still in place."""
    if not _made:
        return []
    now = {f"{owner}.{name}": value for owner, names in _namespaces() for name, value in names.items()}
    return [patch for patch in _made if any(now.get(name, now) is value for name, value in patch.values.items())]


def _is_code_or_setting(name: object, value: Any) -> bool:
    """Python itself adds submodules to a package, and notes such as `__annotations__` to a class."""
    return not isinstance(value, ModuleType) and (callable(value) or not str(name).startswith("__"))


def _namespaces() -> Iterator[tuple[str, State]]:
    """Yield a copy of the names in each of the package's modules, in its classes, and in the public dicts of both."""
    for name, module in list(sys.modules.items()):
        if name.startswith("ucl_dist.") and module:
            classes = [one for one in vars(module).values() if isinstance(one, type) and one.__module__ == name]
            for owner, holder in {name: module, **{f"{name}.{one.__name__}": one for one in classes}}.items():
                yield owner, dict(vars(holder))
                for key, value in list(vars(holder).items()):
                    if type(value) is dict and not key.startswith("_"):
                        yield f"{owner}.{key}", dict(value)
