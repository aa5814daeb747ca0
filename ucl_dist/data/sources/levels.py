"""What the levels of folders mean: splits, classes, tasks, or only where the files are kept."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.dates import YEAR, is_date, is_part_of_date, month_of
from ucl_dist.data.sources.folders import natural
from ucl_dist.data.sources.inventory import Folders
from ucl_dist.data.sources.names import (
    OTHER_SPLITS,
    SPLITS,
    apart_from_split,
    is_generic,
    is_split,
    series_of,
    split_in,
)
from ucl_dist.data.sources.rows import ROLES, PackName, Row

_SPLIT_WORD = re.compile(rf"(?:^|[-_. ])({'|'.join(SPLITS)})(?=$|[-_. ])", re.I)


@dataclass
class Place:
    """A folder or a pack that holds images, or an empty folder."""

    folders: Folders
    rows: list[Row]
    rest: list[tuple[int, str]]  # the levels that have no meaning yet, each with its depth
    split: str = ""
    split_depth: int = -1

    @property
    def head(self) -> str:
        return self.rest[0][1] if self.rest else ""

    @property
    def below(self) -> str:
        return self.rest[1][1] if len(self.rest) > 1 else ""

    @property
    def pack(self) -> str:
        return next((name for name in self.folders if isinstance(name, PackName)), "")

    def pattern(self, level: int) -> str:
        """Return a pattern for the folder at a level, and for its like in the neighbours of any folders above it."""
        depth = self.rest[level][0]
        varying = [own for own, _ in self.rest[:level]]
        names = ["*" if own in varying else name for own, name in enumerate(self.folders[: depth + 1])]
        return "/".join(names) + (".*" if isinstance(self.folders[depth], PackName) else "")

    def give(self, role: str, value: str) -> None:
        for row in self.rows:
            setattr(row, role, value)


class Levels:
    """Splits are taken out first, then the folders that only wrap the rest. The next level is classes or tasks."""

    def __init__(self, rows: Sequence[Row], empty: Iterable[Folders], account: Account) -> None:
        self._account = account
        by_folder = defaultdict(list)
        for row in rows:
            by_folder[row.folders].append(row)
        packs = defaultdict(set)
        for folders in by_folder:
            for depth in (depth for depth, name in enumerate(folders) if isinstance(name, PackName)):
                packs[folders[:depth]].add(folders[depth])
        self._series = {parent: series_of(stems) for parent, stems in packs.items()}
        self.places = [Place(folders, own, self._levels(folders, own)) for folders, own in by_folder.items()]
        self._empty = list(empty)
        self.within: list[str] = []  # the folders that wrap everything

    def _levels(self, folders: Folders, rows: list[Row]) -> list[tuple[int, str]]:
        levels: list[tuple[int, str]] = []
        for depth, name in enumerate(folders):
            if isinstance(name, PackName):
                is_month = depth and re.fullmatch(YEAR, folders[depth - 1]) and month_of(name)
                series = name if is_month else self._series[folders[:depth]][name]
                if self._account.keys.levels is not None:
                    levels.append((depth, series or name))
                    continue
                split = _SPLIT_WORD.search(series)
                series = _SPLIT_WORD.sub("", series).strip("-_. ")
                says_more = series and (series[0].isdigit() or not is_generic(series))
                levels += [(depth, PackName(series))] if says_more else []
                levels += [(depth, split[1])] if split else []
            elif self._account.keys.levels is not None or not _is_shard(name, rows):
                levels.append((depth, name))
        return levels

    def as_said(self, levels: Sequence[str], roles: Collection[str]) -> None:
        """Give each level the meaning that the user gave it."""
        for role in (role for role in ROLES if role in self._account.roles_of_levels and role in roles):
            self._account.origins[role] = "folders"
            for place in self.places:
                said = [(name, own) for (_, name), own in zip(place.rest, levels, strict=False) if role in own]
                names = [name if own == role else apart_from_split(name)[role != "split"] for name, own in said]
                place.give(role, "-".join(names))
        for place in self.places:
            place.rest = [one for one, role in zip_longest(place.rest, levels) if one and role in (None, "any")]

    def keep(self, is_kept: Callable[[Row], bool]) -> None:
        for place in self.places:
            place.rows = list(filter(is_kept, place.rows))
        self.places = [place for place in self.places if place.rows]

    def unwrap(self, keeps_names: bool = False) -> None:
        """Pass the folders that hold all of a split. With `keeps_names`, one that may name a task stays."""
        while True:
            heads = defaultdict(set)
            for place in self.places:
                heads[split_in(place.split)[0] or place.split].add(place.head)
            shared = {name for names in heads.values() if len(names) > 1 for name in names}
            lone = {name for names in heads.values() if len(names) == 1 for name in names} - shared - {""}
            wrappers = {name for name in lone if self._wraps(name, keeps_names, is_all=not shared)}
            if not wrappers:
                return
            self.within += list(wrappers) if len(set().union(*heads.values())) == 1 else []
            for place in self.places:
                place.rest = place.rest[place.head in wrappers :]

    def _wraps(self, name: str, keeps_names: bool, is_all: bool) -> bool:
        places = [place for place in self.places if place.head == name]
        below = {place.below for place in places}
        if is_date(name) or (re.fullmatch(YEAR, name) and any(map(month_of, below))):
            return False
        if not is_all and below == {""}:  # the only class of a split, unless its name says that it is none
            return is_generic(name) or is_split(name) or bool(OTHER_SPLITS.fullmatch(name)) or name.lower() == "unknown"
        if not keeps_names or any(map(is_date, below)) or any(map(is_part_of_date, below)):
            return True
        # A lone folder or pack is the first task if it has the images itself.
        loose = sum(len(place.rows) for place in places if not place.below)
        is_task = isinstance(places[0].head, PackName) or loose > len(below - {""})
        return not is_task or (bool(places[0].split) and is_generic(name))

    def pass_into(self, within: Sequence[str]) -> None:
        """Pass the folders that wrapped a run's earlier tasks. What lies outside them is taken as it is."""
        self.within = list(within)
        for place in self.places:
            names = [name for _, name in place.rest]
            is_year = bool(within) and re.fullmatch(YEAR, within[-1])
            if names[: len(within)] == list(within):
                place.rest = place.rest[len(within) - bool(is_year) :]
            if place.head.lower() == "data" and place.pack:  # where a hub repository keeps its packs
                place.rest = place.rest[1:]

    def join_dates(self) -> None:
        """Take `2026/01` for one name."""
        for place in self.places:
            if re.fullmatch(YEAR, place.head) and (month_of(place.below) or is_date(place.below)):
                name = place.below if is_date(place.below) else f"{place.head}-{month_of(place.below):02}"
                place.rest[:2] = [(place.rest[1][0], name)]

    @property
    def heads(self) -> list[str]:
        """Return the names at the first level that has no meaning yet, among the training images."""
        training = [place for place in self.places if self.is_training(place)] or self.places
        return sorted({place.head for place in training} - {""}, key=natural)

    def are_dates(self) -> bool:
        heads = self.heads
        dated = [name for name in heads if is_date(name)]
        are_numbers = all(map(str.isdecimal, heads))  # of which some look like 202601 by chance
        return bool(dated) and (len(dated) == len(heads) or (2 * len(dated) >= len(heads) and not are_numbers))

    def follow(self, role: str) -> bool:
        """Tell whether the folders sort the images just as a column does."""
        pairs = {(place.head, getattr(row, role)) for place in self.places if place.head for row in place.rows}
        pairs = {(head, value) for head, value in pairs if value}
        return bool(pairs) and len(pairs) == len({head for head, _ in pairs}) == len({value for _, value in pairs})

    def name_classes(self, column: str) -> None:
        """Where the folders and a column agree on the labels, the folders name the classes."""
        heads = self.heads
        names = {row.label: place.head for place in self.places if place.head for row in place.rows if row.label}
        if names or {row.label for place in self.places for row in place.rows} & set(heads):
            self._account.origins["label"] = f"folders, with which {column} agrees"
            for place in self.places:
                for row in place.rows:
                    row.label = place.head if place.head in heads else names.get(row.label, row.label)

    def give(self, role: str) -> None:
        """Make the first level the labels or the tasks."""
        self._account.origins[role] = self.origin
        for place in self.places:
            place.give(role, place.head)

    @property
    def origin(self) -> str:
        return "folders and packs" if self._series else "folders"

    def is_training(self, place: Place) -> bool:
        said = [name.lower() for name in self._account.keys.train]
        return not place.split or (place.split.lower() in said if said else split_in(place.split)[0] == "train")

    def empty_heads(self) -> dict[str, Folders]:
        """Return the empty folders that lie beside the training images' classes or tasks, by name."""
        parents = {place.folders[: place.rest[0][0]] for place in self.places if place.rest and self.is_training(place)}
        beside = {folders[-1]: folders for folders in self._empty if folders and folders[:-1] in parents}
        self._account.pass_over("empty folders", ("/".join(f) for f in self._empty if f))
        return {name: folders for name, folders in beside.items() if not is_split(name)}


def _is_shard(name: str, rows: list[Row]) -> bool:
    """img2dataset names a folder by its number, and each file in it by that number and some more digits."""
    own = re.compile(rf"{name}\d{{1,6}}\.\w+") if re.fullmatch(r"\d{5,}", name) else None
    return own is not None and all(own.fullmatch(row.name.rpartition("/")[2]) for row in rows)
