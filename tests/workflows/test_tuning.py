import json
from pathlib import Path

import pytest

from tests.reporting.test_reports import report, rows
from ucl_dist.cli import main
from ucl_dist.experiments.runs import find_runs
from ucl_dist.experiments.sweep_record import Cell, SweepRecord

pytestmark = pytest.mark.usefixtures("without_reports")


def cell(tiny, name, accuracies, *words, validation="0.3"):
    """Real runs, with the scores that the test needs."""
    for seed, accuracy in enumerate(accuracies):
        keys = f"data.validation={validation}", f"seed={seed}", "stream.epochs=1"
        run = tiny.train("folder_split", *words, *keys, name=f"sweep/{name}-{seed}")
        results = run.results()
        results["knn"]["all_classes"]["accuracy"] = accuracy
        (run.path / "results.json").write_text(json.dumps(results))


def chosen(folder="sweep/tuned"):
    identities = [run.identity() for run in find_runs([Path(folder)])]
    return sorted((one["method"], one["optimizer.lr"], one["seed"], one["data.validation"]) for one in identities)


def test_each_methods_best_mean_is_run_on_the_test_split_and_the_table_says_so(tiny, capsys):
    cell(tiny, "lucky", [90, 10], "optimizer.lr=0.001")
    cell(tiny, "steady", [60, 50], "optimizer.lr=0.002")
    cell(tiny, "peeked", [99, 99], "optimizer.lr=0.003", validation="null")
    cell(tiny, "lump-a", [30, 30], "lump", "optimizer.lr=0.001")
    cell(tiny, "lump-b", [20, 20], "lump", "optimizer.lr=0.002")
    assert main(["submit", "--tune", "sweep", "--dry-run", "--gpus-per-node", "0"]) == 0
    assert "--array=0-3" in capsys.readouterr().out
    assert not Path("sweep/tuned").exists()

    assert main(["tune", "sweep", "--seeds", "5"]) == 0
    assert chosen() == [("simsiam", 0.002, 5, None), ("simsiam+lump", 0.001, 5, None)]
    by_hand = tiny.train("folder_split", "optimizer.lr=0.002", "seed=5", "stream.epochs=1")
    plain, lump = rows(capsys, "sweep/tuned")
    assert float(plain["accuracy"]) == by_hand.results()["knn"]["all_classes"]["accuracy"]
    assert "on the test images" in plain["protocol"]
    assert "optimizer.lr" not in plain["method"] + lump["method"]
    caption = report(capsys, "sweep/tuned", "--format", "latex")
    assert r"the best of 2 by all-class accuracy on 30\% of the training images, held out, in the mean of 2" in caption
    assert "SimSiam + LUMP: optimizer.lr=0.001" in caption

    assert main(["tune", "sweep", "--seeds", "0", "--apart", "optimizer.lr", "--out", "each"]) == 0
    assert len(chosen("each")) == 4


def test_a_sweep_that_cannot_be_judged_is_refused_and_a_cell_that_failed_is_out(tiny, capsys):
    def refused(*words):
        assert main(["tune", "sweep", *words]) == 2
        return capsys.readouterr().err

    cell(tiny, "peeked", [99], validation="null")
    assert "no run that was scored on validation images" in refused()
    cell(tiny, "two", [50, 50], "optimizer.lr=0.001")
    record = SweepRecord(Path("sweep/.sweeps/a.json"))
    record.write([Cell("optimizer.lr=0.001", "two-0"), Cell("optimizer.lr=0.5")])
    assert "optimizer.lr=0.5 never began" in refused()
    record.path.unlink()
    cell(tiny, "one", [90], "optimizer.lr=0.002", "eval.k=1")
    assert "scored with different eval.k" in refused()
    cell(tiny, "one", [90], "optimizer.lr=0.002")
    assert "seed 1 has not finished" in refused()
    assert "Did you mean 'optimizer.lr'" in refused("--apart", "optimiser.lr")
    words = "folder_split", "optimizer.lr=0.002", "data.validation=0.3", "seed=1", "stream.epochs=1"
    (tiny.train(*words, "train.stop_after=1", name="sweep/one-1").path / "error.txt").write_text("Rank 0:\nIt broke.")
    assert "optimizer.lr cannot change" in refused("optimizer.lr=1")
    assert main(["tune", "sweep", "--seeds", "0"]) == 0
    assert chosen() == [("simsiam", 0.001, 0, None)]
