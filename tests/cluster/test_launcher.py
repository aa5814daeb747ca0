"""What the launcher does before it reaches Slurm."""

from pathlib import Path

import pytest

from ucl_dist.cli import main
from ucl_dist.cluster.resources import Resources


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


def test_without_slurm_the_local_command_is_named(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main(["submit", "--nodes", "4", "--config", "imagenet100_seq", "data.root=my data"]) == 2
    assert "ucl-dist train -c imagenet100_seq 'data.root=my data'" in capsys.readouterr().err
