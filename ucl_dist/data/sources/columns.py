"""Which columns are the split, the label, the task and the group, and whether another might be."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.dates import is_date
from ucl_dist.data.sources.names import MISSING, OTHER_SPLITS, split_in, splits_among, words
from ucl_dist.data.sources.rows import ROLES, SEVERAL, Row
from ucl_dist.data.sources.tables import LIST_NAME, LISTED_IN
from ucl_dist.runtime.errors import listing

NONE = "none"
USUAL_LABELS: Sequence[str] = ("labels", "fine_label", "cls")  # which need no choice beside other such columns
LABEL = re.compile(r"(.*\.)?(labels?|cls|class(es)?|category|categories|targets?)([-_ ]?(name|id|idx|index)s?)?")
SPLIT_WORDS = {"split", "set", "subset", "fold", "kfold", "partition", "usage", "phase", "holdout"}
TASK_WORDS = {"task", "month", "date", "day", "week", "year", "domain", "period", "session", "experience", "time"}
TASK_WORDS |= {"timestamp", "datetime", "quarter", "season", "stage"}


class ColumnRoles:
    def __init__(self, rows: Sequence[Row], account: Account, may_hide_splits: bool) -> None:
        self._may_hide_splits = may_hide_splits
        self._all = rows
        self._rows = [row for row in rows if row.cells]
        self._account = account
        self._values: dict[str, set[str]] = defaultdict(set)
        for row in self._rows:
            for column, value in (row.cells or {}).items():
                self._values[column].add(value)
        account.pass_over("empty columns", (column for column, values in self._values.items() if values == {""}))
        self._values = {column: values - {""} for column, values in self._values.items() if values != {""}}
        self._unused = [column for column in self._values if column != LISTED_IN]

    def assign(self, roles: Iterable[str]) -> None:
        for role in roles:
            columns = self._columns_of(role)
            if columns:
                self._take(role, columns)
        if "split" not in self._account.origins and LISTED_IN in self._values and self._account.keys.split != NONE:
            self._take("split", [LISTED_IN])
            self._account.origins["split"] = "the lists that name the images"

    def _take(self, role: str, columns: list[str]) -> None:
        self._account.origins[role] = f"the column {'+'.join(columns)}"
        self._unused = [column for column in self._unused if column not in columns]
        for row in self._rows:
            assert row.cells is not None
            value = "-".join(filter(None, [row.cells.get(column) for column in columns]))
            if SEVERAL in value and columns == [LISTED_IN]:
                raise self._account.stop(
                    f"{row.path} is in the lists of several splits: {listing(value.split(SEVERAL))}.",
                    *self._pairs_of_lists()[:4],
                    ("To take no split from them", self._account.key(role, NONE)),
                )
            if SEVERAL in value:
                raise self._account.stop(
                    f"{row.path} is listed twice, or has several values of {columns[0]}: "
                    f"{listing(value.split(SEVERAL))}. An image has one {role}.",
                    (f"To take another column as the {role}", self._account.key(role, "COLUMN")),
                    ("To take none", self._account.key(role, NONE)),
                )
            setattr(row, role, value)

    def _pairs_of_lists(self) -> list[tuple[str, str]]:
        """Offer each list of training images with its like for scoring, as `train1` is with `test1`."""
        account = self._account
        lists = {name: split_in(name) for name in account.split_lists}
        pairs = [(one, other) for one in lists for other in lists if lists[one][0] == "train" != lists[other][0]]
        pairs = [pair for pair in pairs if account.keys.train + account.keys.test != pair]
        pairs.sort(key=lambda pair: lists[pair[0]][1] != lists[pair[1]][1])
        return [(f"To train on {one} and score on {other}", account.splitting([one], [other])) for one, other in pairs]

    def _columns_of(self, role: str) -> list[str]:
        said = (getattr(self._account.keys, role) or "").lower()
        if said == NONE:
            return []
        if said:
            columns = [said] if said in self._values else said.split("+")
            if not set(columns) <= self._values.keys():
                there = listing(self._unused, 12) or "none"
                raise self._account.stop(f"{self._account.key(role, said)} names no column. The columns: {there}.")
            return columns
        taken = [(getattr(self._account.keys, other) or "").lower() for other in ROLES]
        free = [column for column in self._unused if column not in taken]
        if role in free:
            return [role]
        if role == "split":
            fitting = [column for column in free if self._holds_splits(column)]
        elif role == "label":
            declared = [column for column in free if column in self._account.class_labels]
            fitting = [name for name in USUAL_LABELS if name in free][:1]
            fitting = fitting or [column for column in free if column in declared or LABEL.fullmatch(column)]
        else:
            return []
        if not all(self._agree(fitting[0], other) for other in fitting[1:]):
            choices = [(f"To take {self._shown(column)}", self._account.key(role, column)) for column in fitting]
            raise self._account.stop(f"several columns could be the {role}.", *choices)
        # Of a name and a number for the same thing, the name says more.
        return sorted(fitting, key=lambda column: all(map(str.isdecimal, self._values[column])))[:1]

    def _holds_splits(self, column: str) -> bool:
        values = self._values[column]
        splits = splits_among(values) if len(values) < 9 else []
        return bool(splits) and all(value in splits or OTHER_SPLITS.fullmatch(value) for value in values)

    def _agree(self, one: str, other: str) -> bool:
        pairs = {(cells.get(one), cells.get(other)) for row in self._rows if (cells := row.cells)}
        return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})

    def _shown(self, column: str) -> str:
        values = sorted(self._values.get(column, ()))
        return f"{column} ({listing(values, 3)})".replace(SEVERAL, "+") if values else column

    def _is_categorical(self, column: str) -> bool:
        values = self._values[column] - MISSING
        is_measure = any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", value) for value in values)
        return 2 <= len(values) <= 0.75 * len(self._rows) and not is_measure

    def complete_labels(self) -> None:
        """Where folders label some images, a table may label the others with those folders' names."""
        classes = {row.label for row in self._all} - {""}
        blank = [row for row in self._rows if not row.label]
        for column in self._unused if classes and self._account.keys.label is None else []:
            values = {(row.cells or {}).get(column, "") for row in blank} - {""}
            if len(values) > 1 and values <= classes:
                self._unused.remove(column)
                self._account.origins["label"] += f" and the column {column}"
                for row in blank:
                    row.label = (row.cells or {}).get(column, "")
                return

    def check_the_rest(self, lacking: Iterable[str]) -> None:
        """Stop at a column that may hold one of the `lacking` roles, and enter the others in the account."""
        for role in lacking:
            suspects = [column for column in self._unused if self._may_hold(role, column)]
            if suspects and getattr(self._account.keys, role) is None:
                if role == "task" and {"year", "month"} <= set(suspects):
                    suspects = ["year+month", *suspects]
                choices = [(f"To take {self._shown(one)}", self._account.key(role, one)) for one in suspects[:6]]
                finding = f"no column is named `{role}`, and {listing(suspects)} may hold the {role}s."
                raise self._account.stop(finding, *choices, ("If none does", self._account.key(role, NONE)))
        self._account.pass_over("columns", self._unused)

    def _is_shaped_like_splits(self, column: str) -> bool:
        """In any language, splits are two or three values, one of which has images of every class."""
        if not self._may_hide_splits or "label" not in self._account.origins or len(self._values[column]) not in (2, 3):
            return False
        pairs = {(row.label, (row.cells or {}).get(column, "")) for row in self._all if row.label}
        classes = {label for label, _ in pairs}
        are_tasks = set(words(column)) & TASK_WORDS or all(map(is_date, self._values[column]))
        return not are_tasks and any(all((label, one) in pairs for label in classes) for one in self._values[column])

    def _may_hold(self, role: str, column: str) -> bool:
        own = set(words(column))
        values = self._values[column]
        is_of_splits = bool(own & SPLIT_WORDS or split_in(column)[0]) or (
            len(values) < 9 and {"train", "test"} <= {split_in(value)[0].replace("val", "test") for value in values}
        )
        if role == "split" and not is_of_splits:
            return len(values) < 4 if column == LIST_NAME else self._is_shaped_like_splits(column)
        if role == "split":
            return 2 <= len(values) + any(not (r.cells or {}).get(column) for r in self._rows) <= 20
        if not self._is_categorical(column):
            return False
        is_of_tasks = bool(own & TASK_WORDS) or all(map(is_date, values))
        if role == "label":
            return not is_of_tasks and not is_of_splits
        # In a stream without labels, any column that sorts the images may be what the user means by its tasks.
        is_label = column in self._account.class_labels or LABEL.fullmatch(column)
        return is_of_tasks or not ("label" in self._account.origins or is_label or is_of_splits)
