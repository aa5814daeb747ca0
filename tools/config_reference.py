"""Prints docs/config.md from the schema, the registries and the presets: `make docs`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from ucl_dist.config.presets import PRESETS, kind, summary
from ucl_dist.config.schema import OPERATIONAL, Config
from ucl_dist.config.section import Section
from ucl_dist.experiments.registry import Registry

Row = tuple[str, ...]
KEYS = ("Key", "Default", "Meaning")

INTRODUCTION = """# Config reference

<!-- Written by tools/config_reference.py. Change the code, then run `make docs`. -->

A command takes presets and YAML files, each named with `-c`, and then keys as `key=value`. `ucl-dist configs` prints
what they add up to, and where each value came from:

```sh
ucl-dist configs -c cifar100_split -c barlow -c lump -c atd optimizer.lr=0.03 'views.area=[0.3,1]'
```

What you write overrides what a method or a benchmark sets. These are the levels, from the weakest to the strongest.
The order in which you name things matters only within a level.

1. The benchmark, with its usual method.
2. A run's own `config.yaml`, if you name one.
3. The objective's preset. It replaces the objective, the views and the optimiser. An online method's preset also
   replaces the memory and the steps for each batch.
4. The strategies' presets. They add up, and `finetune` clears those before it. Most online benchmarks include `replay`,
   so `-c cifar10_seq -c simsiam` replays unless you add `-c finetune`.
5. What the benchmark fixes for all methods, such as an equal budget. The run says what that overrides.
6. The preprocessing that starting weights bring.
7. Your YAML files.
8. A size, such as `debug`. It only ever lowers a value.
9. Keys on the command line, and then a sweep's.

Two benchmarks or two objectives are refused. So is a key that no run of the command uses, such as `optimizer.eta` with
SGD. Setting a strategy's option switches the strategy on, unless a `--grid` says where it is on.

A YAML file holds nested or dotted keys, and `include: [cifar10_seq, small]` names presets. `null` clears a key or
switches a strategy off. Paths may hold `~` and `$VARIABLES`, and are relative to the working folder.

The defaults below apply where no preset sets the key. Keys marked * are no part of a run's
[identity](results.md#a-runs-identity), and may change when it resumes.

## Presets

[Methods](methods.md) describes the methods' presets. These are the benchmarks and the sizes."""


def rows(model: type[BaseModel], prefix: str) -> Iterator[Row]:
    """Yield a key, its default and its meaning for each field. A section that comes twice is spelled out once."""
    listed = set()
    for name, field in model.model_fields.items():
        if field.description and isinstance(field.default, Section):
            yield f"`{prefix}{name}.*`", "", field.description
            if field.annotation not in listed:
                listed.add(field.annotation)
                yield from rows(type(field.default), f"{prefix}{name}.")
        elif field.description and not field.is_required():
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            meaning = field.description
            if not all(f"`{choice}`" in meaning for choice in choices):
                meaning += f" One of {names(choices)}."
            default = json.dumps(field.default).replace('"', "")
            mark = " *" if prefix + name in OPERATIONAL else ""
            yield f"`{prefix}{name}`{mark}", f"`{default}`", meaning


def objective_rows(registry: Registry) -> list[Row]:
    """Return one row for each option, which names all the objectives that have it."""
    owners = defaultdict(list)
    for name, objective in registry.objectives.items():
        for row in rows(objective.Options, "objective."):
            owners[row].append(name)
    return [(names(objectives), *row) for row, objectives in owners.items()]


def option_rows(registry: Registry, title: str, section: str) -> Iterator[Row]:
    """Yield the options of each part in one of the registry's tables. An augmentation is its own options."""
    for name in sorted(registry.names(title)):
        part = registry.find(title, name)
        yield from rows(getattr(part, "Options", part), f"{section}.{name}.")


def names(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def table(header: Row, body: Iterable[Row]) -> str:
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in (header, *body)]
    first, *rest = (f"| {' | '.join(row)} |" for row in cells)
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def reference() -> str:
    registry = Registry()
    presets = [(f"`{name}`", summary(name)) for one in ("benchmarks", "sizes") for name in PRESETS if kind(name) == one]
    parts = [INTRODUCTION, table(("Preset", "Is"), presets), "## The run", table(KEYS, rows(Config, ""))]
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            parts += [f"## {name}", table(KEYS, rows(type(field.default), f"{name}."))]
        if name == "memory":
            policies = [(f"`{name}`", str(policy.__doc__)) for name, policy in registry.policies.items()]
            parts.append(table(("`memory.policy`", "Does"), policies))
    parts += ["## objective", table(("`objective.name`", *KEYS), objective_rows(registry))]
    sections = {"STRATEGIES": "strategies", "AUGMENTATIONS": "views.augmentations", "PROTOCOLS": "eval.options"}
    for title, section in sections.items():
        parts += [f"## {section}", table(KEYS, option_rows(registry, title, section))]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(reference())
