"""Config text as nested dicts. Values stay text until the schema, which knows their types, reads them.

So `1e-3` is a number where a number belongs, and `no` or `007` is a name where a name belongs.
"""

import re
from collections.abc import Hashable
from itertools import chain, islice
from typing import Any, ClassVar

import yaml

from ucl_dist.runtime.errors import UserError

Tree = dict[str, Any]
DEEPEST = 32
LARGEST = 10**6  # values at one depth


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        written = yaml.MappingNode(node.tag, list(node.value))
        self.flatten_mapping(written)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or not key.value or key.value in seen:
                problem = f"the key {key.value!r} is given twice, or is not a name"
                raise yaml.constructor.ConstructorError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(written, deep)


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(?:~|null|)$"), ["~", "n", ""])
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), ["<"])


def parse(text: str, origin: str) -> Any:
    try:
        value = yaml.load(text, _TextLoader)
        _check_size(value, origin)
        return value
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply.") from None
    except (yaml.YAMLError, ValueError) as error:
        detail = str(error).replace('in "<unicode string>", ', "")
        raise UserError(f"{origin} is not valid YAML: {detail}") from error


def _check_size(value: Any, origin: str) -> None:
    """An alias can make a short text stand for an endless value, or for an enormous one."""
    level = [value]
    for _ in range(DEEPEST):
        inner = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
        level = list(islice(chain.from_iterable(inner), LARGEST))
        if len(level) == LARGEST:
            break
        if not level:
            return
    raise UserError(f"{origin} is nested too deeply, or refers to itself.")


def parse_tree(text: str, origin: str) -> Tree:
    tree = parse(text, origin) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{origin} must hold `key: value` lines.")
    return tree


def parse_override(argument: str) -> Tree:
    """`key=value`. Only `null`, `[lists]` and `{mappings}` are read as YAML."""
    key, equals, text = argument.partition("=")
    if not equals or not key or not text or key.count(".") > DEEPEST:
        raise UserError(f"'{argument}' is not of the form key=value. To name a preset, use -c NAME.")
    structured = text == "null" or text[0] + text[-1] in ("[]", "{}")
    return {key: parse(text, key) if structured else text}


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """Give dotted keys. An empty section stays as a value, since `strategies.NAME: {}` switches a strategy on."""
    flat = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat
