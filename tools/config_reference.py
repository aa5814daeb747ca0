"""Prints docs/config.md from the schema, the registries and the presets: `make docs`."""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic import BaseModel

from ucl_dist.config.presets import PRESETS, kind, summary
from ucl_dist.config.schema import OPERATIONAL, Config, Section
from ucl_dist.registry import OBJECTIVES, STRATEGIES

INTRODUCTION = """# Config reference

<!-- Written by tools/config_reference.py. Change the code, then run `make docs`. -->

A config is presets or YAML files, each named with `-c`, and then `key=value` overrides.

```sh
ucl-dist configs -c cifar100_split -c barlow -c lump -c atd optimizer.lr=0.03 'views.area=[0.3,1]'
```

prints what they add up to. The rules:

- Later ones override earlier ones. The benchmark goes first, sizes go after the other presets, and
  overrides go last. A size only ever lowers a value.
- An objective's preset replaces the objective, the views and the optimiser. An online method's (`mcc`,
  `mcc_loo`, `emp_ssl`, `minred`, `scale`) also replaces the memory and the steps for each batch.
- Strategies add up, and `finetune` clears them. Alone, an online benchmark runs `mcc`, which includes
  `replay`; so `-c cifar10_seq -c simsiam` rehearses, and `-c cifar10_seq -c simsiam -c finetune` does not.
- A YAML file holds nested or dotted keys, and may start from presets with `include: [cifar10_seq, small]`.
  Relative paths are relative to the working folder. `null` clears a key or switches a strategy off.

Defaults below are the schema's; a benchmark's preset changes many. Keys marked * say where and how a run
executes. They are no part of its identity, and may change when it resumes.
"""


def table(model: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in model.model_fields.items():
        if field.description and not field.is_required():
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            meaning = " ".join(field.description.split())
            if not all(f"`{choice}`" in meaning for choice in choices):
                meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
            default, mark = json.dumps(field.default).replace('"', ""), " *" if prefix + name in OPERATIONAL else ""
            yield f"| `{prefix}{name}`{mark} | `{default}` | {meaning} |"


def reference() -> str:
    lines, header = [INTRODUCTION, "## Presets"], ["", "| Key | Default | Meaning |", "|---|---|---|"]
    for section in ("benchmarks", "methods", "sizes"):
        lines += ["", f"| {section.capitalize()} | |", "|---|---|"]
        lines += [f"| `{name}` | {summary(name)} |" for name in PRESETS if kind(name) == section]
    lines += ["", "## The run", *header, *table(Config, "")]
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Section):
            lines += ["", f"## {name}", *header, *table(type(field.default), f"{name}.")]
    lines += ["", "## objective", "", f"`objective.name` is one of {', '.join(f'`{name}`' for name in OBJECTIVES)}."]
    for name, objective in OBJECTIVES.items():
        if rows := list(table(objective.Options, "objective.")):
            lines += ["", f"| Key, for `{name}` | Default | Meaning |", header[2], *rows]
    lines += ["", "## strategies", *header]
    lines += [row for name, strategy in STRATEGIES.items() for row in table(strategy.Options, f"strategies.{name}.")]
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference())
