"""Presets, files and overrides, laid over each other in order.

Besides config keys, a layer may hold:
    include:   presets to apply before its own keys
    replaces:  sections to clear before its own keys
    method:    a preset to apply after its own keys: a benchmark's default method
    when:      further layers, each applied if its condition holds by then
    at_most:   keys to lower to a limit, so that a size never enlarges a method
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ucl_dist.config.schema import Config
from ucl_dist.config.text import Tree, flatten, parse_tree
from ucl_dist.errors import UserError, unknown
from ucl_dist.storage import read_text

FOLDER = Path(__file__).parent.parent / "configs"
PRESETS = {path.stem: path for path in sorted(FOLDER.glob("*/*.yaml"))}
DEFAULTS = flatten(Config.model_validate({"objective": {"name": ""}}).model_dump())

CONDITIONS: dict[str, Callable[[Callable[[str], Any]], bool]] = {
    "online": lambda value: value("stream.mode") == "online",
    "offline": lambda value: value("stream.mode") == "offline",
    "large_images": lambda value: float(value("data.size")) > 32,
    "photographs": lambda value: float(value("data.size")) > 64,
    "cifar_stem": lambda value: value("model.stem") == "cifar",
    "no_memory": lambda value: value("memory.policy") == "none",
}


def kind(name: str) -> str:
    """`benchmarks`, `methods`, `sizes`, or `file` for what is no preset."""
    return PRESETS[name].parent.name if name in PRESETS else "file"


def summary(name: str) -> str:
    return read_text(PRESETS[name]).partition("\n")[0].removeprefix("# ")


def in_order(names: Sequence[str]) -> list[str]:
    """As given, except that the benchmark goes before methods and sizes go after all other presets."""
    benchmarks = [name for name in names if kind(name) == "benchmarks"]
    if len(benchmarks) > 1:
        raise UserError(f"{' and '.join(benchmarks)} are both benchmarks. Name one; to run each, use --grid.")
    methods = [i for i, name in enumerate(names) if kind(name) == "methods"]
    last = max((i for i, name in enumerate(names) if kind(name) in ("benchmarks", "methods")), default=0)

    def place(i: int) -> float:
        if kind(names[i]) == "benchmarks" and methods:
            return min(i, methods[0] - 0.5)
        return max(i, last + 0.5) if kind(names[i]) == "sizes" else i

    return [names[i] for i in sorted(range(len(names)), key=place)]


class Layers:
    """The keys that have been set so far."""

    def __init__(self, settled: Tree | None = None) -> None:
        """Conditions read `settled` keys in place of the values so far, since a later layer will set those."""
        self.tree: Tree = {}
        self._settled = settled or {}
        self._open: list[str] = []

    def add(self, name: str) -> None:
        """Apply a preset or a YAML file."""
        path = PRESETS.get(name, Path(name).expanduser())
        if not path.is_file():
            if path.suffix in (".yaml", ".yml") or len(path.parts) > 1:
                raise UserError(f"The config file {name} does not exist.")
            raise unknown("preset", name, PRESETS)
        if name in self._open:
            raise UserError(f"{name} includes itself.")
        self._open.append(name)
        try:
            self._apply(parse_tree(read_text(path), name))
        except (TypeError, ValueError, AttributeError) as error:
            raise UserError(f"{name} cannot be applied: {error}.") from error
        self._open.pop()

    def update(self, tree: Tree) -> None:
        flat = flatten(tree)
        if "objective.name" in flat and flat["objective.name"] != self._value("objective.name"):
            self.tree.pop("objective", None)
        for key, value in flat.items():
            section, name = self._section_of(key)
            # `lump: {}` switches a strategy on, and `train:` with nothing under it changes nothing.
            is_section = key in Config.model_fields and key not in ("seed", "run_dir", "plugins")
            if value == {} or (value is None and is_section):
                section[name] = section.get(name) or {}
            else:
                section[name] = value

    def _apply(self, layer: Tree) -> None:
        include, replaces, method, when, at_most = (
            layer.pop(key, None) or {} for key in ("include", "replaces", "method", "when", "at_most")
        )
        for name in _as_list(include):
            self.add(name)
        for key in _as_list(replaces):
            section, name = self._section_of(key)
            section.pop(name, None)
        self.update(layer)
        for name in _as_list(method):
            self.add(name)
        for condition, further in when.items():
            if condition not in CONDITIONS:
                raise unknown("condition", condition, CONDITIONS)
            if CONDITIONS[condition](lambda key: self._settled.get(key, self._value(key))):
                self._apply(further)
        for key, limit in flatten(at_most).items():
            if self._value(key) is None or float(self._value(key)) > float(limit):
                self.update({key: limit})

    def setting(self) -> Tree:
        """What the conditions on images and on the stream read."""
        return {key: self._value(key) for key in ("data.size", "stream.mode", "model.stem")}

    def _value(self, key: str) -> Any:
        return flatten(self.tree).get(key, DEFAULTS.get(key))

    def _section_of(self, key: str) -> tuple[Tree, str]:
        *parents, name = key.split(".")
        section = self.tree
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        return section, name


def _as_list(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
