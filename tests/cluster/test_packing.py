"""Sweeps on a real Slurm: runs that share a job, and arrays that are too large for the site."""

import re
import sys
from pathlib import Path

import pytest

from tests.cli.test_commands import wait_until
from tests.tiny import CHECKOUT, assert_same_run
from tests.workflows.test_side_by_side import acting, by_seed
from ucl_dist.cluster.job import Job
from ucl_dist.cluster.pack import Pack

pytestmark = pytest.mark.xdist_group("slurm")


def test_each_run_of_a_job_has_its_own_log_failure_and_requeue(cluster, tiny):
    wait = "open('waiting', 'a').write('.')\nwhile os.path.exists('act'): time.sleep(0.05)\ntime.sleep(1)"
    words = acting({0: wait, 1: "os.kill(os.getpid(), 9)", 2: "raise ValueError('my bug')"})
    tiny.train(*words, "train.stop_after=0", name="alone")  # which builds the shards
    line = ["--gpus-per-node", 0, "--runs-per-gpu", 3, *tiny.arguments(*words, name=None)]
    launcher = cluster.start(sys.executable, "-m", "ucl_dist", "submit", *line, "--wait", "--seeds", 0, 1, 2)
    wait_until(lambda: Path("waiting").exists() and len(list(Path("runs/slurm").glob("*/*.outcome"))) == 2)

    shown = cluster.ucl_dist("status")
    [job] = re.findall(r"seed=0 +running .* job (\d+), run 0", shown)
    assert re.search(rf"seed=1 +failed .* killed by SIGKILL. See .*/{job}-run1_0_log.out", shown)
    assert re.search(r"seed=2 +failed .* ValueError: my bug", shown)

    cluster.run("scancel", "--signal=USR2", job)
    Path("act").unlink()
    output = launcher.communicate()[0]
    assert (launcher.returncode, output.count("did not finish")) == (1, 2), output

    runs = by_seed("runs")
    assert [len(runs[seed].record()["starts"]) for seed in range(3)] == [2, 1, 1]
    logs = [next(Path("runs/slurm").glob(f"*/{job}-run{place}_0_log.out")).read_text() for place in range(3)]
    assert [("requeueing" in log, "my bug" in log) for log in logs] == [(True, False), (False, False), (False, True)]
    assert_same_run(runs[0], tiny.train(*words, name="alone"), exact=True)


def test_a_run_that_never_gets_anywhere_fails_and_the_others_are_requeued(monkeypatch):
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "slurm")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    pack = Pack([Job([], ".", place=place) for place in range(2)])
    for _ in range(3):
        pack.jobs[0].has_advanced = lambda: True
        pack = pack.checkpoint().function
    assert pack.jobs[0].outcome() is None
    assert "2 starts in a row saved nothing new" in pack.jobs[1].outcome()[1]


def test_a_sweep_is_split_at_the_largest_array_and_does_without_memory_that_the_site_refuses(cluster, tiny):
    tiny.train("train.stop_after=0", name="built")
    Path("greedy").mkdir()
    Path("greedy/sitecustomize.py").write_text(
        "from ucl_dist.workflows.planning import costs, room\nroom.PROCESS_BYTES, costs.FEW = 2**40, 0"
    )
    line = ["--runs-per-gpu", 2, "--sbatch", "begin=now+1hour", *tiny.arguments("train.device=auto", name=None)]
    output = cluster.launch(*line, "--seeds", *range(7), PYTHONPATH=f"{CHECKOUT}:greedy")
    assert output.count("Slurm refused --mem") == 1
    first, second = re.search(r"scancel (\d+) (\d+)$", output, re.M).groups()
    expected = [f"{first}_0, run 0", f"{first}_0, run 1", f"{first}_1, run 0", f"{first}_1, run 1"]
    expected += [f"{second}_0, run 0", f"{second}_0, run 1", f"{second}_1"]
    queued = re.findall(r"seed=(\d) +queued +0% +job (.*)", cluster.ucl_dist("status"))
    assert [job for _, job in sorted(queued)] == expected
