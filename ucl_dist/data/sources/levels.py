"""What the levels of folders mean: splits, classes, tasks, or only where the files are kept."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.dates import YEAR, has_year, is_date, is_part_of_date, month_of
from ucl_dist.data.sources.folders import natural
from ucl_dist.data.sources.inventory import Folders
from ucl_dist.data.sources.names import (
    NO_PHOTOS,
    OTHER_SPLITS,
    SPLITS,
    STORAGE,
    TASK,
    is_generic,
    is_split,
    series_of,
    split_in,
    splits_among,
)
from ucl_dist.data.sources.rows import ROLES, PackName, Row
from ucl_dist.runtime.errors import UserError, listing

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
        for role in (role for role in ROLES if role in levels and role in roles):
            self._account.origins[role] = "folders"
            for place in self.places:
                names = [name for (_, name), own in zip(place.rest, levels, strict=False) if own == role]
                if len(names) < levels.count(role) and role != "label":
                    raise self._stop_at_loose(place.rows, f"no folder for its {role}")
                place.give(role, "-".join(names))
        for place in self.places:
            place.rest = [one for one, role in zip_longest(place.rest, levels) if one and role in (None, "any")]

    def take_splits(self, classes: Collection[str], is_lenient: bool) -> None:
        """Names in `classes` are no splits. With `is_lenient`, nor is one such name among other names."""
        self._descend(self.places, 0, classes, is_lenient)
        for place in self.places:
            for row in place.rows if place.split else []:
                row.split = row.split or place.split
        if any(place.split for place in self.places):
            self._account.origins.setdefault("split", "folders and packs" if self._series else "folders")

    def _descend(self, places: list[Place], level: int, classes: Collection[str], is_lenient: bool) -> None:
        children = defaultdict(list)
        for place in places:
            if len(place.rest) > level:
                children[place.rest[level][1]].append(place)
        splits = self._splits_among(children, level, classes, is_lenient) if children else []
        for name, own in children.items():
            if name in splits:
                for place in own:
                    depth, _ = place.rest.pop(level)
                    if split_in(place.split)[0] != split_in(name)[0] or not place.split:
                        place.split, place.split_depth = name, depth
            self._descend(own, level + (name not in splits), classes, is_lenient)

    def _splits_among(
        self, children: dict[str, list[Place]], level: int, classes: Collection[str], is_lenient: bool
    ) -> list[str]:
        """Return those of some sibling folders that are splits."""
        keys = self._account.keys
        said = [name for name in children if name.lower() in map(str.lower, (*keys.train, *keys.test))]
        named = list(dict.fromkeys([*said, *splits_among(children)]))
        if not named:
            return []
        others = [name for name in children if name not in named]
        outer = children[named[0]][0].split
        if not others and outer and len(named) == 1 and split_in(outer)[0] != split_in(named[0])[0]:
            return []  # the only class of a split
        if not others or (said and not outer) or all(map(OTHER_SPLITS.fullmatch, others)):
            self._check_distinct(named, said, children)
            return [] if outer and others else list(children)
        if outer or set(named) <= set(classes) or (is_lenient and len(named) == 1):
            return []
        is_leaf = all(len(place.rest) == level + 1 for own in children.values() for place in own)
        if is_leaf and len(named) == 1 and named[0].lower() == "train" and not any(map(is_date, others)):
            return []  # the vehicle
        place = children[named[0]][0]
        depth = place.rest[level][0]
        paths = [self._path(children[name][0], level) for name in others]
        trained = [name for name in named if split_in(name)[0] == "train"]
        raise self._account.stop(
            f"{listing(named)} looks like a split, and {listing(others)} beside it like none.",
            (f"If {listing(others, 2)} is no part of the data", self._account.ignoring(paths)),
            *([("If it is the test split", self._account.key("test", others))] if len(trained) == len(named) else []),
            *([] if trained else [(f"If {named[0]} is none", self._account.ignoring([self._path(place, level)]))]),
            ("If all are classes", self._key(place, {depth: "label"})),
            ("If all are tasks", self._key(place, {depth: "task"})),
        )

    def _check_distinct(self, named: list[str], said: list[str], children: dict[str, list[Place]]) -> None:
        for role in {split_in(name)[0] for name in named} - {split_in(name)[0] for name in said}:
            same = sorted(name for name in named if split_in(name)[0] == role)
            if len(same) > 1 and not (self._account.keys.test and role != "train"):
                key = "train" if role == "train" else "test"
                raise self._account.stop(
                    f"{listing(same)} name the same split.",
                    *((f"To take {name}", self._account.key(key, [name])) for name in same[:4]),
                    ("To take all", self._account.key(key, same)),
                )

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
            if place.head.lower() == "data" and _pack_or_folder(place):  # where a hub repository keeps its packs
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
        training = [place for place in self.places if self._is_training(place)] or self.places
        return sorted({place.head for place in training} - {""}, key=natural)

    def are_dates(self) -> bool:
        heads = self.heads
        dated = [name for name in heads if is_date(name)]
        are_numbers = all(map(str.isdecimal, heads))  # of which some look like 202601 by chance
        return bool(dated) and (len(dated) == len(heads) or (2 * len(dated) >= len(heads) and not are_numbers))

    def check_are_classes(self) -> None:
        """Stop if the folders look like something else than classes."""
        heads = self.heads
        dated = [name for name in heads if is_date(name) and not name.isdecimal()]
        is_fan_out = len(heads) > 16 and all(re.fullmatch("[0-9a-f]{2}", name) for name in heads)
        if dated or any(all(map(test, heads)) for test in (is_part_of_date, has_year, TASK.fullmatch)):
            look = f"{listing(dated or heads)} look like dates or tasks"
        elif all(map(STORAGE.fullmatch, heads)) or (is_fan_out and not all(map(str.isdecimal, heads))):
            look = f"{listing(heads)} look like folders that only store the images"
        elif any(isinstance(place.head, PackName) for place in self.places):
            look = f"{listing(heads)} may be classes or tasks"
        else:
            return
        raise self._stop_at_head(f"{look}.", "label", "task", "any")

    def check_mean_nothing(self, may_be_tasks: bool) -> None:
        """Where a column has the labels, stop at folders or packs that may be tasks, or datasets of their own."""
        heads = self.heads
        are_packs = all(
            _pack_or_folder(place) in place.folders[place.rest[0][0] :] for place in self.places if place.rest
        )
        are_above_splits = any(place.rest and place.rest[0][0] <= place.split_depth for place in self.places)
        are_tasks = may_be_tasks and (self.are_dates() or all(map(TASK.fullmatch, heads)))
        are_datasets = (are_packs or are_above_splits) and not all(map(STORAGE.fullmatch, heads))
        if len(heads) > 1 and (are_tasks or are_datasets) and not any(map(self.follow, ROLES)):
            finding = f"{listing(heads)} may be tasks, or datasets of their own. To take one, point at it."
            raise self._stop_at_head(finding, "task", "any")

    def check_paths_mean_nothing(self, may_be_labels: bool, may_be_tasks: bool) -> None:
        """Stop if a list has no column for what the folders in its paths may be."""
        origins = self._account.origins
        if len(self.heads) < 2 or "task" in origins or all(map(STORAGE.fullmatch, self.heads)):
            return
        finding = f"the list has no column for what its folders {listing(self.heads)} may be."
        if self.are_dates():
            if may_be_tasks and self._account.keys.task is None and not self.follow("label"):
                raise self._stop_at_head(finding, "task", "any")
        elif may_be_labels and "label" not in origins and self._account.keys.label is None:
            raise self._stop_at_head(finding, "label", "task", "any")

    def check_agree_on_tasks(self, are_tasks: bool) -> None:
        """Stop if image files have one task by their folders, and another by a table or by the files beside them."""
        if len(self.heads) > 1 and (are_tasks or self.are_dates()) and not self.follow("task"):
            raise self._account.stop(
                f"the folders {listing(self.heads, 3)} and the column task give different tasks.",
                ("To take the column", self._account.key("task", "task")),
                ("To take the folders", self._account.key("task", "none")),
            )

    def follow(self, role: str) -> bool:
        """Tell whether the folders sort the images just as a column does."""
        pairs = {(place.head, getattr(row, role)) for place in self.places if place.head for row in place.rows}
        pairs = {(head, value) for head, value in pairs if value}
        return bool(pairs) and len(pairs) == len({head for head, _ in pairs}) == len({value for _, value in pairs})

    def reconcile_labels(self, column: str, has_precedence: bool) -> None:
        """Files may have labels both in a table and as folders. Where they agree, the folders name the classes."""
        heads = self.heads
        if len(heads) < 2 or self.are_dates() or all(STORAGE.fullmatch(n) or TASK.fullmatch(n) for n in heads):
            return
        if self.follow("label") or not any(row.label for place in self.places if place.head for row in place.rows):
            names = {row.label: place.head for place in self.places if place.head for row in place.rows if row.label}
            labels = {row.label for place in self.places for row in place.rows}
            if has_precedence or not (names or labels & set(heads)):
                return
            self._account.origins["label"] = f"folders, with which {column} agrees"
            for place in self.places:
                for row in place.rows:
                    row.label = place.head if place.head in heads else names.get(row.label, row.label)
        elif not has_precedence:
            raise self._account.stop(
                f"the folders {listing(heads, 3)} and {column} give different labels.",
                ("To take the column", self._account.key("label", column.removeprefix("the column "))),
                ("To take the folders", self._account.key("label", "none")),
            )

    def give(self, role: str, is_certain: bool) -> None:
        """Make the first level the labels or the tasks, unless the next one has as good a claim."""
        heads = self.heads
        if not heads:
            return
        self._check_photos()
        self._check_one_dataset(role)
        if not is_certain:
            self._check_next_level(role)
        loose = [row for place in self.places if not place.rest and self._is_training(place) for row in place.rows]
        if loose:
            raise self._stop_at_loose(loose, f"none of the folders {listing(heads, 3)}")
        self._account.origins[role] = "folders and packs" if self._series else "folders"
        for place in self.places:
            place.give(role, place.head)

    def _is_training(self, place: Place) -> bool:
        said = [name.lower() for name in self._account.keys.train]
        return not place.split or (place.split.lower() in said if said else split_in(place.split)[0] == "train")

    def _check_photos(self) -> None:
        odd = [place for place in self.places for _, name in place.rest[:2] if re.fullmatch(NO_PHOTOS, name, re.I)]
        names = {name for place in self.places for _, name in place.rest[:2]}
        if odd and any(
            is_generic(name) or name.lower() in ("rgb", "jpegimages") for name in names if name[0].isalpha()
        ):
            found = sorted(name for name in names if re.fullmatch(NO_PHOTOS, name, re.I))
            raise self._account.stop(
                f"the images in {listing(found)} seem to be masks or copies of the others.",
                ("To leave them out", self._account.ignoring(found, anywhere=True)),
                ("If they are a class", self._key(odd[0], {odd[0].rest[0][0]: "label"})),
            )
        kinds = {isinstance(name, PackName) for name in map(_pack_or_folder, self.places)}
        if len(kinds) > 1 and not self.are_dates():
            packs = sorted({name for name in map(_pack_or_folder, self.places) if isinstance(name, PackName)})
            raise self._account.stop(
                f"it has both image files and packs, such as {listing(packs, 3)}.",
                ("To leave out the packs", self._account.ignoring([f"{name}.*" for name in packs], anywhere=True)),
                ("To use both, say what the folders are", self._key(self.places[0], self._at_head("label"))),
            )

    def _check_one_dataset(self, role: str) -> None:
        above = [place for place in self.places if place.below and place.rest[0][0] <= place.split_depth]
        if role == "label" and above:
            place = above[0]
            raise self._account.stop(
                f"{listing(self.heads)}: each is a dataset with its own splits. Point at one of them.",
                ("If they are tasks", self._key(place, {place.rest[0][0]: "task", place.rest[1][0]: "label"})),
                ("To pool them", self._key(place, {place.rest[1][0]: "label"})),
            )

    def _check_next_level(self, role: str) -> None:
        """Names that come again in several folders mean something, as the classes in a folder for each domain do."""
        parents = {(place.split, place.head, place.below) for place in self.places if place.below}
        counts = Counter(below for _, _, below in parents)
        again = sorted(name for name, count in counts.items() if count > 1 and not STORAGE.fullmatch(name))
        are_days = self.are_dates() and role == "task" and all(name.isdecimal() or is_date(name) for name in again)
        if len(again) > 1 and not are_days:
            place = next(place for place in self.places if place.below in again)
            (upper, _), (lower, _) = place.rest[:2]
            first, second = listing(self.heads, 2), listing(again, 2)
            raise self._account.stop(
                f"the folders {listing(again)} come again below {listing(self.heads)}, so either level may be meant.",
                (f"If {first} are classes", self._key(place, {upper: "label"})),
                (f"If they are tasks, and {second} classes", self._key(place, {upper: "task", lower: "label"})),
                (f"If {second} are classes, and the rest means nothing", self._key(place, {lower: "label"})),
                (f"If {first} are tasks, without labels", self._key(place, {upper: "task"})),
                (f"If {second} are tasks, without labels", self._key(place, {lower: "task"})),
            )

    def empty_heads(self) -> dict[str, Folders]:
        """Return the empty folders that lie beside the training images' classes or tasks, by name."""
        parents = {
            place.folders[: place.rest[0][0]] for place in self.places if place.rest and self._is_training(place)
        }
        beside = {folders[-1]: folders for folders in self._empty if folders and folders[:-1] in parents}
        self._account.pass_over("empty folders", ("/".join(f) for f in self._empty if f))
        return {name: folders for name, folders in beside.items() if not is_split(name)}

    def _at_head(self, role: str) -> dict[int, str]:
        place = next(place for place in self.places if place.rest)
        return {place.rest[0][0]: role}

    def _stop_at_head(self, finding: str, *roles: str) -> UserError:
        cases = {"label": "If they are classes", "task": "If they are tasks", "any": "If they mean nothing"}
        place = next(place for place in self.places if place.rest and self._is_training(place))
        choices = [(cases[role], self._key(place, {place.rest[0][0]: role})) for role in roles]
        if place.below and "label" in roles:
            lower = {place.rest[1][0]: "label"}
            choices.append((f"If {place.below} below is a class", self._key(place, lower)))
            choices.append(("If that, and they are tasks", self._key(place, {place.rest[0][0]: "task", **lower})))
        return self._account.stop(finding, *choices)

    def _stop_at_loose(self, rows: Sequence[Row], where: str) -> UserError:
        paths = sorted((row.path for row in rows), key=natural)
        skipping = self._account.ignoring(re.sub(r"[^/]*(?=\.\w+$)", "*", path, count=1) for path in paths)
        return self._account.stop(
            f"{listing(paths, 3)} lies in {where}. Move each to its folder.",
            ("To leave them out", self._account.ignoring(paths) if len(paths) < 9 else skipping),
            ("To take all images as one task without labels", self._key(self.places[0], {})),
        )

    def _key(self, place: Place, roles: dict[int, str]) -> str:
        """Return the key that gives the levels at some depths these roles. Splits are still found by their names."""
        is_folder = place.split_depth >= 0 and not isinstance(place.folders[place.split_depth], PackName)
        said = {place.split_depth: "split"} if is_folder else {}
        levels = [{**said, **roles}.get(depth, "any") for depth in range(max(roles, default=0) + 1)]
        return self._account.key("levels", levels)

    @staticmethod
    def _path(place: Place, level: int) -> str:
        depth = place.rest[level][0]
        return "/".join(place.folders[: depth + 1]) + (".*" if isinstance(place.folders[depth], PackName) else "")


def _pack_or_folder(place: Place) -> str:
    return next((name for name in place.folders if isinstance(name, PackName)), "")


def _is_shard(name: str, rows: list[Row]) -> bool:
    """img2dataset names a folder by its number, and each file in it by that number and some more digits."""
    own = re.compile(rf"{name}\d{{1,6}}\.\w+") if re.fullmatch(r"\d{5,}", name) else None
    return own is not None and all(own.fullmatch(row.name.rpartition("/")[2]) for row in rows)
