"""A real Slurm of four nodes, in namespaces of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.test_commands import wait_until
from tests.tiny import CHECKOUT, environment

NAMESPACES = ("--pid", "--net", "--mount", "--uts", "--ipc")


class Cluster:
    def __init__(self, pid):
        self.pid = pid

    def start(self, *line, **variables):
        enter = ["nsenter", f"--target={self.pid}", *NAMESPACES, "env", "-C", Path.cwd()]
        variables = {**environment(), "SLURM_CONF": "/run/slurm-test/slurm.conf", **variables}
        return subprocess.Popen(
            [*enter, *map(str, line)], env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def run(self, *line, status=0, **variables):
        process = self.start(*line, **variables)
        output = process.communicate()[0]
        assert process.returncode == status, output
        return output

    def launch(self, *words, **options):
        return self.run(sys.executable, CHECKOUT / "launch" / "slurm.py", *words, **options)

    def ucl_dist(self, *words):
        return self.run(sys.executable, "-m", "ucl_dist", *words)

    def wait(self):
        wait_until(lambda: not self.run("squeue", "--noheader").strip(), 400)


@pytest.fixture(scope="session")
def started_cluster():
    if missing := [name for name in ("slurmctld", "slurmd", "munged", "ip", "nsenter") if not shutil.which(name)]:
        pytest.skip(f"needs Slurm: {missing[0]} is not installed")
    unshare = ["unshare", *NAMESPACES, "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid() or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs root and namespaces, to start a Slurm of its own")
    script = Path(__file__).with_name("cluster.sh")
    with subprocess.Popen(
        [*unshare, "bash", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as outer:
        assert outer.stdout.readline() == "ready\n"
        yield Cluster(psutil.Process(outer.pid).children()[0].pid)


@pytest.fixture
def cluster(started_cluster):
    yield started_cluster
    started_cluster.run("scancel", "--user=root")
