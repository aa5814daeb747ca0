"""Runs on months from before streams were sifted keep the images that they had."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.images import write_image
from tests.stored.make_months import COMMAND
from tests.stored.test_stored import unpack
from tests.tiny import final_state, losses
from ucl_dist.cli import main
from ucl_dist.experiments.runs import Run, find_runs
from ucl_dist.workflows.forget import forget


@pytest.fixture
def expected(without_reports):
    unpack("format-4-months")
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("by_its_config", [False, True])
def test_a_stopped_run_is_found_and_resumes_with_its_blank_and_repeated_frames(expected, by_its_config):
    [run] = find_runs([Path("runs")])
    assert main(["train", "-c", str(run.path / "config.yaml")] if by_its_config else COMMAND) == 0
    np.testing.assert_allclose(losses(run), expected, rtol=1e-9)
    assert main(COMMAND) == main([*COMMAND, "seed=1"]) == 0
    sizes = [[entry.count for entry in one.manifest().training] for one in find_runs([Path("runs")])]
    assert sizes == [[10, 10], [8, 9]]


def test_a_finished_run_forgets_and_goes_on_with_what_is_new_alone(expected):
    run = Run(Path("finished"))
    names = ["0", "1", "2", "3", "4", "5", "6", "7", "again", "blank"]
    gone = next(id_ for id_ in final_state(run)["memory/ids"].tolist() if id_ in range(1, 8))
    assert forget(run, [Path(f"images/2026-01/{names[gone]}.png")]).from_memory == 1
    shutil.move("images/2026-01", "images/2026-03")
    for i in range(5):
        write_image(Path(f"images/2026-02/late{i}.png"), [8, i])
    assert main(["continue", "finished"]) == 0
    manifest = run.manifest()
    assert dict(zip(manifest.task_names, [entry.count for entry in manifest.training], strict=True)) == {
        "2026-01": 10,
        "2026-02": 10,
        "2026-02+1": 5,
    }
    assert str(gone) not in np.load(run.memory_pixels).files
