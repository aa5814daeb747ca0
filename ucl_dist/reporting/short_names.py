"""Short names for a table's rows. Whatever a name leaves out goes into the notes."""

import re
from collections import Counter, defaultdict

from ucl_dist.reporting.groups import Group

LONGEST = 36  # characters between a name's brackets
NO_MEMORY = "memory.policy=none"  # the method's name and the memory column say so already
# These starts of keys tell a reader nothing.
OBVIOUS = re.compile(r"(?<![^ ])(strategies\.|optimizer\.(?=lr|weight_decay)|memory\.(?=capacity|policy))")


def shorten(rows: list[Group], variants: dict[str, int]) -> list[str]:
    """Return the brackets for each of a benchmark's rows, and give the rows their notes.

    `variants` numbers the details that are too long for brackets, throughout the table.
    """
    usual = _usual(rows)
    overridden = {key for row in rows for key, word in row.details.items() if usual.get(key, word) != word}
    always = ", ".join(word for key, word in usual.items() if key not in overridden)
    mostly = ", ".join(word for key, word in usual.items() if key in overridden)
    shared = "; ".join(filter(None, [always, mostly and f"unless a row says otherwise, {mostly}"]))
    brackets = []
    for row in rows:
        own = [word for key, word in row.details.items() if word not in (usual.get(key), NO_MEMORY)]
        brief = ", ".join(OBVIOUS.sub("", word) for word in own)
        if len(brief) > LONGEST:
            brief = f"variant {variants.setdefault(', '.join(own), len(variants) + 1)}"
            row.variant = f"{brief.capitalize()}: {', '.join(own)}."
        row.shared = shared
        brackets.append(f" ({brief})" if brief else "")
    return brackets


def _usual(rows: list[Group]) -> dict[str, str]:
    """Return, by key, the detail that more rows have than any other, if no row silently has another value."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for key, word in row.details.items():
            counts[key][word] += 1
    usual = {}
    for key in sorted(counts):
        (word, most), (_, second) = [*counts[key].most_common(2), ("", 1)][:2]
        value = next(row.identity.get(key) for row in rows if row.details.get(key) == word)
        silent = [row for row in rows if key not in row.details and key not in row.unused]
        if most > second and all(row.identity.get(key, value) == value for row in silent):
            usual[key] = word
    return usual
