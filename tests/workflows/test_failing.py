"""A failure in one place costs nothing in another."""

import json
import re
from pathlib import Path
from unittest.mock import patch

import pytest

from ucl_dist.cli import main
from ucl_dist.engine.checkpoints import Checkpoints
from ucl_dist.workflows import loop

PLUGIN = """from ucl_dist.strategies.strategy import Strategy
class Fragile(Strategy):
    def loss(self, step):
        return {"fragile": step.embeddings.sum() * (0 / step.learner.config.seed)}
STRATEGIES = {"fragile": Fragile}
"""


@pytest.mark.parametrize("procs", ["1", "2"])
def test_a_sweep_goes_on_and_shows_every_cell(tiny, capfd, procs, without_reports):
    Path("mine.py").write_text(PLUGIN)
    words = tiny.arguments("plugins=[mine.py]", "strategies.fragile={}", "stream.per_task=5", name="sweep")
    cells = ["seed=0", "seed=1", *(["seed=2+stream.order=imbalanced+stream.short_tasks=[7]"] if procs == "1" else [])]
    assert main(["train", *words, "--procs", procs, "--grid", *cells]) == 1
    said = capfd.readouterr()
    assert "mcc+replay+fragile" in said.out.rpartition("Run ")[2].rpartition("method")[2]
    assert "seed=0: ZeroDivisionError" in said.err
    assert main(["status", "sweep"]) == 0
    status = capfd.readouterr().out
    assert re.search(r"seed=0 +failed .*ZeroDivisionError: division by zero", status)
    assert re.search(r"seed=1 +finished", status)
    assert procs == "2" or re.search(r"seed=2\S+ +failed .*names task 7", status)


def test_results_depend_on_neither_the_log_nor_the_page(tiny, messages):
    run = tiny.train("train.stop_after=4")
    lines = (run.path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run.path / "metrics.jsonl").write_bytes(b"".join([lines[0], b"\0\xff{\n", lines[2], b"[]\n"]))
    assert main(["status", "run"]) == 0
    with patch("ucl_dist.reporting.html.write_report", side_effect=ValueError):
        assert main(["train", *tiny.arguments()]) == 0
    assert run.results()["knn"] == tiny.train(name="whole").results()["knn"]
    assert main(["train", *tiny.arguments()]) == 0
    assert (run.path / "report.html").exists()


def test_a_damaged_or_foreign_run_is_left_out_of_a_table(tiny, capsys):
    for seed in range(2):
        run = tiny.train(f"seed={seed}", name=f"all/{seed}")
    (run.path / "results.json").write_text('{"format": 3, "st')
    Path("all/other").mkdir()
    Path("all/other/run.json").write_text(json.dumps({"format": 1, "tool": "another"}))
    capsys.readouterr()
    assert main(["report", "all"]) == main(["status", "all"]) == 0
    said = capsys.readouterr()
    assert (said.err.count("Left out"), said.out.count(" damaged  "), said.out.count("finished")) == (2, 2, 1)


def test_a_checkpoint_holds_more_scores_than_a_header_could(tmp_path):
    state = {"steps": 1, "position": "x" * 110_000_000}
    Checkpoints(tmp_path).save({}, state)
    assert Checkpoints(tmp_path).newest()[1]["position"] == state["position"]


def test_many_short_tasks_are_not_each_saved(tiny):
    with (
        patch.object(loop, "FEW_TASKS", 1),
        patch.object(loop.Pace, "SHARE", 1e-9),
        patch.object(Checkpoints, "save", autospec=True, side_effect=Checkpoints.save) as save,
    ):
        assert tiny.train("data.tasks=6").finished
    assert save.call_count == 2
