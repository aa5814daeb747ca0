"""`ucl-dist reproduce`, and the rows behind it."""

import json
import re
from pathlib import Path

import published as tool
import pytest

import ucl_dist
from tests.reporting.test_reports import rows as csv_rows
from ucl_dist.cli import main
from ucl_dist.experiments.runs import find_runs
from ucl_dist.reporting import published
from ucl_dist.reporting.published import rows, tables
from ucl_dist.runtime.console import console
from ucl_dist.workflows.planning.row_costs import PETAFLOP

pytestmark = pytest.mark.usefixtures("without_reports")
SMALL = ["model.width=2", "model.blocks=1", "model.projector_dim=8", "model.predictor_hidden=4", "views.count=2"]
SMALL += ["data.size=8", "data.tasks=2", "stream.per_task=20", "eval.options.multi_view.views=2"]


def sample(real):
    """CIFAR-10's images stand in for those of CIFAR-100."""
    keys = ["data.dataset=cifar10", f"data.root={real('cifar10')}", "data.loader=direct"]
    return [*keys, "data.per_class=20", "eval.test_per_class=20"]


def test_a_row_is_trained_scored_and_compared_with_each_departure(real, capsys):
    keys = [*SMALL, *sample(real)]
    assert main(["reproduce", "cmp_simsiam_cifar100", *keys, "--seeds", "0", "1"]) == 0
    out = capsys.readouterr().out
    runs = find_runs([Path("runs")])
    scores = [run.last_evaluations()[0] for run in runs]
    assert [(one["images"]["bank"], one["multi_view"]["setting"]) for one in scores] == [(200, {"views": 2})] * 2
    assert [run.identity().method for run in runs] == ["simsiam+cmp"] * 2
    assert "multi_view" not in runs[0].results()  # which would be measured after every task
    a, b = (one["multi_view"]["accuracy"] for one in scores)
    assert f"This run   {(a + b) / 2:.2f} ± {abs(a - b) / 2**0.5:.2f}, from 2 seeds" in out
    assert "Published  30.2 ± 0.7 (Cignoni et al., 2025)" in out
    assert f"Difference {(a + b) / 2 - 30.2:+.2f}" in out
    a, b = (one["adam_linear"]["accuracy"] for one in scores)
    assert f"By adam_linear, this run has {(a + b) / 2:.2f} ± " in out
    assert "It has 40 stream images, where the paper has 45,000." in out
    assert "It has 200 test images, where the paper has 10,000." in out
    [changes] = re.findall(r"The command sets (.*)\.", out)
    assert set(changes.split()) == {key for key in keys if not key.startswith(("data.root", "data.loader"))}
    assert "another order" in out

    stamps = {
        path: path.stat().st_mtime_ns for run in runs for path in (*run.store.iterdir(), run.path / "results.json")
    }
    assert main(["reproduce", "cmp_simsiam_cifar100", *keys, "--seeds", "0", "1"]) == 0
    assert capsys.readouterr().out.partition("  This run")[2] == out.partition("  This run")[2]
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}


def test_report_shows_the_figure_beside_a_reproduced_row(real, capsys, monkeypatch):
    """The table here is CMP's, cut down to a size that a test can train."""
    table = tables()["cmp"]
    column = table.datasets["cifar100"].model_copy(update={"images": {"stream": 40, "test": 200}})
    monkeypatch.setattr(published, "benchmark_name", lambda _: "cifar100_cmp")
    words = (*table.words, *(key for key in (*SMALL, *sample(real)) if not key.startswith("eval.")))
    scoring = (*table.scoring, "eval.test_per_class=20", "eval.options.multi_view.views=2")
    cut = table.model_copy(update={"words": words, "scoring": scoring, "datasets": {"cifar100": column}})
    monkeypatch.setitem(tables(), "cmp", cut)
    monkeypatch.setattr(published, "rows", lambda: {"cmp_byol_cifar100": published.Row("cmp", "byol", "cifar100")})
    assert main(["reproduce", "cmp_byol_cifar100"]) == 0
    assert not re.search("It has|The command sets", capsys.readouterr().out)
    for protocol, figure in (("multi_view", "34.6"), ("adam_linear", ""), ("all_classes", "")):
        scored = [row for row in csv_rows(capsys, "runs", "--protocol", protocol) if row["accuracy"]]
        assert {row["published_accuracy"] for row in scored} == {figure}


def test_a_row_that_trains_nothing_scores_a_backbone(real, capsys):
    keys = ["model.backbone=resnet18", "model.width=2", "model.pretrained=false", "data.size=16"]
    keys += [f"data.root={real('cifar10')}", "data.loader=direct", "eval.test_per_class=5"]
    assert main(["reproduce", "mieb_dinov2_cifar10", *keys]) == 0
    out = capsys.readouterr().out
    [scores] = (json.loads(path.read_text()) for path in Path("runs/evaluations").iterdir())
    assert scores["images"]["bank"] == 5 * 16 * 10
    assert f"Difference {scores['few_shot']['accuracy'] - 92.95:+.2f}" in out
    assert "The command sets model.backbone=resnet18" in out


def test_the_list_has_a_papers_figures_with_ours_and_their_costs(capsys):
    assert main(["reproduce", "mieb"]) == 0
    lines = re.findall(r"(mieb_\w+) +([\d.]+) +(\S+) +[\d,]+ (?:min|hours), fp32", capsys.readouterr().out)
    assert [line[:2] for line in lines] == [("mieb_dinov2_cifar10", "92.95"), ("mieb_dinov2_cifar100", "77.02")]
    for name, _, ours in lines:
        assert float(ours) == rows()[name].measured.accuracies[0]


def test_the_list_cuts_no_name_short_on_a_narrow_terminal(capsys, monkeypatch):
    monkeypatch.setattr(console, "_width", 60)
    assert main(["reproduce", "cheng_transfer"]) == 0
    listed = re.findall(r"(cheng_transfer\S+) +(\S+) +no +[\d,]+ \w+, fp32", capsys.readouterr().out)
    assert listed == [(row.name, row.figure) for row in rows().values() if row.paper == "cheng_transfer"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["reproduce", "cmp_simsaim_cifar100"], "cmp_simsiam_cifar100"),
        (["submit", "cmp_simsiam_cifar100", "-c", "debug", "--dry-run"], "has its config already"),
        (["plan", "mieb_dinov2_cifar10"], "trains nothing"),
    ],
)
def test_a_mistake_is_named(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err


def test_every_row_is_a_command_with_a_cost_and_a_place_in_the_docs():
    costs = json.loads(PETAFLOP.read_text())
    assert costs.keys() == rows().keys() >= published._measured().keys()
    page = tool.PAGE.read_text()
    assert {found[2] for found in tool.TABLE.finditer(page)} == tables().keys()
    for row in rows().values():
        assert row.published or not row.figure
        assert all(row.departures)
        if row.table.trains:
            further = ucl_dist.load_config(*row.presets, *row.keys, *row.scoring).eval.further
            assert row.protocol in (*further, "all_classes", "within_task")


def test_a_benchmark_says_what_it_overrides_of_a_named_method(messages):
    def said(*words):
        messages.clear()
        ucl_dist.load_config("cifar100_budget", *words)
        return messages.text

    text = said("simsiam", "cmp")
    assert "cifar100_budget overrides settings of cmp." in text
    assert "stream.repeats=3, in place of 1" in text
    assert "views.std=[0.2673,0.2564,0.2762], in place of [0.5,0.5,0.5]" in text
    assert not re.search("memory|zero_residual", text)  # which it has no use for, and which it has too
    assert "stream.repeats" not in said("simsiam", "cmp", "stream.repeats=2")
    assert "settings of climb." in said("climb")
    assert not said()
