"""From presets, files and overrides to a checked config."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ucl_dist.config.layering import Stack, stacked
from ucl_dist.config.presets import PRESETS, Layer, kind, unfolded
from ucl_dist.config.schema import DEFAULTS, OPERATIONAL, Config
from ucl_dist.config.text import Tree, flatten
from ucl_dist.config.usage import unused_keys
from ucl_dist.config.validation import validated
from ucl_dist.experiments.identity import CODE, differences, experiment, in_words
from ucl_dist.experiments.initial_weights import with_starting_weights
from ucl_dist.experiments.lineage import PIXELS
from ucl_dist.experiments.plugin_presets import presets_of
from ucl_dist.experiments.runs import Run
from ucl_dist.experiments.stored_keys import stored_stack
from ucl_dist.runtime.errors import UserError, listing, unknown

if TYPE_CHECKING:
    from ucl_dist.experiments.registry import Registry

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resolved:
    """A config, and how it came about."""

    config: Config
    sources: dict[str, Layer]  # for each key that is not left at its default
    unused: dict[str, str]  # the keys that this run has no use for, with the reason
    ignored: set[str]  # those of them that the user has set
    notes: list[str]
    written: Config  # before the unused keys went back to their defaults


def load_config(names: Sequence[str], overrides: Sequence[str] = ()) -> Config:
    """Resolve the config of a command of one run."""
    resolved = resolve(names, overrides)
    accept([resolved])
    return resolved.config


def accept(runs: Sequence[Resolved]) -> None:
    """Refuse a key that none of a command's runs uses, and tell the user what else they should know."""
    lines = {}
    for run in runs:
        for key in sorted(run.ignored):
            if all(key in other.unused for other in runs):
                lines[key] = f"{key}, from {run.sources[key].name}, would change nothing: {run.unused[key]}."
    if lines:
        raise UserError("\n".join([*lines.values(), "Leave it out." if len(lines) == 1 else "Leave them out."]))
    for note in dict.fromkeys(note for run in runs for note in run.notes):
        log.warning("%s", note)


def resolve(
    names: Sequence[str], overrides: Sequence[str] = (), left_off: Collection[str] = (), plugins: Sequence[Path] = ()
) -> Resolved:
    """Setting a strategy's option switches it on, except for the strategies in `left_off`."""
    own = [Layer("--plugin", "file", {"plugins": [str(path) for path in plugins]})] if plugins else []
    return _resolve([*unfolded(names, _read_record), *own], overrides, left_off)


def resolve_from(
    run: Run,
    names: Sequence[str],
    overrides: Sequence[str],
    own: Tree,
    plugins: Sequence[Path] = (),
    left_off: Collection[str] = (),
) -> Resolved:
    """Lay presets and overrides over what a run recorded, and the command's `own` keys.

    No stored plug-in is run, and no preset changes how the run's encoders take their pixels.
    """
    benchmarks = [name for name in names if kind(name) == "benchmarks"]
    if benchmarks:
        raise UserError(f"{run.path} has its benchmark already. Leave out {listing(benchmarks)}.")
    tree = stored_stack(run, {**own, "plugins": [str(path) for path in plugins]}).tree
    if "run_dir" not in own:
        del tree["run_dir"]
    named = [Layer(str(run.path / "config.yaml"), "record", tree), *unfolded(names, _read_record)]
    if run.record()["plugins"] and not _plugins_among(named, overrides):
        raise run.needs_plugin("This run has plug-ins.")
    resolved = _resolve(named, overrides, left_off)
    identity = run.identity()
    typed = {key for key, layer in resolved.sources.items() if layer.is_users}
    kept = {name: identity[f"views.{name}"] for name in PIXELS if f"views.{name}" not in typed}
    views = resolved.config.views
    views = type(views).model_validate({**views.model_dump(), **kept})
    return replace(resolved, config=resolved.config.model_copy(update={"views": views}))


def _resolve(named: Sequence[str | Layer], overrides: Sequence[str], left_off: Collection[str]) -> Resolved:
    named = _with_plugins_presets(named, overrides)
    stack = stacked(named, overrides)
    registry = _registry(stack.tree)
    stack = with_starting_weights(stack, named, overrides, registry)
    foreign = _take_other_objectives_options(stack, registry) | _take_options_of(left_off, stack)
    written = _validated(stack.tree, registry)
    config, unused = _without_unused(written, registry)

    values = flatten(written.model_dump())
    departing = {key for key in unused if values[key] != DEFAULTS[key]} | foreign.keys()
    by_user = {key for key, layer in stack.sources.items() if layer.is_users}
    stack.notes += [f"{name} is a plug-in's here, in place of the built-in one." for name in registry.replaced(config)]
    stack.notes += [
        f"{patch.path} changes {listing(patch.values)}, so its code is part of every run of this process."
        for patch in registry.patches(config)
    ]
    stack.notes += registry.cautions(config)
    stack.notes += _overridden(stack, unused)
    config = _with_the_users_changes(_in_its_folder(config, stack), stack)
    ignored = departing & by_user
    return Resolved(_as_its_run_began(config, by_user), stack.sources, unused | foreign, ignored, stack.notes, written)


def _overridden(stack: Stack, unused: Collection[str]) -> list[str]:
    """Say which of the named methods' own settings the benchmark has replaced."""
    lines: dict[str, list[str]] = {}
    for key, (method, own) in stack.overridden.items():
        source = stack.sources.get(key)
        old, new = _as_typed(own), _as_typed(stack.value(key))
        if source and source.kind in ("benchmarks", "record") and key not in unused and old != new:
            heading = f"{source.name} overrides settings of {method}. To keep one, set it on the command line."
            lines.setdefault(heading, []).append(f"  {key}={new}, in place of {old}")
    return ["\n".join([heading, *own_lines]) for heading, own_lines in lines.items()]


def _as_typed(value: Any) -> str:
    """Write a preset's text and a schema's default alike."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_typed, value))}]"
    return "null" if value is None else str(value).lower().removesuffix(".0")


def _plugins_among(named: Sequence[str | Layer], overrides: Sequence[str]) -> tuple[Path, ...]:
    """No preset names a plug-in, so the files and the overrides decide."""
    layers = [item for item in named if isinstance(item, Layer)]
    plugins = stacked(layers, overrides).tree.get("plugins", ())
    return validated(Config, {"plugins": plugins, "objective": {"name": ""}}).plugins


def _with_plugins_presets(named: Sequence[str | Layer], overrides: Sequence[str]) -> Sequence[str | Layer]:
    """Put what each of the plug-ins' presets stands for in the place of its name."""
    plugins = _plugins_among(named, overrides)
    if not plugins:
        for name in named:
            if isinstance(name, str) and name not in PRESETS:
                raise unknown("preset", name, PRESETS)
        return named
    from ucl_dist.experiments.registry import Registry

    registry = Registry(plugins)
    return [one for item in named for one in (presets_of(item, registry) if isinstance(item, str) else [item])]


def _with_the_users_changes(config: Config, stack: Stack) -> Config:
    """Record the keys that are not the presets', and the size. Those of a run's own config stay among them."""
    if config.history.changes is None and not any(layer.kind == "benchmarks" for layer in stack.sources.values()):
        return config  # a file with every key says nothing of which are its user's
    brought = ("model.weights_checksum", "weights")
    own = [key for key, layer in stack.sources.items() if layer.is_users or (key, layer.kind) == brought]
    changes = sorted({*(config.history.changes or ()), *own} - OPERATIONAL)
    size = next((layer.name for layer in stack.sources.values() if layer.kind == "sizes"), config.history.size)
    history = config.history.model_copy(update={"size": size, "changes": tuple(changes)})
    return config.model_copy(update={"history": history})


def checked(tree: Tree) -> Config:
    """Check the keys of a config that has been resolved before."""
    registry = _registry(tree)
    config, _ = _without_unused(_validated(tree, registry), registry)
    return _as_its_run_began(config)


def _registry(tree: Tree) -> "Registry":
    """First check what needs no method, so that most mistakes do not wait for PyTorch."""
    plugins = validated(Config, {**tree, "objective": {"name": ""}, "strategies": {}}).plugins
    if not isinstance(_section(tree, "objective").get("name"), str):
        raise UserError("No objective is set. Start from a benchmark: `ucl-dist configs` lists them.")
    from ucl_dist.experiments.registry import Registry

    return Registry(plugins)


def _take_other_objectives_options(stack: Stack, registry: "Registry") -> dict[str, str]:
    """In a sweep over objectives, a user's option may be for only some of them."""
    section = stack.tree["objective"]
    own = registry.options("OBJECTIVES", section["name"]).model_fields
    known = {key for objective in registry.objectives.values() for key in objective.Options.model_fields}
    foreign = [key for key in section if key not in own and key in known]
    for key in foreign:
        del section[key]
    return {f"objective.{key}": f"{section['name']} has no such option" for key in foreign}


def _take_options_of(strategies: Collection[str], stack: Stack) -> dict[str, str]:
    """Take out the strategies that nothing but the user's options has switched on."""
    taken = {}
    for name in strategies:
        sources = {key: layer for key, layer in stack.sources.items() if f"{key}.".startswith(f"strategies.{name}.")}
        if sources and f"strategies.{name}" not in sources and all(layer.is_users for layer in sources.values()):
            del stack.tree["strategies"][name]
            taken.update(dict.fromkeys(sources, f"{name} is off"))
    return taken


def _validated(tree: Tree, registry: "Registry") -> Config:
    chosen = _section(tree, "objective")
    objective = validated(registry.options("OBJECTIVES", chosen["name"]), chosen, "objective.")
    strategies = {
        name: validated(registry.options("STRATEGIES", name), options, f"strategies.{name}.")
        for name, options in _section(tree, "strategies").items()
        if options is not None
    }
    scaled = registry.objectives[chosen["name"]]
    for name, options in strategies.items():
        default = registry.strategies[name].default_weight
        if default and getattr(options, default.option, 0) is None:
            weight = scaled.weight_of(default.term, default.usual, default.power, objective)
            strategies[name] = options.model_copy(update={default.option: float(weight)})
    in_order = {name: strategies[name] for name in registry.strategies if name in strategies}
    config = validated(Config, {**tree, "objective": objective, "strategies": in_order})
    registry.check(config)
    policy = registry.policy(config)
    chosen_keys = policy.options.model_dump(mode="json", exclude_defaults=True) if policy else {}
    memory = config.memory.model_copy(update={"options": chosen_keys})
    parts = {"views": registry.with_augmentations(config.views), "stream": registry.with_order(config.stream)}
    return config.model_copy(update={**parts, "data": registry.with_layout(config.data), "memory": memory})


def _without_unused(config: Config, registry: "Registry") -> tuple[Config, dict[str, str]]:
    """They go back to their defaults, so that they cannot act on a run whose identity leaves them out."""
    unused = unused_keys(flatten(config.model_dump()), registry.reads(config), config.joint)
    for key in unused:
        name, _, field = key.partition(".")
        config = config.model_copy(update={name: getattr(config, name).model_copy(update={field: DEFAULTS[key]})})
    if config.data.class_order == "per_seed":
        config = config.model_copy(update={"data": config.data.model_copy(update={"split_seed": config.seed})})
    return config, unused


def _section(tree: Tree, key: str) -> Any:
    section = tree.get(key, {})
    if not isinstance(section, dict):
        raise UserError(f"{key} is a section: use a preset with -c, or set its keys, as in {key}.KEY=VALUE.")
    return section


def _read_record(path: Path) -> Tree | None:
    run = Run(path.parent)
    return run.config_tree() if path.name == "config.yaml" and run.exists else None


def _in_its_folder(config: Config, stack: Stack) -> Config:
    """`-c RUN/config.yaml` goes on with that run, wherever its folder is now."""
    source = stack.sources.get("run_dir")
    if source is None or source.kind != "record" or config.run_dir:
        return config
    run = Run(Path(source.name).expanduser().resolve().parent)
    changes = differences(run.identity_as_today(config), experiment(config), shared_keys_only=True)
    # With other keys it asks for another run. With other code it asks for this one, and is refused.
    if all(key.startswith(CODE) for key in changes):
        return config.model_copy(update={"run_dir": run.path})
    stack.notes.append(f"This is not the run in {run.path}. {'; '.join(in_words(changes))}.")
    return config


def _as_its_run_began(config: Config, by_user: Collection[str] = ()) -> Config:
    run = next((Run(path) for path in (config.run_dir, config.history.run) if path and Run(path).exists), None)
    if run is None:
        return config
    if "data.keep_panoramas" in by_user and config.data.keep_panoramas != run.keeps_panoramas:
        raise UserError(
            f"data.keep_panoramas cannot change, since all encoders of {run.path} must read a file alike.\n"
            f"Leave it out, or start a new run from its encoder with model.weights={run.path}."
        )
    data = run.data_as_read(config.data).model_copy(update={"keep_panoramas": run.keeps_panoramas})
    return config.model_copy(update={"data": data})
