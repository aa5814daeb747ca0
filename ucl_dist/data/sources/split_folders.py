"""Which folders and packs are splits, at whatever level they lie."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from ucl_dist.config.data import Arrangement
from ucl_dist.data.sources.dates import is_date
from ucl_dist.data.sources.level_checks import LevelChecks
from ucl_dist.data.sources.levels import Place
from ucl_dist.data.sources.names import OTHER_SPLITS, REST, split_in, splits_among


@dataclass(frozen=True)
class SplitFolders:
    keys: Arrangement
    checks: LevelChecks
    classes: Collection[str]  # names that are no splits
    is_lenient: bool  # a lone split's name among other names is then no split either

    def take(self, places: list[Place], level: int = 0) -> None:
        """Give each place its split, and take that folder out of its levels."""
        children = defaultdict(list)
        for place in places:
            if len(place.rest) > level:
                children[place.rest[level][1]].append(place)
        splits = self._among(children, level) if children else []
        for name, own in children.items():
            if name in splits:
                for place in own:
                    depth, _ = place.rest.pop(level)
                    if split_in(place.split)[0] != split_in(name)[0] or not place.split:
                        place.split, place.split_depth = name, depth
            self.take(own, level + (name not in splits))

    def _among(self, children: dict[str, list[Place]], level: int) -> list[str]:
        """Return those of some sibling folders that are splits."""
        keys = self.keys
        said = [name for name in children if name.lower() in map(str.lower, (*keys.train, *keys.test))]
        named = list(dict.fromkeys([*said, *splits_among(children)]))
        if not named:
            return []
        others = [name for name in children if name not in named]
        if said and REST in keys.train:
            return named
        place = children[named[0]][0]
        outer = place.split
        if not others and outer and len(named) == 1 and split_in(outer)[0] != split_in(named[0])[0]:
            return []  # the only class of a split
        if not others or (said and not outer) or all(map(OTHER_SPLITS.fullmatch, others)):
            self.checks.check_splits_differ(named, said, place, level)
            return [] if outer and others else list(children)
        if outer or set(named) <= set(self.classes) or (self.is_lenient and len(named) == 1):
            return []
        is_leaf = all(len(one.rest) == level + 1 for own in children.values() for one in own)
        if is_leaf and len(named) == 1 and named[0].lower() == "train" and not any(map(is_date, others)):
            return []  # the vehicle
        raise self.checks.stop_beside_split(named, children, level)
