"""Which row of a column is bold, and how sure its lead is."""

from collections.abc import Callable, Sequence
from statistics import fmean, stdev

from ucl_dist.evaluation.records import ACCURACY
from ucl_dist.reporting.groups import Group
from ucl_dist.runtime.errors import listing

LEVEL = 0.05
BETTER = {"accuracy": 1, "seen_average_accuracy": 1, "forgetting": -1}  # the sign of a gain, in the ranked columns
RULE = "Bold: the best mean."
TEST = "by a two-sided paired t-test over seeds at the 5% level"


def contenders(rows: Sequence[Group], key: str) -> list[Group]:
    """Joint training is a bound, and no rival."""
    found = [row for row in rows if key in BETTER and row.by_seed(key) and not row.identity.is_joint]
    found = [row for row in found if row.measure == ACCURACY]
    return found if len(found) > 1 else []


def best(rows: Sequence[Group], key: str) -> list[Group]:
    """Return the row with the best mean, and any that equal it."""
    means = {row: BETTER[key] * fmean(row.by_seed(key).values()) for row in contenders(rows, key)}
    top = max(means.values(), default=None)
    return [row for row, mean in means.items() if mean == top]


def leaders(rows: Sequence[Group], key: str) -> list[Group]:
    """Return the best rows, and those that a paired t-test cannot tell from the first of them."""
    top = best(rows, key)
    equals = set(top)
    return [row for row in contenders(rows, key) if row in equals or _is_alike(row, top[0], key)]


def remarks(rows: Sequence[Group], keys: Sequence[str]) -> list[str]:
    """Say what bold means, and which rows it leaves out."""
    tops = {key: top[0] for key in keys if (top := best(rows, key))}
    untested = any(len(_gaps(row, top, key)) < 2 for key, top in tops.items() for row in contenders(rows, key))
    bound = tops and any(row.scores and row.identity.is_joint for row in rows)
    return [
        *([RULE] if tops else []),
        *(["A row that shares fewer than two seeds with the best is not tested."] if untested else []),
        *(["Joint training is not ranked."] if bound else []),
    ]


def verdict(rows: Sequence[Group], key: str, name: Callable[[Group], str]) -> str | None:
    """Say which rows the best of one column beats by the test, or None if none can be tested."""
    top = best(rows, key)
    tested = [row for row in contenders(rows, key) if row is not top[0] and len(_gaps(row, top[0], key)) > 1]
    if not tested:
        return None
    close = set(leaders(rows, key))
    behind = [name(row) for row in tested if row not in close]
    level = [name(row) for row in tested if row in close]
    if not behind or not level:
        return "beats every other row" if behind else "beats no other row"
    return f"beats only {listing(behind)}" if len(behind) <= len(level) else f"beats all but {listing(level)}"


def _gaps(row: Group, top: Group, key: str) -> list[float]:
    own = row.by_seed(key)
    return [value - own[seed] for seed, value in top.by_seed(key).items() if seed in own]


def _is_alike(row: Group, top: Group, key: str) -> bool:
    from scipy.special import stdtrit

    gaps = _gaps(row, top, key)
    if len(gaps) < 2:
        return False
    margin = stdtrit(len(gaps) - 1, 1 - LEVEL / 2) * stdev(gaps) / len(gaps) ** 0.5
    return bool(abs(fmean(gaps)) <= margin)
