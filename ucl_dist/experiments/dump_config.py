"""A resolved config as YAML that says where each value came from."""

import yaml

from ucl_dist.config.text import Tree
from ucl_dist.experiments.loading import Resolved


def with_sources(resolved: Resolved) -> str:
    """`-c` takes the result. Keys that the run has no use for are left out."""
    launch = {"history": {"size", "changes"}}  # which would be untrue of a file that its user has edited
    lines = _lines(resolved.config.model_dump(mode="json", exclude=launch), "", resolved)
    width = min(44, max(len(text) for text, _ in lines))
    return "".join(f"{text:<{width}}  # {source}\n" if source else f"{text}\n" for text, source in lines)


def _lines(tree: Tree, prefix: str, resolved: Resolved) -> list[tuple[str, str]]:
    lines = []
    indent = "  " * prefix.count(".")
    for name, value in tree.items():
        key = prefix + name
        source = " ".join(resolved.sources[key].name.split()) if key in resolved.sources else ""
        if isinstance(value, dict) and value:
            lines += [(f"{indent}{name}:", source), *_lines(value, f"{key}.", resolved)]
        elif key not in resolved.unused:
            # In a list, a value stays on one line.
            text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=2**30).strip()[1:-1]
            lines.append((f"{indent}{name}: {text}", source or "default"))
    return lines
