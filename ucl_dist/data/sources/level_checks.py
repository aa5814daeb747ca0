"""Where levels of folders have two readings: the refusals, and the keys that they offer."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ucl_dist.data.sources.account import Account
from ucl_dist.data.sources.columns import NONE
from ucl_dist.data.sources.dates import is_date, may_be_dates
from ucl_dist.data.sources.folders import natural
from ucl_dist.data.sources.levels import Levels, Place
from ucl_dist.data.sources.names import NO_PHOTOS, REST, STORAGE, TASK, apart_from_split, is_generic, split_in
from ucl_dist.data.sources.rows import ROLES, PackName, Row
from ucl_dist.runtime.errors import UserError, listing

MEANINGS = {"label": "classes", "task": "tasks", "group": "groups", "split": "splits", "any": "only storage"}


class LevelChecks:
    """They change nothing, and offer only readings with the `roles` that the command can use."""

    def __init__(self, levels: Levels, account: Account, roles: Collection[str], needs_labels: bool) -> None:
        self._levels = levels
        self._account = account
        self._roles = roles
        self._needs_labels = needs_labels

    def check_deep_enough(self, said: Sequence[str]) -> None:
        """Stop at images that lack a level which the user has named. Missing labels are dealt with later."""
        for role in (role for role in ROLES if role in self._roles and role != "label"):
            depth = max((depth for depth, own in enumerate(said, 1) if role in own), default=0)
            loose = [row for place in self._levels.places if len(place.rest) < depth for row in place.rows]
            if loose:
                raise self._stop_at_loose(loose, f"no folder for its {role}")

    def check_splits_differ(self, named: list[str], said: list[str], place: Place, level: int) -> None:
        """Stop if several sibling folders, of which `place` is in one, have the same role as splits."""
        for role in {split_in(name)[0] for name in named} - {split_in(name)[0] for name in said}:
            same = sorted(name for name in named if split_in(name)[0] == role)
            if len(same) > 1 and not (self._account.keys.test and role != "train"):
                key = "train" if role == "train" else "test"
                choices = [(f"To take {name}", self._account.key(key, [name])) for name in same[:4]]
                choices.append(("To take all", self._account.key(key, same)))
                if all(all(apart_from_split(name)) for name in named):
                    rests = listing((apart_from_split(name)[1] for name in same), 2)
                    for own in (own for own in ("label", "task") if own in self._roles):
                        levels = self._key(place, {place.rest[level][0]: f"split+{own}"})
                        choices.append((f"If {rests} are {MEANINGS[own]}", levels))
                raise self._account.stop(f"{listing(same)} name the same split.", *choices)

    def stop_beside_split(self, named: list[str], children: dict[str, list[Place]], level: int) -> UserError:
        """Return the refusal of sibling folders of which only those `named` look like splits."""
        account = self._account
        others = [name for name in children if name not in named]
        place = children[named[0]][0]
        paths = [children[name][0].pattern(level) for name in others]
        trained = [name for name in named if split_in(name)[0] == "train"]
        choices = [(f"If {listing(others, 2)} is no part of the data", account.ignoring(paths))]
        if len(trained) == len(named):
            choices.append(("If it is the test split", account.key("test", others)))
        if not trained:
            choices.append((f"If {named[0]} is none", account.ignoring([place.pattern(level)])))
            are_classes = any(one.rest[level + 1][1] in others for one in children[named[0]] if one.rest[level + 1 :])
            train = [REST] if are_classes else others
            choices.append((f"If {listing(others, 2)} is for training", account.splitting(train, named[:1])))
        if account.keys.levels is None:
            depth = place.rest[level][0]
            choices += [(f"If all are {MEANINGS[own]}", self._key(place, {depth: own})) for own in ("label", "task")]
        else:  # other levels would take back what the user has said, and could lead to this refusal again
            choices.append(("If no folder is a split", account.key("split", NONE)))
        finding = f"{listing(named)} looks like a split, and {listing(others)} beside it like none."
        return account.stop(finding, *choices)

    def stop_at_other_labels(self, column: str) -> UserError:
        return self._account.stop(
            f"the folders {listing(self._levels.heads, 3)} and {column} give different labels.",
            ("To take the column", self._account.key("label", column.removeprefix("the column "))),
            ("To take the folders", self._account.key("label", NONE)),
            *self._choices(self._first, [("split",)]),
        )

    def check_first_level(self, role: str, is_certain: bool) -> None:
        """Stop unless it can be the labels or the tasks, and the next level has no claim as good."""
        levels = self._levels
        self.check_photos()
        self._check_packs()
        self._check_one_dataset(role)
        if not is_certain:
            self._check_next_level(role)
        loose = [row for place in levels.places if not place.rest and levels.is_training(place) for row in place.rows]
        if loose:
            raise self._stop_at_loose(loose, f"none of the folders {listing(levels.heads, 3)}")

    def check_are_classes(self) -> None:
        """Stop if the folders look like something else than classes."""
        heads = self._levels.heads
        dated = [name for name in heads if is_date(name) and not name.isdecimal()]
        is_fan_out = len(heads) > 16 and all(re.fullmatch("[0-9a-f]{2}", name) for name in heads)
        is_index = all(
            len(one.head) == 1 and one.below.lower().startswith(one.head.lower()) for one in self._levels.places
        )
        if dated or may_be_dates(heads) or all(map(TASK.fullmatch, heads)):
            look = f"{listing(dated or heads)} look like dates or tasks"
        elif all(map(STORAGE.fullmatch, heads)) or ((is_fan_out or is_index) and not all(map(str.isdecimal, heads))):
            look = f"{listing(heads)} look like folders that only store the images"
        elif any(isinstance(place.head, PackName) for place in self._levels.places):
            look = f"{listing(heads)} may be classes or tasks"
        else:
            return
        need = " Classes are needed to score on, or for data.tasks to cut." * self._needs_labels
        raise self._stop_at_head(f"{look}.{need}", "label", "task", "any")

    def check_mean_nothing(self, may_be_tasks: bool) -> None:
        """Where a column has the labels, stop at folders or packs that may be tasks, or datasets of their own."""
        heads = self._levels.heads
        are_packs = all(place.pack in place.folders[place.rest[0][0] :] for place in self._levels.places if place.rest)
        are_above_splits = any(place.rest and place.rest[0][0] <= place.split_depth for place in self._levels.places)
        are_tasks = may_be_tasks and (self._levels.are_dates() or all(map(TASK.fullmatch, heads)))
        are_datasets = (are_packs or are_above_splits) and not all(map(STORAGE.fullmatch, heads))
        if len(heads) > 1 and (are_tasks or are_datasets) and not any(map(self._levels.follow, ROLES)):
            finding = f"{listing(heads)} may be tasks, or datasets of their own. To take one, point at it."
            raise self._stop_at_head(finding, "task", "any")

    def check_paths_mean_nothing(self, may_be_labels: bool, may_be_tasks: bool) -> None:
        """Stop if a list has no column for what the folders in its paths may be."""
        origins = self._account.origins
        if len(self._levels.heads) < 2 or "task" in origins or all(map(STORAGE.fullmatch, self._levels.heads)):
            return
        finding = f"the list has no column for what its folders {listing(self._levels.heads)} may be."
        if self._levels.are_dates():
            if may_be_tasks and self._account.keys.task is None and not self._levels.follow("label"):
                raise self._stop_at_head(finding, "task", "any")
        elif may_be_labels and "label" not in origins and self._account.keys.label is None:
            raise self._stop_at_head(finding, "label", "task", "any")

    def check_agree_on_tasks(self, are_tasks: bool) -> None:
        """Stop if image files have one task by their folders, and another by a table or by the files beside them."""
        if len(self._levels.heads) > 1 and (are_tasks or self._levels.are_dates()) and not self._levels.follow("task"):
            raise self._account.stop(
                f"the folders {listing(self._levels.heads, 3)} and the column task give different tasks.",
                ("To take the column", self._account.key("task", "task")),
                ("To take the folders", self._account.key("task", "none")),
            )

    def check_photos(self) -> None:
        """Stop at folders of masks or thumbnails."""
        odd = [
            place for place in self._levels.places for _, name in place.rest[:2] if re.fullmatch(NO_PHOTOS, name, re.I)
        ]
        names = {name for place in self._levels.places for _, name in place.rest[:2]}
        if odd and any(
            is_generic(name) or name.lower() in ("rgb", "jpegimages") for name in names if name[0].isalpha()
        ):
            found = sorted(name for name in names if re.fullmatch(NO_PHOTOS, name, re.I))
            raise self._account.stop(
                f"the images in {listing(found)} seem to be masks or copies of the others.",
                ("To leave them out", self._account.ignoring(found, anywhere=True)),
                ("To use them too", self._key_as_it_seems(odd[0])),
            )

    def _check_packs(self) -> None:
        kinds = {bool(place.pack) for place in self._levels.places}
        if len(kinds) > 1 and not self._levels.are_dates():
            packs = sorted({place.pack for place in self._levels.places if place.pack})
            raise self._account.stop(
                f"it has both image files and packs, such as {listing(packs, 3)}.",
                ("To leave out the packs", self._account.ignoring([f"{name}.*" for name in packs], anywhere=True)),
                ("To use both, say what the folders are", self._key_as_it_seems(self._first)),
            )

    def _check_one_dataset(self, role: str) -> None:
        above = [place for place in self._levels.places if place.below and place.rest[0][0] <= place.split_depth]
        if role == "label" and above:
            finding = f"{listing(self._levels.heads)}: each is a dataset with its own splits. Point at one of them."
            raise self._account.stop(finding, *self._choices(above[0], [("task", "label"), ("any", "label")]))

    def _check_next_level(self, role: str) -> None:
        """Names that come again in several folders mean something, as the classes in a folder for each domain do."""
        levels = self._levels
        heads = levels.heads
        parents = {(place.split, place.head, place.below) for place in levels.places if place.below}
        counts = Counter(below for _, _, below in parents)
        again = sorted(name for name, count in counts.items() if count > 1 and not STORAGE.fullmatch(name))
        are_days = levels.are_dates() and role == "task" and all(name.isdecimal() or is_date(name) for name in again)
        if len(again) > 1 and not are_days:
            place = next(place for place in levels.places if place.below in again)
            readings = [("label",), ("task", "label"), ("any", "label"), ("task",), ("any", "task")]
            raise self._account.stop(
                f"the folders {listing(again)} come again below {listing(heads)}, so either level may be meant.",
                *self._choices(place, [*readings, ("split", "label"), ("label", "split")]),
            )
        inner = [place for place in levels.places if place.below in heads and place.below != place.head]
        if role == "label" and len({place.below for place in inner}) > 1:
            name = inner[0].head
            choices = [
                ("If it is no part of the data", self._account.ignoring([inner[0].pattern(0)])),
                ("If it is a class", self._key_as_it_seems(inner[0])),
            ]
            choices += [] if inner[0].split else [("If it is the test split", self._account.splitting([REST], [name]))]
            raise self._account.stop(f"{name} holds folders that are named like the classes beside it.", *choices)

    @property
    def _first(self) -> Place:
        named = [place for place in self._levels.places if place.rest]
        return next(filter(self._levels.is_training, named), named[0])

    def _stop_at_head(self, finding: str, *roles: str) -> UserError:
        has_labels_below = self._first.below and "label" in roles
        readings: list[tuple[str, ...]] = [(role,) for role in roles]
        readings += [("any", "label"), ("task", "label"), ("split", "label")] if has_labels_below else [("split",)]
        return self._account.stop(finding, *self._choices(self._first, readings))

    def _choices(self, place: Place, readings: Iterable[tuple[str, ...]]) -> list[tuple[str, str]]:
        """Return the words and the key for those readings of the next two levels that this command can use."""
        names = [self._levels.heads, sorted({one.below for one in self._levels.places} - {""}, key=natural)]
        lacks_labels = self._needs_labels and "label" not in self._account.origins
        choices = []
        for reading in readings:
            roles = ["group" if role == "task" and "group" in self._roles else role for role in reading]
            if not {*roles} <= {*self._roles, "any"} or (lacks_labels and "label" not in roles):
                continue
            if "split" in roles:
                splits = names[roles.index("split")]
                are_numbered = any(is_date(name) or TASK.fullmatch(name) or STORAGE.fullmatch(name) for name in splits)
                if "split" in self._account.origins or len(splits) > 4 or are_numbered or may_be_dates(splits):
                    continue
            cases = [f"{listing(own, 2)} are {MEANINGS[role]}" for own, role in zip(names, roles, strict=False)]
            depths = {depth: role for (depth, _), role in zip(place.rest, roles, strict=False)}
            choices.append((f"If {', and '.join(cases)}", self._key(place, depths)))
        return choices

    def _stop_at_loose(self, rows: Sequence[Row], where: str) -> UserError:
        paths = sorted((row.path for row in rows), key=natural)
        skipping = self._account.ignoring(re.sub(r"[^/]*(?=\.\w+$)", "*", path, count=1) for path in paths)
        return self._account.stop(
            f"{listing(paths, 3)} lies in {where}. Move each to its folder.",
            ("To leave them out", self._account.ignoring(paths) if len(paths) < 9 else skipping),
            ("To take all images as one task without labels", self._key(self._levels.places[0], {})),
        )

    def _key_as_it_seems(self, place: Place) -> str:
        is_task = "label" not in self._roles or (self._levels.are_dates() and not self._needs_labels)
        return self._key(place, {place.rest[0][0]: "task" if is_task else "label"})

    def _key(self, place: Place, roles: dict[int, str]) -> str:
        """Return the key that gives the levels at some depths these roles. Splits are still found by their names."""
        is_folder = place.split_depth >= 0 and not isinstance(place.folders[place.split_depth], PackName)
        said = {place.split_depth: "split"} if is_folder else {}
        levels = [{**said, **roles}.get(depth, "any") for depth in range(max(roles, default=0) + 1)]
        return self._account.key("levels", levels)
