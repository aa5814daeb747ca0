"""Methods, benchmarks and protocols under their published names, and a user's file that renames and orders them."""

import logging
import re
from collections import Counter
from functools import cache
from pathlib import Path

from ucl_dist.config.presets import PRESETS, own_keys, preset_layers
from ucl_dist.config.text import flatten, parse_tree
from ucl_dist.experiments.identity import Identity
from ucl_dist.reporting.groups import Group, by_benchmark
from ucl_dist.reporting.short_names import shorten
from ucl_dist.runtime.errors import UserError, listing
from ucl_dist.runtime.storage import read_text

log = logging.getLogger(__name__)

DATASETS = {
    **{"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "core50": "CORe50", "domainnet": "DomainNet"},
    **{"imagenet100": "ImageNet-100", "imagenet1k": "ImageNet-1k", "tinyimagenet": "Tiny-ImageNet"},
}
STREAMS = {"seq": "Seq-{}", "split": "Split {}", "cassle": "{}", "budget": "Online {}", "cmp": "CMP's Split {}"}
VARIANTS = {"data": ", data-incremental", "bl": ", blurred", "im": ", imbalanced", "iid": ", i.i.d."}
PROTOCOLS = {"all_classes": "all-class", "seen_classes": "seen-class", "within_task": "within-task"}
PROTOCOLS["cassle_linear"] = "CaSSLe's linear"


def entitle(groups: list[Group]) -> None:
    """A plug-in keeps its own name."""
    variants: dict[str, int] = {}
    for rows in by_benchmark(groups):
        for row, brackets in zip(rows, shorten(rows, variants), strict=True):
            name, marks = _split(row.stem)
            row.label = row.stem + brackets
            row.title = _of_method(name, row.identity) + marks + brackets
            name, rest = _split(row.benchmark)
            row.benchmark_title = _of_benchmark(name) + rest
    repeated = set(_repeated(groups))  # a plug-in may go by a published name
    for group in groups:
        if (group.title, group.benchmark) in repeated:
            group.title = group.label = group.method


def in_published_words(text: str) -> str:
    return re.sub("|".join(PROTOCOLS), lambda found: PROTOCOLS[found[0]], text)


def arranged(groups: list[Group], file: Path) -> list[Group]:
    """Each line of the file is `NAME: TITLE`, for a row or a benchmark.

    Those that it names come first, in its order.

    A name is the CSV's or the console's, or lacks the brackets, which then stay.
    Without a title, the published one stays.
    """
    lines = parse_tree(read_text(file), str(file))
    if not all(title is None or isinstance(title, str) for title in lines.values()):
        raise UserError(f"In {file}, each line must be NAME: TITLE. Put quotes round a title with : or [ in it.")
    places = {name: place for place, name in enumerate(lines)}
    used = set()

    def look_up(name: str, title: str, label: str = "") -> tuple[int, str]:
        brackets = title[found.start() :] if (found := re.search(r" [(\[]| to ", title)) else ""
        for key, rest in (name, ""), (label or name, ""), (_split(name)[0], brackets):
            if key in lines:
                used.add(key)
                return places[key], lines[key] + rest if lines[key] else title
        return len(lines), title

    for group in groups:
        _, group.benchmark_title = look_up(group.benchmark, group.benchmark_title)
        group.place, group.title = look_up(group.method, group.title, group.label)
    if lines.keys() - used:
        names = listing(dict.fromkeys(group.label for group in groups), 20)
        log.warning("%s names %s, which no row is. The rows are: %s", file, listing(sorted(lines.keys() - used)), names)
    for title, benchmark in _repeated(groups):
        raise UserError(f"{file} gives two rows of {benchmark} the title {title}.")
    return sorted(groups, key=lambda group: (look_up(group.benchmark, "")[0], group.benchmark, group.place))


def _repeated(groups: list[Group]) -> list[tuple[str, str]]:
    counts = Counter((group.title, group.benchmark) for group in groups)
    return [pair for pair, count in counts.items() if count > 1]


def _split(name: str) -> tuple[str, str]:
    """Return the presets' names, and whatever follows them."""
    head, space, rest = name.partition(" ")
    return head, space + rest


def _of_method(name: str, identity: Identity) -> str:
    """A strategy that another part's preset brings is in that one's name already."""
    plugins = {part.name for part in identity.parts if not part.is_released}
    parts = name.split("+")
    built_in = [part for part in parts if part in PRESETS and part not in plugins]
    brought = {other for part in built_in for other in _strategies_in(part) if other != part}
    titles = [own_keys(part).get("title", part) if part in built_in else part for part in parts if part not in brought]
    is_bare = parts[0] in built_in and _strategies_in(parts[0]) and not identity.has_memory
    return " + ".join(titles) + (" without replay" if is_bare else "")


@cache
def _strategies_in(preset: str) -> set[str]:
    """Return the strategies that a preset switches on, under any condition."""
    keys = [f".{key}" for layer in preset_layers(preset) for key in flatten(layer.keys)]
    return {name for key in keys for name in re.findall(r"\.strategies\.(\w+)", key)}


def _of_benchmark(name: str) -> str:
    dataset, _, rest = name.partition("_")
    stream, *variants = rest.split("_")
    if dataset not in DATASETS or stream not in STREAMS:
        return name
    return STREAMS[stream].format(DATASETS[dataset]) + "".join(
        VARIANTS.get(variant, f" {variant}") for variant in variants
    )
