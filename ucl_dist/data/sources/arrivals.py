"""What has arrived in an unlabelled stream, and which task each new image joins."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import count

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import UNLABELLED, Part, make_part
from ucl_dist.data.sources.dates import is_date

FEWEST = 2  # images that make a task, since a batch needs two
LEFT_OUT = {
    "blank": "blank",
    "repeated": "repeated",
    "learned": "already learned",
    "unreadable": "unreadable",
    "test_copies": "copied from the test images",
    "forgotten": "forgotten",
    "undated": "in a folder without a date",
}


@dataclass(frozen=True)
class Arrival:
    """The images that have come to one folder since the last update, counted by what becomes of them."""

    folder: str
    task: str | None = None
    """The task that the new images join. With none, they are too few, and wait for the next update."""
    new: int = 0
    blank: int = 0
    repeated: int = 0
    learned: int = 0
    unreadable: int = 0
    test_copies: int = 0
    forgotten: int = 0
    undated: int = 0

    @property
    def is_plain(self) -> bool:
        """Return whether the folder is a task of new images, with nothing left out."""
        return self == Arrival(self.folder, self.folder, self.new)

    @property
    def is_rejected(self) -> bool:
        """Return whether junk came, and too little else to train on."""
        return self.task is None and self.blank + self.repeated + self.unreadable + self.test_copies > 0

    def describe(self) -> str:
        """Return the counts as one sentence."""
        new = f"{self.new:,} new {'image' if self.new == 1 else 'images'}"
        if self.new and self.task != self.folder:
            new += f", for the task {self.task}" if self.task else ", waiting for more"
        left_out = [f"{getattr(self, name):,} {words}" for name, words in LEFT_OUT.items() if getattr(self, name)]
        return f"{self.folder}: {new}" + (f"; left out {', '.join(left_out)}." if left_out else ".")


def new_tasks(tasks: dict[str, list[str]], data: Data) -> tuple[list[str], list[Part]]:
    """Return the name and a part of each folder that has images. Which of them are new shows once they are sifted."""
    filled = {name: images for name, images in tasks.items() if images}
    return list(filled), [make_part("train", task, [(UNLABELLED, own)]) for task, own in enumerate(filled.values())]


def undated(folders: Collection[str], known: Collection[str], data: Data) -> set[str]:
    """Return the folders that are no tasks, as `quarantine` is none among months."""
    are_all_tasks = data.folders == "tasks" or data.read.levels or data.read.tasks
    if are_all_tasks or not any(map(is_date, [*known, *folders])):
        return set()
    return {name for name in folders if name not in known and not is_date(name)}


def gather(new: Mapping[str, int], known: Collection[str]) -> dict[str, list[str]]:
    """Return each new task with the folders that its images come from, given the number of new images in each folder.

    A new folder is a task. Late images, and those that are too few for a task, join the next one. If none follows,
    they are a task of their own, such as `2026-02+1`.
    """
    late = [name for name in new if new[name] and name in known]
    waiting = []
    tasks = {}
    for name in new:
        if new[name] and name not in known:
            waiting.append(name)
        if sum(new[folder] for folder in waiting) >= FEWEST:
            tasks[name] = [*late, *waiting]
            late, waiting = [], []
    if sum(new[folder] for folder in (*late, *waiting)) >= FEWEST:
        names = (f"{late[-1]}+{number}" for number in count(1))
        tasks[next(name for name in names if name not in known)] = [*late, *waiting]
    return tasks
