"""A process's limits, read from trees like those of the kernel's control groups."""

from pathlib import Path

import pytest

from ucl_dist.runtime import limits
from ucl_dist.runtime.storage import write_text

VERSION_2 = {
    "memberships": "0::/job/step/task\n",
    "job/memory.max": "5000\n",
    "job/cpu.max": "250000 100000\n",
    "job/step/memory.max": "7000\n",
    "job/step/task/memory.max": "max\n",
    "job/step/task/cpu.max": "max 100000\n",
    "other/memory.max": "1000\n",
}
# A container sees its own group as the root, under the name that the host knows it by.
VERSION_1 = {
    "memberships": "4:memory:/job/step\n2:cpu,cpuacct:/docker/abc\n1:cpuset:/\n0::/\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/job/memory.limit_in_bytes": "5000\n",
    "cpu/cpu.cfs_quota_us": "300000\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/docker/cpu.cfs_quota_us": "-1\n",
    "cpu/docker/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_the_tightest_limit_of_a_group_and_those_above_it_holds(files, monkeypatch):
    monkeypatch.setattr(limits, "CGROUPS", Path.cwd())
    monkeypatch.setattr(limits, "MEMBERSHIPS", Path("memberships"))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    assert limits.cores() == 64
    for name, text in files.items():
        write_text(Path(name), text)
    assert (limits.cores(), limits.host_bytes()) == (3, 5000)
