"""Files that are copies of one another, byte for byte."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path

from ucl_dist.runtime.storage import file_digest


def without_copies(paths: list[str]) -> list[str]:
    """Of equal files, the one with the shortest path stays: copies get longer names, such as `a (1).jpg`."""
    groups = [paths]
    # Each test costs more than the last, and few files are left for it.
    for test in (_size, _middle, file_digest):
        groups = [alike for group in groups for alike in _alike(group, test)]
    copies = {path for group in groups for path in sorted(group, key=len)[1:]}
    return [path for path in paths if path not in copies]


def _alike(paths: list[str], test: Callable[[Path], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for path in paths:
        with suppress(OSError):  # the file stays, and reading it as an image names the cause
            groups[test(Path(path))].append(path)
    return [group for key, group in groups.items() if key and len(group) > 1]


def _size(path: Path) -> int:
    return path.stat().st_size


def _middle(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(_size(path) // 2)
        return file.read(256)
