"""The names of a table's benchmarks and rows: whatever sets each apart from its presets and from the others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any

from ucl_dist.config.presets import PRESETS, kind, own_keys, preset_layers
from ucl_dist.config.schema import DEFAULTS
from ucl_dist.config.text import flatten
from ucl_dist.config.usage import ANYTHING, PREDICTOR, unused_keys
from ucl_dist.experiments.identity import (
    CODE,
    FINGERPRINT,
    JOINT,
    PAPER,
    PATCHES,
    SCORER,
    Identity,
    benchmark_name,
    differences,
    experiment,
    method_name,
    scoring_keys,
    superseded,
)
from ucl_dist.experiments.loading import resolve
from ucl_dist.experiments.migrations import SUBSETS
from ucl_dist.experiments.registry import TITLES, built_in_registry
from ucl_dist.models import resnet
from ucl_dist.reporting.groups import Group
from ucl_dist.runtime.errors import UserError

# Groups stand side by side only if they agree on these: the data, the scoring, and the encoder's start.
SETTING = (
    *("data", "eval.", "scored on", "model.backbone", "model.pretrained", "model.weights"),
    *("stream.mode", "stream.order", "stream.per_task", "stream.blur", "stream.short", "stream.shuffle"),
)
# Rows name these wherever they differ, also if each is its method's preset.
SIZE = ("model.stem", "model.width", "model.blocks", "stream.epochs", "stream.batch", "train.precision")
NO_DEPARTURE = ("objective.name", "train.precision", "data.dataset", "stream.order")
SIZES = [None, *(name for name in PRESETS if kind(name) == "sizes")]


def name_all(groups: list[Group]) -> None:
    for family in _families(groups, lambda group: benchmark_name(group.identity)):
        keys = sorted(key for key in _differing(family) if key.startswith(SETTING))
        for group in family:
            target = f" to {group.identity['scored on']}" if "scored on" in group.identity else ""
            group.benchmark = benchmark_name(group.identity) + target + _in_brackets(group, keys)
    for family in _families(groups, lambda group: group.benchmark):
        _name_rows(family)


def _name_rows(rows: list[Group]) -> None:
    """They are compared with the presets at whichever size is nearest to them."""
    by_size = {size: [_departures(row, size) for row in rows] for size in SIZES}
    size = min(by_size, key=lambda size: sum(map(len, by_size[size])))
    departures = by_size[size]
    anyones = {key for row, own in zip(rows, departures, strict=True) for key in own if not _was_tuned(row, key)}
    differing = {key for key in _differing(rows) if key in anyones or key in SIZE}
    shared = sorted(key for key in set.intersection(*departures) if key.startswith(SETTING))
    rewritten = _with_several_sources(rows)
    keys = {}
    for row, own in zip(rows, departures, strict=True):
        row.setting = ", ".join([*([f"size {size}"] if size else []), *(_word(row, key) for key in shared)])
        row.method = "+".join(name for name in method_name(row.identity).split("+") if name not in row.idle)
        row.unused = _unused(row.identity)
        named = {key for key in (own | differing) - row.unused if not _was_tuned(row, key)}
        named |= {key for key, code in _unreleased(row).items() if key in rewritten or code.startswith("edited")}
        keys[id(row)] = {key for key in named if key in row.identity and not key.startswith(SETTING)}
    # Rows that would still share a name differ in their code, or in a strategy that did nothing.
    for family in _families(rows, lambda row: row.method + _in_brackets(row, sorted(keys[id(row)]))):
        for row in family:
            marks = superseded(row.identity)
            row.method += f" [superseded: {', '.join(marks)}]" if marks else ""
        for alike in _families(family, lambda row: row.method):
            differing = _differing(alike)
            for row in alike:
                own = {key for key in differing if key in row.identity and not (row.idle and key.startswith(CODE))}
                row.stem = row.method
                row.details = {key: _word(row, key) for key in sorted(keys[id(row)] | own)}
                row.method += _in_brackets(row, sorted(keys[id(row)] | own))


def _was_tuned(row: Group, key: str) -> bool:
    """A table's notes give those."""
    return row.choice is not None and key in row.choice.varied


def _unused(identity: Identity) -> set[str]:
    """Return the keys that a run has no use for, such as the capacity of a memory that it lacks."""
    reads: set[str] = set()
    for key, code in identity.items():
        if key.startswith(CODE) and key != PATCHES:
            word, _, name = key.removeprefix(CODE).rpartition(" ")
            part = built_in_registry().part(TITLES[word], name) if code.startswith("revision") else None
            reads.update(ANYTHING if part is None or part.reads is None else part.reads)
    unused = set(unused_keys({**DEFAULTS, **identity}, reads, identity[JOINT]))
    return unused | ({"memory.momentum", "memory.views"} if identity["memory.policy"] == "none" else set())


def _unreleased(row: Group) -> dict[str, str]:
    """Return the code of each of its parts that is a plug-in's, or has been edited."""
    return {key: code for key, code in row.identity.items() if key.startswith(CODE) and not code.startswith("revision")}


def _with_several_sources(rows: list[Group]) -> set[str]:
    """Return the parts whose code is not the same in all the rows that have them. Patches always count."""
    sources = {(key, code) for row in rows for key, code in row.identity.items() if key.startswith(CODE)}
    return {PATCHES, *(key for key, count in Counter(key for key, _ in sources).items() if count > 1)}


def _families(groups: Iterable[Group], key: Callable[[Group], str]) -> list[list[Group]]:
    families = defaultdict(list)
    for group in groups:
        families[key(group)].append(group)
    return list(families.values())


def _differing(family: list[Group]) -> set[str]:
    return {key for other in family for key in differences(family[0].identity, other.identity)}


def _departures(row: Group, size: str | None) -> set[str]:
    """The config keys in which it is not its benchmark's and its method's presets at that size."""
    identity = row.identity
    methods = [name for name in method_name(identity).split("+") if name in PRESETS]
    paper = identity.get(PAPER)
    if paper:  # on another dataset, it departs from the paper's first benchmark
        benchmark = next(name for name in (benchmark_name(identity), f"cifar100_{paper}") if name in PRESETS)
    else:
        benchmark = _benchmark_preset(identity["data.dataset"], identity["stream.mode"])
    keys = () if paper else (f"stream.mode={identity['stream.mode']}",)
    # A strategy may bring an objective's preset of its own, and another strategy.
    choices = [methods, methods[1:], methods[:2], methods[1:2]] if any(map(_brings_more, methods[1:])) else [methods]
    found = []
    for chosen in choices:
        presets = (benchmark, *chosen, *([size] if size else []))
        # A method suits itself to a size that the user sets, and not to one that a size preset leaves.
        plain = _changed(identity, presets, keys)
        sized = _changed(identity, presets, (*keys, f"data.size={identity['data.size']}"))
        found += [plain, sized | (plain & {"data.size"})]
    skipped = [*NO_DEPARTURE, SCORER]
    if _unreleased(row):  # a plug-in's objective may have no use for the layers that the benchmark's has
        skipped += [key for key in PREDICTOR if identity.get(key) is None]
    skipped += ["memory."] if identity["memory.policy"] == "none" else []
    if identity["model.backbone"] != DEFAULTS["model.backbone"]:  # which has no use for the ResNet's keys
        skipped += [key for key in resnet.KEYS if identity[key] == DEFAULTS[key]]
    skipped += ["views.mean", "views.std"] if row.baseline == "pretrained" else []

    def counts(key: str) -> bool:
        is_key = "." in key and " " not in key and identity.get(key, "on") != "on"
        return is_key and not key.startswith(tuple(skipped))

    return min((set(filter(counts, own)) for own in found), key=len)


def _brings_more(preset: str) -> bool:
    return bool(own_keys(preset).keys() & {"goes_with", "include"})


@cache
def _benchmark_preset(dataset: str, mode: str) -> str:
    layers = {name: preset_layers(name)[-1].keys for name in PRESETS if kind(name) == "benchmarks"}
    own = {name: keys for name, keys in layers.items() if keys.get("data", {}).get("dataset") == dataset}
    own = {name: keys for name, keys in own.items() if name.endswith(("_seq", "_split", "quickstart"))}
    if not own:
        return _benchmark_preset(DEFAULTS["data.dataset"], mode)
    return min(own, key=lambda name: own[name]["stream"]["mode"] != mode)


def _changed(identity: Identity, presets: tuple[str, ...], overrides: tuple[str, ...]) -> set[str]:
    """A run may keep a preset's key that the presets alone have no use for, as one with a plug-in does."""
    used, written = _preset(presets, overrides)
    return {key for key, (_, value) in differences(used, identity).items() if written.get(key, ...) != value}


@cache
def _preset(presets: tuple[str, ...], overrides: tuple[str, ...]) -> tuple[Identity, Identity]:
    """Return the presets' identity, and their keys as written. Presets that need the user's keys are left out."""
    for count in range(len(presets), 0, -1):
        with suppress(UserError):
            resolved = resolve(presets[:count], overrides)
            written = flatten(resolved.written.model_dump(mode="json"))
            return {**experiment(resolved.config), **scoring_keys(resolved.config)}, written
    return {}, {}


def _in_brackets(group: Group, keys: list[str]) -> str:
    return f" ({', '.join(_word(group, key) for key in keys)})" if keys else ""


def _word(group: Group, key: str) -> str:
    value: Any = group.identity.get(key)
    if key == "data.class_order" and value == "per_seed":
        return "a class order for each seed"
    if key == SUBSETS:
        return f"subsets {value or 'drawn by class'}"
    if key == FINGERPRINT:
        return f"data {group.dataset} {value[:8]}"
    if key.endswith(SCORER):
        return "today's scoring" if value else "an earlier release's scoring"
    if key.endswith("fingerprint"):
        value = value[:8]
    elif key.startswith(CODE) and value:
        return f"{key.rpartition(' ')[2]} {value[:13]}"
    elif key.removeprefix("strategies.") in group.idle:
        return f"{key.removeprefix('strategies.')} never acted"
    return f"{key}={value}"
