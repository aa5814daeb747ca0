"""How many of its machine's cores, and how much of its memory, this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")


def cores() -> int:
    """Count the cores that this process may use.

    Under Slurm, or a container's quota, that is fewer than the machine has.
    """
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def host_bytes() -> int:
    """Return the machine's memory, or less where Slurm or a container sets a limit."""
    limits = [psutil.virtual_memory().total, int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20]
    for group in _groups("memory"):
        limits += _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
    return min(filter(None, limits))


def _groups(controller: str) -> Iterator[Path]:
    """Return the folders of this process's control group and of those above it, since any of them may set a limit."""
    with suppress(OSError):
        for line in MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            # Version 2 has one tree, and names no controllers. Version 1 has a tree for each.
            if not controllers or controller in controllers.split(","):
                tree = CGROUPS / controller if controllers else CGROUPS
                own = Path(path.lstrip("/"))
                yield from (tree / group for group in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Read a cgroup's numbers. There are none if a file is missing, or says "max"."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
