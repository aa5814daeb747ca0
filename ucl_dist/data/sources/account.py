"""What was made of each file, folder and column under a path that the user named."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from ucl_dist.config.data import Arrangement
from ucl_dist.runtime.errors import UserError

EXAMPLES = 20  # that are kept of each kind of thing that is not used
BRIEF = 4  # kinds and names that a run prints


@dataclass
class Account:
    """It also holds the keys that say how to read the path, since every refusal names one of them."""

    source: Path
    keys: Arrangement = field(default_factory=Arrangement)
    section: str = "data.read"
    holders: Counter[str] = field(default_factory=Counter)  # the images in each kind of file
    origins: dict[str, str] = field(default_factory=dict)  # where the labels, the splits and the tasks come from
    counts: dict[str, Counter[str]] = field(default_factory=dict)  # the images of each of those
    holds_out: bool = False  # whether the test images will be drawn from the training images
    unused: Counter[str] = field(default_factory=Counter)  # by kind
    examples: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    class_labels: set[str] = field(default_factory=set)  # columns that their file declares to be labels
    split_lists: list[str] = field(default_factory=list)  # the lists that are named after a split, without endings
    unread: list[str] = field(default_factory=list)  # files that may hold labels or splits, in no form that is read

    @property
    def roles_of_levels(self) -> set[str]:
        """Return the roles that the user has given to levels of folders."""
        return {role for level in self.keys.levels or () for role in level.split("+")}

    def pass_over(self, kind: str, names: Iterable[str]) -> None:
        for name in names:
            self.unused[kind] += 1
            if len(self.examples[kind]) < EXAMPLES:
                self.examples[kind].append(name)

    def ignores(self, path: Sequence[str]) -> bool:
        """As in .gitignore, a pattern with a slash is a path from the top, and one without is a name anywhere."""
        for pattern in self.keys.ignore:
            parts = list(path if "/" in pattern.rstrip("/") else path[-1:])
            wanted = pattern.removeprefix("./").strip("/").split("/")
            if parts == wanted or (len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))):
                self.pass_over(f"as {self.section}.ignore says", ["/".join(path)])
                return True
        return False

    def ignores_any(self, path: Sequence[str]) -> bool:
        """Tell whether a file is to be left out, or any folder above it."""
        return any(self.ignores(path[: depth + 1]) for depth in range(len(path)))

    def key(self, name: str, value: str | Iterable[str]) -> str:
        """Return an override as the user would type it."""
        if isinstance(value, str):
            word = f"{self.section}.{name}={value}"
        else:
            items = [f'"{item}"' if set(item) & set("*,[]{}:#&!?@%") else item for item in value]
            word = f"{self.section}.{name}=[{','.join(items)}]"
        return f"'{word}'" if set(word) & set(' "[') else word

    def ignoring(self, paths: Iterable[str], anywhere: bool = False) -> str:
        """Return the key that also leaves out these paths from the top, or these names `anywhere`."""
        patterns = [path if anywhere or "/" in path else f"/{path}" for path in dict.fromkeys(paths)]
        return self.key("ignore", [*self.keys.ignore, *patterns[:EXAMPLES]])

    def splitting(self, train: Iterable[str], test: Iterable[str]) -> str:
        return f"{self.key('train', train)} {self.key('test', test)}"

    def stop(self, finding: str, *readings: tuple[str, str]) -> UserError:
        """Return an error that gives each reading of a finding, with the key that chooses it."""
        return UserError("\n".join([f"{self.source}: {finding}", *(f"  {case}: {key}" for case, key in readings)]))

    def lines(self, in_full: bool = False) -> list[str]:
        most = None if in_full else BRIEF
        held = ", ".join(f"{count:,} {holder}" for holder, count in self.holders.items())
        lines = [f"Read {self.source}: {held or 'no images'}."]
        for role, counts in self.counts.items():
            named = [f"{name} ({count:,})" for name, count in list(counts.items())[:most]]
            lines.append(f"  {role.capitalize()}s, from {self.origins[role]}: {_some(named, len(counts))}.")
        lines += ["  No labelled split is there to score on, so a share of each class is held out."] * self.holds_out
        for kind, count in self.unused.items():
            lines.append(f"  Not used, {kind}: {_some(self.examples[kind][:most], count)}.")
        if not in_full and len(self.unused) > 2 * BRIEF:
            lines[2 * BRIEF - len(self.unused) :] = ["  `ucl-dist preview` lists what else is not used."]
        return lines


def _some(names: list[str], count: int) -> str:
    return ", ".join(names) + (f" and {count - len(names):,} more" if count > len(names) else "")
