"""The names of a table's benchmarks and rows: whatever sets each apart from its presets and from the others."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ucl_dist.config.schema import DEFAULTS
from ucl_dist.config.usage import ANYTHING, unused_keys
from ucl_dist.experiments import lineage
from ucl_dist.experiments.identity import (
    CODE,
    FINGERPRINT,
    LINEAGE,
    PATCHES,
    SCORER,
    SUBSETS,
    Identity,
    benchmark_name,
    differences,
    superseded,
)
from ucl_dist.experiments.registry import TITLES, built_in_registry
from ucl_dist.reporting.groups import Group

# Groups stand side by side only if they agree on these: the data, the scoring, and the encoder's start.
SETTING = (
    *("data", "eval.", "scored on", "model.backbone", "model.pretrained", "model.weights"),
    *("stream.mode", "stream.order", "stream.per_task", "stream.blur", "stream.short", "stream.shuffle"),
)
# Rows name these wherever they differ, also if each is its method's preset.
SIZE = ("model.stem", "model.width", "model.blocks", "stream.epochs", "stream.batch", "train.precision")
NO_DEPARTURE = ("objective.name", "train.precision", "data.dataset", "stream.order")


def name_all(groups: list[Group]) -> None:
    for family in _families(groups, lambda group: benchmark_name(group.identity)):
        keys = sorted(key for key in _differing(family) if key.startswith(SETTING))
        for group in family:
            target = f" to {group.identity['scored on']}" if "scored on" in group.identity else ""
            group.benchmark = benchmark_name(group.identity) + target + _in_brackets(group, keys)
    for family in _families(groups, lambda group: group.benchmark):
        _name_rows(family)


def _name_rows(rows: list[Group]) -> None:
    departures = [_departures(row) for row in rows]
    sizes = {row.launch["size"] for row in rows}
    size = sizes.pop() if len(sizes) == 1 else None
    anyones = {key for row, own in zip(rows, departures, strict=True) for key in own if not _was_tuned(row, key)}
    differing = {key for key in _differing(rows) if key in anyones or key in SIZE or len(sizes) > 1}
    for same in _families(rows, lambda row: row.identity.method):  # presets' order or release may set these apart
        differing |= {
            key for key in _differing(same) if " " not in key and not any(_was_tuned(row, key) for row in same)
        }
    shared = sorted(key for key in set.intersection(*departures) if key.startswith(SETTING))
    rewritten = _with_several_sources(rows)
    keys = {}
    for row, own in zip(rows, departures, strict=True):
        row.setting = ", ".join([*([f"size {size}"] if size else []), *(_word(row, key) for key in shared)])
        row.method = "+".join(name for name in row.identity.method.split("+") if name not in row.idle)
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
                row.details = {key: _word(row, key) for key in _in_order(keys[id(row)] | own)}
                row.method += _in_brackets(row, _in_order(keys[id(row)] | own))


def _in_order(keys: set[str]) -> list[str]:
    return sorted(keys, key=lambda key: (key == LINEAGE, key))


def _was_tuned(row: Group, key: str) -> bool:
    """A table's notes give those."""
    return row.choice is not None and key in row.choice.varied


def _unused(identity: Identity) -> set[str]:
    """Return the keys that a run has no use for, such as the capacity of a memory that it lacks."""
    reads: set[str] = set()
    for one in identity.parts:
        part = built_in_registry().part(TITLES[one.kind], one.name) if one.is_released else None
        reads.update(ANYTHING if part is None or part.reads is None else part.reads)
    unused = set(unused_keys({**DEFAULTS, **identity}, reads, identity.is_joint))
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


def _departures(row: Group) -> set[str]:
    """Return the keys that the user set for it, and that it has a use for. A branch's lineage counts as one."""
    identity = row.identity
    skipped = [*NO_DEPARTURE, SCORER, *(["memory."] if not identity.has_memory else [])]
    later = [
        key
        for key in identity
        if key.startswith("eval.") and identity[key] != row.first_scoring.get(key, identity[key])
    ]
    keys = {key for key in (*row.launch["changes"], *later) if "." in key and " " not in key}
    own = {key for key in keys if identity.get(key, "on") != "on" and not key.startswith(tuple(skipped))}
    own -= set() if identity.get("model.weights_checksum") else {"model.weights_checksum"}
    return own | ({LINEAGE} if identity.lineage else set())


def _in_brackets(group: Group, keys: list[str]) -> str:
    return f" ({', '.join(_word(group, key) for key in keys)})" if keys else ""


def _word(group: Group, key: str) -> str:
    value: Any = group.identity.get(key)
    if key == "data.class_order" and value == "per_seed":
        return "a class order for each seed"
    if key == LINEAGE:
        return lineage.in_words(group.identity)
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
