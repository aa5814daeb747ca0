"""Tasks that are named by date, and their order in time."""

import re
from collections.abc import Collection
from itertools import pairwise

from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.folders import natural
from ucl_dist.runtime.errors import listing

MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
YEAR = r"(?:19|20)\d\d"
_MONTH_NAMES = {name[:end]: number for number, name in enumerate(MONTHS, 1) for end in (3, 4, None)}
_PIECES = {
    "Y": rf"(?P<year>{YEAR})",
    "y": r"(?P<year>\d\d)",
    "M": r"(?P<month>0[1-9]|1[0-2])",
    "m": r"(?P<month>0?[1-9]|1[0-2])",
    "N": rf"(?<![a-z])(?P<month>{'|'.join(_MONTH_NAMES)})(?![a-z])",
    "D": r"(?P<day>0[1-9]|[12]\d|3[01])",
    "d": r"(?P<day>0?[1-9]|[12]\d|3[01])(?:st|nd|rd|th)?",
    "P": r"(?<![a-z])(?P<period>q(?=[1-4])|h(?=[12])|w)(?P<number>\d\d?)",
    "-": r"[-_./ ]",
    ",": r"[-_./, ]+",
    ".": r"[-_./]",
    "^": r"(?<![a-z])",
    "~": r"[-_./, ]*",
}


def _forms(*forms: str) -> list[re.Pattern[str]]:
    return [re.compile(rf"(?<!\d){''.join(_PIECES[piece] for piece in form)}(?!\d)", re.I) for form in forms]


_PLAIN = _forms("Y-m-d", "Y~N~d", "d~N~Y", "N~d,Y", "d-N-y")
_SWAPPABLE = {"day_first": _forms("d-m-Y", "d-m-y"), "month_first": _forms("m-d-Y", "m-d-y")}
_COARSE = _forms("Y-m", "Y~P", "P~Y", "Y~N", "N~Y", "^m.Y", "YMD", "YM")
_WHOLE_NAME = _forms("N~y")  # as Excel shows a month
_SHORT = _forms("yMD")
_PARTIAL = _forms("Y", "N", "N~d", "d~N")

Time = tuple[int, int, int]


def _time(name: str, order: str) -> Time | None:
    found = (form.search(name) for form in (*_PLAIN, *_SWAPPABLE[order]))
    match = next(filter(None, found), None)
    if match is None and not any(form.search(name) for forms in _SWAPPABLE.values() for form in forms):
        found = (form.search(name) for form in _COARSE)
        match = next(filter(None, found), None) or _WHOLE_NAME[0].fullmatch(name)
    return _of_match(match) if match else None


def _of_match(match: re.Match[str]) -> Time:
    parts = match.groupdict()
    year = int(parts.get("year", 0))
    year += 2000 if len(parts.get("year", "")) == 2 else 0
    if "period" in parts:
        weeks = (int(parts["number"]) - 1) * {"w": 1, "q": 13, "h": 26}[parts["period"].lower()]
        return year, 1 + weeks * 3 // 13, weeks
    return year, month_of(parts.get("month", "")), int(parts.get("day", 0))


def month_of(name: str) -> int:
    """Return the number of a month that is given by number or by name, and 0 for any other text."""
    number = re.fullmatch(rf"(0?[1-9]|1[0-2])([-_. ]+({'|'.join(_MONTH_NAMES)}))?", name, re.I)
    return int(number[1]) if number else _MONTH_NAMES.get(name.lower(), 0)


def is_date(name: str) -> bool:
    """Tell whether a name has at least a year and a part of that year."""
    return any(_time(name, order) for order in _SWAPPABLE)


def has_year(name: str) -> bool:
    return re.search(rf"(?<!\d){YEAR}(?!\d)", name) is not None


def may_be_dates(names: Collection[str]) -> bool:
    """Tell whether names look like dates in a form that is not known, as `260131` does, or `Mai` beside `Jun`."""
    months = [name for name in names if is_part_of_date(name) and not name.isdecimal()]
    are_months = len(months) > 1 and 2 * len(months) >= len(names)
    return are_months or any(all(map(test, names)) for test in (is_part_of_date, has_year, _SHORT[0].fullmatch))


def is_part_of_date(name: str) -> bool:
    """Tell whether a name is a year alone, or a month without its year."""
    return _partial(name) is not None and not is_date(name)


def _partial(name: str) -> Time | None:
    if month_of(name) and not name.isdecimal():
        return 0, month_of(name), 0
    match = next(filter(None, (form.fullmatch(name) for form in _PARTIAL)), None)
    return _of_match(match) if match else None


def in_order(names: Collection[str], account: Account) -> list[str]:
    """Return tasks in order of time, and after them any that are no dates, in order of name."""
    if account.keys.tasks:
        if set(names) - set(account.keys.tasks):
            lacking = sorted(set(names) - set(account.keys.tasks), key=natural)
            raise account.stop(f"{account.section}.tasks lacks the task {listing(lacking)}. Add it in its place.")
        return [name for name in dict.fromkeys(account.keys.tasks) if name in names]
    by_name = sorted(names, key=natural)
    if all(map(is_part_of_date, by_name)):
        return _without_years(by_name, account)
    dated = [name for name in by_name if is_date(name)]
    _check_undated([name for name in by_name if not is_date(name)], dated, account)
    orders = []
    for order in [account.keys.dates] if account.keys.dates else _SWAPPABLE:
        times = {name: time for name in dated if (time := _time(name, order))}
        if len(times) == len(dated):
            orders.append(sorted(dated, key=times.__getitem__))
    if not orders:
        finding = f"the tasks {listing(dated)} are not all dates of one form."
        raise account.stop(finding, ("To give their order", account.key("tasks", by_name)))
    if orders[0] != orders[-1]:
        raise account.stop(
            "the tasks are dates whose day and month could be swapped.",
            (f"If they go {listing(orders[0], 4)}", account.key("dates", "day_first")),
            (f"If they go {listing(orders[1], 4)}", account.key("dates", "month_first")),
        )
    return [*orders[0], *(name for name in by_name if not is_date(name))]


def _check_undated(names: list[str], dated: list[str], account: Account) -> None:
    """Stop at tasks that seem to be dates, where their names may give another order than that of time."""
    years = {name: found[0] for name in names if (found := re.search(rf"(?<!\d){YEAR}(?!\d)", name))}
    by_year = sorted(years, key=years.__getitem__)
    has_words = len({re.sub(r"\d", "", name) for name in years}) > 1
    is_like_the_dates = bool({*map(_shape, years)} & {*map(_shape, dated)})
    are_months = not years and sum(map(is_part_of_date, names)) > 1 and may_be_dates(names)
    if has_words or is_like_the_dates or are_months or by_year != list(years):
        guess = [*dated, *by_year, *(name for name in names if name not in years)]
        finding = f"the tasks {listing(years or names)} seem to be dates, in a form that is not known."
        raise account.stop(finding, ("Put these in order of time", account.key("tasks", guess)))


def _shape(name: str) -> str:
    return re.sub(r"[^\W\d_]+", "a", re.sub(r"\d+", "0", name))


def _without_years(names: list[str], account: Account) -> list[str]:
    """Months go by the calendar, unless they would lie closer together across a new year."""
    times = {name: _partial(name) or (0, 0, 0) for name in names}
    names = sorted(names, key=times.__getitem__)
    months = [times[name][1] for name in names]
    gaps = [later - earlier for earlier, later in pairwise(months)]
    if gaps and max(gaps) > months[0] + 12 - months[-1]:
        start = gaps.index(max(gaps)) + 1
        raise account.stop(
            "the tasks are months without a year.",
            ("If they are of one year", account.key("tasks", names)),
            ("If they go on into the next", account.key("tasks", [*names[start:], *names[:start]])),
        )
    return names
