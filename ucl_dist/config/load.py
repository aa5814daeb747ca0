"""From presets and overrides to a checked config."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from ucl_dist.config.methods import OBJECTIVE_OPTIONS, STRATEGY_OPTIONS
from ucl_dist.config.presets import DEFAULTS, Layers, in_order, kind
from ucl_dist.config.schema import Config, Data, Section
from ucl_dist.config.text import Tree, flatten, parse_override
from ucl_dist.errors import UserError, unknown

if TYPE_CHECKING:
    from ucl_dist.registry import Registry

S = TypeVar("S", bound=Section)


def load_config(names: Sequence[str], overrides: Sequence[str] = ()) -> Config:
    """Apply presets or YAML files, then `key=value` overrides, and check the result."""

    def layered(presets: Sequence[str], settled: Tree | None = None) -> Layers:
        layers = Layers(settled)
        for name in in_order(presets):
            layers.add(name)
        for override in overrides:
            layers.update(parse_override(override))
        return layers

    # A method suits itself to the images and the stream as they end up, though not to what a size makes of them.
    unshrunk = layered([name for name in names if kind(name) != "sizes"])
    validated(Data, {"size": unshrunk.setting()["data.size"]}, "data.")
    return checked(layered(names, unshrunk.setting()).tree)


def checked(tree: Tree) -> Config:
    # First what needs no PyTorch, so that most mistakes are reported at once.
    plugins = validated(Config, {**tree, "objective": {"name": ""}, "strategies": {}}).plugins
    objectives, strategies = OBJECTIVE_OPTIONS, STRATEGY_OPTIONS
    if plugins:
        registry = _registry(plugins)
        objectives = objectives | {name: part.Options for name, part in registry.objectives.items()}
        strategies = strategies | {name: part.Options for name, part in registry.strategies.items()}

    chosen = _section(tree, "objective", "objective.name=mcc")
    named = {k: v for k, v in _section(tree, "strategies", "strategies.replay={}").items() if v is not None}
    if not isinstance(chosen.get("name"), str):
        raise UserError("No objective is set. Start from a benchmark: `ucl-dist configs` lists them.")
    if chosen["name"] not in objectives:
        raise unknown("objective", chosen["name"], objectives)
    for name in named:
        if name not in strategies:
            raise unknown("strategy", name, strategies)
    methods = {
        "objective": validated(objectives[chosen["name"]], chosen, "objective."),
        "strategies": {
            name: validated(options, named[name], f"strategies.{name}.")
            for name, options in strategies.items()
            if name in named
        },
    }
    config = validated(Config, {**tree, **methods})
    _registry(plugins).check(config)
    return config


def _registry(plugins: Sequence[Path]) -> "Registry":
    from ucl_dist.registry import Registry

    return Registry(plugins)


def validated(model: type[S], tree: Any, prefix: str = "") -> S:
    """Read a section, and report every mistake in it by its full key."""
    try:
        return model.model_validate(tree)
    except ValidationError as errors:
        valid = [*DEFAULTS, *(prefix + name for name in model.model_fields)]
        lines = []
        for error in errors.errors():
            key = (prefix + ".".join(part for part in error["loc"] if isinstance(part, str))).rstrip(".")
            if error["type"] in ("extra_forbidden", "invalid_key"):
                lines.append(str(unknown("key", next(iter(flatten({key: error["input"]}))), valid)))
            elif error["type"] == "value_error":
                lines.append(f"Impossible config: {error['ctx']['error']}.")
            elif error["type"] == "model_type":
                lines.append(f"{key} is a section: set its keys, as in {key}.KEY=VALUE, or write {key}={{}}.")
            elif error["type"] == "tuple_type":
                lines.append(f"{key}={error['input']}: this is a list, as in {key}=[{error['input']}].")
            else:
                lines.append(f"{key}={error['input']}: {error['msg']}.")
        raise UserError("\n".join(lines)) from None


def _section(tree: Tree, key: str, example: str) -> Tree:
    section = tree.get(key, {})
    if not isinstance(section, dict):
        raise UserError(f"{key} is a section: use a preset with -c, or a key, as in {example}.")
    return section
