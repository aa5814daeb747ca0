"""A run's parts by name: those that ucl-dist comes with, and those in a user's plug-ins."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import create_model

from ucl_dist.config import Config, Options
from ucl_dist.config.data import Data
from ucl_dist.config.schema import Model, ObjectiveOptions, Stream
from ucl_dist.config.text import Tree
from ucl_dist.config.usage import ANYTHING
from ucl_dist.config.validation import validated
from ucl_dist.config.views import ViewKeys, Views
from ucl_dist.data import orders
from ucl_dist.data.sources.catalog import Layout
from ucl_dist.data.views.augmentation import Augmentation
from ucl_dist.engine.memory import Policy
from ucl_dist.evaluation.protocols.protocol import Protocol
from ucl_dist.evaluation.records import is_reserved
from ucl_dist.experiments import built_in_code
from ucl_dist.experiments.composition import cautions, check_methods
from ucl_dist.experiments.patches import Patch, in_force
from ucl_dist.experiments.plugin_presets import SECTIONS
from ucl_dist.experiments.plugins import Plugin
from ucl_dist.models.backbones import Backbone
from ucl_dist.objectives.objective import Objective
from ucl_dist.runtime.discovery import modules_in
from ucl_dist.runtime.errors import UserError, unknown
from ucl_dist.runtime.storage import digest
from ucl_dist.strategies.strategy import Strategy

PACKAGES = (
    "objectives",
    "strategies",
    "policies",
    "augmentations",
    "models",
    "data.sources.layouts",
    "evaluation.protocols",
)
# The dicts that a file may define: what each holds, and its name in messages.
TABLES: dict[str, tuple[type, str]] = {
    "OBJECTIVES": (Objective, "objective"),
    "STRATEGIES": (Strategy, "strategy"),
    "POLICIES": (Policy, "memory policy"),
    "AUGMENTATIONS": (Augmentation, "augmentation"),
    "ORDERS": (orders.Order, "stream order"),
    "BACKBONES": (Backbone, "backbone"),
    "DATASETS": (Layout, "dataset"),
    "PROTOCOLS": (Protocol, "protocol"),
}
TITLES = {word: title for title, (_, word) in TABLES.items()}


class Registry:
    """Holds a table of each kind of part, and knows which code each part is."""

    def __init__(self, plugins: Sequence[Path] = ()) -> None:
        self._tables: dict[str, dict[str, Any]] = {title: {} for title in TABLES}
        self._plugins: dict[tuple[str, str], Plugin] = {}  # by table and name
        self._modules: dict[tuple[str, str], str] = {}  # the name of the module that lists each part
        self.presets: dict[str, Tree] = {}  # those of the plug-ins
        for module in _built_in():
            self._add(module, None)
        for plugin in map(Plugin, plugins):
            module = plugin.load()
            if not {*TABLES, "PRESETS"} & vars(module).keys():
                raise UserError(f"The plug-in {plugin.path} defines none of {', '.join(TABLES)} and PRESETS.")
            self._add(module, plugin)
            self._add_presets(module)
        self.objectives: dict[str, type[Objective]] = self._tables["OBJECTIVES"]
        self.policies: dict[str, type[Policy]] = self._tables["POLICIES"]
        self.backbones: dict[str, Backbone] = self._tables["BACKBONES"]
        self.datasets: dict[str, Layout] = self._tables["DATASETS"]
        in_order = sorted(self._tables["STRATEGIES"].items(), key=lambda item: item[1].order)
        self.strategies: dict[str, type[Strategy]] = dict(in_order)

    def _add(self, module: ModuleType, plugin: Plugin | None) -> None:
        for title, (base, _) in TABLES.items():
            table = self._tables[title]
            for name, part in vars(module).get(title, {}).items():
                is_word = isinstance(name, str) and name.removesuffix("/" if base is Backbone else "").isidentifier()
                # A plug-in may take a built-in name, so that a new release never breaks it.
                is_taken = (title, name) in self._plugins if plugin else name in table
                is_taken |= base is orders.Order and name in table  # other keys go by those names
                is_taken |= base is Protocol and plugin is not None and (name == "knn" or is_reserved(name))
                if is_taken or name == "none" or not is_word:
                    raise UserError(f"{module.__file__}: the name '{name}' in {title} is taken, or is not one word.")
                table[name] = _as_part(part, base, f"{module.__file__}: '{name}' in {title}")
                self._modules[title, name] = module.__name__
                if plugin:
                    self._plugins[title, name] = plugin

    def _add_presets(self, module: ModuleType) -> None:
        for name, keys in vars(module).get("PRESETS", {}).items():
            if name in self.presets or not (isinstance(name, str) and name.isidentifier() and isinstance(keys, dict)):
                raise UserError(f"{module.__file__}: '{name}' in PRESETS is taken, is not one word, or is no dict.")
            self.presets[name] = keys

    @property
    def own_presets(self) -> list[str]:
        """Return the names of all presets that the plug-ins bring."""
        return [*self.presets, *(name for title, name in self._plugins if title in SECTIONS)]

    def shipped_parent(self, title: str, name: str) -> str | None:
        """Return the name of the nearest built-in part that a plug-in's inherits from."""
        shipped = {part: word for module in _built_in() for word, part in vars(module).get(title, {}).items()}
        return next((shipped[parent] for parent in self.find(title, name).__mro__ if parent in shipped), None)

    def promise(self, part: Any, name: str) -> Any:
        """Return a part's `reads` or `leaves_projector_alone`, as far as it can be relied on.

        Both say what some code does not do. So code that was not released is taken to do all, unless it says otherwise.
        """
        if not isinstance(part, type) or built_in_code.file_of(part.__module__) in built_in_code.released():
            return getattr(part, name)
        return vars(part).get(name)

    def find(self, title: str, name: str) -> Any:
        """A backbone's name may be a family's, such as `timm/`, followed by a member's."""
        table = self._tables[title]
        if _entry(name) not in table:
            error = unknown(TABLES[title][1], name, [known for known in table if "/" not in known])
            families = " or ".join(
                f"{known}{name}"
                for known in table
                if "/" in known and not table[known].names_weights and known != "transformers/"
            )
            raise (
                UserError(f"{error} Others are named as in {families}, or by a hub name or a folder.")
                if families
                else error
            )
        return table[_entry(name)]

    def backbone(self, spec: Model) -> Backbone:
        backbone: Backbone = self.find("BACKBONES", spec.backbone)
        backbone.check(spec)
        if spec.args and "model.args" not in (backbone.reads or ["model.args"]):
            raise UserError(f"model.args would change nothing: {spec.backbone} takes none. Leave it out.")
        return backbone

    def with_layout(self, data: Data) -> Data:
        """Return a copy that knows how to read itself."""
        layout: Layout = self.find("DATASETS", data.dataset)
        for feature in data.special_features:
            if feature not in layout.offers:
                offering = [name for name, other in self.datasets.items() if feature in other.offers]
                raise UserError(f"data.{feature} is for data.dataset={' or '.join(offering)}, not {data.dataset}.")
        data = data.model_copy()
        data._layout = layout
        return data

    def with_augmentations(self, views: Views) -> Views:
        """Return a copy in which each augmentation stands in the place of its options. None switches one off."""

        def built(keys: ViewKeys, prefix: str) -> dict[str, Augmentation | None]:
            parts = {name: self.find("AUGMENTATIONS", name) for name in sorted(keys.augmentations)}
            own = keys.augmentations
            return {
                name: None if own[name] is None else validated(part, own[name], f"{prefix}.augmentations.{name}.")
                for name, part in parts.items()
            }

        groups = {
            name: group.model_copy(update={"augmentations": built(group, f"views.groups.{name}")})
            for name, group in views.groups.items()
            if group.augmentations
        }
        first = {name: part for name, part in built(views, "views").items() if part is not None}
        return views.model_copy(update={"augmentations": first, "groups": {**views.groups, **groups}})

    def with_order(self, stream: Stream) -> Stream:
        """Return a copy in which a plug-in's order stands in the place of its options."""
        order = validated(self.find("ORDERS", stream.order), stream.options or {}, "stream.options.")
        return stream.model_copy(update={"options": order if self.plugin_of("ORDERS", stream.order) else {}})

    def options(self, title: str, name: str) -> type[Options]:
        options = self.find(title, name).Options
        return _with_name(options) if title == "OBJECTIVES" else options

    def policy(self, config: Config) -> Policy | None:
        if config.memory.policy == "none":
            validated(Options, config.memory.options, "memory.options.")
            return None
        kind = self.find("POLICIES", config.memory.policy)
        return kind(validated(kind.Options, config.memory.options, "memory.options."))

    def protocols(self, config: Config) -> dict[str, Protocol]:
        """Return those that score the run, by name. kNN is the last."""
        objective = self.objectives.get(config.objective.name, Objective)
        protocols = {}
        for name in (*config.eval.further, "knn"):
            kind = self.find("PROTOCOLS", name)
            options = validated(kind.Options, config.eval.options.get(name, {}), f"eval.options.{name}.")
            protocols[name] = kind(options, objective)
        return protocols

    def in_use(self, config: Config) -> list[tuple[str, str]]:
        """Return the table and the name of each part that acts on the weights."""
        used = [("BACKBONES", _entry(config.model.backbone)), ("OBJECTIVES", config.objective.name)]
        used += [("STRATEGIES", name) for name in config.strategies]
        used += [("AUGMENTATIONS", name) for name in config.views.augmentation_names]
        used += [("ORDERS", config.stream.order)] if self.plugin_of("ORDERS", config.stream.order) else []
        return used if config.memory.policy == "none" else [*used, ("POLICIES", config.memory.policy)]

    def reads(self, config: Config) -> set[str]:
        """Return the keys of `usage.READ_BY_PARTS`, and any others, that this run's parts read."""
        parts = [self.find(*part) for part in (*self.in_use(config), ("DATASETS", config.data.dataset))]
        declared = [self.promise(part, "reads") for part in parts]
        declared += [("eval.crop", "eval.bank_per_class")] if config.update.enabled else []  # the map and the gate do
        return {key for keys in declared for key in (ANYTHING if keys is None else keys)}

    def code(self, title: str, name: str) -> str:
        """Say which code a part is: `revision N` as released, `edited HASH` if changed since, else `source HASH`."""
        files = self.files(title, name)
        edits = built_in_code.edits(files)
        plugin = self.plugin_of(title, name)
        is_released = built_in_code.file_of(self._modules[title, name]) in built_in_code.released()
        if is_released:
            revision = self.find(title, name).revision
            return f"edited {digest([revision, edits])[:12]}" if edits else f"revision {revision}"
        own = plugin.code_digest if plugin else ""
        corrections = built_in_code.corrections(files)
        return f"source {(digest([own, edits, corrections]) if edits or corrections else own)[:12]}"

    def files(self, title: str, name: str) -> list[str]:
        """Return the package's files of methods and models that a part lies in, inherits from or imports."""
        parents = [parent.__module__ for parent in getattr(self.find(title, name), "__mro__", ())]
        plugin = self.plugin_of(title, name)
        imported = plugin.package_imports if plugin else []
        return built_in_code.files_behind([self._modules[title, name], *parents, *imported])

    def part(self, title: str, name: str) -> Any:
        """Return a stored run's part, or None if the run came from a source tree with parts of its own."""
        return self._tables[title].get(name)

    def names(self, title: str) -> set[str]:
        return set(self._tables[title])

    def patches(self, config: Config) -> list[Patch]:
        """Return the plug-ins' changes to the package, except those of a plug-in that a part in use comes from."""
        in_use = {self._plugins[part].code_digest for part in self.in_use(config) if part in self._plugins}
        return [patch for patch in in_force() if patch.code_digest not in in_use]

    def plugin_of(self, title: str, name: str) -> Plugin | None:
        return self._plugins.get((title, name))

    def replaced(self, config: Config) -> list[str]:
        """The built-in parts in use whose names plug-ins have taken."""
        own = [part for part in self.in_use(config) if part in self._plugins]
        return [name for title, name in own if any(name in vars(module).get(title, {}) for module in _built_in())]

    def cautions(self, config: Config) -> list[str]:
        return cautions(config, self)

    def check(self, config: Config) -> None:
        """Refuse a composition that makes no sense."""
        self.backbone(config.model)
        self.protocols(config)
        self.policy(config)
        check_methods(config, self)


def tables_of(classes: Iterable[type]) -> dict[str, dict[str, type]]:
    """Sort classes into the tables of a plug-in. `MyDER` gets the name `my_der`."""
    tables: dict[str, dict[str, type]] = {}
    for part in classes:
        title = next((title for title, (base, _) in TABLES.items() if issubclass(part, base)), None)
        if title is None:
            raise UserError(f"{part.__name__} is no subclass of Objective, of Strategy or of another kind of part.")
        tables.setdefault(title, {})[re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", part.__name__).lower()] = part
    return tables


@cache
def built_in_registry() -> Registry:
    """Return one registry without plug-ins, for those who ask about many runs."""
    return Registry()


def _entry(name: str) -> str:
    return "".join(name.partition("/")[:2])


def _as_part(part: Any, base: type, where: str) -> Any:
    """A backbone and a dataset may be plain functions."""
    if base in (Backbone, Layout):
        if not isinstance(part, base) and not callable(part):
            raise UserError(f"{where} must be a function.")
        return part if isinstance(part, base) else base(part)
    if not (isinstance(part, type) and issubclass(part, base)):
        raise UserError(f"{where} must be a subclass of {base.__name__}.")
    return part


@cache
def _built_in() -> list[ModuleType]:
    return [orders, *(module for package in PACKAGES for module in modules_in(f"ucl_dist.{package}"))]


@cache
def _with_name(options: type[Options]) -> type[Options]:
    """An objective's section also holds its name, which its own options need not declare."""
    if issubclass(options, ObjectiveOptions):
        return options
    return create_model(
        options.__name__, __base__=(ObjectiveOptions, options) if options is Options else (options, ObjectiveOptions)
    )
