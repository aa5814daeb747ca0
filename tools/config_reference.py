"""Prints docs/config.md from the schema, the registries and the presets: `make docs`."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from ucl_dist.config.presets import PRESETS, kind, summary
from ucl_dist.config.schema import OPERATIONAL, Config
from ucl_dist.config.section import Section
from ucl_dist.experiments.registry import Registry

INTRODUCTION = """# Config reference

<!-- Written by tools/config_reference.py. Change the code, then run `make docs`. -->

A config is presets or YAML files, each named with `-c`, and then `key=value` overrides.

```sh
ucl-dist configs -c cifar100_split -c barlow -c lump -c atd optimizer.lr=0.03 'views.area=[0.3,1]'
```

prints what they add up to, and where each value came from. There are six levels, from the weakest to the strongest.
The order in which you name things matters only within a level.

1. The benchmark, with its usual method; or a run's own `config.yaml`.
2. The objective's preset. It replaces the objective, the views and the optimiser. An online method's (`mcc`,
   `mcc_loo`, `mcc_cla`, `emp_ssl`, `minred`, `scale`) also replaces the memory and the steps for each batch.
3. The strategies' presets. They add up, and `finetune` clears those before it. Alone, an online benchmark runs
   `mcc`, which includes `replay`; so `-c cifar10_seq -c simsiam` rehearses, and with `-c finetune` it does not.
   CaSSLe's and the equal-budget benchmarks then put back what they fix for all methods, such as the budget.
4. Your files, of which the later wins.
5. A size, such as `debug`. It only ever lowers a value, and says so if a file of yours had set it.
6. The overrides, and then a sweep's.

Two benchmarks or two objectives are refused. So is a key that you change and that no run of the command uses, such
as `optimizer.eta` with SGD. Setting a strategy's option switches the strategy on, unless a `--grid` chooses
where it is on: `strategies.si.weight=1 --grid finetune si` has SI in one cell.

A YAML file holds nested or dotted keys. `include: [cifar10_seq, small]` is the same as naming those with `-c`.
`null` clears a key or switches a strategy off. A file's paths may hold `~` and `$VARIABLES`. Relative ones, in
`include` too, are relative to the working folder.

Defaults below are the schema's; a benchmark's preset changes many. Keys marked * say where and how a run
executes. They are no part of its [identity](results.md#a-runs-identity),
and may change when it resumes.
"""


def table(model: type[BaseModel], prefix: str) -> Iterator[str]:
    listed = set()
    for name, field in model.model_fields.items():
        if field.description and isinstance(field.default, Section):
            yield f"| `{prefix}{name}.*` | | {field.description} |"
            if field.annotation not in listed:
                listed.add(field.annotation)
                yield from table(type(field.default), f"{prefix}{name}.")
        elif field.description and not field.is_required():
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            meaning = " ".join(field.description.split())
            if not all(f"`{choice}`" in meaning for choice in choices):
                meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
            default = json.dumps(field.default).replace('"', "")
            mark = " *" if prefix + name in OPERATIONAL else ""
            yield f"| `{prefix}{name}`{mark} | `{default}` | {meaning} |"


def reference() -> str:
    registry = Registry()
    lines = [INTRODUCTION, "## Presets"]
    header = ["", "| Key | Default | Meaning |", "|---|---|---|"]
    for section in ("benchmarks", "methods", "sizes"):
        lines += ["", f"| {section.capitalize()} | |", "|---|---|"]
        lines += [f"| `{name}` | {summary(name)} |" for name in PRESETS if kind(name) == section]
    lines += ["", "## The run", *header, *table(Config, "")]
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            lines += ["", f"## {name}", *header, *table(type(field.default), f"{name}.")]
    lines += ["", "## Memory policies", "", "| `memory.policy` | |", "|---|---|"]
    lines += [f"| `{name}` | {policy.__doc__} |" for name, policy in registry.policies.items()]
    lines += [
        "",
        "## objective",
        "",
        f"`objective.name` is one of {', '.join(f'`{name}`' for name in registry.objectives)}.",
    ]
    for name, objective in registry.objectives.items():
        rows = list(table(objective.Options, "objective."))
        if rows:
            lines += ["", f"| Key, for `{name}` | Default | Meaning |", header[2], *rows]
    lines += ["", "## strategies", *header]
    lines += [
        row for name, strategy in registry.strategies.items() for row in table(strategy.Options, f"strategies.{name}.")
    ]
    lines += ["", "## views.augmentations", *header]
    for name in sorted(registry.names("AUGMENTATIONS")):
        lines += table(registry.find("AUGMENTATIONS", name), f"views.augmentations.{name}.")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())
