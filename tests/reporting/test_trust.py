"""A table says all that sets its rows apart, briefly, and averages only what belongs together."""

import json
import re
import shutil
import statistics
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.images import write_classes, write_image
from tests.reporting.test_papers import row
from tests.reporting.test_reports import report, rows
from tests.tiny import Tiny, rescore
from ucl_dist.cli import main
from ucl_dist.evaluation.metrics import forgetting, forgetting_since_learned
from ucl_dist.experiments import identity, migrations
from ucl_dist.experiments.loading import load_config
from ucl_dist.experiments.runs import find_runs
from ucl_dist.reporting import comparison, contents, ranking
from ucl_dist.reporting.html import write_report
from ucl_dist.reporting.paper_figures import _wrapped
from ucl_dist.reporting.tables import _aligned
from ucl_dist.runtime.console import console
from ucl_dist.runtime.errors import UserError

PLUGIN = """from ucl_dist import config
from ucl_dist.strategies.strategy import Strategy
class Mine(Strategy):
    class Options(config.Options):
        tau: float = 0.5
    def loss(self, step):
        return {"mine": SIGN self.options.tau * step.embeddings.square().mean()}
STRATEGIES = {"mine": Mine}
"""
SHORT = ("folder_split", "simclr", "stream.epochs=1")


def markdown_rows(capsys, *words):
    header, _, *lines = [line for line in report(capsys, *words, "--format", "markdown").splitlines() if "|" in line]
    titles = header.strip("| ").split(" | ")
    return {cells[0]: dict(zip(titles, cells, strict=True)) for cells in (s.strip("| ").split(" | ") for s in lines)}


def copied(run, name, **keys):
    """A run that differs from `run` only in its record."""
    Path(name).mkdir(parents=True)
    shutil.copy(run.path / "results.json", name)
    record = run.record()
    record["identity"].update({key.replace("__", "."): value for key, value in keys.items()})
    Path(name, "run.json").write_text(json.dumps(record))


def test_a_plug_in_adds_nothing_to_names_until_its_code_differs_between_rows(tiny, capsys):
    def train(sign, *keys):
        Path("mine.py").write_text(PLUGIN.replace("SIGN", sign))
        tiny.train(*SHORT, "plugins=[mine.py]", *keys, name=None)

    train("+")
    train("+", "strategies.mine.tau=0.1")
    train("+", "strategies.mine.tau=0.2")
    assert list(markdown_rows(capsys, "runs")) == ["SimCLR", *(f"SimCLR + mine (mine.tau={t})" for t in (0.1, 0.2))]
    assert not re.search("predictor_hidden|source", report(capsys, "runs"))
    train("-", "strategies.mine.tau=0.3")
    sources = {
        re.search(r"tau=([\d.]+)", one["method"])[1]: re.search(r"source (\w+)", one["method"])[1]
        for one in rows(capsys, "runs")[1:]
    }
    assert sources["0.1"] == sources["0.2"] != sources["0.3"]
    text = report(capsys, "runs")
    assert all(part in text for part in (*sources.values(), "trained by different code"))


def test_rows_show_their_memory_and_name_only_what_is_unusual(tiny, capsys):
    tiny.train(*SHORT, name="all/plain")
    run = tiny.train(*SHORT, "replay", name="all/replay")
    copied(run, "all/large", memory__capacity=2000)
    copied(run, "all/fast", optimizer__lr=0.5)
    copied(run, "all/long", optimizer__lr=0.25, optimizer__momentum=0.1, views__hue=0.3)
    assert {name: cells["memory"] for name, cells in markdown_rows(capsys, "all").items()} == {
        "SimCLR": "0",
        "SimCLR + ER": "24",
        "SimCLR + ER (capacity=2000)": "2,000",
        "SimCLR + ER (lr=0.5)": "24",
        "SimCLR + ER (variant 1)": "24",
    }
    text = report(capsys, "all")
    assert "Variant 1: optimizer.lr=0.25, optimizer.momentum=0.1, views.hue=0.3." in text
    assert "unless a row says otherwise, memory.capacity=24, optimizer.lr=0.015, optimizer.momentum=0.9," in text
    assert sorted(int(one["memory"]) for one in rows(capsys, "all")) == [0, 24, 24, 24, 2000]
    Path("names.yaml").write_text("simclr+replay (variant 1): Ours")
    assert next(iter(markdown_rows(capsys, "all", "--names", "names.yaml"))) == "Ours"


def test_two_orders_of_presets_that_give_two_memories_get_two_names(tiny, capsys):
    for first, second in ("lump", "agem"), ("agem", "lump"):
        tiny.train("folder_split", "stream.epochs=1", first, second, name=f"all/{first}")
    assert [re.findall(r"policy=(\w+)", name) for name in markdown_rows(capsys, "all")] == [["per_task"], ["reservoir"]]


def test_adapt_is_named_with_the_strategy_that_replaces_its_replay():
    plain, other = (identity.experiment(load_config(["quickstart", "adapt", *more], [])) for more in ([], ["cla_e"]))
    assert (plain["method"], other["method"]) == ("adapt", "adapt+cla_e")
    as_recorded = {**other, "method": "adapt", "objective.name": "simclr"}  # by release 0.5
    assert migrations._whole_name(identity.Identity(as_recorded)) == "adapt+cla_e"


def test_chaudhrys_forgetting_looks_from_a_tasks_training_to_the_last_row_but_one():
    matrix = [[50, 90, 10], [60, 40, 20], [55, 47, 30]]
    assert forgetting(matrix) == ((60 - 55) + (90 - 47)) / 2
    assert forgetting_since_learned(matrix) == ((60 - 55) + (40 - 47)) / 2


def test_an_equal_budget_run_has_that_forgetting_whichever_release_stored_it(tiny, capsys):
    run = tiny.train("paper=budget")
    results = run.results()
    knn = results["knn"]["all_classes"]
    a = knn["matrix"]
    assert knn["forgetting"] == pytest.approx((max(a[0][0], a[1][0]) - a[2][0] + a[1][1] - a[2][1]) / 2)
    del knn["forgetting_as_in"]
    knn.update(matrix=[[50, 90, 10], [60, 40, 20], [55, 47, 30]], forgetting=24)
    (run.path / "results.json").write_text(json.dumps({**results, "format": 3}))
    assert rows(capsys, run.path)[0]["forgetting"] == "-1.0"
    assert "forgetting is as in Chaudhry et al." in report(capsys, run.path, "--format", "latex")
    assert "forgetting is as in Cheng et al." in report(capsys, tiny.train(name="other").path)


def test_seeds_with_their_own_class_orders_are_averaged_while_the_images_are_the_same(tmp_path, capsys):
    own = Tiny(write_classes(tmp_path / "set"), tmp_path)
    words = [*SHORT, "data.class_order=per_seed", "data.per_class=6", "data.shards=null"]
    runs = [own.train(*words, f"seed={seed}", name=f"all/{seed}") for seed in (0, 1)]
    fixed = own.train(*words, "data.class_order=seed", "data.split_seed=1", "seed=1", name="fixed")
    assert runs[0].results()["task_classes"] != runs[1].results()["task_classes"]
    assert runs[1].results()["knn"] == fixed.results()["knn"]
    assert rescore(runs[1].path)["knn"]["within_task"]["by_task"] == fixed.results()["knn"]["within_task"]["matrix"][-1]
    [both] = rows(capsys, "all")
    scores = [run.results()["knn"]["all_classes"]["accuracy"] for run in runs]
    assert (both["seeds"], float(both["accuracy"])) == ("2", statistics.fmean(scores))
    assert "a class order for each seed" in both["setting"]

    write_classes(Path("other"), "xy")
    assert main(["eval", "all", "--on", "other"]) == 0
    assert [one["seeds"] for one in rows(capsys, "all", "--on", "other")] == ["2"]

    write_image(own.root / "test" / "a" / "new.png", 99)
    own.train(*words, "seed=2", name="all/2")
    assert sorted(one["seeds"] for one in rows(capsys, "all")) == ["1", "2"]
    with pytest.raises(UserError, match="each run's seed takes its place"):
        own.config(*words, "data.split_seed=3")


def test_a_score_on_a_smaller_bank_is_shown_apart_and_curves_cannot_be_added_later(tiny, capsys, messages):
    run = tiny.train("eval.every_steps=4")
    tiny.train("eval.every_steps=4")
    assert "adds nothing" not in messages.text
    tiny.train("eval.every_steps=5")
    assert "eval.every_steps=5 adds nothing" in messages.text

    rescore(run.path)
    small = rescore(run.path, overrides=["eval.bank_per_class=1"])
    assert {one["benchmark"]: float(one["accuracy"]) for one in rows(capsys, run.path, "--plots", "a.pdf")} == {
        "folder_seq (eval.bank_per_class=1)": small["knn"]["all_classes"]["accuracy"],
        "folder_seq (eval.bank_per_class=None)": run.results()["knn"]["all_classes"]["accuracy"],
    }
    assert main(["status", str(run.path)]) == 0
    assert "42 in the bank, 18 scored" in capsys.readouterr().out


def test_only_the_best_is_bold_and_a_note_says_whom_it_beats():
    best, near, far = row([50, 52]), row([51, 49]), row([10, 12.1])
    best.title, near.title, far.title = "best", "near", "far"
    assert [cell.is_bold for cell in contents.column("accuracy", [near, best, far])] == [False, True, False]
    assert ranking.verdict([near, best, far], "accuracy", lambda one: one.title) == "beats only far"
    assert ranking.verdict([near, best], "accuracy", lambda one: one.title) == "beats no other row"


def test_no_name_or_figure_is_broken_to_fit():
    name = "simclr+replay+mine (mine.a_rather_long_option_name=0.1)"
    with patch.object(type(console), "is_terminal", True), patch.object(type(console), "width", 30):
        table = _aligned(["method", "simclr", name], [[*map(contents.Cell, ("accuracy", "1.00 ± 0.10", "2.00"))]])
    assert table.plain.splitlines()[2:] == [f"{'simclr':<19}1.00 ± 0.10", name, "2.00".rjust(30)]
    assert _wrapped(name).split() == name.split()


def test_the_page_opens_with_the_headline_and_nothing_else_is_bold(tiny):
    run = tiny.train(*SHORT, "eval.headline=within_task")
    results = {**run.results(), "alarm": None}
    write_report(run, results)
    page = run.page.read_text()
    assert re.findall("<strong>(.*?)<", page) == [f"{results['knn']['within_task']['accuracy']:.2f}% accuracy"]
    assert page.index("<strong>") < page.index("<table>")
    assert re.search("<tr><td>(.*?)<", page)[1] == "within_task"


def test_the_comparisons_of_a_table_grow_with_its_rows_and_not_with_their_square(tiny, capsys):
    run = tiny.train(*SHORT)
    for number in range(100):
        copied(run, f"all/{number}", optimizer__lr=1 + number // 2, seed=number % 2)
    with (
        patch.object(comparison, "differences", wraps=comparison.differences) as compared,
        patch.object(ranking, "_gaps", wraps=ranking._gaps) as tested,
    ):
        assert [len(group.seeds) for group in comparison.compare(find_runs([Path("all")]))] == [2] * 50
        assert compared.call_count <= 100
        report(capsys, "all")
        assert tested.call_count <= 500
