"""What users stored with a released version still opens, whole."""

import tarfile
from pathlib import Path

import pytest

from tests.tiny import assert_same_run
from ucl_dist.cli import main
from ucl_dist.evaluation.rescore import rescore
from ucl_dist.runs import Run, identity_hash

# Each archive, and the hash that names its run's default folder.
RELEASED = {"format-1": "9c48b2f3bb"}


@pytest.mark.parametrize("name", RELEASED)
def test_shards_checkpoints_and_run_folders_open(name):
    pytest.importorskip("ffcv")
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(filter="data")
    finished, stopped = Run(Path("finished")), Run(Path("stopped"))
    assert identity_hash(finished.identity()) == RELEASED[name]
    assert main(["status", "."]) == main(["report", "."]) == main(["export", "finished"]) == 0
    again = rescore(finished.path, overrides=["train.device=cpu"])["knn"]["within_task"]["by_task"]
    assert again == finished.results()["knn"]["within_task"]["matrix"][-1]

    assert main(["train", "-c", "stopped/config.yaml"]) == 0
    assert len(stopped.record()["starts"]) == 2
    assert_same_run(finished, stopped, exact=False)
