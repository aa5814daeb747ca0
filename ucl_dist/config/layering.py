"""Laying presets, files and overrides over each other, so that what the user writes wins.

From the bottom: the benchmark, a run's own config, the objective's preset, the other presets, what the benchmark fixes
for all methods, what starting weights bring, the user's files, the sizes, and the command line. Only within one of
these does the order of naming matter.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ucl_dist.config.presets import PRESETS, Layer, kind, own_keys, preset_layers
from ucl_dist.config.schema import DEFAULTS, Config
from ucl_dist.config.text import Tree, flatten, parse_override
from ucl_dist.runtime.errors import UserError

# A method suits itself to these, as the benchmark and the user leave them. No method's preset sets them.
SETTING = ("data.size", "data.tasks", "stream.mode", "model.stem", "paper", "data.dataset", "data.task_by")
SO_FAR = ("memory.policy", "memory.batch", "objective.name")  # and to these, as the presets before it leave them
CONDITIONS: dict[str, Callable[[Tree], bool]] = {
    "online": lambda values: values["stream.mode"] == "online",
    "large_images": lambda values: _number(values["data.size"]) > 32,
    "photographs": lambda values: _number(values["data.size"]) > 64,
    "many_tasks": lambda values: _number(values["data.tasks"]) > 5,
    "cifar_stem": lambda values: values["model.stem"] == "cifar",
    "pretrained": lambda values: values["pretrained"],
    "replay_batch": lambda values: values["memory.batch"] is not None,
    "no_memory": lambda values: values["memory.policy"] == "none",
}
TOP_LEVEL_KEYS = ("seed", "run_dir", "runs_dir", "plugins", "paper")


class Stack:
    """The keys that have been set so far, each with the layer that set it."""

    def __init__(self) -> None:
        self.tree: Tree = {}
        self.sources: dict[str, Layer] = {}
        self.notes: list[str] = []  # what the user should hear of
        self.replacers: dict[str, Layer] = {}  # for each section, the last preset that put it back to its defaults
        self.overridden: dict[str, tuple[str, Any]] = {}  # the method and its value, for keys that a benchmark fixes

    def value(self, key: str) -> Any:
        return flatten(self.tree).get(key, DEFAULTS.get(key))

    def set(self, keys: Tree, source: Layer) -> None:
        flat = flatten(keys)
        if "objective.name" in flat and flat["objective.name"] != self.value("objective.name"):
            # The last objective's options go with it, except those that the user wrote.
            for key, layer in list(self.sources.items()):
                if key.startswith("objective.") and not layer.is_users:
                    self.clear(key)
        for key, value in flat.items():
            section, name = self._section_of(key)
            # `NAME: {}` switches a strategy on, and `train:` with nothing under it changes nothing.
            is_section = key in Config.model_fields and key not in TOP_LEVEL_KEYS
            if value is None and is_section and source.kind == "command":
                self.clear(key)
            elif value == {} or (value is None and is_section):
                section[name] = section.get(name) or {}
            else:
                section[name] = value
            self.sources[key] = source

    def clear(self, key: str) -> None:
        section, name = self._section_of(key)
        section.pop(name, None)
        self.sources = {other: layer for other, layer in self.sources.items() if not f"{other}.".startswith(f"{key}.")}

    def hand_over(self, layer: Layer, keeps_parent: bool) -> None:
        """Give a plug-in's method the options that the presets have set for its parent."""
        if "objective" in layer.keys:
            self.tree["objective"]["name"] = layer.name
            self.sources["objective.name"] = layer
            return
        old, new = f"strategies.{layer.parent}", f"strategies.{layer.name}"
        if layer.name in self.tree.get("strategies", {}):  # unless a later preset has cleared it
            for key, value in flatten(self.tree["strategies"].get(layer.parent) or {}).items():
                if f"{new}.{key}" not in self.sources:
                    self.set({f"{new}.{key}": value}, self.sources[f"{old}.{key}"])
            if not keeps_parent:
                self.clear(old)

    def _lower(self, limits: Tree, source: Layer) -> None:
        for key, limit in flatten(limits).items():
            value = self.value(key)
            if value is None or _number(value) > float(limit):
                earlier = self.sources.get(key)
                if earlier and earlier.kind in ("file", "record"):
                    self.notes.append(f"{source.name} lowers {key} to {limit}, where {earlier.name} has {value}.")
                self.set({key: limit}, source)

    def add_preset(self, layer: Layer, setting: Tree, keys: Tree | None = None) -> None:
        """`keys` are the layer's own, or those under one of its conditions."""
        keys = dict(layer.keys if keys is None else keys)
        conditional = keys.pop("when", {})
        for word in ("adapts_with", "fixes", "goes_with", "title"):
            keys.pop(word, None)
        for section in keys.pop("replaces", []):
            self.clear(section)
            self.replacers[section] = layer
        (self._lower if layer.kind == "sizes" else self.set)(keys, layer)
        for condition, further in conditional.items():
            if _holds(condition, {**setting, **{key: self.value(key) for key in SO_FAR}}):
                self.add_preset(layer, setting, further)

    def fix(self, layer: Layer, methods: Mapping[str, str]) -> None:
        """Set what a benchmark fixes, and note where a method had another value.

        `methods` gives, for each of their layers, the preset that the user named.
        """
        for key in flatten(layer.keys):
            owner = self.sources.get(key) or self.replacers.get(key.partition(".")[0])
            if owner and owner.name in methods:
                self.overridden[key] = methods[owner.name], self.value(key)
        self.set(layer.keys, layer)

    def _section_of(self, key: str) -> tuple[Tree, str]:
        *parents, name = key.split(".")
        section = self.tree
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        return section, name


def stacked(named: Iterable[str | Layer], overrides: Sequence[str], weights: Layer | None = None) -> Stack:
    """`named` holds presets' names and files' layers, in the order in which the user gave them.

    `weights` is what the starting weights bring, if there are any.
    """
    items = list(named)
    presets = [item for item in items if isinstance(item, str)]
    records = [item for item in items if isinstance(item, Layer) and item.kind == "record"]
    files = [item for item in items if isinstance(item, Layer) and item.kind == "file"]
    typed = [Layer("the command line", "command", parse_override(override)) for override in overrides]

    benchmarks = list(dict.fromkeys(name for name in presets if kind(name) == "benchmarks"))
    if len(benchmarks) > 1:
        raise UserError(f"{' and '.join(benchmarks)} are both benchmarks. Name one; to run each, use --grid.")
    methods = [name for name in presets if kind(name) == "methods"]
    recorded = flatten(records[-1].keys) if records else {}
    objectives = _objective_among(methods, recorded.get("objective.name"))
    of_plugins = [item for item in items if isinstance(item, Layer) and item.kind == "plugin"]
    has_own = any("objective.name" in flatten(layer.keys) for layer in (*records, *of_plugins, *files, *typed))
    adapting = adapting_presets(benchmarks) if weights and not objectives and not has_own else []
    others = [item for item in items if item in of_plugins or (item in methods and item not in objectives)]
    fixed = _fixed_in(records[-1]) if records else _fixed_by(benchmarks)
    chosen_methods = [*objectives, *adapting, *others]
    below = [*_layers(benchmarks), *records, *_layers(chosen_methods)]
    above = [weights] if weights else []
    sizes = _layers([name for name in presets if kind(name) == "sizes"])

    setting = {**{key: DEFAULTS[key] for key in SETTING}, "pretrained": weights is not None}
    for layer in (*below, *fixed, *above, *files, *typed):
        setting.update((key, value) for key, value in flatten(layer.keys).items() if key in SETTING)

    stack = Stack()
    # Other presets know a plug-in's objective by its parent's name, so it takes its own last.
    heirs = [layer for layer in of_plugins if layer.parent]
    for layer in below:
        if not (layer.parent and "objective" in layer.keys):
            stack.add_preset(layer, setting)
    for place, layer in enumerate(heirs):
        parents = [heir.parent for heir in heirs]
        is_named = presets.count(str(layer.parent)) > parents.count(layer.parent)
        stack.hand_over(layer, keeps_parent=is_named or layer.parent in parents[place + 1 :])
    named_as = {layer.name: _layers([one])[-1].name for one in chosen_methods for layer in _layers([one])}
    for layer in fixed:
        stack.fix(layer, named_as)
    for layer in above:
        stack.add_preset(layer, setting)
    of_presets = stack.value("objective.name")
    for layer in files:
        stack.set(layer.keys, layer)
    for layer in sizes:
        stack.add_preset(layer, setting)
    for layer in typed:
        stack.set(layer.keys, layer)
    if not records:
        _fit_max_side(stack)
        _keep_listed_order(stack)
    stack.notes += [f"The weights are pretrained and no objective is named, so the method is {n}." for n in adapting]
    chosen = stack.value("objective.name")
    if objectives and chosen != of_presets and "objective.name" in stack.sources:
        source = stack.sources["objective.name"].name
        stack.notes.append(f"objective.name={chosen}, from {source}, takes the place of {objectives[0]}'s objective.")
    return stack


def side_for(size: float) -> int:
    """Return the least `data.max_side` at which the central 87.5% of a picture of 2:1 is not enlarged to `size`."""
    return math.ceil(size * 16 / 7)


def _fit_max_side(stack: Stack) -> None:
    """Raise `data.max_side` to what `data.size` needs, unless the two were chosen together."""
    size, side = stack.sources.get("data.size"), stack.sources.get("data.max_side")
    pixels, limit = _number(stack.value("data.size")), _number(stack.value("data.max_side"))
    if size is None or not (0 < pixels <= 1024 and limit < side_for(pixels)):
        return
    if side is None or (size.is_users and not side.is_users):
        stack.set({"data.max_side": side_for(pixels)}, Layer("data.size", "implied", {}))
    elif side.is_users and limit < pixels:
        stack.notes.append("data.max_side is below data.size, so large images are shrunk and then enlarged again.")


def _keep_listed_order(stack: Stack) -> None:
    is_unshuffled = str(stack.value("stream.shuffle")).lower() in ("false", "no", "off", "0", "f", "n")
    if is_unshuffled and stack.value("data.dataset") == "folder" and "data.read.order" not in stack.sources:
        stack.set({"data.read.order": "listed"}, Layer("stream.shuffle", "implied", {}))


def _fixed_by(benchmarks: Sequence[str]) -> list[Layer]:
    return [replace(layer, keys=layer.keys["fixes"]) for layer in _layers(benchmarks) if "fixes" in layer.keys]


def _fixed_in(record: Layer) -> list[Layer]:
    """A run's values for what its paper's benchmarks fix. If it has no memory, theirs are that memory's."""
    values = flatten(record.keys)
    papers = [name for name in PRESETS if values.get("paper") and own_keys(name).get("paper") == values["paper"]]
    usual = _fixed_by(papers[:1])
    has_memory = values.get("memory.policy") != "none"
    keys = [key for layer in usual for key in flatten(layer.keys) if has_memory or not key.startswith("memory.")]
    return [*usual, replace(record, keys={key: values[key] for key in keys if key in values})]


def _objective_among(methods: Sequence[str], recorded: str | None) -> list[str]:
    """Return the objective that is named or that a method brings, if any. A run's own config has the `recorded` one."""
    objectives = list(dict.fromkeys(name for name in methods if "objective" in own_keys(name)))
    if len(objectives) > 1:
        raise UserError(f"{' and '.join(objectives)} are both objectives. Name one; to run each, use --grid.")
    for name in methods:
        suitable = own_keys(name).get("goes_with", objectives)
        objectives = objectives or ([] if recorded in suitable else suitable[:1])
        if objectives and objectives[0] not in suitable:
            raise UserError(f"Cannot use {name}: it goes with {' or '.join(suitable)}, not {objectives[0]}.")
    return objectives


def _holds(condition: str, values: Tree) -> bool:
    if condition in CONDITIONS:
        return CONDITIONS[condition](values)
    key, _, value = condition.partition("=")
    return str(values[key]) == value


def adapting_presets(named: Iterable[str | Layer]) -> list[str]:
    """Return the method that the benchmark takes for pretrained weights, if it has one."""
    layers = _layers([name for name in named if isinstance(name, str)])
    return [layer.keys["adapts_with"] for layer in layers if "adapts_with" in layer.keys]


def _layers(presets: Sequence[str | Layer]) -> list[Layer]:
    return [layer for one in presets for layer in (preset_layers(one) if isinstance(one, str) else [one])]


def _number(value: Any) -> float:
    """What is no number meets no condition and no limit, and is then refused by the schema."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return float("nan")
