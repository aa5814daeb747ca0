"""Classes that Python passes directly, as from a notebook's cell, written out as a plug-in.

A run is known by its code, keeps a copy of it, and hands it to other processes. So the file holds each class's source
and all that it refers to, and nothing else of the notebook.
"""

import ast
import inspect
import linecache
import symtable
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ucl_dist.experiments.registry import tables_of
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.storage import digest, write_text

Definition = ast.ClassDef | ast.FunctionDef


def write_plugin(classes: Sequence[type]) -> tuple[Path, dict[str, dict[str, type]]]:
    """Return a plug-in's file with these classes, which lasts as long as this process, and its tables."""
    statements: dict[str, str] = {}
    for part in classes:
        _define(part.__name__, part, statements)
    tables = tables_of(classes)
    listed = [
        f"{title} = {{{', '.join(f'{name!r}: {part.__name__}' for name, part in table.items())}}}"
        for title, table in tables.items()
    ]
    text = "\n\n".join([*filter(None, statements.values()), *listed]) + "\n"
    path = Path(_folder().name, digest(text)[:12], "passed_classes.py")
    write_text(path, text)
    return path, tables


@cache
def _folder() -> "TemporaryDirectory[str]":
    return TemporaryDirectory(prefix="ucl-dist-")


def _define(name: str, value: Any, statements: dict[str, str]) -> None:
    """Add the statement that gives `name` its value, after those that it needs."""
    if name in statements:
        return
    statements[name] = ""  # a class may refer to itself
    statement = _import_of(name, value)
    if statement is None and (inspect.isclass(value) or inspect.isfunction(value)):
        tree = _definition_of(value)
        for other, own in _references(tree, value):
            _define(other, own, statements)
        statement = ast.unparse(tree) + f"\n{name} = {tree.name}" * (name != tree.name)
    del statements[name]
    statements[name] = statement or _constant(name, value)


def _import_of(name: str, value: Any) -> str | None:
    """Return an import of what lies in a module of its own, and not in the notebook or the script."""
    if inspect.ismodule(value):
        return f"import {value.__name__} as {name}"
    module, own = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if module and own and module != "__main__" and getattr(sys.modules.get(module), own, None) is value:
        return f"from {module} import {own} as {name}"
    ours = (module for module in sorted(sys.modules) if module.startswith("ucl_dist.config."))  # such as `Weight`
    return next(
        (f"from {module} import {name}" for module in ours if vars(sys.modules[module]).get(name, ...) is value), None
    )


def _constant(name: str, value: Any) -> str:
    with suppress(ValueError, SyntaxError):
        if ast.literal_eval(repr(value)) == value:
            return f"{name} = {value!r}"
    raise UserError(
        f"A class that you passed uses {name}, a {type(value).__name__}, which a run cannot record.\n"
        "Make it inside the class, or put the class in a plug-in's file."
    )


def _references(tree: Definition, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the global and enclosed names that a definition reads, with their values."""
    functions = _functions_of(value)
    scope = dict(functions[0].__globals__ if functions else vars(sys.modules[value.__module__]))
    scope.update((base.__name__, base) for base in getattr(value, "__bases__", ()) if "<locals>" in base.__qualname__)
    for function in functions:
        scope.update(inspect.getclosurevars(function).nonlocals)
    tables = [symtable.symtable(ast.unparse(tree), "<passed>", "exec")]
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            is_outside = symbol.is_global() or table.get_type() == "class"  # a class's body may read what it then sets
            if symbol.is_referenced() and is_outside and symbol.get_name() in scope:
                yield symbol.get_name(), scope[symbol.get_name()]


def _functions_of(value: Any) -> list[Any]:
    members = vars(value).values() if inspect.isclass(value) else [value]
    functions = (inspect.unwrap(getattr(one, "__func__", None) or getattr(one, "fget", None) or one) for one in members)
    return [one for one in functions if inspect.isfunction(one) and one.__qualname__.startswith(value.__qualname__)]


def _definition_of(value: Any) -> Definition:
    """Find the source by a function's file or cell. A class without functions is the last of its name in a cell."""
    code = next((function.__code__ for function in _functions_of(value)), None)
    sources = [code.co_filename] if code else []
    if not code:
        file = getattr(sys.modules[value.__module__], "__file__", None)
        sources = [file] if file else [name for name, entry in linecache.cache.items() if entry[1:2] == (None,)][::-1]
    for source in sources:
        with suppress(SyntaxError):
            found = [
                node
                for node in ast.walk(ast.parse("".join(linecache.getlines(source))))
                if isinstance(node, Definition) and node.name == value.__name__ and _holds(node, code)
            ]
            if found:
                return max(found, key=lambda node: node.lineno)
    raise UserError(f"Python does not have the source of {value.__name__}. Put it in a plug-in's file.")


def _holds(node: Definition, code: Any) -> bool:
    first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
    return code is None or first <= code.co_firstlineno <= (node.end_lineno or 0)
