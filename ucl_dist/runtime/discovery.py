"""Finding the parts that ucl-dist comes with. A file lists its own in a dict, exactly as a plug-in does."""

import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType


def modules_in(package: str) -> Iterator[ModuleType]:
    """Return each file of a package, imported, in order of name."""
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        yield importlib.import_module(f"{package}.{found.name}")
