"""What the launcher does before it reaches Slurm."""

import os
import re
from pathlib import Path

import pytest

from ucl_dist.cli import main
from ucl_dist.cluster.resources import Resources
from ucl_dist.runtime.storage import write_json, write_text


def script(tiny, capsys, *flags):
    assert main(["submit", "--dry-run", *flags, *tiny.arguments("train.device=auto")]) == 0
    return capsys.readouterr().out.split("#!/bin/bash")[1:]


def test_a_dry_run_prints_both_scripts_and_writes_nothing(tiny, capsys):
    flags = [
        "--nodes",
        "4",
        "--gpus-per-node",
        "8",
        "--time",
        "1-12",
        "--mem",
        "64G",
        "--qos",
        "low",
        "--seeds",
        "0",
        "1",
        "2",
    ]
    build, train = script(tiny, capsys, *flags, "--setup", "module load cuda")
    for line in (
        "nodes=4",
        "ntasks-per-node=8",
        "gpus-per-node=8",
        "time=2160",
        "mem=64G",
        "qos=low",
        "requeue",
        "signal=USR2@120",
        "array=0-2%3",
    ):
        assert f"#SBATCH --{line}\n" in train
    assert "--dependency=afterok:" in train
    assert train.index("module load cuda") < train.index("PYTHONPATH") < train.index("srun")
    assert "--nodes=1\n" in build
    assert "--gpus" not in build
    assert not list(Path().iterdir())


def test_flags_replace_a_sites_defaults_and_lists_add_up(tiny, capsys, monkeypatch):
    Path("site.yaml").write_text(
        "partition: gpu\naccount: 007\ngpus-per-node: 4\nsetup: [first]\nsbatch: ['gres=gpu:a100:4']\n"
    )
    monkeypatch.setenv("UCL_DIST_SITE", "site.yaml")
    build, train = script(tiny, capsys, "--partition", "mine", "--setup", "second", "--build-partition", "cpu")
    for line in ("--partition=mine", "--account=007", "--ntasks-per-node=4", "--gres=gpu:a100:4", "first\nsecond"):
        assert f"{line}\n" in train
    assert "--gpus-per-node" not in train
    assert "--partition=cpu\n" in build
    assert "--gres" not in build


def test_a_resource_that_is_no_gpu_leaves_the_request_for_gpus(tiny, capsys):
    build, train = script(tiny, capsys, "--gpus-per-node", "2", "--sbatch", "gres=nvme:100")
    assert "--gpus-per-node=2\n" in train
    assert "--gres=nvme:100\n" in train
    assert "--gres=nvme:100\n" in build
    build, train = script(tiny, capsys, "--sbatch", "gres=gpu:a100:1", "--sbatch", "gres=nvme:100")
    assert "--gpus-per-node" not in train
    assert "--gres=gpu:a100:1,nvme:100\n" in train
    assert "--gres=nvme:100\n" in build


def test_a_submission_says_what_it_costs_and_what_its_gpus_need(tiny, capsys):
    assert main(["submit", "--dry-run", *tiny.arguments("train.device=auto")]) == 0
    said = capsys.readouterr().err
    assert re.search(r"Plan: 18 steps, 656 crops, a peak of .* GPU hours \(an estimate", said)
    assert "needs a driver for CUDA" in said


def test_a_gpu_job_asks_for_the_memory_of_its_processes_unless_the_user_has_spoken(tiny, capsys, monkeypatch):
    monkeypatch.setattr("ucl_dist.workflows.planning.costs.FEW", 0)  # the host's need takes no tracing

    def asked(*flags):
        return [int(gib) for gib in re.findall(r"--mem=(\d+)G", "".join(script(tiny, capsys, *flags)))]

    [one] = asked()
    [four] = asked("--gpus-per-node", "4")
    assert 4 * (one - 1) < four <= 4 * one
    assert asked("--runs-per-gpu", "4", "--seeds", *"01234567", "--nodes", "1") == [four]
    for flags in (["--mem", "site"], ["--sbatch", "mem-per-cpu=4G"], ["--gpus-per-node", "0"]):
        assert asked(*flags) == []
    monkeypatch.setenv("SBATCH_MEM_PER_GPU", "9G")
    assert asked() == []


def test_a_cpu_build_of_pytorch_is_refused_before_the_queue(tiny, capsys, monkeypatch):
    monkeypatch.setattr("torch.version.cuda", None)
    assert main(["submit", "--dry-run", *tiny.arguments("train.device=auto")]) == 2
    assert "is a CPU build" in capsys.readouterr().err


# Several clusters need a database server, so these stand in for Slurm's commands.
SBATCH = """grep -q '^#SBATCH --clusters=gpu$' "$1" || exit 1
id=$(($(wc -l < jobs) + 1)); echo "$id PENDING $(sed -n 's/^#SBATCH --job-name=//p' "$1")" >> jobs
echo "Submitted batch job $id on cluster gpu"
"""
SQUEUE = """case "$*" in *--clusters=gpu*) echo 'CLUSTER: gpu'; cat jobs;; esac"""


@pytest.mark.parametrize("flags", [("--sbatch", "clusters=gpu"), ()], ids=["by a flag", "by a variable"])
def test_jobs_on_another_cluster_are_looked_for_there(tiny, capsys, monkeypatch, flags):
    Path("jobs").touch()
    for name, text in {"sbatch": SBATCH, "squeue": SQUEUE, "srun": ""}.items():
        Path(name).write_text(f"#!/bin/sh\n{text}")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    if not flags:
        monkeypatch.setenv("SLURM_CLUSTERS", "gpu")
    for _ in range(2):
        assert main(["submit", *flags, *tiny.arguments()]) == 0
    monkeypatch.delenv("SLURM_CLUSTERS", raising=False)
    assert main(["status"]) == 0
    shown = capsys.readouterr().out
    assert len(Path("jobs").read_text().splitlines()) == 2  # the build and the run, once
    assert "scancel --clusters=gpu 2" in shown
    assert len(re.findall(r"queued +0% +job", shown)) == 2


@pytest.mark.parametrize(
    ("time", "minutes"), [("90", 90), ("1:30", 2), ("2:00:00", 120), ("1-0", 1440), ("1-1:30", 1530), ("0-0:1:01", 2)]
)
def test_times_are_read_as_slurm_reads_them(time, minutes):
    assert Resources(time=time).minutes == minutes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--time", "2h"], "no time limit"),
        (["--account", "a\ntouch ran"], "account"),
        (["--sbatch", "time=5"], "cannot set time"),
        (["--sbatch", "clusters=a,b"], "Name one cluster"),
        (["--runs-per-gpu", "2", "--nodes", "2"], "a job has one GPU"),
        (["--sbatch", "x;y"], "long option's name"),
        (["data.root=nowhere"], "no folder"),
        (["optimizer.lr=-1"], "optimizer.lr"),
        (["run_dir=/dev/null/run"], "not a writable folder"),
        (["--gpus-per-node", "0", "train.precision=fp16"], "needs a GPU"),
        (["--grid", "data.tasks=2", "data.tasks=3"], "would share the shards"),
    ],
)
def test_a_mistake_is_caught_before_submitting(tiny, capsys, words, message):
    assert main(["submit", "--dry-run", *tiny.arguments(), *words]) == 2
    assert message in capsys.readouterr().err


def test_another_experiments_folder_is_refused_before_submitting(tiny, capsys):
    tiny.train("train.stop_after=1")
    assert main(["submit", "--dry-run", *tiny.arguments("seed=5")]) == 2
    assert "seed: 0 there, 5 now" in capsys.readouterr().err


def test_a_ticket_of_the_last_format_is_still_shown(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")  # so that there is no queue to ask
    ticket = {"job_id": "7", "job_name": "x", "folder": "gone", "label": "old run", "experiment": None, "choices": ""}
    write_json(Path("runs/slurm/tickets/a.json"), {"format": 2, **ticket})
    write_text(Path("gone/7.outcome"), "1\nIts cause.")
    assert main(["status"]) == 0
    assert re.search(r"old run +failed .* Its cause. See gone/7_0_log.out", capsys.readouterr().out)


def test_without_slurm_the_local_command_is_named(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main(["submit", "--nodes", "4", "--config", "imagenet100_seq", "data.root=my data"]) == 2
    assert "ucl-dist train -c imagenet100_seq 'data.root=my data'" in capsys.readouterr().err
