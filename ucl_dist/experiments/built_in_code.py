"""Whether the package's own methods, backbones and protocols are as they were released.

`released_code.json` holds a digest of each of their files. While a part's files match it, the part is known by its
revision, so a release may rewrite them and keep all runs. A file that does not match is known by its digest.
"""

import ast
import json
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from ucl_dist.experiments.plugins import imports_in, without_docstrings
from ucl_dist.runtime.storage import digest, read_text

PACKAGE = Path(__file__).parent.parent
RECORD = Path(__file__).with_name("released_code.json")
WATCHED = (
    "objectives/*.py",
    "strategies/*.py",
    "policies/*.py",
    "models/*.py",
    "evaluation/protocols/*.py",
    "engine/teacher.py",
)
# These were at revision 2 before a plug-in's identity held the corrections of the code that it builds on.
CORRECTED_EARLIER = ("strategies/atd.py", "strategies/der.py", "strategies/si.py")

# The files are read as the package is imported, since a later edit does not reach this process.
TEXTS = {
    path.relative_to(PACKAGE).as_posix(): read_text(path)
    for pattern in WATCHED
    for path in sorted(PACKAGE.glob(pattern))
    if path.stem.isidentifier() and path.is_file()
}


@cache
def released() -> dict[str, str]:
    """Return the digest that each watched file had when it was last recorded."""
    return json.loads(read_text(RECORD))


def files_behind(modules: Iterable[str]) -> list[str]:
    """Return the watched files among these modules, and the watched files that those import in turn."""
    found: set[str] = set()
    unread = list(modules)
    while unread:
        file = file_of(unread.pop())
        if file and file not in found:
            found.add(file)
            unread += _imported_by(file)
    return sorted(found)


def file_of(name: str) -> str | None:
    """Return the watched file that holds a dotted name, such as `ucl_dist.strategies.der.DER`."""
    package, *path = name.split(".")
    files = ("/".join(path[:depth]) + ".py" for depth in (2, 3))
    return next((file for file in files if package == PACKAGE.name and file in TEXTS), None)


def edits(files: Iterable[str]) -> dict[str, str]:
    """Return the digest of each of these files that is new or has been edited since the release."""
    return {file: code_digest(file) for file in files if code_digest(file) != released().get(file)}


def corrections(files: Iterable[str]) -> int:
    """Count how often the classes and backbones in these files have raised their revisions."""
    count = 0
    for file in files:
        name = f"{PACKAGE.name}.{file.removesuffix('.py').replace('/', '.')}"
        names = vars(sys.modules[name]) if name in sys.modules else {}
        classes = {value for value in names.values() if isinstance(value, type) and value.__module__ == name}
        count += sum(vars(part).get("revision", 1) - 1 for part in (*classes, *names.get("BACKBONES", {}).values()))
        count -= file in CORRECTED_EARLIER
    return count


@cache
def code_digest(file: str) -> str:
    """Return a digest that ignores comments, docstrings and layout, and is the same in every version of Python."""
    return digest(_outline(_tree(file)))[:16]


@cache
def _tree(file: str) -> ast.Module:
    return without_docstrings(ast.parse(TEXTS[file], file))


@cache
def _imported_by(file: str) -> list[str]:
    return [".".join(name) for name in imports_in(_tree(file), (PACKAGE.name, *Path(file).parent.parts))]


def _outline(node: Any) -> Any:
    """Turn a syntax tree into JSON, without the empty fields that each new version of Python adds."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        return [type(node).__name__, {name: _outline(value) for name, value in ast.iter_fields(node) if value}]
    return [_outline(one) for one in node] if isinstance(node, list) else node
