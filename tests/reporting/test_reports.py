import base64
import csv
import io
import json
import re
import shutil
import statistics
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from tests.images import write_classes
from tests.tiny import Tiny, losses
from ucl_dist.cli import main
from ucl_dist.experiments.identity import Identity, experiment, scoring_keys
from ucl_dist.experiments.loading import load_config
from ucl_dist.reporting.contents import Options
from ucl_dist.reporting.groups import Group
from ucl_dist.reporting.html import write_report
from ucl_dist.reporting.published import published_for
from ucl_dist.reporting.tables import FORMATS


def report(capsys, *words):
    capsys.readouterr()
    assert main(["report", *map(str, words)]) == 0
    return capsys.readouterr().out


def rows(capsys, *words):
    return list(csv.DictReader(io.StringIO(report(capsys, *words, "--format", "csv"))))


def test_the_page_is_whole_offline_and_names_stay_text(tmp_path):
    names = ["<script>alert(1)", "$\\frac$", "_a & b", "猫", "e", "f"]
    run = Tiny(write_classes(tmp_path / "set", names), tmp_path).train("train.gradient_cosine=true", name="<img src=x>")
    write_report(run, run.results())
    page = (run.path / "report.html").read_text()
    titles = [
        "Accuracy matrix",
        "Accuracy along the stream",
        "Loss terms",
        "Rate, gradient and throughput",
        "Gradient correlation",
        "Memory",
        "Collapse",
    ]
    assert re.findall(r'<img alt="(.*?)"', page) == titles
    assert not re.search(r"<script|<img src=x|https?:|<link", page)
    knn = run.results()["knn"]["all_classes"]
    assert f"<td>all_classes</td><td>{knn['accuracy']:.2f}</td><td>{knn['untrained']:.2f}</td>" in page
    assert all(
        text in page
        for text in ("k=3", run.results()["scoring"]["data fingerprint"], "torch 2.", "CPU", "&lt;img src=x&gt;")
    )
    memory = ElementTree.fromstring(base64.b64decode(re.findall(r"base64,(.*?)\"", page)[5]))
    assert set(names) <= set(memory.itertext())


@pytest.mark.parametrize(
    "method", [("folder_split", "pnn"), ("folder_split", "multitask"), ("data.tasks=1",)], ids=" ".join
)
def test_the_page_leaves_out_what_a_run_does_not_have(tiny, method):
    run = tiny.train(*method)
    write_report(run, run.results())
    page = (run.path / "report.html").read_text()
    assert ("Collapse" in page, "Gradient correlation" in page) == (True, False)


def test_a_run_that_fails_or_stops_has_a_page_as_far_as_it_came(tiny):
    assert main(["train", *tiny.arguments("optimizer.name=sgd", "optimizer.lr=1e30", name="failed")]) == 1
    page = Path("failed", "report.html").read_text()
    assert all(text in page for text in ("it has failed", "is not finite", "Rate, gradient and throughput"))

    run = tiny.train("train.stop_after=8")  # which leaves no page, as a kill would
    assert main(["report", str(run.path), "--pages"]) == 0
    page = run.page.read_text()
    assert all(text in page for text in ("it has stopped", "8 steps", "Accuracy along the stream"))
    assert f"<td>6</td><td>{tiny.train().results()['tasks'][0]['accuracy']:.2f}</td>" in page
    assert not run.page.exists()


def test_seeds_are_averaged_and_nothing_else_is(tiny, capsys):
    seeds = [tiny.train(f"seed={seed}", name=f"all/{seed}") for seed in range(3)]
    tiny.train("seed=3", "train.stop_after=2", name="all/unfinished")
    tiny.train("optimizer.lr=0.02", name="all/faster")
    tiny.train("eval.k=1", name="all/k")
    shutil.copytree(seeds[0].path, tiny.folder / "all" / "copy")
    table = {(row["benchmark"], row["method"]): row for row in rows(capsys, "all", seeds[1].path)}
    departures = "model.stem=cifar, model.width=2, {}stream.batch=5".format
    assert list(table) == [
        ("folder_seq (eval.k=1)", f"mcc+replay ({departures('')})"),
        ("folder_seq (eval.k=3)", f"mcc+replay ({departures('optimizer.lr=0.01, ')})"),
        ("folder_seq (eval.k=3)", f"mcc+replay ({departures('optimizer.lr=0.02, ')})"),
    ]
    row, scores = list(table.values())[1], [run.results()["knn"]["all_classes"]["accuracy"] for run in seeds]
    assert (row["seeds"], row["unfinished"], row["published_accuracy"]) == ("3", "1", "")
    assert [float(row["accuracy"]), float(row["accuracy_std"])] == pytest.approx(
        [statistics.mean(scores), statistics.stdev(scores)]
    )

    cell = f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f}"
    for format_ in ("table", "markdown", "latex"):
        text = report(capsys, "all", "--format", format_, "--transfer", "--plots", "plots.pdf").replace(
            r"{\scriptsize $\pm$", "±"
        )
        for part in (
            cell,
            "3 (+1 unfinished)",
            "untrained",
            "test images, k=3",
            "mean over tasks",
            "size debug",
            "transfer",
        ):
            assert part in text.replace("Untrained", "untrained")
    assert len(re.findall(rb"/Type /Page\b", Path("plots.pdf").read_bytes())) == 2


def test_transfer_scores_are_tabulated_over_seeds(tiny, capsys):
    write_classes(Path("other"), "xy")
    for seed in (0, 1):
        run = tiny.train(f"seed={seed}", f"data.keep_panoramas={bool(seed)}", name=f"all/{seed}")  # there is none
        assert main(["eval", str(run.path), "--on", "other"]) == 0
    [row] = rows(capsys, "all", "--on", "./other/")
    scores = [
        json.loads(path.read_text())["knn"]["all_classes"]["accuracy"] for path in Path("all").glob("*/evaluations/*")
    ]
    assert (row["benchmark"], row["seeds"], float(row["accuracy"])) == (
        "folder_seq to other",
        "2",
        statistics.fmean(scores),
    )


def test_names_stay_text_in_every_format():
    names = {"benchmark": "=cmd()|x", "method": r"\input{a} & 50% <b>"}
    groups = [
        Group(
            Identity({"model.pretrained": False, "memory.policy": "none"}),
            "",
            **names,
            benchmark_title=names["benchmark"],
            title=names["method"],
        )
    ]
    assert "\n'=cmd()|x," in FORMATS["csv"](groups, Options())
    assert r"\textbackslash{}input\{a\} \& 50\% \textless{}b" in FORMATS["latex"](groups, Options())
    assert r"=cmd()\|x" in FORMATS["markdown"](groups, Options())
    assert r"\<b\>" in FORMATS["markdown"](groups, Options())


def published(presets, keys=(), stream=50_000, test=10_000, protocol="within_task", class_list=False):
    config = load_config(presets, keys)
    identity = {**experiment(config), **scoring_keys(config), "train.precision": "bf16", "data fingerprint": "x"}
    return published_for(
        Identity(identity), {"class_list": class_list, "images": {"stream": [stream], "test": test}}, protocol
    )


def test_a_published_figure_stands_only_beside_the_papers_full_settings():
    presets = ["cifar100_split", "barlow", "lump", "atd"]
    figure = published(presets, ["seed=2"])
    assert (figure.accuracy, figure.forgetting) == (80.79, 3.21)
    assert "lambda" in figure.note
    assert published([*presets, "small"]) is None
    assert published(presets, ["stream.epochs=199"]) is None
    assert published(presets, class_list=True) is None
    assert published(presets, stream=20_000) is None
    assert published(presets, protocol="all_classes") is None


def test_cassles_figures_stand_beside_its_benchmarks():
    assert published(["cifar100_cassle", "byol", "cassle"], protocol="linear").accuracy == 62.2
    assert published(["cifar100_cassle", "byol", "cassle"], protocol="all_classes") is None
    assert published(["cifar100_cassle", "byol"], protocol="linear") is None
    figure = partial(published, ["imagenet100_cassle", "vicreg", "cassle"], stream=126_689, test=5000)
    assert figure(protocol="cassle_linear").accuracy == 64.8
    assert figure(protocol="cassle_linear").note.startswith("Fini et al., 2022")
    assert "Their probe is cassle_linear" in figure(protocol="linear").note


def test_tensorboard_curves_go_on_after_a_resume_without_repeats(tiny):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = tiny.train("train.trackers=[tensorboard]", "train.stop_after=9")
    max((run.path / "checkpoints").iterdir()).unlink()  # as if it had been killed after step 9
    tiny.train("train.trackers=[tensorboard]")
    curves = events.EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [point.step for point in curves.Scalars("loss")] == list(range(1, 19))
    assert [point.value for point in curves.Scalars("loss")] == pytest.approx(losses(run))
    assert [point.step for point in curves.Scalars("knn/all_classes")] == [0, 6, 12, 18]


def test_a_resumed_run_is_one_wandb_run(tiny, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": ".",
        "CACHE_DIR": ".",
        "CONSOLE": "off",
        "PROJECT": "my-project",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    tiny.train("train.trackers=[wandb]", "train.stop_after=3")
    logs = list((tiny.train("train.trackers=[wandb]").path / "wandb").glob("offline-run-*/run-*.wandb"))
    assert len({path.name for path in logs}) == 1
    assert b"knn/all_classes" in max(logs).read_bytes()
    assert b"my-project" in max(logs).read_bytes()
    assert tiny.train(name="again").record()["tracker_id"] not in logs[0].name


def test_no_tracker_runs_by_default(tiny):
    assert not {"wandb", "tensorboard"} & {path.name for path in tiny.train().path.iterdir()}


def test_preview_draws_without_training(tiny):
    assert main(["preview", *tiny.arguments("stream.order=blurred"), "--out", "seen.png"]) == 0
    assert len(Image.open("seen.png").getcolors(10**6)) > 1000
    assert not (tiny.folder / "run").exists()


def test_a_column_has_one_protocol_and_rows_name_what_sets_them_apart(tiny, capsys):
    tiny.train("folder_split", name="all/plain")
    tiny.train("folder_split", "lump", "stream.epochs=1", "optimizer.lr=0.001", "train.precision=fp64", name="all/lump")
    tiny.train("folder_split", "pnn", name="all/pnn")
    plain, lump, pnn = rows(capsys, "all")
    for key, own, other in ("stream.epochs", 1, 2), ("optimizer.lr", 0.001, 0.015), ("train.precision", "fp64", "fp32"):
        assert f"{key}={own}" in lump["method"]
        assert f"{key}={other}" in plain["method"]
    assert (pnn["accuracy"], plain["protocol"][:11]) == ("", "all_classes")
    assert "all_classes is undefined, since each task has a network" in pnn["protocol"]
    assert all(row["accuracy"] for row in rows(capsys, "all", "--protocol", "within_task"))
    assert "untrained forgetting" in report(capsys, "all", "--protocol", "seen_classes")


def test_a_row_without_a_memory_names_no_capacity(tiny, capsys, without_reports):
    tiny.train("folder_split", name="all/plain")
    tiny.train("folder_split", "replay", "memory.capacity=7", name="all/replay")
    plain, replay = rows(capsys, "all")
    assert "memory.capacity=7" in replay["method"]
    assert "memory" not in plain["method"]


def test_a_row_at_its_presets_has_a_bare_name_without_strategies_that_never_acted(tiny, capsys, without_reports):
    words = ["-c", "folder_split", "-c", "debug", f"data.root={tiny.root}", "data.tasks=1"]
    assert main(["train", *words, "-c", "cassle", "run_dir=all/idle"]) == 0
    [row] = rows(capsys, "all")
    assert (row["method"], row["setting"]) == ("simsiam", "size debug, data.tasks=1")
    assert "cassle was on, and never acted" in row["notes"]
    assert main(["train", *words, "run_dir=all/plain"]) == 0
    assert len({row["method"] for row in rows(capsys, "all")}) == 2
