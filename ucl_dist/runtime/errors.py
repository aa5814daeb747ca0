"""Failures that end a command with a message in place of a traceback."""

import difflib
import importlib.util
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping


class RunError(Exception):
    """The work cannot go on, and the message says why."""

    status = 1


class UserError(RunError):
    """A mistake in the command, the config or the data. The message names the cause and the remedy."""

    status = 2


def unknown(kind: str, name: str, valid: Iterable[str]) -> UserError:
    """Return an error that names the nearest valid `kind`, also when `name` is only in the wrong section."""
    choices = sorted(valid)
    moved = [choice for choice in choices if choice.rpartition(".")[2] == name.rpartition(".")[2]]
    close = difflib.get_close_matches(name, choices, n=1, cutoff=0.85)
    nearest = close or difflib.get_close_matches(name, moved or choices, n=1, cutoff=0)
    return UserError(f"Unknown {kind} '{name}'. Did you mean '{nearest[0]}'?")


def listing(names: Iterable[object], most: int = 5) -> str:
    """The first few names and a count of the rest."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def need(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UserError(f"This needs {module}. In a checkout of ucl-dist, run: pip install '.[{extra}]'")


def alike(reasons: Mapping[str, str], most: int = 5) -> list[str]:
    """Return a line for each of the commonest reasons, with its count and a few of the names that it holds for."""
    names = defaultdict(list)
    for name, reason in sorted(reasons.items()):
        names[re.sub(r"\b\d[\d.,]*", "0", reason)].append(name)
    groups = sorted(names.values(), key=len, reverse=True)
    lines = [f"  {listing(group, 3)}: {reasons[group[0]]}" for group in groups[:most]]
    rest = sum(map(len, groups[most:]))
    return [*lines, *([f"  and {rest:,} more, for other reasons"] if rest else [])]
