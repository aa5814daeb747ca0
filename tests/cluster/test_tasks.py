"""How tasks find each other."""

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
import pathlib, torch, torch.distributed as dist
from ucl_dist.cluster import tasks
tasks._own_addresses = lambda: ['::1', '127.0.0.1']
assert tasks.adopt_srun()
tasks.meet(pathlib.Path("shared"))
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
print(int(total))
"""
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}


def test_ranks_meet_without_the_node_list_and_past_an_address_that_a_dead_job_left():
    Path("shared").mkdir()
    Path("shared/7-0-0.address").write_text('{"hosts": [], "port": 1}')
    variables = {**environment(), **STEP, "SLURM_LOCALID": "0", "GLOO_SOCKET_IFNAME": "lo"}
    started = [
        subprocess.Popen([sys.executable, "-c", TASK], env={**variables, "SLURM_PROCID": rank}, stdout=subprocess.PIPE)
        for rank in "10"
    ]
    assert [task.communicate(timeout=120)[0].split()[-1] for task in started] == [b"2", b"2"]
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
