"""How tasks find each other."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.pool import Pool
from tests.tiny import environment
from ucl_dist.cluster import tasks
from ucl_dist.config.schema import Train
from ucl_dist.engine.ranks import Ranks
from ucl_dist.runtime.errors import RunError

TASK = """
import pathlib, torch
from ucl_dist.cluster import tasks
from ucl_dist.config.schema import Train
from ucl_dist.engine.ranks import Ranks, leave
assert tasks.adopt_srun()
tasks.meet(pathlib.Path("shared"))
ranks = Ranks(Train(device="cpu", timeout_minutes=0.5))
assert ranks.sum_(torch.ones(1)) == 2
leave()
"""
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
# Two nodes joined by a cable. The first one's name has a loopback address, as on Ubuntu, and the second's has none.
TWO_NODES = """
set -e
mount -t tmpfs tmpfs /run
printf '127.0.0.1 localhost\\n127.0.1.1 first\\n' > /run/hosts && mount --bind /run/hosts /etc/hosts
echo 'hosts: files' > /run/nsswitch && mount --bind /run/nsswitch /etc/nsswitch.conf
hostname first
ip netns add second
ip link add cable type veth peer name cable netns second
ip address add 10.0.0.1/24 dev cable
ip -n second address add 10.0.0.2/24 dev cable
for link in lo cable; do ip link set $link up && ip -n second link set $link up; done
SLURM_PROCID=1 ip netns exec second unshare --uts sh -c 'hostname second && exec "$@"' sh "$@" &
SLURM_PROCID=0 "$@"
wait $!
"""


def test_nodes_meet_without_names_that_resolve_and_past_an_address_that_a_dead_job_left():
    unshare = ["unshare", "--pid", "--net", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]
    if (
        os.geteuid()
        or not shutil.which("ip")
        or subprocess.run([*unshare, "ip", "link", "add", "type", "veth"]).returncode
    ):
        pytest.skip("needs root and namespaces, to make a network of its own")
    Path("shared").mkdir()
    Path("shared/7-0-0.address").write_text('{"hosts": [], "port": 1}')
    variables = {**environment(), **STEP, "SLURM_LOCALID": "0"}
    line = [*unshare, "bash", "-c", TWO_NODES, "bash", sys.executable, "-c", TASK]
    ended = subprocess.run(line, env=variables, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    assert not list(Path("shared").iterdir())


@pytest.mark.parametrize(("rank", "reason"), [("0", "waits for the ranks 1, 2"), ("1", "does not share")])
def test_a_rank_says_whom_it_waits_for_and_gives_up(monkeypatch, capsys, rank, reason):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setattr(tasks, "START_SECONDS", 1)
    monkeypatch.setattr("ucl_dist.runtime.console.SILENT_SECONDS", 0.2)
    with pytest.raises(RunError, match=f"Gave up.*{reason}"):
        tasks.meet(Path())
    assert reason in capsys.readouterr().err


def long_work():
    return Ranks(Train(device="cpu", timeout_minutes=0.1)).on_main(lambda: time.sleep(8) or "done")


def test_ranks_wait_beyond_their_timeout_for_a_main_rank_that_is_busy():
    pool = Pool(2)
    try:
        pool.run(importing)
        assert pool.run(long_work) == ["done", "done"]
    finally:
        pool.close()


def importing():
    """Both ranks have then loaded this module, so neither times out while the other does."""
