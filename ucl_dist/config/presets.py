"""The presets that ucl-dist comes with, and reading them and users' files as layers of keys.

Besides config keys, a file may `include` others, which go under its own keys. A preset may also have:
    replaces:  sections to clear before its own keys
    when:      further keys, each under a condition: a named one, or KEY=VALUE
    title:     a method's published name
    goes_with: the objectives' presets that a method takes. The first is its own, for when the user names none
    fixes:     a benchmark's keys that hold for every method, whatever its preset has
    adapts_with:  a benchmark's method for pretrained weights, where the user names no objective

A size's keys are limits: it only ever lowers a value.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ucl_dist.config.schema import PATHS
from ucl_dist.config.text import Tree, flatten, parse_tree
from ucl_dist.runtime.errors import UserError, unknown
from ucl_dist.runtime.storage import read_text

FOLDER = Path(__file__).parent.parent / "configs"
PRESETS = {path.stem: path for path in sorted(FOLDER.glob("*/*.yaml"))}


@dataclass(frozen=True)
class Layer:
    """The keys of one preset, one file or one override."""

    name: str
    kind: str  # benchmarks, methods, sizes or plugin; or file, record (a run's config), weights, command or implied
    keys: Tree
    parent: str | None = None  # of a plug-in's method: the shipped one whose preset and place it takes

    @property
    def is_users(self) -> bool:
        return self.kind in ("file", "command")


def kind(name: str) -> str:
    """`benchmarks`, `methods`, `sizes`, or `file` for what is no preset."""
    return PRESETS[name].parent.name if name in PRESETS else "file"


def summary(name: str) -> str:
    return read_text(PRESETS[name]).partition("\n")[0].removeprefix("# ")


@cache
def own_keys(name: str) -> Tree:
    """Return a preset's own keys, which must not be changed."""
    return parse_tree(read_text(PRESETS[name]), name)


def preset_layers(name: str) -> list[Layer]:
    """Return the layers of the presets that it includes, and then its own."""
    keys = deepcopy(own_keys(name))
    included = [layer for other in keys.pop("include", []) for layer in preset_layers(other)]
    return [*included, Layer(name, kind(name), keys)]


def unfolded(
    names: Sequence[str], read_record: Callable[[Path], Tree | None], within: tuple[Path, ...] = ()
) -> Iterator[str | Layer]:
    """Yield presets by name and files as layers, with what a file includes in its place.

    `read_record` gives the keys of a file that is a run's own config, and None for any other.
    """
    for name in names:
        if name in PRESETS or (name.isidentifier() and not Path(name).is_file()):  # which may be a plug-in's
            yield name
            continue
        path = _file(name)
        if path in within:
            raise UserError(f"{name} includes itself.")
        record = read_record(path)
        if record is not None:
            yield Layer(name, "record", record)
            continue
        keys = parse_tree(read_text(path), name)
        included = keys.pop("include", None) or []
        included = [included] if isinstance(included, str) else included
        if not isinstance(included, list) or not all(isinstance(other, str) for other in included):
            raise UserError(f"In {name}, `include` must be a list of presets and files.")
        yield from unfolded([_expanded(other, name) for other in included], read_record, (*within, path))
        flat = flatten(keys)
        yield Layer(
            name, "file", {key: _expanded(value, name) if key in PATHS else value for key, value in flat.items()}
        )


def _file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    if path.suffix in (".yaml", ".yml") or len(path.parts) > 1:
        raise UserError(f"The config file {path.absolute()} does not exist.")
    raise unknown("preset", name, PRESETS)


def _expanded(value: Any, file: str) -> Any:
    """Return a path with its variables filled in, as a shell would have done on the command line."""
    if isinstance(value, list):
        return [_expanded(one, file) for one in value]
    if not isinstance(value, str):
        return value
    for variable in re.findall(r"\$\{?(\w+)", value):
        if not os.environ.get(variable):
            raise UserError(f"{file} has the path {value}, and the variable {variable} is not set.")
    return os.path.expandvars(value)
