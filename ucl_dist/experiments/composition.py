"""Which objectives, strategies and memory policies go together."""

from collections.abc import Iterator
from itertools import permutations
from typing import TYPE_CHECKING

from ucl_dist.config import Config, Options
from ucl_dist.engine.hooks import Hooks
from ucl_dist.objectives.objective import Objective
from ucl_dist.runtime.errors import UserError
from ucl_dist.strategies.distillation import Distillation

if TYPE_CHECKING:
    from ucl_dist.experiments.registry import Registry

# A method with the first flag cannot run beside one that has the second as a flag or as an option.
CLASHES = {
    ("copies_backbone", "grows_backbone"): "it follows one backbone, and {} adds one a task",
    ("needs_stream_rows", "memory_only"): "it works on the arriving images, and {} trains on the memory only",
    ("stores_features", "mixes_images"): "it stores an image's features, and {} shows the encoder only mixtures",
    ("stores_features", "grows_backbone"): "under {}, a stored feature is of another column",
    ("replays", "replays"): "it replays already, so drop {}",
    ("fills_memory", "fills_memory"): "it fills the memory itself, so drop {}",
}


def check_methods(config: Config, registry: "Registry") -> None:
    """Refuse a composition that makes no sense."""
    objective = registry.objectives[config.objective.name]
    methods: list[tuple[str, type[Hooks], Options]] = [(config.objective.name, objective, config.objective)]
    methods += [(name, registry.strategies[name], options) for name, options in config.strategies.items()]
    for name, method, _ in methods:
        if reason := method.refusal(config, objective):
            raise UserError(f"Cannot use {name}: {reason}.")
    for (name, method, _), (other_name, other, options) in permutations(methods, 2):
        for trait, reason in _excluded_by(method):
            if getattr(other, trait, False) or getattr(options, trait, False):
                raise UserError(f"Cannot use {name}: {reason.replace('{}', other_name)}.")
    if config.memory.policy != "none":
        _check_memory(config, registry)


def cautions(config: Config, registry: "Registry") -> list[str]:
    """Return what a plug-in's objective leaves to a default that may not suit it."""
    name = config.objective.name
    parents = registry.objectives[name].__mro__
    has_no_shipped_parent = registry.plugin_of("OBJECTIVES", name) and not registry.shipped_parent("OBJECTIVES", name)
    has_own = any(vars(one).keys() & {"distill", "distance"} for one in parents if one is not Objective)
    return [
        f"{strategy} distils with 2 - 2 cos, since the objective {name} defines no `distill` of its own."
        for strategy in config.strategies
        if has_no_shipped_parent and not has_own and issubclass(registry.strategies[strategy], Distillation)
    ]


def _excluded_by(method: type[Hooks]) -> Iterator[tuple[str, str]]:
    for parent in method.__mro__:
        yield from vars(parent).get("excludes", {}).items()
    yield from ((trait, reason) for (flag, trait), reason in CLASHES.items() if getattr(method, flag))


def _check_memory(config: Config, registry: "Registry") -> None:
    name = config.memory.policy
    policy = registry.find("POLICIES", name)
    strategies = {word: registry.strategies[word] for word in config.strategies}
    if policy.needs_tasks and not config.knows_tasks:
        raise UserError(f"memory.policy={name} needs task boundaries, which only offline streams have.")
    if not any(strategy.needs_memory for strategy in strategies.values()):
        replaying = next(word for word, strategy in registry.strategies.items() if strategy.replays)
        raise UserError(f"memory.policy is set, and no strategy uses the memory. Add one, such as -c {replaying}.")
    fillers = [word for word, strategy in strategies.items() if strategy.fills_memory]
    if fillers and not policy.needs_filling:
        passive = next(word for word, other in registry.policies.items() if other.needs_filling)
        raise UserError(f"Cannot use {fillers[0]}: it fills the memory itself, so it needs memory.policy={passive}.")
    # A strategy that does not say what it reads may do anything, such as fill the memory.
    may_fill = any(registry.promise(strategy, "reads") is None for strategy in strategies.values())
    if policy.needs_filling and not fillers and not may_fill:
        filling = next(word for word, strategy in registry.strategies.items() if strategy.fills_memory)
        raise UserError(f"memory.policy={name} needs a strategy that fills the memory, such as -c {filling}.")
