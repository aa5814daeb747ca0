"""A stream that goes on."""

import csv
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

import ucl_dist
from tests.images import write_classes, write_image
from tests.tiny import PRECISE, Tiny, assert_same_run, final_state
from ucl_dist.cli import main
from ucl_dist.cluster.checks import Checks
from ucl_dist.data.shards import examining
from ucl_dist.evaluation.protocols.knn import Neighbours
from ucl_dist.experiments import history
from ucl_dist.experiments.registry import Registry
from ucl_dist.experiments.runs import Run, find_runs
from ucl_dist.reporting.comparison import compare
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows import loop

pytestmark = pytest.mark.usefixtures("without_reports")
MONTHS = ["2026-01", "2026-02", "2026-03", "2026-04"]


class Photos:
    """Months arrive in one folder, and a twin has them all from the start."""

    def __init__(self, folder, labelled, images=10):
        self.tiny = Tiny(folder / "photos", folder)
        self.whole = Tiny(folder / "whole" / "photos", folder / "whole")
        self.keys = ["data.tasks=null", "memory.capacity=8", *([f"data.labelled={labelled}"] if labelled else [])]
        for number, month in enumerate(MONTHS):
            for i in range(images):
                write_image(self.whole.root / month / "day" / f"{i}.png", [9, number, i], 12, 12 + i % 3)

    def words(self, words):
        has_memory = self.tiny.config(*words).memory.policy != "none"
        return [*(key for key in self.keys if has_memory or "memory" not in key), *words]

    def arrive(self, *months):
        """The earlier months go, and so do their shards."""
        for folder in (self.tiny.root, self.tiny.folder / "shards"):
            shutil.rmtree(folder, ignore_errors=True)
        for month in months:
            shutil.copytree(self.whole.root / month, self.tiny.root / month)

    def begin(self, *words, **options):
        self.arrive(*MONTHS[:2])
        return self.tiny.train(*self.words(words), **options)

    def unbroken(self, *words):
        return self.whole.train(*self.words(words))


@pytest.fixture
def photos(tmp_path, tiny_root):
    return Photos(tmp_path, tiny_root)


def contents(run):
    return {
        path: path.read_bytes()
        for path in run.path.rglob("*")
        if path.is_file() and not {".continuing", "seen.npz"} & set(path.parts)
    }


ONE_EPOCH = ("folder_split", "stream.epochs=1")
METHODS = [
    *((*ONE_EPOCH, name) for name in Registry().strategies if name not in ("multitask", "agem", "cromo")),
    (*ONE_EPOCH, "cromo", "memory.policy=reservoir"),
    ("climb",),
    ("dino", "views.groups.local.size=8"),
    (*ONE_EPOCH, "agem", "memory.policy=reservoir"),
    (*ONE_EPOCH, "byol", "lump", "cassle", "atd", "stream.batch=4"),
    ("mcc", "data.loader=auto"),
    ("minred",),
    ("scale",),
    ("adapt",),
]


@pytest.mark.parametrize("words", METHODS, ids=" ".join)
def test_month_by_month_is_an_unbroken_run_bit_for_bit(photos, words):
    run = photos.begin(*words)
    for month in MONTHS[2:]:
        photos.arrive(month)
        ucl_dist.continue_run(run.path)
    unbroken = photos.unbroken(*words)
    assert_same_run(run, unbroken, exact=True)
    assert (run.identity(), run.results()["tasks"]) == (unbroken.identity(), unbroken.results()["tasks"])
    assert [task["name"] for task in run.results()["tasks"]] == MONTHS


def go_on(path):
    with patch("ucl_dist.reporting.html.write_report"):
        ucl_dist.continue_run(path)


@pytest.mark.xdist_group("pool")
def test_it_goes_on_with_any_number_of_ranks(photos, pool):
    run = photos.begin("adapt", *PRECISE, "optimizer.head_lr=1e-5")
    photos.arrive(*MONTHS[2:])
    pool(3).run(go_on, run.path)
    assert run.results()["world_size"] == 3
    assert_same_run(run, photos.unbroken("adapt", *PRECISE, "optimizer.head_lr=1e-5"), exact=False)


def test_it_reads_and_scores_only_what_is_new(photos, messages):
    run = photos.begin("data.loader=auto")
    assert "will keep up to 8 of these images" in messages.text
    shutil.copytree(photos.whole.root / MONTHS[2], photos.tiny.root / MONTHS[2])
    with (
        patch.object(examining, "contents", wraps=examining.contents) as read,
        patch.object(Neighbours, "entries", autospec=True, side_effect=Neighbours.entries) as scored,
    ):
        assert (main(["continue", "run"]), main(["continue", "run"])) == (0, 3)
    assert (read.call_count, scored.call_count) == (10, 1)
    assert len(photos.tiny.train(*photos.words(["data.loader=auto"])).record()["starts"]) == 2
    assert sorted(np.load(run.memory_pixels).files) == sorted([*map(str, final_state(run)["memory/ids"]), "format"])


def test_a_task_that_ends_within_a_batch_goes_on_from_the_next(tmp_path, tiny_root):
    photos = Photos(tmp_path, tiny_root, images=7)
    run = photos.begin("finetune", "stream.repeats=1", "views.count=2")
    photos.arrive(*MONTHS[2:])
    ucl_dist.continue_run(run.path)
    assert [line["crops"] // 2 for line in run.metrics()] == [5, 5, 4, 5, 5, 4]
    photos.tiny.root.rename("gone")
    photos.whole.root.rename(photos.tiny.root)
    words = photos.words(["finetune", "stream.repeats=1", "views.count=2", f"runs_dir={tmp_path}"])
    assert [line["crops"] // 2 for line in photos.tiny.train(*words, name=None).metrics()] == [5, 5, 5, 5, 5, 3]


def test_the_first_command_leaves_a_run_alone_that_has_gone_on(photos):
    run = photos.begin(name=None)
    ucl_dist.continue_run(run.path, f"data.root={photos.whole.root}")
    before = contents(run)
    again = photos.tiny.train(*photos.words([]), name=None)
    assert (again.path.name, len(again.results()["tasks"]), contents(run)) == (f"{run.path.name}-2", 2, before)


def test_tasks_beside_the_folder_that_held_the_first_ones_are_not_passed_over(tmp_path, tiny_root):
    tiny = Tiny(write_classes(tmp_path / "photos", ["01", "02"], [("2026", 5)], side=14), tmp_path)
    run = tiny.train("data.tasks=null", f"data.labelled={tiny_root}")
    assert [run.encoder_name(task) for task in ("2026-02", "1", 0, "task-001")] == [f"task-00{n}" for n in "1101"]
    for i in range(3):
        write_image(tiny.root / "2027" / "01" / f"{i}.png", [5, i])
    ucl_dist.continue_run(run.path)
    assert [task["name"] for task in run.results()["tasks"]] == ["2026-01", "2026-02", "2027-01"]
    with pytest.raises(UserError, match="cannot lose its labels"):
        ucl_dist.continue_run(run.path, "data.labelled=null")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ((*ONE_EPOCH, "agem"), "divides the memory by the number of tasks"),
        ((*ONE_EPOCH, "multitask"), "shuffles all tasks"),
        ((*ONE_EPOCH, "atd", "strategies.atd.outputs=all"), "an output for every task"),
        (("optimizer.schedule=cosine",), "schedule spans all tasks"),
        (("byol", "optimizer.schedule=constant", "optimizer.warmup=0"), "momentum"),
        (("stream.order=blurred",), "mixes with the next"),
    ],
)
def test_what_needs_the_whole_stream_is_refused(photos, words, reason):
    with pytest.raises(UserError, match=reason):
        ucl_dist.continue_run(photos.begin(*words).path)


def test_a_failure_leaves_the_run_as_it_was(photos, capsys):
    run = photos.begin()
    before = contents(run)
    photos.arrive(*MONTHS[2:])
    advance = loop.Loop.advance

    def die_in_the_last_task(self):
        if self.position.rows == 3:
            raise KeyboardInterrupt
        advance(self)

    with patch.object(loop.Loop, "advance", die_in_the_last_task), pytest.raises(KeyboardInterrupt):
        ucl_dist.continue_run(run.path)
    assert (contents(run), find_runs([run.path])) == (before, [run])
    assert main(["status", "run"]) == main(["eval", "run"]) == 0
    assert "to be continued" in capsys.readouterr().out
    ucl_dist.continue_run(run.path)
    assert_same_run(run, photos.unbroken(), exact=True)


@pytest.mark.parametrize("moves", [0, 3, 6, 8])
def test_a_kill_while_the_stage_moves_in_is_made_good(photos, moves):
    run = photos.begin()
    photos.arrive(*MONTHS[2:])
    move, left = history._move, iter(range(moves))

    def mortal(*paths):
        if next(left, None) is None:
            raise KeyboardInterrupt
        move(*paths)

    with patch.object(history, "_move", mortal), pytest.raises(KeyboardInterrupt):
        ucl_dist.continue_run(run.path)
    assert ucl_dist.load_encoder(run.path).backbone and len(run.results()["tasks"]) == 2
    ucl_dist.continue_run(run.path)
    assert_same_run(run, photos.unbroken(), exact=True)
    assert not history.Stage.of(run).path.exists()


def test_train_on_a_grown_dataset_points_to_it(photos, messages):
    photos.begin()
    shutil.copytree("run", "runs/copy")
    for months in (MONTHS[:3], MONTHS[2:]):
        photos.arrive(*months)
        with pytest.raises(UserError, match="ucl-dist continue"):
            photos.tiny.train(*photos.words([]))
    photos.tiny.train(*photos.words(["train.stop_after=0"]), name=None)
    assert "ucl-dist continue" in messages.text


def test_an_undone_month_is_learned_again_with_another_recipe_and_the_history_says_so(photos):
    run = photos.unbroken()
    first = run.metrics()
    straight = Run(Path(shutil.copytree(run.path, "straight")))
    ucl_dist.continue_run(straight.path, after=MONTHS[1])
    assert_same_run(straight, run, exact=True)
    assert straight.identity() == run.identity()

    assert main(["continue", str(run.path), "--from", MONTHS[1], "optimizer.lr=0.001"]) == 0
    kept = sum(line["task"] < 2 for line in first)
    assert run.metrics()[:kept] == first[:kept]
    assert {line["lr"] for line in run.metrics()[kept:]} == {0.001}
    assert run.identity().lineage == [{"tasks": 2, "keys": {"optimizer.lr": first[0]["lr"]}}]
    assert main(["continue", str(run.path)]) == 3
    assert main(["train", "-c", str(run.path / "config.yaml")]) == 0
    assert len(run.record()["starts"]) == 2


def test_an_undone_month_whose_files_have_gone_leaves_nothing_behind(photos):
    run = photos.begin("memory.policy=reservoir")
    before = run.results(), ucl_dist.load_encoder(run.path, "last").checksum
    photos.arrive(*MONTHS[2:])
    ucl_dist.continue_run(run.path)
    photos.arrive()
    photos.tiny.root.mkdir()
    assert main(["continue", "run", "--from", "1"]) == 0
    assert (run.results()["tasks"], ucl_dist.load_encoder(run.path, "last").checksum) == (before[0]["tasks"], before[1])
    assert sorted(file.stem for file in run.path.glob("encoders/*")) == ["task-000", "task-001", "untrained"]
    assert (sorted(run.checkpoints.task_ends), len(run.metrics())) == ([1, 2], before[0]["steps"])
    assert max(int(name) for name in np.load(run.memory_pixels).files if name != "format") < 20
    photos.arrive(MONTHS[3])
    assert main(["continue", "run"]) == 0
    assert [task["name"] for task in run.results()["tasks"]] == [*MONTHS[:2], MONTHS[3]]


def test_a_branch_of_months_whose_batches_span_them_is_the_unbroken_run(tmp_path, tiny_root):
    run = Photos(tmp_path, tiny_root, images=7).unbroken()
    assert_same_run(Run(ucl_dist.train(ucl_dist.branch_config(run.path, 1, "run_dir=branch"))), run, exact=True)


def test_no_step_of_an_undone_month_stays_and_no_image_of_a_longer_stream_is_skipped(tmp_path, tiny_root):
    photos = Photos(tmp_path, tiny_root, images=7)
    run = photos.begin()
    with pytest.raises(UserError, match="spanned the end of that task"):
        ucl_dist.continue_run(run.path, after=0)
    with pytest.raises(UserError, match="there were 2 tasks, and there are 4"):
        ucl_dist.train(ucl_dist.branch_config(run.path, "last", f"data.root={photos.whole.root}", "run_dir=branch"))


def test_a_branch_of_deleted_months_is_submitted_and_goes_on_without_its_parent(photos):
    run = photos.begin()
    photos.arrive(*MONTHS[2:])
    ucl_dist.continue_run(run.path)
    config = ucl_dist.branch_config(run.path, 1, "run_dir=branch", f"train.stop_after={len(run.metrics()) - 1}")
    assert Checks(gpus=False).finished(config) is None
    ucl_dist.train(config)
    shutil.rmtree(run.path)
    assert main(["train", "-c", "branch/config.yaml"]) in (0, 4)
    assert [task["name"] for task in ucl_dist.read_results("branch")["tasks"]] == MONTHS


def test_a_kill_while_an_undo_moves_in_is_made_good(photos):
    run = photos.unbroken()
    with patch.object(history, "_move", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        ucl_dist.continue_run(run.path, "optimizer.lr=0.001", after=1)
    assert main(["continue", str(run.path)]) == 3
    assert (run.metrics()[-1]["lr"], run.encoder_name("last")) == (0.001, "task-003")


def test_transfer_scores_of_streams_of_different_lengths_are_not_averaged(photos, tiny_root):
    runs = [photos.begin(f"seed={seed}", name=f"all/{seed}") for seed in (0, 1)]
    ucl_dist.continue_run(runs[1].path, f"data.root={photos.whole.root}")
    assert main(["eval", "all", "--on", str(tiny_root)]) == 0
    assert [group.seeds for group in compare(runs, on=str(tiny_root))] in ([[0], [1]], [[1], [0]])


def test_a_scheduler_can_tell_the_outcomes_apart(photos, capsys):
    def outcome(*words):
        status = main(["continue", "run", *words])
        capsys.readouterr()
        assert main(["status", "run", "--json"]) == 0
        [printed] = json.loads(capsys.readouterr().out)
        assert {**ucl_dist.status("run"), "note": printed["note"]} == printed
        return status, printed["last_update"]["outcome"]

    run = photos.begin()
    assert outcome() == (3, "nothing new")
    photos.arrive(MONTHS[2])
    with run.claimed():
        assert (main(["continue", "run"]), ucl_dist.status("run")["busy"]) == (5, True)
    assert outcome("model.width=9") == outcome("data.root=nowhere") == (2, "nothing new")
    assert outcome() == (0, "accepted")
    for i in range(6):
        (photos.tiny.root / MONTHS[3]).mkdir(exist_ok=True)
        Image.new("RGB", (12 + i, 12)).save(photos.tiny.root / MONTHS[3] / f"{i}.png")
    assert [outcome(), outcome()] == [(4, "rejected"), (3, "nothing new")]


def test_an_encoder_under_an_alarm_is_shipped_only_by_name(photos, tiny):
    def sound_the_alarm(run):
        results = run.results()
        results["alarm"] = results["tasks"][-1]["alarm"] = "collapsed"
        run.write_results(results)

    run = photos.begin()
    sound_the_alarm(run)
    assert (ucl_dist.export(run.path).name, ucl_dist.export(run.path, task="last").name) == ("task-000", "task-001")
    assert ucl_dist.status(run.path)["encoder"] == "task-000"
    assert main(["train", "-c", "run/config.yaml"]) == 4
    benchmark = tiny.train("data.shards=null", name="benchmark")
    sound_the_alarm(benchmark)
    assert (
        main(["export", str(benchmark.path)])
        == main(["embed", str(benchmark.path), str(tiny.root), "--out", "a.npz"])
        == 2
    )


@pytest.mark.parametrize("method", ["pnn", "lump"])
def test_new_classes_go_on_where_the_earlier_ones_are_still_there(tiny, tmp_path, method):
    growing = Tiny(write_classes(tmp_path / "set", "abcd"), tmp_path / "growing")
    run = growing.train(*ONE_EPOCH, method, "data.tasks=2", "data.shards=null")
    write_classes(growing.root)
    with pytest.raises(UserError, match=r"a higher data\.tasks"):
        ucl_dist.continue_run(run.path)
    ucl_dist.continue_run(run.path, "data.tasks=3")
    assert_same_run(run, tiny.train(*ONE_EPOCH, method), exact=True)


def test_without_labels_it_reports_rank_and_drift_and_labels_can_come_later(tmp_path, tiny_root, capsys):
    photos = Photos(tmp_path, None)
    run = photos.begin()
    photos.arrive(*MONTHS[2:])
    assert main(["continue", "run"]) == main(["report", "run"]) == main(["status", "run"]) == 0
    assert "Accuracy needs labels" in capsys.readouterr().out
    tasks = run.results()["tasks"]
    assert tasks == photos.unbroken().results()["tasks"]
    assert all(task["accuracy"] is None and 0 < task["drift"] <= 100 and task["effective_rank"] > 1 for task in tasks)
    assert main(["export", "run", "--task", "best"]) == main(["eval", "run"]) == 2
    assert main(["continue", "run", f"data.labelled={tiny_root}"]) == 3
    assert run.results()["knn"] == Photos(tmp_path / "labelled", tiny_root).unbroken().results()["knn"]


def test_frozen_weights_do_not_drift_and_a_flat_folder_is_one_task(tiny):
    for i in range(12):
        write_image(Path("flat", f"{i}.png"), i)
    keys = ["data.root=flat", f"model.weights={tiny.train().path}", "optimizer.lr=1e-12", "optimizer.head_lr=1e-12"]
    [task] = ucl_dist.read_results(ucl_dist.train(ucl_dist.load_config("folder_seq", "debug", *keys)))["tasks"]
    assert task["drift"] == 0


@pytest.mark.parametrize("groups", [MONTHS, ["day", "night"]])
def test_groups_are_the_columns_and_the_best_encoder_can_be_had(tmp_path, tiny_root, groups):
    paths = sorted(tiny_root.rglob("*.png"))
    with Path("labels.csv").open("w") as file:
        rows = [[path, *path.parts[-3:-1], groups[i % len(groups)]] for i, path in enumerate(paths)]
        csv.writer(file).writerows([["path", "split", "label", "group"], *rows])
    run: Run = Photos(tmp_path, "labels.csv").unbroken()
    results = run.results()
    knn = results["knn"]["all_classes"]
    matrix = np.array(knn["matrix"])
    assert (results["groups"], matrix.shape) == (groups, (4, len(groups)))
    assert knn["forgetting"] == pytest.approx((matrix.max(0) - matrix[-1])[:3].mean())
    means = np.array([knn["untrained"], *matrix.mean(1)])
    assert [task["from_last"]["change"] for task in results["tasks"]] == pytest.approx(np.diff(means))
    assert [task["from_start"]["change"] for task in results["tasks"]] == pytest.approx(means[1:] - means[0])
    best = ["untrained", "task-000", "task-001", "task-002", "task-003"].index(run.encoder_name("best"))
    assert means[best] == pytest.approx(means.max())
    assert run.encoder_name("2026-02") == "task-001"
